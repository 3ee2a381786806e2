"""Agreement between the ranks that hold a tensor or a model."""

import contextlib
import functools
import hashlib
import itertools
import pickle
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardinit.dtypes import raw_bytes
from shardinit.ranks.devices import backends_of, rank_device

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_NO_RANK = 2**32  # above every real one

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

    Every method that exchanges values makes a few collectives on each of `shared_groups`.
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
        """Return the largest of every rank's integer `values`, element by element, on the CPU."""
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
        for group in self.shared_groups():
            dist.broadcast_object_list(box, group=group, group_src=0, device=self.device_for(group))
        return box[0]

    def gather(self, value: T) -> list[tuple[int, T]]:
        """Return every rank's small `value` with its global rank, by rank.

        Values travel as pickles. Unlike `all_gather_object`, it pads none to the largest.
        """
        own = self.global_rank()
        if not self.shared_groups():
            return [(own, value)]
        known = {own: _pickled(value)}
        for group in self.shared_groups():
            # Where several ranks know a pickle, the largest of their bytes is still that pickle.
            axis = Ranks((group,), self.device)
            sizes = torch.zeros(dist.get_world_size(), dtype=torch.int64, device="cpu")
            sizes[list(known)] = torch.tensor([len(each) for each in known.values()], device="cpu")
            sizes = axis.max(sizes)
            senders = sizes.nonzero().flatten().tolist()
            lengths = sizes[senders].tolist()
            parts = [
                known[rank] if rank in known else torch.zeros(n, dtype=torch.uint8, device="cpu")
                for rank, n in zip(senders, lengths, strict=True)
            ]
            known = dict(zip(senders, axis.max(torch.cat(parts)).split(lengths), strict=True))
        return [(rank, value if rank == own else _unpickled(known[rank])) for rank in known]

    def merge(self, mine: Mapping[K, T]) -> dict[K, tuple[int, T]]:
        """Return each key of any rank, with the lowest rank that has it and that rank's value.

        An entry travels once, however many ranks have its key. Keys are told apart by `repr`.
        """
        own = self.global_rank()
        if not self.shared_groups():
            return {key: (own, value) for key, value in mine.items()}
        ids = [identify(key) for key in mine]
        places = {each: place for place, each in enumerate(self._union(ids))}
        if not places:
            return {}
        negated = torch.full((len(places),), -_NO_RANK, dtype=torch.int64, device="cpu")
        held = [places[each] for each in ids]
        negated[held] = -own
        is_first = (self.max(negated)[held] == -own).tolist()
        everyone = self.gather(dict(itertools.compress(mine.items(), is_first)))
        return {key: (rank, value) for rank, theirs in everyone for key, value in theirs.items()}

    def deliver(self, parcels: Mapping[int, T]) -> list[T]:
        """Send each parcel to the global rank that is its key, and return those sent to this one.

        It is an all-to-all, so call it on ranks from `through_host`. Parcels travel as pickles.
        """
        # A parcel goes back along the way by which a value of its receiver would come here.
        if not self.shared_groups():
            return list(parcels.values())
        known = torch.arange(dist.get_world_size(), device="cpu") == self.global_rank()
        hops = []
        for group in self.shared_groups():
            told = Ranks((group,)).max(known * (group.rank() + 1))
            hops.append((group, torch.where(known, group.rank(), told - 1).tolist()))
            known = told > 0
        held = list(parcels.items())
        for group, member_for in reversed(hops):
            outgoing: list[list[tuple[int, T]]] = [[] for _ in range(group.size())]
            for receiver, parcel in held:
                outgoing[member_for[receiver]].append((receiver, parcel))
            held = [pair for pairs in _all_to_all(outgoing, group) for pair in pairs]
        return [parcel for _, parcel in held]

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
        self, mine: Mapping[K, T], *, same_keys: bool = True
    ) -> dict[K, dict[T | None, int]]:
        """Return each key on whose value the ranks differ: two values, each with its first rank.

        With `same_keys`, a rank that lacks a key has None.
        """
        firsts = self.merge(mine)
        others = self.merge(
            {
                key: mine.get(key)
                for key, (_, first) in firsts.items()
                if (same_keys or key in mine) and mine.get(key) != first
            }
        )
        pairs = {key: [first, others[key]] for key, first in firsts.items() if key in others}
        return {
            key: {value: rank for rank, value in sorted(pair, key=lambda each: each[0])}
            for key, pair in pairs.items()
        }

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
            if not self.shared_groups():
                raise
            self._raise_first(error, shared)
        else:
            if self.shared_groups():
                self._raise_first(None, shared)

    @staticmethod
    def global_rank() -> int:
        """Return this process's rank in the default group, or 0 if there is none."""
        return dist.get_rank() if dist.is_initialized() else 0

    def shared_groups(self) -> list[ProcessGroup]:
        """Return the groups on which collectives are made: those of several ranks.

        A whole job on one GPU makes them too, so that a trial on it goes through NCCL.
        """
        return [
            group
            for group in self.groups
            if group.size() > 1 or (dist.get_world_size() == 1 and "cpu" not in backends_of(group))
        ]

    def _raise_first(self, error: BaseException | None, shared: Shared) -> None:
        claim = 0  # the highest wins, and only that rank sends its error
        if error is not None:
            claim = _NO_RANK * (1 if isinstance(error, Exception) else 2) - self.global_rank()
        numbers = [claim, shared.is_set, shared.identity, -shared.identity]
        reduced = self.max(torch.tensor(numbers, dtype=torch.int64, device="cpu"))
        winner, is_set, highest, negated_lowest = reduced.tolist()
        shared.is_set, shared.differs = bool(is_set), highest != -negated_lowest
        if not winner:
            return
        mine: BaseException | None = None
        try:
            if error is not None and claim == winner:
                mine = RuntimeError(type(error).__name__)
                mine = _portable(error)
        finally:  # whatever the error's own class raises, the other ranks must not wait
            everyone = self.gather(mine)
        rank, first = next((rank, theirs) for rank, theirs in everyone if theirs is not None)
        if error is not None and (type(error), str(error)) == (type(first), str(first)):
            raise error
        first.add_note(f"Raised on rank {rank}.")
        raise first from error

    def _union(self, ids: Collection[int]) -> list[int]:
        """Return the ids that any rank has, in one order on all ranks.

        They meet in a hash table, whose slots keep the largest. Those that lose try again.
        """
        if self.all_equal(found := sorted(ids)):
            return found
        waiting = torch.tensor(found, dtype=torch.int64, device="cpu")
        found = []
        while most := int(self.max(torch.tensor([len(waiting)], device="cpu"))):
            size = 8 * (most + len(found)) + 1
            table = torch.full((size,), -1, dtype=torch.int64, device="cpu")
            table = self.max(table.scatter_reduce_(0, waiting % size, waiting, "amax"))
            found += table[table >= 0].tolist()
            waiting = waiting[table[waiting % size] != waiting]
        return found

    def _through(
        self, values: Tensor, collective: Callable[[Tensor, ProcessGroup], object]
    ) -> Tensor:
        result = values.clone(memory_format=torch.contiguous_format)
        for group in self.shared_groups():
            result = result.to(self.device_for(group))
            collective(result, group)
        return result.to("cpu")


def identify(*parts: object) -> int:
    """Return a non-negative int64 that stands for `parts` on every rank. It is never stored."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def _pickled(value: object) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def _unpickled(data: Tensor) -> Any:
    return pickle.loads(raw_bytes(data))


def _all_to_all(outgoing: list[T], group: ProcessGroup) -> list[T]:
    """Send one value to each rank of `group`, and return one from each."""
    if dist.get_backend(group) == "fake":
        return [outgoing[group.rank()]]  # it would hand back unwritten memory to unpickle
    parts = [_pickled(value) for value in outgoing]
    sizes = torch.tensor([len(part) for part in parts], device="cpu")
    dist.all_to_all_single(theirs := torch.empty_like(sizes), sizes, group=group)
    received = torch.empty(int(theirs.sum()), dtype=torch.uint8, device="cpu")
    dist.all_to_all_single(received, torch.cat(parts), theirs.tolist(), sizes.tolist(), group=group)
    return [_unpickled(part) for part in received.split(theirs.tolist())]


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
