"""Draw the ratios that have a target as bars."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator, StrMethodFormatter

from benchmarks.results import Result

_FEWEST_BARS = 3
_MET, _MISSED = "#2f6fb0", "#c9602a"


def draw_chart(results: Sequence[Result], path: Path) -> bool:
    """Returns False, and leaves no file, if there is too little to draw."""
    shown = [r for r in results if r.least_ratio is not None and 0 < r.ratio < math.inf]
    if len(shown) < _FEWEST_BARS:
        path.unlink(missing_ok=True)
        return False
    labels = [textwrap.fill(f"{r.work} / {r.peer}".replace("`", ""), 60) for r in shown]
    places, ratios = range(len(shown)), [r.ratio for r in shown]

    figure = Figure(figsize=(9, 1.3 + 0.34 * len(shown)), layout="constrained")
    axes = figure.subplots()
    colours = [_MET if r.met else _MISSED for r in shown]
    axes.barh(places, [ratio - 1 for ratio in ratios], 0.6, left=1, color=colours)
    for place, r in enumerate(shown):
        axes.text(
            1.1 * max(1, r.ratio, r.least_ratio), place, f"{r.ratio:.3g}", va="center", size=8
        )
    targets = [r.least_ratio for r in shown]
    marks = axes.scatter(targets, places, 200, "black", marker="|", label="target")
    axes.axvline(1, color="grey", linewidth=0.8)
    ends = [1, *ratios, *targets]
    axes.set(xscale="log", xlim=(min(ends) / 1.6, max(ends) * 1.6), ylim=(len(shown) - 0.5, -0.5))
    axes.set_xlabel("The peer's cost over shardinit's: further right is better")
    axes.set_yticks(places, labels, fontsize=8)
    axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_locator=NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    keys = [marks, Patch(color=_MET, label="met"), Patch(color=_MISSED, label="missed")]
    figure.legend(handles=keys, loc="outside upper right", ncols=3, frameon=False)

    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": path.name}):
        figure.savefig(path, metadata={"Date": None})
    return True
