"""Tensors that share huge pages are still ordinary ones."""

import io
import platform
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import shardinit
from shardinit.kernels import allocate, memory, share_huge_pages
from tests.support.memory import MiB
from tests.support.ranks import fake_rank, run_alone


def _on_huge_pages():
    return int(re.search(r"AnonHugePages: *(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])


def _shared():
    tensors = [allocate((MiB,), torch.uint8, "cpu") for _ in range(64)]
    for number, tensor in enumerate(tensors):
        tensor[:8] = number
    before = _on_huge_pages()
    share_huge_pages(tensors)
    return (_on_huge_pages() - before) * 1024, [tensor[:8].tolist() for tensor in tensors]


def test_neighbours_come_to_lie_on_huge_pages_and_keep_their_bytes():
    kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if not memory._has_huge_pages() or kernel < (6, 1):
        pytest.skip("needs Linux 6.1 with transparent huge pages")
    gained, starts = run_alone(_shared)
    assert gained >= 16 * MiB
    assert starts == [[number] * 8 for number in range(64)]


def test_shards_can_be_saved_and_resized():
    def build():
        layer = nn.Linear(8, 5).bfloat16()
        layer.none = nn.Parameter(torch.empty(0), requires_grad=False)
        return nn.Sequential(layer, nn.Linear(1024, 4096).bfloat16())

    with fake_rank(0, 2):
        shardinit.materialize(model := shardinit.shard(shardinit.defer(build)), seed=0)
        shards = [parameter.detach().to_local() for parameter in model.parameters()]
    torch.save(shards, file := io.BytesIO())
    file.seek(0)
    assert all(map(torch.equal, torch.load(file), shards))
    for shard in shards:  # as code that offloads does
        assert shard.untyped_storage().resize_(0).nbytes() == 0
