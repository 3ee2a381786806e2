"""`shardinit export`: a model's initial weights as safetensors, one tile at a time."""

import math
from dataclasses import dataclass
from pathlib import Path

from rich import progress
from rich.console import Console
from torch import Tensor, nn

from shardinit.checkpoint import Entry, Lazy, write_folder
from shardinit.checkpoint.lazy import Held
from shardinit.checkpoint.writer import check_destination
from shardinit.cli.models import ModelChoice
from shardinit.cli.output import console, size
from shardinit.errors import ConfigError
from shardinit.integrations.transformers import configs
from shardinit.integrations.transformers.outline import pretrained_models
from shardinit.layout import Piece
from shardinit.stream import STREAM_VERSION, Window
from shardinit.weights.loading import persistent_tensors
from shardinit.weights.plan import plan
from shardinit.weights.sources import Source


@dataclass(frozen=True)
class Export:
    ok: bool
    model: str
    seed: int
    folder: str
    files: list[str]
    tensors: int
    total_bytes: int


@dataclass(frozen=True, eq=False)
class _Drawn(Lazy):
    source: Source
    sizes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes

    def read_(self, out: Tensor, offsets: tuple[int, ...]) -> None:
        self.source.fill_([Piece(out, Window(self.sizes, offsets))])


def export(
    choice: ModelChoice, folder: Path, seed: int, max_file_bytes: int, *, force: bool
) -> Export:
    """Write what `materialize(model, seed=seed)` would put into the model's state dict."""
    check_destination(folder, force=force)
    model = choice.deferred()
    if not (tied_entries := _tied_entries(model, seed)):
        raise ConfigError(f"{choice.text} has no parameter or persistent buffer to export.")
    if (outline := pretrained_models(model).get("")) is not None:
        entries = configs.published(outline, tied_entries)
        texts = {"config.json": configs.config_text(outline)}
    else:
        entries, texts = [names[0] for names in tied_entries], {}
    total = sum(entry.nbytes for entry in entries)
    with _Progress(total) as bar:
        files = write_folder(
            folder,
            entries,
            texts=texts,
            metadata={"shardinit_stream": str(STREAM_VERSION), "shardinit_seed": str(seed)},
            force=force,
            max_file_bytes=max_file_bytes,
            advance=bar.add,
        )
    return Export(True, choice.text, seed, str(folder), files, len(entries), total)


def _tied_entries(model: nn.Module, seed: int) -> list[list[Entry]]:
    """For each tensor, an entry under each of its names."""
    planned = plan(model, seed=seed).sources
    sources = {name: source for target, source in planned for name in target.names}
    tied: dict[int, list[Entry]] = {}
    for name, tensor in persistent_tensors(model).items():
        values = _Drawn(sources[name], tuple(tensor.shape)) if name in sources else Held(tensor)
        tied.setdefault(id(tensor), []).append(Entry(name, tensor.dtype, values))
    return list(tied.values())


class _Progress(progress.Progress):
    """A bar on a terminal. In a log, a line for each tenth."""

    def __init__(self, total: int) -> None:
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
        self._task, self._total, self._done = self.add_task("", total=total), total, 0

    def add(self, nbytes: int) -> None:
        before = math.floor(10 * self._done / self._total)
        self._done += nbytes
        self.advance(self._task, nbytes)
        if self.disable and math.floor(10 * self._done / self._total) > before:
            self.console.print(f"{self._done / self._total:4.0%} of {size(self._total)}")


def show(result: Export, console: Console) -> None:
    console.print(
        f"Wrote {result.tensors:,} tensors, {size(result.total_bytes)}, to {result.folder}"
    )
