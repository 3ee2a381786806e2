"""Small elementwise results are computed whole, on the CPU, and shared. We call them tables.

So their bits do not depend on the device, and a chain of them is computed once. The order of
evaluation keeps only those that are still to be read.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable

from torch import Tensor

from shardinit.recipe.steps import Copy, Elementwise, Write
from shardinit.recipe.trampoline import Task

SMALL = 2**16  # elements
_RECENT_BYTES = 2 * 2**20


def is_table(write: Write) -> bool:
    """Return whether to compute `write` whole. Of saved values, a rank reads only its window."""
    is_small = isinstance(write.step, Elementwise) and write.region.numel <= SMALL
    return is_small and not write.traits.is_saved


class Tables:
    """The tables of one replay."""

    def __init__(self) -> None:
        self._held: dict[Write, Tensor] = {}  # those that an unfinished table will read
        self._readers: Counter[Write] = Counter()
        self._recent: OrderedDict[Write, Tensor] = OrderedDict()
        self._recent_bytes = 0

    def get(self, write: Write, compute: Callable[[Write], Task[Tensor]]) -> Task[Tensor]:
        if (values := self._find(write)) is not None:
            return values
        order: dict[Write, list[Write]] = {}
        yield self._plan(write, order)
        for each, inputs in order.items():
            if (values := self._find(each)) is None:
                values = yield compute(each)
            for earlier in inputs:
                self._release(earlier)
            self._held[each] = values
        self._readers[write] += 1
        self._release(write)
        assert values is not None
        return values

    def _plan(self, write: Write, order: dict[Write, list[Write]]) -> Task[None]:
        """List each table after its inputs: the deepest first, so that few results wait."""
        inputs = sorted(_inputs(write), key=lambda earlier: -earlier.traits.chunks)
        for earlier in inputs:
            self._readers[earlier] += 1
            if (values := self._find(earlier)) is not None:
                self._held[earlier] = values
            elif earlier not in order:
                yield self._plan(earlier, order)
        order[write] = inputs

    def _find(self, write: Write) -> Tensor | None:
        if write in self._recent:
            self._recent.move_to_end(write)
            return self._recent[write]
        return self._held.get(write)

    def _release(self, write: Write) -> None:
        self._readers[write] -= 1
        if self._readers[write]:
            return
        del self._readers[write]
        values = self._held.pop(write)
        if write not in self._recent:
            self._recent[write] = values
            self._recent_bytes += values.untyped_storage().nbytes()
        while self._recent_bytes > _RECENT_BYTES:
            self._recent_bytes -= self._recent.popitem(last=False)[1].untyped_storage().nbytes()


def _inputs(write: Write) -> list[Write]:
    """Return the tables that `write` reads, directly or through small copies."""
    found = dict.fromkeys(earlier for view in write.inputs for earlier in view.live)
    queue = list(found)
    for each in queue:
        if isinstance(each.step, Copy) and each.region.numel <= SMALL:
            queue += (fresh := [w for w in each.step.source.live if w not in found])
            found.update(dict.fromkeys(fresh))
    return list(filter(is_table, queue))
