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


def table_of(results: Sequence[Result], *, targets: bool = True) -> str:
    rows = [("Work", "shardinit", "Peer", "Its cost", "Ratio", "Target"), ("---",) * 6]
    rows += [_cells(result) for result in results]
    return "\n".join(f"| {' | '.join(row if targets else row[:-1])} |" for row in rows)


def write_section(page: Path, name: str, results: Sequence[Result]) -> None:
    """Replace the text between the marks of `name`, and its chart. The rest of `page` stays."""
    opening, closing = f"<!-- benchmark {name} -->", f"<!-- end {name} -->"
    before, opened, rest = page.read_text().partition(opening)
    _, closed, after = rest.partition(closing)
    if not (opened and closed):
        raise ValueError(f"{page} has no place for {name}. Add the lines {opening} and {closing}.")

    parts = [table_of(results, targets=False), f"`python -m benchmarks {name}` on {machine()}."]
    chart = page.parent / "charts" / f"{name}.svg"
    if draw_chart(results, chart):
        parts.insert(0, f"![The ratios of the table below]({chart.relative_to(page.parent)})")
    page.write_text("\n\n".join([before + opening, *parts, closing + after]))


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
    return result.work, ours, result.peer, theirs, _figure(result.ratio), _target(result)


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
