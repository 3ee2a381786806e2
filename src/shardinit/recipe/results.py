"""What a replay has computed and a later one can use, so that a costly step runs once."""

import contextlib
from collections import OrderedDict
from collections.abc import Container
from weakref import WeakKeyDictionary

from torch import Tensor

from shardinit.kernels import release_freed_memory
from shardinit.layout import StridedRegion
from shardinit.recipe.reductions import is_streamed
from shardinit.recipe.schedule import result_bytes
from shardinit.recipe.steps import Call, Write
from shardinit.recipe.tables import SMALL

_FEW_BYTES = 64
_RECENT_BYTES = 8 * 2**20

# By seed. They live as long as their recipes, so `item()` inside `defer` also serves the replay.
_STATISTICS: WeakKeyDictionary[Call, dict[int | None, list[Tensor]]] = WeakKeyDictionary()


def is_statistic(call: Call) -> bool:
    """Return whether the results of `call` are small enough to keep as long as its recipe."""
    return result_bytes(call) <= _FEW_BYTES or is_streamed(call)


class Results:
    """The results of calls on full tensors, for one seed.

    Statistics, such as norms, are kept for good. With `keeps_large`, the others that a window has
    read stay for the tensor's next window, until another call needs the room.
    """

    def __init__(self, seed: int | None, *, keeps_large: bool = False) -> None:
        self._seed, self._keeps_large = seed, keeps_large
        self._large: dict[Call, list[Tensor]] = {}

    def find(self, call: Call) -> list[Tensor] | None:
        return self._large.get(call) or _STATISTICS.get(call, {}).get(self._seed_of(call))

    def keep(self, call: Call, results: list[Tensor], *, is_final: bool) -> None:
        """Offer the results of `call`. `is_final` says that a window reads them directly."""
        # With no seed, this is a trial: draws may have no names yet.
        is_trial = call.traits.has_unwritten or (call.traits.needs_seed and self._seed is None)
        if is_statistic(call) and not is_trial:
            _STATISTICS.setdefault(call, {})[self._seed_of(call)] = results
            if any(view.region.numel > SMALL for view in call.inputs):
                release_freed_memory()
        elif is_final and self._keeps_large:
            self._large[call] = results

    def make_room(self, wanted: Container[Call], spare_bytes: int) -> None:
        """Drop the large results that are not `wanted`, and all if those exceed `spare_bytes`."""
        self._large = {call: each for call, each in self._large.items() if call in wanted}
        if sum(map(result_bytes, self._large)) > spare_bytes:
            self._large.clear()

    def _seed_of(self, call: Call) -> int | None:
        return self._seed if call.traits.needs_seed else None


class ResultsBySeed(dict[int | None, Results], contextlib.AbstractContextManager["ResultsBySeed"]):
    """What the lazy tensors of one `Reader` keep from one window to the next."""

    def __missing__(self, seed: int | None) -> Results:
        return self.setdefault(seed, Results(seed, keeps_large=True))

    def __exit__(self, *_: object) -> None:
        self.clear()


class RecentViews:
    """The inputs that blocks and lookups read last. The next ones often read them again."""

    def __init__(self) -> None:
        self._values: OrderedDict[tuple[Write, StridedRegion], Tensor] = OrderedDict()
        self._nbytes = 0

    def find(self, state: Write, region: StridedRegion) -> Tensor | None:
        if (values := self._values.get((state, region))) is not None:
            self._values.move_to_end((state, region))
        return values

    def keep(self, state: Write, region: StridedRegion, values: Tensor) -> None:
        self._values[state, region] = values
        self._nbytes += values.nbytes
        while self._nbytes > _RECENT_BYTES:
            self._nbytes -= self._values.popitem(last=False)[1].nbytes
