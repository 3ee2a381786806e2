"""`shardinit verify`: the same model on real ranks at several world sizes."""

import os
import resource
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from rich.console import Console
from torch import nn

from shardinit._torch import COMPILER_MODULE
from shardinit.checks import Finding, audit, fingerprint
from shardinit.cli.models import ModelChoice
from shardinit.cli.output import console, size, table
from shardinit.cli.processes import on_ranks
from shardinit.errors import Error
from shardinit.layout import layout_of
from shardinit.materializing import materialize
from shardinit.parallel import ShardConfig, shard

BUILT_IN = "shardinit.cli.demo_model:Transformer"

_PRELOAD = (__name__, COMPILER_MODULE, "torch.distributed.fsdp")
_PRELOAD_FOR_CONFIGS = ("transformers.modeling_utils", "transformers.models.auto.modeling_auto")


@dataclass(frozen=True)
class Setup:
    model: ModelChoice
    config: Path | None
    seed: int


@dataclass(frozen=True)
class Run:
    """The result at one world size. The time and the memory are those of the worst rank."""

    world_size: int
    fingerprint: str
    seconds: float
    peak_bytes: int
    findings: list[Finding]


@dataclass(frozen=True)
class Verification:
    ok: bool
    agree: bool
    model: str
    seed: int
    runs: list[Run]


def verify(setup: Setup, world_sizes: Sequence[int]) -> Verification:
    """Run `setup` at each world size in turn."""
    if setup.config is not None:
        ShardConfig.load(setup.config)  # a mistake in it need not wait for ranks
    preload = _PRELOAD if setup.model.is_function else _PRELOAD + _PRELOAD_FOR_CONFIGS
    runs = []
    for world_size in world_sizes:
        with console(stderr=True).status(f"World size {world_size}"):
            ranks = on_ranks(world_size, partial(_run_on_rank, setup), preload)
        if len({run.fingerprint for run in ranks}) > 1:
            raise Error(
                f"The {world_size} ranks hold different models. Does the constructor use NumPy's "
                "or Python's random numbers, or the rank?"
            )
        seconds, peak_bytes = max(r.seconds for r in ranks), max(r.peak_bytes for r in ranks)
        runs.append(replace(ranks[0], seconds=seconds, peak_bytes=peak_bytes))
    agree = len({run.fingerprint for run in runs}) == 1
    ok = agree and not any(run.findings for run in runs)
    return Verification(ok, agree, setup.model.text, setup.seed, runs)


def _run_on_rank(setup: Setup) -> Run:
    model, world_size = setup.model.deferred(), dist.get_world_size()
    if world_size > 1:  # one rank stays unsharded, as the reference
        shard(model, setup.config)
    _check_memory(model, setup)
    start = time.perf_counter()
    materialize(model, seed=setup.seed, device="cpu", progress=False)
    seconds = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return Run(world_size, fingerprint(model), seconds, peak_bytes, audit(model))


def _check_memory(model: nn.Module, setup: Setup) -> None:
    """Raise on every rank if the ranks' shards together exceed this machine's memory."""
    tensors = (*model.parameters(), *model.buffers())
    needed = torch.tensor(sum(p.tensor.nbytes for t in tensors for p in layout_of(t).pieces))
    dist.all_reduce(needed)
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise Error(
            f"{setup.model.text} takes {size(int(needed))} at world size {dist.get_world_size()}, "
            f"and this machine has {size(memory)}. Verify it with fewer layers; `shardinit plan` "
            "checks the whole model without allocating it."
        )


def show(result: Verification, console: Console) -> None:
    numbers = ("world size", "time", "memory")
    rows = table(numbers[0], "fingerprint", *numbers[1:], "audit", numbers=numbers)
    for run in result.runs:
        audited = f"{len(run.findings)} found" if run.findings else "clean"
        cells = (run.fingerprint, f"{run.seconds:.2f} s", size(run.peak_bytes), audited)
        rows.add_row(str(run.world_size), *cells)
    console.print(rows)
    console.print()
    for run in result.runs:
        for found in run.findings:
            console.print(
                f"World size {run.world_size}: {found.name}: {found.kind}: {found.detail}"
            )
    if not result.agree:
        console.print("FAILED: the world sizes give different bits.", style="bold red")
    elif not result.ok:
        console.print("FAILED: the bits agree, but the audit has findings.", style="bold red")
    else:
        console.print("OK: every world size gives the same bits.", style="bold green")
