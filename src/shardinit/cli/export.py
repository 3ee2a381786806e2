"""`shardinit export`: write a model's initial weights to a folder, and show the progress."""

from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from shardinit import saving
from shardinit.cli.models import ModelChoice
from shardinit.cli.output import ProgressBar, size
from shardinit.materializing import plan_sources
from shardinit.storage import check_destination


@dataclass(frozen=True)
class Export:
    ok: bool
    model: str
    seed: int
    folder: str
    files: list[str]
    tensors: int
    total_bytes: int
    random_tensors: int  # those that depend on the seed


def export(
    choice: ModelChoice,
    folder: Path,
    seed: int,
    max_file_bytes: int,
    max_scratch_bytes: int,
    *,
    force: bool,
) -> Export:
    check_destination(folder, force=force)  # before the model, which may take a while to build
    model = choice.deferred()
    with ProgressBar() as bar:
        plan = saving.export(
            model,
            folder,
            seed=seed,
            max_file_bytes=max_file_bytes,
            max_scratch_bytes=max_scratch_bytes,
            force=force,
            progress=bar.add,
        )
    planned = plan_sources(model, seed=seed, max_scratch_bytes=max_scratch_bytes).sources
    random = sum(target.is_persistent and chosen.recipe.is_random for target, chosen in planned)
    sizes = len(plan.tensors), plan.nbytes, random
    return Export(True, choice.text, seed, str(folder), plan.names, *sizes)


def show(result: Export, console: Console) -> None:
    console.print(
        f"Wrote {result.tensors:,} tensors, {size(result.total_bytes)}, to {result.folder}"
    )
    if result.random_tensors:
        console.print(
            f"{result.random_tensors:,} of the model's tensors have fresh random weights, from "
            f"seed {result.seed}. To keep a checkpoint's weights, use shardinit convert."
        )
