"""Write one step into a folder, and restore one. `Checkpoints` decides where and when."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardinit.collector import paused_collector
from shardinit.materializing import reshard
from shardinit.ranks import Ranks
from shardinit.saving import saving_ranks, stages_of
from shardinit.training.model_state import ModelState
from shardinit.training.snapshots import HostMemory, NoCopies, Snapshots
from shardinit.training.state_folders import Model, has_state, place_among
from shardinit.training.state_reading import SavedState
from shardinit.training.state_writing import Capture, capture, layout_digest, state_files
from shardinit.training.states import State
from shardinit.training.weights import STATE_FOLDER, CapturedWeights, Weights


@dataclass(frozen=True)
class CapturedStep:
    """This rank's part of a step, ready to be written."""

    weights: CapturedWeights
    entries: Capture
    layout: str

    def write(self, folder: Path, source: Snapshots, ranks: Ranks) -> None:
        """Write all the files in one commit. Collective."""
        with torch.inference_mode(False), torch.no_grad():
            document = self.weights.document(ranks)
            files = state_files(
                self.entries, self.layout, source, ranks, subfolder=STATE_FOLDER, weights=document
            )
            pieces = {**self.weights.catalog.pieces, **files.pieces}
            source.write([*self.weights.folders, *files.folders], folder, pieces)


def model_states(stages: Sequence[nn.Module], ranks: Ranks) -> dict[str, State]:
    """Return the states that every step has, under their stored names."""
    return {"_model": ModelState(stages, is_alone=place_among(ranks)[1] == 1)}


def capture_step(
    weights: Weights,
    states: Mapping[str, State],
    memory: HostMemory,
    source: Snapshots,
    ranks: Ranks,
) -> CapturedStep:
    """Copy the weights and the entries of `states` to `memory`. Collective."""
    with torch.inference_mode(False), torch.no_grad(), paused_collector():
        try:
            captured = weights.capture(memory, source, ranks)
            with ranks.fail_together():
                entries = capture(states, memory)
        finally:
            memory.finish()
    return CapturedStep(captured, entries, weights.layout)


def restore_step(
    folder: Path,
    stages: Sequence[nn.Module],
    weights: Weights,
    states: Mapping[str, State],
    options: Mapping[str, Any],
    ranks: Ranks,
    reading: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    skipped: Collection[str] = (),
) -> Sequence[Callable[[], object]]:
    """Fill the model and the tensors of `states`, and return the calls that finish those.

    Collective. `options` are those of `materialize`. `reading` is entered wherever an error may
    mean that the files are damaged. `skipped` has the names that the user goes on without.
    """
    with reading(), ranks.fail_together():
        layout, verify = layout_digest(stages), options.get("verify", True)
        saved = SavedState(folder / STATE_FOLDER, *place_among(ranks), layout, verify=verify)
        opened, of_parts = weights.open(folder, saved)
    weights.check(folder, saved.document["weights"], ranks)
    saved.check(states, ranks)
    finish_parts = weights.parts.check(of_parts, skipped, ranks)
    with reading():
        weights.restore(opened, of_parts, saved.document["weights"], options, ranks)
        loads = saved.read(states, ranks)
    finish_parts()
    return loads


def is_step(folder: Path) -> bool:
    """Return whether `folder` is a step."""
    return has_state(folder / STATE_FOLDER)


def save_model_step(folder: Path, model: Model) -> None:
    """Write a step that has only the model. Every rank calls it, and waits for it."""
    stages, ranks = _resharded(model), saving_ranks(None)
    states, source = model_states(stages, ranks), Snapshots(ranks)
    capture_step(Weights(stages), states, NoCopies(), source, ranks).write(folder, source, ranks)


def load_model_step(folder: Path, model: Model) -> None:
    """Restore only the model from a step. Every rank calls it, once `model` has values."""
    stages, ranks = _resharded(model), saving_ranks(None)
    with torch.inference_mode(False), torch.no_grad():
        states = model_states(stages, ranks)
        loads = restore_step(folder, stages, Weights(stages), states, {}, ranks)
        with ranks.fail_together():
            for load in loads:
                load()


def _resharded(model: Model) -> list[nn.Module]:
    stages = stages_of(model)
    for stage in stages:
        reshard(stage)
    return stages
