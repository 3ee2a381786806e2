"""Agreement between the ranks that hold a tensor or a model."""

import contextlib
import hashlib
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardinit._torch import may_have_context

T = TypeVar("T")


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
        """Where `group` takes its tensors: the CPU if it can."""
        types = list(backends_of(group))
        if "cpu" in types:
            return torch.device("cpu")
        if self.device is not None and self.device.type in types:
            return rank_device(self.device, group)
        return rank_device(types[0], group)

    def sum(self, values: Tensor) -> Tensor:
        """The sum of every rank's int64 `values`, on the CPU.

        The groups must be the axes of one mesh: those of several would count a rank again.
        """
        return self._through(values, lambda part, group: dist.all_reduce(part, group=group))

    def max(self, values: Tensor) -> Tensor:
        """The largest of every rank's int64 `values`, element by element, on the CPU."""
        return self._through(
            values, lambda part, group: dist.all_reduce(part, dist.ReduceOp.MAX, group)
        )

    def first(self, values: Tensor) -> Tensor:
        """The first rank's int64 `values`, on the CPU."""
        return self._through(
            values, lambda part, group: dist.broadcast(part, group=group, group_src=0)
        )

    def first_object(self, value: T) -> T:
        """The first rank's `value`. It travels as a pickle."""
        box = [value]
        for group in self._shared_groups():
            dist.broadcast_object_list(box, group=group, group_src=0, device=self.device_for(group))
        return box[0]

    def gather(self, value: T) -> list[tuple[int, T]]:
        """Every rank's `value` with its global rank, sorted by rank. Values travel as pickles."""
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
        """Whether `repr(value)` is the same on every rank. One small all-reduce on each group."""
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
        """This process's rank in the default group, or 0 if there is none."""
        return dist.get_rank() if dist.is_initialized() else 0

    def _raise_first(self, error: BaseException | None, shared: Shared) -> None:
        numbers = [error is not None, shared.is_set, shared.identity, -shared.identity]
        reduced = self.max(torch.tensor(numbers, dtype=torch.int64, device="cpu"))
        has_failed, is_set, highest, negated_lowest = reduced.tolist()
        shared.is_set, shared.differs = bool(is_set), highest != -negated_lowest
        if not has_failed:
            return
        mine = None if error is None else _portable(error)
        failures = [(rank, theirs) for rank, theirs in self.gather(mine) if theirs is not None]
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


def rank_device(
    device: torch.device | str | int, group: ProcessGroup | None = None
) -> torch.device:
    """This rank's device of the type of `device`. No collectives.

    It is the first that is known of: the index in `device`, the device that `group` or the default
    group is bound to, the one that the process has chosen, and the local rank. A rank that has not
    chosen gets it as its current device, since FSDP2 and a bare "cuda" use that one.
    """
    device = torch.device(device)
    module: Any = getattr(torch, device.type, None)
    if device.type == "cpu" or not hasattr(module, "is_initialized"):  # no choice, as with MPS
        return device
    if not dist.is_initialized() and "LOCAL_RANK" not in os.environ:
        index = module.current_device() if device.index is None else device.index
        return torch.device(device.type, index)
    bound = _bound_device(device.type, group)
    current = module.current_device() if module.is_initialized() else None
    # Device 0 is also what a process has by default.
    has_chosen = bool(current) or (
        current == 0 and bound is None and may_have_context(torch.device(device.type, 0))
    )
    if device.index is None:
        local_rank = int(os.environ.get("LOCAL_RANK", Ranks.global_rank()))
        index = current if has_chosen else local_rank % max(module.device_count(), 1)
        device = bound or torch.device(device.type, index)
    if not has_chosen:
        module.set_device(bound or device)
    return device


def identify(*parts: object) -> int:
    """A non-negative int64 that stands for `parts` on every rank. It is never stored."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def backends_of(group: ProcessGroup | None) -> dict[str, str]:
    """The backend of each device type."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device_type: backend for device_type, _, backend in pairs}


def _bound_device(device_type: str, group: ProcessGroup | None) -> torch.device | None:
    """The `device_id` that `group`, or else the default group, was made with."""
    for candidate in (group, dist.group.WORLD):
        bound: torch.device | None = getattr(candidate, "bound_device_id", None)
        if bound is not None and bound.type == device_type:
            return bound
    return None


def _current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if device.index is None:
        return contextlib.nullcontext()
    guard: contextlib.AbstractContextManager[object] = torch.get_device_module(device).device(
        device
    )
    return guard


def _portable(error: BaseException) -> BaseException:
    """A copy of `error` that pickles, with its message and the nearest type that can carry it."""
    with contextlib.suppress(Exception):
        copy: BaseException = pickle.loads(pickle.dumps(error))
        if str(copy) == str(error):
            return copy
    for kind in type(error).__mro__:
        with contextlib.suppress(Exception):
            copy = pickle.loads(pickle.dumps(kind(str(error))))
            if isinstance(copy, BaseException) and str(copy) == str(error):
                return copy
    return RuntimeError(type(error).__name__)
