"""The protocol between a step and each thing that it keeps, and the kind that fits any object."""

import abc
import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from shardinit._torch import leaves
from shardinit.errors import CheckpointError
from shardinit.layout import has_no_values, is_distributed
from shardinit.training.encoding import Place, SavedTensor


class Sharing(enum.Enum):
    """How an entry is stored if the ranks that have it are equal in it, and if they differ."""

    ONCE_OR_BY_RANK = enum.auto()
    ONCE_AND_BY_RANK = enum.auto()  # other layouts get the first rank's
    NEVER_OR_BY_RANK = enum.auto()  # for what is among the weights too
    ALWAYS_BY_RANK = enum.auto()


class Entry(NamedTuple):
    """Plain data. A sharded tensor in it is stored once, in its global shape."""

    value: object
    sharing: Sharing = Sharing.ONCE_OR_BY_RANK


def in_new_memory(saved: SavedTensor, like: object = None) -> Tensor:
    """Return a plain tensor for `saved`, on the type of device that it was on if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = saved.device if accelerator and accelerator.type == saved.device else "cpu"
    return torch.empty(saved.values.shape, dtype=saved.values.dtype, device=device)


class SavedEntries(abc.ABC):
    """The entries that a step has of one `State`, as this rank sees them."""

    name: str

    @abc.abstractmethod
    def paths(self) -> Collection[str]:
        """Return the paths of the entries, also of those that were saved by other ranks."""

    @abc.abstractmethod
    def can_read(self, path: str) -> bool:
        """Return whether there is such an entry, and it fits the present ranks."""

    @abc.abstractmethod
    def peek(self, path: str) -> Any:
        """Return an entry with a `SavedTensor` for each tensor, or raise with a way on."""

    @abc.abstractmethod
    def tensors(self, path: str) -> list[SavedTensor]:
        """Return the tensors in an entry."""

    @abc.abstractmethod
    def read(self, path: str, place: Place = in_new_memory, like: object = None) -> Any:
        """Return an entry with the tensors that `place` gives, plain or sharded.

        They get their values later, all in one fill.
        """

    def refusal(self, problem: str, fix: str) -> CheckpointError:
        """Return the error for entries that do not fit."""
        return CheckpointError(
            f"Cannot resume {self.name!r}: {problem}. {fix}, or go on without its saved state: "
            f"resume(skip=[{self.name!r}])."
        )


class State(abc.ABC):
    """One thing that a run keeps. No method may make a collective.

    Attributes:
        depends_on_layout: Whether entries by rank need the same shards of the model on each rank.
            Otherwise they only need as many ranks.
    """

    depends_on_layout: ClassVar[bool] = False

    @abc.abstractmethod
    def entries(self) -> Mapping[str, Entry]:
        """Return this rank's entries by path. Their tensors are copied by the caller."""

    @abc.abstractmethod
    def check(self, saved: SavedEntries) -> None:
        """Raise if `saved` does not fit. Nothing has changed yet, and the model may be deferred."""

    @abc.abstractmethod
    def restore(self, saved: SavedEntries) -> Callable[[], object]:
        """Read the entries, and return what to call once their tensors are filled."""

    def start(self) -> None:  # noqa: B027
        """Prepare to go on without saved entries. The model has just got its values."""


STATE_KINDS: list[Callable[[object, Sequence[nn.Module]], State | None]] = []
"""Each gets a value of `state` and the model's stages, and answers for one library's objects."""


class ObjectState(State):
    """Anything with `state_dict` and `load_state_dict`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def entries(self) -> Mapping[str, Entry]:
        return {"state_dict": Entry(self._value.state_dict())}

    def check(self, saved: SavedEntries) -> None:
        saved.peek("state_dict")
        is_module = isinstance(self._value, nn.Module)
        if is_module and any(map(has_no_values, leaves(self._value.state_dict(), Tensor))):
            raise CheckpointError(
                f"{saved.name!r} has no values yet. Call shardinit.materialize on it before resume."
            )

    def restore(self, saved: SavedEntries) -> Callable[[], object]:
        found = saved.tensors("state_dict")
        # Only the object knows how it is sharded now. Asking a data loader would start its workers.
        may_be_sharded = any(
            each.split_dims is not None or each.values.dtype.is_floating_point for each in found
        )
        like = self._value.state_dict() if may_be_sharded else None
        state = saved.read("state_dict", _sharded_as_now, like)

        def load() -> None:
            self._value.load_state_dict(state)
            # A data loader only now makes its iterator, and draws a seed for that. The generators
            # are restored after this, so the draw does not shift them.
            self._value.state_dict()

        return load


def _sharded_as_now(saved: SavedTensor, like: object) -> Tensor:
    if not (isinstance(like, Tensor) and is_distributed(like)):
        return in_new_memory(saved)
    return like


class NestedState(State):
    """Several `State`s as one. The paths of each start with its key and a slash."""

    depends_on_layout = True

    def __init__(self, states: Mapping[str, State]) -> None:
        self._states = states

    def entries(self) -> Mapping[str, Entry]:
        return {"parts": Entry(list(self._states))} | {
            f"{key}/{path}": entry
            for key, state in self._states.items()
            for path, entry in state.entries().items()
        }

    def check(self, saved: SavedEntries) -> None:
        if (was := saved.peek("parts")) != (now := list(self._states)):
            problem = f"it had the parts {was}, and now has {now}"
            raise saved.refusal(problem, "Build it as the saved run did")
        for key, state in self._states.items():
            state.check(_Nested(saved, key))

    def restore(self, saved: SavedEntries) -> Callable[[], object]:
        loads = [state.restore(_Nested(saved, key)) for key, state in self._states.items()]
        return lambda: [load() for load in loads]

    def start(self) -> None:
        for state in self._states.values():
            state.start()


class _Nested(SavedEntries):
    def __init__(self, whole: SavedEntries, key: str) -> None:
        self.name, self._whole, self._prefix = whole.name, whole, f"{key}/"

    def paths(self) -> Collection[str]:
        prefix = self._prefix
        return {path[len(prefix) :] for path in self._whole.paths() if path.startswith(prefix)}

    def can_read(self, path: str) -> bool:
        return self._whole.can_read(self._prefix + path)

    def peek(self, path: str) -> Any:
        return self._whole.peek(self._prefix + path)

    def tensors(self, path: str) -> list[SavedTensor]:
        return self._whole.tensors(self._prefix + path)

    def read(self, path: str, place: Place = in_new_memory, like: object = None) -> Any:
        return self._whole.read(self._prefix + path, place, like)
