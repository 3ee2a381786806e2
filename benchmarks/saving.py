"""A Llama under FSDP2 on two gloo ranks, from its shards to a folder of safetensors files."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import shardinit
from benchmarks.results import Result
from tests.support.memory import MiB, peak_growth
from tests.support.models import llama, on_meta, shard_llama
from tests.support.ranks import run_ranks

RANKS, ROUNDS, FILE_MB = 2, 3, 160
SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "vocab_size": 48_000,
}


class Cost(NamedTuple):
    seconds: float  # until the files are on the disk
    unflushed_seconds: float  # until the call returns
    extra_bytes: int


def _build() -> nn.Module:
    return llama(**SIZES).to(torch.bfloat16)


def _files() -> dict[str, list[str]]:
    state = on_meta(_build).state_dict()
    split = split_torch_state_dict_into_shards(state, max_shard_size=FILE_MB * 10**6)
    return split.filename_to_tensors


def _ours(model: nn.Module, folder: Path, files: dict[str, list[str]]) -> None:
    shardinit.save(model, folder, max_file_mb=FILE_MB)


def _gather(model: nn.Module, folder: Path, files: dict[str, list[str]]) -> None:
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = get_model_state_dict(model, options=options)
    if dist.get_rank() == 0:
        folder.mkdir()
        for name, keys in files.items():
            save_file({key: state[key] for key in keys}, folder / name)


def _consolidate(model: nn.Module, folder: Path, files: dict[str, list[str]]) -> None:
    writer = dcp.HuggingFaceStorageWriter(
        str(folder),
        {key: number for number, keys in enumerate(files.values(), start=1) for key in keys},
        save_distributed=True,
        enable_consolidation=True,
        thread_count_consolidation=RANKS,
    )
    dcp.save(model.state_dict(), storage_writer=writer)


RIVALS = {"ours": _ours, "gathering on rank 0": _gather, "`HuggingFaceStorageWriter`": _consolidate}


def _cost(save: Callable[[], None], folder: Path) -> Cost:
    with peak_growth() as growth:
        dist.barrier()
        start = time.perf_counter()
        save()
        dist.barrier()
        returned = time.perf_counter()
        for path in sorted(folder.glob("*.safetensors"))[dist.get_rank() :: RANKS]:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        dist.barrier()
        flushed = time.perf_counter()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
    return Cost(flushed - start, returned - start, growth.bytes)


def _costs(root: Path) -> dict[str, Cost]:
    """The least times and the most memory. The rivals take turns, so noise falls on all alike."""
    model, files = shard_llama(shardinit.defer(_build)), _files()
    shardinit.materialize(model, seed=0, progress=False)
    best = dict.fromkeys(RIVALS, Cost(math.inf, math.inf, 0))
    for _ in range(ROUNDS):
        for name, save in RIVALS.items():
            cost = _cost(lambda save=save: save(model, root / "out", files), root / "out")
            seconds = map(min, best[name][:2], cost[:2])
            best[name] = Cost(*seconds, max(best[name].extra_bytes, cost.extra_bytes))
    return best


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as root:
        by_rank = run_ranks(RANKS, _costs, Path(root), timeout=600)
    ours, *peers = RIVALS
    costs = by_rank[0]
    memory = {name: max(each[name].extra_bytes for each in by_rank) / MiB for name in RIVALS}
    megabytes = sum(p.nbytes for p in on_meta(_build).parameters()) / 10**6
    work, seconds = f"`save` of {megabytes:.0f} MB", costs[ours].seconds
    for peer in peers:
        yield Result(work, seconds, "s", peer, costs[peer].seconds, faster=1)
    for peer in peers:
        yield Result(work, seconds, "s", f"{peer}, not flushed", costs[peer].unflushed_seconds)
    for peer in peers:
        yield Result("Extra memory of a rank", memory[ours], "MiB", peer, memory[peer], limit=256)
