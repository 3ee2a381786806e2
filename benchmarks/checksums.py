"""What checksums add to a cold load and to a save, in one process."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from torch import nn

import shardinit
from benchmarks.results import Result
from benchmarks.saving import FILE_MB, SIZES
from benchmarks.timing import warm_free_memory
from tests.support.models import llama

ROUNDS = 4


def _deferred() -> nn.Module:
    return shardinit.defer(lambda: llama(**SIZES).bfloat16())


def _save_seconds(model: nn.Module, folder: Path, checksums: bool) -> float:
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()
    warm_free_memory(2**30)
    no_hashing = mock.patch("shardinit.saving.weights_files._hash", return_value=None)
    with nullcontext() if checksums else no_hashing:
        start = time.perf_counter()
        shardinit.save(model, folder, max_file_mb=FILE_MB)
        return time.perf_counter() - start


def _load_seconds(folder: Path, verify: bool) -> float:
    model = shardinit.load(_deferred(), folder)
    warm_free_memory(2**30)
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    shardinit.materialize(model, verify=verify, progress=False)
    return time.perf_counter() - start


def _best(seconds: Callable[[bool], float]) -> dict[bool, float]:
    """The least time without checksums and with them. They take turns, and those with come last."""
    best = {False: math.inf, True: math.inf}
    for checksums in [False, True] * ROUNDS:
        best[checksums] = min(best[checksums], seconds(checksums))
    return best


def run() -> Iterator[Result]:
    report = shardinit.materialize(model := _deferred(), seed=0, progress=False)
    size = f"{report.local_bytes / 10**6:.0f} MB"
    # Not in /tmp, which may be memory: there, nothing is ever cold.
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as root:
        folder = Path(root, "model")
        saves = _best(lambda checksums: _save_seconds(model, folder, checksums))
        loads = _best(lambda verify: _load_seconds(folder, verify))
    yield Result(f"`save` of {size}", saves[True], "s", "no hashing", saves[False], within=1.25)
    work = f"A cold load of {size}"
    yield Result(work, loads[True], "s", "`verify=False`", loads[False], within=1.25)
