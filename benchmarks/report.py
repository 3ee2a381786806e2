"""Write results into a Markdown page, each benchmark between its own pair of marks."""

import math
import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.chart import draw_chart
from benchmarks.results import Result

_PACKAGES = ("shardinit", "torch", "numpy", "transformers", "torchrec", "triton", "mkl")
_LARGEST_RATIO = 100  # a larger one says only that our cost is next to nothing

HEADLINES = {
    "first_step": {
        "Start Llama 405B, on one of 1,024 ranks": ("Llama 405B as one", "meta"),
        "Start DeepSeek-V3, on one of 1,024 ranks": ("DeepSeek-V3 as one", "meta"),
    },
    "reading": {
        "Load 1 GB, on one of 8 ranks": ("1 GB as one of 8 ranks, by `defer", "`from_pretrained"),
    },
    "saving": {
        "Save 599 MB": ("`save` of", "gathering on rank 0"),
        "Extra memory to save it": ("Extra memory", "gathering on rank 0"),
    },
    "resuming": {
        "Stall of a training checkpoint of 600 MB": ("Stall", "`dcp.async_save`"),
        "Resume from it, cold": ("A cold resume", "`dcp.load`"),
    },
    "surgery": {"Extra memory to merge two 1B models": ("A linear merge: extra memory", "eager")},
}
"""The rows of the page's first table. Each is the first result whose work and peer start so."""


def table_of(results: Sequence[Result], *, targets: bool = True, title: str = "Work") -> str:
    rows = [(title, "shardinit", "Peer", "Its cost", "Ratio", "Target"), ("---",) * 6]
    rows += [_cells(result) for result in results]
    return "\n".join(_line(row if targets else row[:-1]) for row in rows)


def write_section(page: Path, name: str, results: Sequence[Result]) -> None:
    """Replace the table of `name`, its chart and its headlines. The rest of `page` stays."""
    text, rest = page.read_text(), list(results)
    for label, (work, peer) in HEADLINES.get(name, {}).items():
        result = next(r for r in rest if r.work.startswith(work) and r.peer.startswith(peer))
        rest.remove(result)
        row = _line((label, *_cells(result)[1:-1]))
        text, count = re.subn(rf"^\| {re.escape(label)} \|.*", row, text, flags=re.MULTILINE)
        if count != 1:
            raise ValueError(f"The first table of {page} needs one row that starts with {label!r}.")

    parts = [table_of(rest, targets=False, title=f"Work (`{name}`)")]
    if machine() not in _split(text, "machine")[1]:
        parts.append(f"Measured on {machine()}.")
    chart = page.parent / "charts" / f"{name}.svg"
    if draw_chart(results, chart):
        parts.insert(0, f"![Ratios and targets]({chart.relative_to(page.parent)})")
    page.write_text(_replaced(text, name, parts))


def write_machine(page: Path) -> None:
    """Name this machine as the one of the whole page. Call it before all benchmarks run."""
    page.write_text(_replaced(page.read_text(), "machine", [f"Measured on {machine()}."]))


def _split(text: str, name: str) -> tuple[str, str, str]:
    """Return the text up to the opening mark of `name`, between its marks, and after them."""
    opening, closing = f"<!-- benchmark {name} -->", f"<!-- end {name} -->"
    before, opened, rest = text.partition(opening)
    between, closed, after = rest.partition(closing)
    if not (opened and closed):
        raise ValueError(f"The page has no place for {name}. Add lines {opening} and {closing}.")
    return before + opening, between, closing + after


def _replaced(text: str, name: str, parts: Sequence[str]) -> str:
    before, _, after = _split(text, name)
    return "\n\n".join([before, *parts, after])


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def machine() -> str:
    hardware = [_processor(), f"{os.cpu_count()} cores", torch.backends.cpu.get_cpu_capability()]
    if torch.cuda.is_available():
        hardware.append(torch.cuda.get_device_name())
    installed = {found.name.lower(): found.version for found in metadata.distributions()}
    versions = [f"{name} {installed[name]}" for name in _PACKAGES if name in installed]
    software = [platform.system(), f"Python {platform.python_version()}", *versions]
    return f"{', '.join(hardware)}; {', '.join(software)}"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", text, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def _cells(result: Result) -> tuple[str, ...]:
    ours = f"{_figure(result.ours)} {result.unit}"
    if result.peer is None:
        return result.work, ours, "", "", "", _target(result)
    theirs = f"{_figure(result.theirs)} {result.unit}"
    ratio = _figure(result.ratio) if result.ratio < _LARGEST_RATIO else f"over {_LARGEST_RATIO}"
    return result.work, ours, result.peer, theirs, ratio, _target(result)


def _target(result: Result) -> str:
    if result.met is None:
        return ""
    if result.limit is not None:
        target = f"at most {_figure(result.limit)} {result.unit}"
    elif result.within is not None:
        target = f"at least 1/{result.within:g}"
    else:
        target = f"at least {result.faster:g}"
    return f"{target}: {'met' if result.met else '**missed**'}"


def _figure(value: float) -> str:
    """Three digits, or all those before the point."""
    if value == 0 or math.isinf(value):
        return f"{value:g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"
