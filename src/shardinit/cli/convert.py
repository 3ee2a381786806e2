"""`shardinit convert`: write any checkpoint as the folder that its library opens."""

from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console

from shardinit.cli.models import ModelChoice
from shardinit.cli.output import ProgressBar, size
from shardinit.formats import open_checkpoint, under_prefix
from shardinit.integrations import converted_folders
from shardinit.messages import listed
from shardinit.saving import write
from shardinit.storage import check_clashes, check_destination


@dataclass(frozen=True)
class Converted:
    ok: bool
    checkpoint: str
    folder: str
    files: list[str]
    tensors: int
    total_bytes: int
    left_out: list[str]  # keys for which the model has no place


def convert(
    checkpoint: str,
    folder: Path,
    *,
    model: str | None,
    prefix: str,
    dtype: torch.dtype | None,
    max_file_bytes: int,
    force: bool,
    verify: bool,
) -> Converted:
    check_destination(folder, force=force)  # before a download
    opened = under_prefix(open_checkpoint(checkpoint, verify=verify), prefix)
    make_model = None if model is None else lambda dtype: ModelChoice(model, dtype).deferred()
    folders, left_out = converted_folders(opened, Path(checkpoint).expanduser(), make_model, dtype)
    check_clashes(folder, (clash for each in folders for clash in each.clashes))
    total = sum(tensor.nbytes for each in folders for tensor in each.tensors)
    with ProgressBar() as bar:
        plan = write(
            folders,
            folder,
            force=force,
            max_file_bytes=max_file_bytes,
            progress=lambda nbytes: bar.add(nbytes, total),
        )
    return Converted(True, opened.name, str(folder), plan.names, len(plan.tensors), total, left_out)


def show(result: Converted, console: Console) -> None:
    console.print(
        f"Wrote {result.tensors:,} tensors, {size(result.total_bytes)}, to {result.folder}"
    )
    if result.left_out:
        console.print(
            f"The model has no place for these, so they are left out: {listed(result.left_out)}"
        )
