"""`shardinit export`: write a model's initial weights to a folder, and show the progress."""

from dataclasses import dataclass
from pathlib import Path

from rich import progress
from rich.console import Console

from shardinit import saving
from shardinit.cli.models import ModelChoice
from shardinit.cli.output import console, size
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
    with _Progress() as bar:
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


class _Progress(progress.Progress):
    """Shows a bar on a terminal. In a log, it prints a line for each tenth."""

    def __init__(self) -> None:
        errors = console(stderr=True)
        super().__init__(
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=errors,
            transient=True,
            disable=not errors.is_terminal,
        )
        self._task, self._done = self.add_task("", total=None), 0

    def add(self, nbytes: int, total: int) -> None:
        before, self._done = self._done, self._done + nbytes
        self.update(self._task, completed=self._done, total=total)
        if self.disable and 10 * self._done // total > 10 * before // total:
            self.console.print(f"{self._done / total:4.0%} of {size(total)}")


def show(result: Export, console: Console) -> None:
    console.print(
        f"Wrote {result.tensors:,} tensors, {size(result.total_bytes)}, to {result.folder}"
    )
    if result.random_tensors:
        console.print(
            f"{result.random_tensors:,} of the model's tensors have fresh random weights, from "
            f"seed {result.seed}. To keep a checkpoint's weights, use shardinit convert."
        )
