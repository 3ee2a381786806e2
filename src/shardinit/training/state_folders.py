"""Choose each object's kind of `State`, and save or load a state folder that stands alone."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim.lr_scheduler import LRScheduler

from shardinit.ranks import Ranks
from shardinit.saving import members_of, saving_ranks, stages_of
from shardinit.training.optimizers import OptimizerState, optimizer_state
from shardinit.training.snapshots import NoCopies, Snapshots
from shardinit.training.state_reading import SavedState
from shardinit.training.state_writing import FORMAT_FILE, capture, layout_digest, state_files
from shardinit.training.states import STATE_KINDS, ObjectState, State

Model = nn.Module | Sequence[nn.Module]


def states_of(state: Mapping[str, object], stages: Sequence[nn.Module]) -> dict[str, State]:
    """Return a `State` for each of the user's objects."""
    if not isinstance(state, Mapping):
        raise TypeError(
            'state must map names to objects, as {"optimizer": optimizer} does, '
            f"not be a {type(state).__name__}."
        )
    states = {}
    for name, value in state.items():
        if not isinstance(name, str) or not name or name.startswith("_") or "/" in name:
            raise ValueError(
                f"A name in state must be a string with no slash and no leading underscore, such "
                f"as 'optimizer', not {name!r}."
            )
        if not all(callable(getattr(value, m, None)) for m in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"state[{name!r}] is a {type(value).__name__}, which has no state_dict and "
                "load_state_dict. Wrap it in an object that has both. For a DataLoader, use "
                "torchdata's StatefulDataLoader."
            )
        kinds = (make(value, stages) for make in (*STATE_KINDS, optimizer_state))
        states[name] = next(filter(None, kinds), None) or ObjectState(value)
    scheduled = [value.optimizer for value in state.values() if isinstance(value, LRScheduler)]
    for name, made in states.items():
        if isinstance(made, OptimizerState):
            made.is_scheduled = state[name] in scheduled
    return states


def place_among(ranks: Ranks) -> tuple[int, int]:
    """Return this rank's number in the order of global ranks, and how many there are."""
    members = members_of(ranks)
    return members.index(ranks.global_rank()), len(members)


def has_state(folder: Path) -> bool:
    """Return whether `folder` is a state folder."""
    return (folder / FORMAT_FILE).is_file()


def save_state(
    folder: Path,
    model: Model,
    state: Mapping[str, object],
    *,
    process_group: ProcessGroup | None = None,
) -> None:
    """Write `state`, and no weights, as a state folder. Every rank calls it, and waits for it."""
    ranks = saving_ranks(process_group)
    with torch.inference_mode(False), torch.no_grad():
        with ranks.fail_together():
            stages = stages_of(model)
            captured, layout = capture(states_of(state, stages), NoCopies()), layout_digest(stages)
        files = state_files(captured, layout, source := Snapshots(ranks), ranks)
        source.write(files.folders, folder, files.pieces)


def load_state(
    folder: Path,
    model: Model,
    state: Mapping[str, object],
    *,
    process_group: ProcessGroup | None = None,
) -> None:
    """Restore `state` from a state folder. Every rank calls it, once `model` has values."""
    ranks = saving_ranks(process_group)
    with torch.inference_mode(False), torch.no_grad():
        with ranks.fail_together():
            stages = stages_of(model)
            states = states_of(state, stages)
            saved = SavedState(folder, *place_among(ranks), layout_digest(stages))
        saved.check(states, ranks)
        loads = saved.read(states, ranks)
        with ranks.fail_together():
            for load in loads:
                load()
