"""Agreement between the ranks that hold a tensor or a model."""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardinit.ranks.devices import backends_of, rank_device

T = TypeVar("T")

# From a local class, an attribute such as a lock, or a constructor that wants other arguments.
_DOES_NOT_PICKLE = (pickle.PickleError, AttributeError, RuntimeError, TypeError, ValueError)


@dataclass
class Shared:
    """What the ranks learn of each other in `fail_together`, with no further collective.

    Attributes:
        is_set: Set in the block on any rank, it is set on all ranks after it.
        differs: After the block, whether the ranks gave different values to `compare`.
    """

    is_set: bool = False
    differs: bool = False
    identity: int = 0

    def compare(self, value: object) -> None:
        """Have `repr(value)` compared between the ranks when the block ends."""
        self.identity = identify(value)


@dataclass(frozen=True)
class Ranks:
    """The ranks that this one reaches through `groups`, one for each mesh axis.

    Every method that exchanges values makes one collective on each group of several ranks.
    With no groups, this rank is alone.
    """

    groups: tuple[ProcessGroup, ...] = ()
    device: torch.device | None = None  # the caller's choice, for groups that take no CPU tensors

    def on(self, device: torch.device | str | int | None) -> Self:
        """Return the same ranks, which use `device` where a group needs one of its type.

        It never raises, so that the caller can check its user's `device` in `fail_together`.
        """
        try:
            return self if device is None else replace(self, device=torch.device(device))
        except (RuntimeError, TypeError):  # not a device
            return self

    def device_for(self, group: ProcessGroup) -> torch.device:
        """Return the device on which `group` takes its tensors: the CPU if it can."""
        types = list(backends_of(group))
        if "cpu" in types:
            return torch.device("cpu")
        if self.device is not None and self.device.type in types:
            return rank_device(self.device, group)
        return rank_device(types[0], group)

    @property
    def is_fake(self) -> bool:
        """Whether the other ranks are only pretended, so that collectives exchange nothing."""
        groups = self.groups or ([None] if dist.is_initialized() else [])
        return any(dist.get_backend(group) == "fake" for group in groups)

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum of every rank's int64 `values`, on the CPU.

        The groups must be the axes of one mesh: those of several would count a rank again.
        """
        return self._through(values, lambda part, group: dist.all_reduce(part, group=group))

    def max(self, values: Tensor) -> Tensor:
        """Return the largest of every rank's int64 `values`, element by element, on the CPU."""
        return self._through(
            values, lambda part, group: dist.all_reduce(part, dist.ReduceOp.MAX, group)
        )

    def first(self, values: Tensor) -> Tensor:
        """Return the first rank's int64 `values`, on the CPU."""
        return self._through(
            values, lambda part, group: dist.broadcast(part, group=group, group_src=0)
        )

    def first_object(self, value: T) -> T:
        """Return the first rank's `value`. It travels as a pickle."""
        box = [value]
        for group in self._shared_groups():
            dist.broadcast_object_list(box, group=group, group_src=0, device=self.device_for(group))
        return box[0]

    def gather(self, value: T) -> list[tuple[int, T]]:
        """Return every rank's `value` with its global rank, by rank. Values travel as pickles."""
        known = {self.global_rank(): value}
        for group in self._shared_groups():
            if dist.get_backend(group) == "fake":
                continue  # It would hand back unwritten memory to unpickle.
            parts: list[Any] = [None] * group.size()
            with _current(self.device_for(group)):  # torch stages the pickles on that one
                dist.all_gather_object(parts, known, group=group)
            for part in parts:
                known = part | known
        return sorted(known.items(), key=lambda item: item[0])

    def all_equal(self, value: object) -> bool:
        """Return whether `repr(value)` is the same on every rank, by one small all-reduce."""
        mine = identify(value)
        highest, negated_lowest = self.max(torch.tensor([mine, -mine], device="cpu")).tolist()
        return bool(highest == -negated_lowest)

    def disagreements(
        self, mine: Mapping[str, T], *, same_keys: bool = True
    ) -> dict[str, dict[T | None, int]]:
        """Return `differences`, at the cost of `all_equal` where there are none."""
        if not self.groups or self.all_equal(sorted(mine.items())):
            return {}
        return self.differences(mine, same_keys=same_keys)

    def differences(
        self, mine: Mapping[str, T], *, same_keys: bool = True
    ) -> dict[str, dict[T | None, int]]:
        """Return each key on whose value the ranks differ, with the first rank of each value.

        With `same_keys`, a rank that lacks a key has None. It gathers every rank's `mine`.
        """
        everyone = self.gather(mine)
        holders: dict[str, dict[T | None, int]] = {}
        for key in dict.fromkeys(key for _, theirs in everyone for key in theirs):
            for rank, theirs in everyone:
                if same_keys or key in theirs:
                    holders.setdefault(key, {}).setdefault(theirs.get(key), rank)
        return {key: values for key, values in holders.items() if len(values) > 1}

    @contextlib.contextmanager
    def fail_together(self) -> Iterator[Shared]:
        """If the block raises on any rank, raise the lowest such rank's error on all of them.

        Ctrl-C counts, and comes before any error. The block must make no collective that a failing
        rank could miss.
        """
        shared = Shared()
        try:
            yield shared
        except (Exception, KeyboardInterrupt) as error:
            if not self._shared_groups():
                raise
            self._raise_first(error, shared)
        else:
            if self._shared_groups():
                self._raise_first(None, shared)

    @staticmethod
    def global_rank() -> int:
        """Return this process's rank in the default group, or 0 if there is none."""
        return dist.get_rank() if dist.is_initialized() else 0

    def _raise_first(self, error: BaseException | None, shared: Shared) -> None:
        numbers = [error is not None, shared.is_set, shared.identity, -shared.identity]
        reduced = self.max(torch.tensor(numbers, dtype=torch.int64, device="cpu"))
        has_failed, is_set, highest, negated_lowest = reduced.tolist()
        shared.is_set, shared.differs = bool(is_set), highest != -negated_lowest
        if not has_failed:
            return
        mine: BaseException | None = None if error is None else RuntimeError(type(error).__name__)
        try:
            mine = None if error is None else _portable(error)
        finally:  # whatever the error's own class raises, the other ranks must not wait
            everyone = self.gather(mine)
        failures = [(rank, theirs) for rank, theirs in everyone if theirs is not None]
        rank, first = min(failures, key=lambda item: isinstance(item[1], Exception))
        if error is not None and (type(error), str(error)) == (type(first), str(first)):
            raise error
        first.add_note(f"Raised on rank {rank}.")
        raise first from error

    def _shared_groups(self) -> list[ProcessGroup]:
        return [group for group in self.groups if group.size() > 1]

    def _through(
        self, values: Tensor, collective: Callable[[Tensor, ProcessGroup], object]
    ) -> Tensor:
        result = values.clone(memory_format=torch.contiguous_format)
        for group in self._shared_groups():
            result = result.to(self.device_for(group))
            collective(result, group)
        return result.to("cpu")


def identify(*parts: object) -> int:
    """Return a non-negative int64 that stands for `parts` on every rank. It is never stored."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def _current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if device.index is None:
        return contextlib.nullcontext()
    guard: contextlib.AbstractContextManager[object] = torch.get_device_module(device).device(
        device
    )
    return guard


def _portable(error: BaseException) -> BaseException:
    """Return a copy of `error` that pickles, with the nearest type that can carry its message."""
    message = str(error)
    kinds = (kind for kind in type(error).__mro__ if issubclass(kind, BaseException))
    makers: list[Callable[[], BaseException]] = [functools.partial(k, message) for k in kinds]
    for make in [lambda: error, *makers]:
        try:
            copy: BaseException = pickle.loads(pickle.dumps(make()))
        except _DOES_NOT_PICKLE:
            continue
        if str(copy) == message:
            return copy
    return RuntimeError(message)
