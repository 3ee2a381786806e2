"""How every command prints and exits."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, TypeVar

import typer
from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

from shardinit.errors import Error
from shardinit.redaction import redacted

# The library raises ValueError for a bad argument, and here the arguments are the user's.
MISTAKES = (Error, ValueError, OSError)
UNLIMITED = 10_000  # columns


class Result(Protocol):
    """A dataclass whose fields are the command's JSON."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def ok(self) -> bool: ...


_R = TypeVar("_R", bound=Result)


def run(work: Callable[[], _R], show: Callable[[_R, Console], None], as_json: bool) -> None:
    """Call `work`, print its result or the user's mistake, and exit with 0 only if it is ok."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a model's code may print
            result = work()
    except MISTAKES as error:
        if as_json:
            print(json.dumps({"ok": False, "error": redacted(error)}))
        print(f"Error: {redacted(error)}", file=sys.stderr)
        raise typer.Exit(1) from error
    if as_json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        show(result, console())
    raise typer.Exit(0 if result.ok else 1)


def console(*, stderr: bool = False) -> Console:
    """Return a console that interprets no markup, and wraps lines only on a terminal."""
    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = UNLIMITED
    return result


class ProgressBar(progress.Progress):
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


def table(*headers: str, numbers: tuple[str, ...] = ()) -> Table:
    """Return a table that wraps long cells. The columns in `numbers` are aligned right."""
    columns = [
        Column(header, overflow="fold", justify="right" if header in numbers else "left")
        for header in headers
    ]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def size(nbytes: int) -> str:
    """Format a number of bytes, as in `1.5 GiB`."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 2**power:
            return f"{nbytes / 2**power:.1f} {unit}"
    return f"{nbytes} B"
