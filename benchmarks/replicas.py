"""What all replicas read together, beside the checkpoint's size."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist
from torch import nn

import shardinit
from benchmarks.results import Result
from tests.support.memory import MiB
from tests.support.ranks import run_ranks

RANKS = 4
LAYOUTS = {
    "HSDP, 2 replicas of 2 shards": {"sharding_size": 2},
    "HSDP, 4 replicas": {"sharding_size": 1},
    "DDP, 4 replicas": None,
}


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        for name, width in {"tiny": 8, "wide": 2048}.items():
            shardinit.save(_layers(width), Path(folder, name))
        size = Path(folder, "wide", "model.safetensors").stat().st_size
        by_rank = run_ranks(RANKS, _read_by_layout, Path(folder))
    for name, *counts in zip(LAYOUTS, *by_rank, strict=True):
        work = f"Read by all ranks: {name}"
        yield Result(work, sum(counts) / MiB, "MiB", "the checkpoint", size / MiB, within=1.05)


def _layers(width: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(5)))


def _read_by_layout(folder: Path) -> list[int]:
    _read_for(folder / "tiny", 8, {})  # imports read files too
    return [_read_for(folder / "wide", 2048, config) for config in LAYOUTS.values()]


def _read_for(checkpoint: Path, width: int, config: dict[str, int] | None) -> int:
    model = shardinit.defer(_layers, width)
    if config is not None:
        shardinit.shard(model, config)
    group = dist.group.WORLD if config is None else None
    before = _bytes_read()
    shardinit.materialize(model, checkpoint=checkpoint, process_group=group, progress=False)
    return _bytes_read() - before


def _bytes_read() -> int:
    """Linux's count for this process. It leaves out what `recv` brings from other ranks."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["rchar"])
