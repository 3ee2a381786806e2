"""Peak resident memory on Linux. Use it in a fresh process (`run_alone`), with a small heap."""

import contextlib
import gc
from pathlib import Path
from types import SimpleNamespace

MiB = 2**20


def _status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


@contextlib.contextmanager
def peak_growth():
    """Yield an object whose `.bytes` is, afterwards, the block's peak above its start."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    start, growth = _status("VmRSS"), SimpleNamespace(bytes=None)
    yield growth
    growth.bytes = _status("VmHWM") - start


def bytes_read():
    """Linux's count for this process. It leaves out what `recv` brings from other ranks."""
    return int(Path("/proc/self/io").read_text().split()[1])
