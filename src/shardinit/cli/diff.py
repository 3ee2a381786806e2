"""`shardinit diff`: show how two checkpoints differ, tensor by tensor."""

import math
from dataclasses import dataclass

from rich.console import Console

from shardinit.checks import Difference, comparable_bytes, differing_tensors
from shardinit.cli.output import ProgressBar, table
from shardinit.formats import open_checkpoint, under_prefix, with_extra_state_as_tensors


@dataclass(frozen=True)
class Diff:
    ok: bool  # whether the two are the same
    a: str
    b: str
    same: int
    different: list[Difference]
    only_in_a: list[str]
    only_in_b: list[str]


def diff(a: str, b: str, prefix_a: str, prefix_b: str) -> Diff:
    # Not verified: a damaged copy is among the things to compare.
    first, second = (
        under_prefix(open_checkpoint(where, verify=False), prefix)
        for where, prefix in ((a, prefix_a), (b, prefix_b))
    )
    ours, theirs = map(with_extra_state_as_tensors, (first, second))
    total = comparable_bytes(ours, theirs)
    with ProgressBar() as bar:
        different = list(differing_tensors(ours, theirs, lambda nbytes: bar.add(nbytes, total)))
    only_in_a = [key for key in ours if key not in theirs]
    only_in_b = [key for key in theirs if key not in ours]
    same = len(ours) - len(only_in_a) - len(different)
    is_same = not (different or only_in_a or only_in_b)
    return Diff(is_same, first.name, second.name, same, different, only_in_a, only_in_b)


def show(result: Diff, console: Console) -> None:
    if result.ok:
        console.print(f"All {result.same:,} tensors are the same.")
        return
    rows = table("Tensor", "Difference", "Largest", "RMS", numbers=("Largest", "RMS"))
    for each in result.different:
        figures = ("" if figure is None else f"{figure:.3g}" for figure in (each.max_abs, each.rms))
        rows.add_row(each.key, _describe(each), *figures)
    for side, keys in ("A", result.only_in_a), ("B", result.only_in_b):
        for key in keys:
            rows.add_row(key, f"only in {side}")
    console.print(rows)
    console.print(
        f"\n{result.same:,} the same, {len(result.different):,} different, "
        f"{len(result.only_in_a):,} only in A, {len(result.only_in_b):,} only in B"
    )


def _describe(each: Difference) -> str:
    parts = [f"{a} and {b}" for a, b in (each.shapes, each.dtypes) if a != b]
    if each.elements is not None:
        parts.append(f"{each.elements:,} of {math.prod(each.shapes[0]):,} elements")
    if each.not_finite:
        parts.append(f"{each.not_finite:,} not finite")
    return ", ".join(parts)
