"""`Checkpoints`: the steps of a run."""

import contextlib
import functools
import inspect
import logging
import operator
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from shardinit._torch import interrupt_safe
from shardinit.collector import paused_collector
from shardinit.errors import CheckpointError, RecordingError
from shardinit.materializing import materialize, reshard
from shardinit.messages import did_you_mean, listed
from shardinit.model import describe_shards
from shardinit.ranks import Ranks, new_gloo_group
from shardinit.recording import is_recording
from shardinit.saving import check_same_arguments, checked_folder, saving_ranks, stages_of
from shardinit.training.generators import GeneratorState
from shardinit.training.run_folder import RunFolder
from shardinit.training.snapshots import HostMemory, NoCopies, Snapshots
from shardinit.training.state_folders import Model, place_among, states_of
from shardinit.training.state_reading import SavedState
from shardinit.training.steps import CapturedStep, capture_step, model_states, restore_step
from shardinit.training.weights import STATE_FOLDER, Weights, WrongBaseError, weights_summary

_GENERATORS = "_generators"

logger = logging.getLogger("shardinit")


class Checkpoints:
    """The steps of a run. Each resumes it in any layout, and opens in the model's own library.

    Make it on every rank, and call its methods on every rank. Use it in a `with` block, which
    waits for the last step. The generators of torch, NumPy and Python are kept too.

    Args:
        folder: The run's folder, which every rank can read. One job uses it at a time.
        model: A model, deferred or not, or the list of pipeline stages that this rank holds.
        state: Maps names to optimisers, and to anything with `state_dict` and `load_state_dict`.
        keep: How many of the newest steps stay. By default, none is ever deleted.
        process_group: The ranks that hold the model between them. By default, all.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `keep` is not positive, `folder` is a URL, or a name in `state` has a slash
            or starts with an underscore.

    Examples:
        >>> model = shardinit.defer(nn.Linear, 8, 2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> with shardinit.Checkpoints("run", model, {"optimizer": optimizer}, keep=2) as run:
        ...     for step in range(run.resume(seed=0), 3):
        ...         model(torch.ones(8)).sum().backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        ...         run.save(step + 1)
        >>> run.latest.name
        'step-00000003'
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: Model,
        state: Mapping[str, object],
        *,
        keep: int | None = None,
        process_group: ProcessGroup | None = None,
    ) -> None:
        self._run = RunFolder(checked_folder(folder).absolute())  # the job may change directory
        self._keep = None if keep is None else _count("keep", keep, least=1)
        self._folder_as_given = os.fspath(folder)
        self._ranks = saving_ranks(process_group)
        self._number, self._size = place_among(self._ranks)
        self._stages = stages_of(model)
        for stage in self._stages:
            describe_shards(stage)
        self._weights = Weights(self._stages)
        users = states_of(state, self._stages)
        self._names = [*users, *self._weights.parts.skippable]
        self._states = {
            **model_states(self._stages, self._ranks),
            **self._weights.parts.states(state),
            **users,
            _GENERATORS: GeneratorState(self._number),  # last, as loading the others may draw
        }
        self._writer: _Writer | None = None
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self.wait()
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"The last step was not saved either: {failure}")
        finally:
            if self._pending is None:  # else a second Ctrl-C has ended the wait, and not the write
                self._run.unlock()
                if self._writer is not None:
                    self._writer.close()
                    self._writer = None

    @property
    def latest(self) -> Path | None:
        """The folder of the newest finished step, or None. It does not wait for a `save`."""
        steps = self._run.steps()
        return self._run.step(steps[-1]) if steps else None

    @interrupt_safe
    def resume(
        self, step: int | None = None, *, skip: str | Iterable[str] = (), **options: Any
    ) -> int:
        """Restore the newest step, or else give a deferred model its first weights.

        Args:
            step: The step to restore instead. Later ones are moved to a folder `set-aside-N`.
            skip: Names in `state` to leave as they are, such as a data loader from other ranks.
            **options: For `materialize`, such as `seed`. Pass the same each time: they give the
                first weights, and the frozen base under adapters.

        Returns:
            The number that the step was saved under, or 0 if there is none.

        Raises:
            CheckpointError: If the step is damaged, does not fit the model or `state`, or was
                saved on another base, or if another job uses the folder.

        Examples:
            >>> with shardinit.Checkpoints("new", shardinit.defer(nn.Linear, 8, 2), {}) as run:
            ...     run.resume(seed=0)
            0
        """
        self.wait()
        ranks, skipped = self._ranks, {skip} if isinstance(skip, str) else set(skip)
        with self._entering(ranks, str(step)) as steps:
            inspect.signature(materialize).bind(None, **options)
            step = None if step is None else _count("step", step)
        steps = ranks.gather(steps)[0][1]
        self._check_skipped(skipped)
        if step is not None and step not in steps:
            raise CheckpointError(
                f"{self._run.path} has no step {step}. It has "
                f"{listed(map(str, reversed(steps))) or 'none'}."
            )
        with torch.inference_mode(False), torch.no_grad(), paused_collector():
            if not steps:
                self._weights.start(options, ranks)
                with ranks.fail_together():
                    for state in self._states.values():
                        state.start()
                return 0
            step = steps[-1] if step is None else step
            self._restore(step, [each for each in steps if each < step], skipped, options)
        with ranks.fail_together():
            if self._number == 0:
                self._run.move_aside_after(step)
        logger.info("Resumed from %s.", self._run.step(step))
        return step

    @interrupt_safe
    def save(self, step: int, *, blocking: bool = False) -> None:
        """Copy the run's state to host memory, and start writing it. It waits for the last save.

        Call it between two optimiser steps, since gradients are not kept.

        Args:
            step: What `resume` will return: the number of steps that are done.
            blocking: Whether to write straight from the shards, with no copy, before returning.

        Raises:
            CheckpointError: If the last step could not be written, some state cannot be stored,
                or the folder has a later step. If it has this step with other values, the write
                fails.
            UninitializedError: If the model is still deferred.

        Examples:
            >>> with shardinit.Checkpoints("saved", nn.Linear(8, 2), {}) as run:
            ...     run.save(100)
            >>> run.latest.name
            'step-00000100'
        """
        self.wait()
        if self._writer is None:
            self._writer = _Writer(self._ranks, self._size)
        writer, ranks = self._writer, self._writer.ranks
        with self._entering(ranks, str(step)) as steps:
            step = _count("step", step)
            if steps and steps[-1] > step:
                raise CheckpointError(
                    f"Cannot save step {step}, since {self._run.path} has step {steps[-1]}. Call "
                    "resume first, and count on from what it returns. To go back, call "
                    "resume(step=n). For a new run, name another folder."
                )
        memory = NoCopies() if blocking else writer.memory
        captured = capture_step(self._weights, self._states, memory, writer.source, ranks)
        write = functools.partial(self._write, step, captured, writer)
        if blocking:
            write()
        else:
            self._pending = writer.thread.submit(_logging_failure, write, step)

    def wait(self) -> None:
        """Return once the last `save` is on the disk, or raise its error, on every rank.

        Examples:
            >>> with shardinit.Checkpoints("awaited", nn.Linear(8, 2), {}) as run:
            ...     run.save(100)
            ...     run.wait()
            ...     (run.latest / "model.safetensors").exists()
            True
        """
        if (pending := self._pending) is not None:
            pending.exception()  # after a Ctrl-C in here, it is still pending
            self._pending = None
            pending.result()

    @contextlib.contextmanager
    def _entering(self, ranks: Ranks, step: str) -> Iterator[list[int]]:
        """Take the folder, and give its steps to the first rank. The ranks fail together."""
        arguments = {"step": step, "folder": self._folder_as_given, "keep": repr(self._keep)}
        with ranks.fail_together() as shared:
            shared.compare(arguments)
            if is_recording():
                raise RecordingError("Checkpoints cannot save or resume inside defer.")
            for stage in self._stages:
                reshard(stage)
            if self._number == 0:
                self._run.lock()
            yield self._run.steps() if self._number == 0 else []
        if shared.differs:
            check_same_arguments(arguments, ranks)

    def _check_skipped(self, skipped: set[str]) -> None:
        names = {name for _, theirs in self._ranks.gather(self._names) for name in theirs}
        with self._ranks.fail_together():
            for name in sorted(skipped - names):
                raise ValueError(
                    f"skip has {name!r}, which is not in state.{did_you_mean(name, names)}"
                )

    def _restore(
        self, step: int, earlier: list[int], skipped: set[str], options: Mapping[str, Any]
    ) -> None:
        ranks, folder = self._ranks, self._run.step(step)
        states = {name: state for name, state in self._states.items() if name not in skipped}
        reading = functools.partial(_naming_the_step_before, step, earlier)
        loads = restore_step(
            folder, self._stages, self._weights, states, options, ranks, reading, skipped
        )
        with ranks.fail_together():
            for name in skipped & self._states.keys():
                self._states[name].start()
            for load in loads:
                load()

    def _write(self, step: int, captured: CapturedStep, writer: "_Writer") -> None:
        ranks = writer.ranks
        unfinished = self._run.path / ranks.gather(self._run.new_unfinished().name)[0][1]
        try:
            captured.write(unfinished, writer.source, ranks)
            with ranks.fail_together():
                if self._number == 0:
                    self._finish(unfinished, step)
        except BaseException as error:
            error.add_note(f"While saving step {step}.")
            raise
        finally:
            if self._number == 0:
                shutil.rmtree(unfinished, ignore_errors=True)

    def _finish(self, unfinished: Path, step: int) -> None:
        if step not in self._run.steps():
            self._run.finish(unfinished, step)
        elif _values_in(unfinished) != _values_in(self._run.step(step)):
            raise CheckpointError(
                f"{self._run.step(step)} is finished, and has other values. Save under the next "
                "number. For a new run, name another folder."
            )
        if self._keep is not None:
            self._run.delete_before(step, self._keep)


def _values_in(step: Path) -> object:
    """Return what two saves of one step must agree on, in any layout. Generators may move on."""
    saved = SavedState(step / STATE_FOLDER, 0, 0, "")
    names = saved.document["entries"].keys() - {_GENERATORS}
    return {name: saved.summary(name) for name in names}, weights_summary(step, saved)


class _Writer:
    """What steps are written with: a thread, its own group, and the memory of the snapshot."""

    def __init__(self, callers: Ranks, size: int) -> None:
        self._group = new_gloo_group(callers.groups[0]) if size > 1 else None
        self.ranks = Ranks(() if self._group is None else (self._group,))
        self.source, self.memory = Snapshots(self.ranks), HostMemory()
        self.thread = ThreadPoolExecutor(1, "shardinit-step")
        # A script may end during a write. By the time of `atexit`, no pool takes the write's jobs.
        threading._register_atexit(self.thread.shutdown)  # type: ignore[attr-defined]  # noqa: SLF001

    def close(self) -> None:
        self.thread.shutdown()
        if self._group is not None and dist.is_initialized():
            dist.destroy_process_group(self._group)


def _count(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be {least} or more, not {number}.")
    return number


def _logging_failure(write: Callable[[], None], step: int) -> None:
    """Log a failure at once, since the call that raises it may be hours away."""
    try:
        write()
    except Exception as error:
        logger.error("Step %d was not saved: %s", step, error)
        raise


@contextlib.contextmanager
def _naming_the_step_before(step: int, earlier: list[int]) -> Iterator[None]:
    try:
        yield
    except WrongBaseError:
        raise
    except CheckpointError as error:
        way_on = (
            f"go on from the step before it: resume(step={earlier[-1]})"
            if earlier
            else "move it away to start anew, as there is no step before it"
        )
        advised = CheckpointError(f"{error}\nIf step {step} is damaged, {way_on}.")
        for note in getattr(error, "__notes__", ()):
            advised.add_note(note)
        raise advised from error
