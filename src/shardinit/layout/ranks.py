"""Agreement between the ranks that hold a tensor or a model."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """The ranks that this one reaches through `groups`, one for each mesh axis.

    Every method is collective, and makes one collective on each group of several ranks.
    With no groups, this rank is alone.
    """

    groups: tuple[ProcessGroup, ...] = ()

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

    def gather(self, value: T) -> list[tuple[int, T]]:
        """Every rank's `value` with its global rank, sorted by rank. Values travel as pickles."""
        known = {self.global_rank(): value}
        for group in self._shared_groups():
            if dist.get_backend(group) == "fake":
                continue  # It would hand back unwritten memory to unpickle.
            parts: list[Any] = [None] * group.size()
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
        """Each key on whose value the ranks differ, with the first rank that has each value.

        With `same_keys`, a rank that lacks a key has None. Where all agree, it costs `all_equal`.
        """
        if not self.groups or self.all_equal(sorted(mine.items())):
            return {}
        everyone = self.gather(mine)
        holders: dict[str, dict[T | None, int]] = {}
        for key in dict.fromkeys(key for _, theirs in everyone for key in theirs):
            for rank, theirs in everyone:
                if same_keys or key in theirs:
                    holders.setdefault(key, {}).setdefault(theirs.get(key), rank)
        return {key: values for key, values in holders.items() if len(values) > 1}

    @contextlib.contextmanager
    def fail_together(self) -> Iterator[None]:
        """If the block raises on any rank, raise the lowest such rank's error on all of them.

        The block must make no collective that a failing rank could miss.
        """
        try:
            yield
        except Exception as error:
            if not self._shared_groups():
                raise
            self._raise_first(error)
        else:
            if self._shared_groups():
                self._raise_first(None)

    @staticmethod
    def global_rank() -> int:
        """This process's rank in the default group, or 0 if there is none."""
        return dist.get_rank() if dist.is_initialized() else 0

    def _raise_first(self, error: Exception | None) -> None:
        if not self.max(torch.tensor([error is not None], dtype=torch.int64, device="cpu")):
            return
        mine = None if error is None else _portable(error)
        rank, first = next(item for item in self.gather(mine) if item[1] is not None)
        assert first is not None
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
            result = result.to(_device_type(group))
            collective(result, group)
        return result.to("cpu")


def identify(*parts: object) -> int:
    """A non-negative int64 that stands for `parts` on every rank. It is never stored."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def backends_of(group: ProcessGroup | None) -> dict[str, str]:
    """The backend of each device type."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device_type: backend for device_type, _, backend in pairs}


def _device_type(group: ProcessGroup) -> str:
    """Where a group takes its tensors: the CPU if it can."""
    types = list(backends_of(group))
    return "cpu" if "cpu" in types else types[0]


def _portable(error: Exception) -> Exception:
    """A copy of `error` that pickles, with its message and the nearest type that can carry it."""
    with contextlib.suppress(Exception):
        copy: Exception = pickle.loads(pickle.dumps(error))
        if str(copy) == str(error):
            return copy
    for kind in type(error).__mro__:
        with contextlib.suppress(Exception):
            copy = pickle.loads(pickle.dumps(kind(str(error))))
            if isinstance(copy, Exception) and str(copy) == str(error):
                return copy
    return RuntimeError(type(error).__name__)
