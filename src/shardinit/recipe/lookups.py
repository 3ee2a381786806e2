"""Gathers along one dim, such as `weight[kept]` or `table[codes]`, computed on the window.

A window of the result reads its own part of the index, and then only the parts of the source that
those positions lie in. Values are only moved, so their bits are those of torch's op.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from shardinit.dtypes import as_bits, copy_
from shardinit.errors import RecordingError
from shardinit.kernels import allocate
from shardinit.layout import Chunk, StridedRegion, chunks, chunks_of_shape
from shardinit.recipe.calls import CPU
from shardinit.recipe.steps import Call, Lookup, View, Write
from shardinit.recipe.tables import SMALL
from shardinit.recipe.trampoline import Task

_MAX_NUMEL = 2**19  # of each scratch tensor
_PAGE_NUMEL = 2**11  # positions that lie this near each other are fetched together

Fill = Callable[[Write, Sequence[tuple[Tensor, StridedRegion]]], Task[None]]


def lookup(call: Call) -> Lookup | None:
    """Return the step for `call`, if it gathers along one dim and is worth a window."""
    if len(call.results) != 1 or call.operator.written or not (operands := _operands(call)):
        return None
    source, dim, index = operands
    if index.dtype not in (torch.int32, torch.int64) or not source.region.shape:
        return None
    shape = source.region.shape
    if call.results[0].shape != (*shape[:dim], *index.region.shape, *shape[dim + 1 :]):
        return None  # `index_select` takes an index with no dims as one with one element
    is_large = max(source.region.numel, math.prod(call.results[0].shape)) > SMALL
    return Lookup(call) if source.region.numel and (is_large or call.traits.is_saved) else None


def look_up_(
    out: Tensor, step: Lookup, window: Chunk, read: Callable[[View], Task[Tensor]], fill: Fill
) -> Task[None]:
    """Overwrite `out` with `window` of the result. `read` and `fill` replay the inputs."""
    operands = _operands(step.call)
    assert operands is not None
    source, dim, index = operands
    size, end = source.region.shape[dim], dim + len(index.region.shape)
    for part in _parts(window, source.region, dim, end):
        offsets, shape = part
        index_region = index.region.window(offsets[dim:end], shape[dim:end])
        positions = (yield read(View(index.state, index_region))).reshape(-1)
        positions = _checked(positions, size, step.call)
        region = source.region.window(
            (*offsets[:dim], 0, *offsets[end:]), (*shape[:dim], size, *shape[end:])
        )
        if size * region.strides[dim] <= _PAGE_NUMEL:  # a small table, or short rows
            values = as_bits((yield read(View(source.state, region)))).index_select(dim, positions)
        else:
            values = yield _by_pages(View(source.state, region), dim, positions.long(), fill)
        copy_(out[part.within(window).slices], values.view(source.dtype).view(shape))


def _operands(call: Call) -> tuple[View, int, View] | None:
    """Return the source, the dim that is gathered along, and the index."""
    arguments = call.arguments
    match str(call.operator):
        case "embedding":
            return arguments["weight"], 0, arguments["indices"]
        case "index_select":
            ndim = max(1, len(arguments["self"].region.shape))
            return arguments["self"], arguments["dim"] % ndim, arguments["index"]
        case "index":
            given = [pair for pair in enumerate(arguments["indices"]) if pair[1] is not None]
            return (arguments["self"], *given[0]) if len(given) == 1 else None
    return None


def _parts(window: Chunk, source: StridedRegion, dim: int, end: int) -> Iterator[Chunk]:
    """Cut `window` so that each part's source lies close together, as whole rows do for columns."""
    others = [*window.shape[:dim], 1, *window.shape[end:]]
    largest, room = list(others), _MAX_NUMEL
    for each in sorted(range(len(others)), key=source.strides.__getitem__):
        largest[each] = min(others[each], room)
        room = max(1, room // (source.shape[dim] if each == dim else largest[each]))
    for outer in chunks_of_shape(others, largest):
        for inner in chunks(window.shape[dim:end], _MAX_NUMEL // math.prod(largest)):
            pairs = zip(outer, inner, strict=True)
            yield Chunk(*((*a[:dim], *b, *a[dim + 1 :]) for a, b in pairs)).shifted(window.offsets)


def _checked(positions: Tensor, size: int, call: Call) -> Tensor:
    """Return `positions` with none negative, or raise as torch's op would."""
    least, greatest = map(int, torch.aminmax(positions))
    if greatest >= size or least < (-size if str(call.operator) == "index" else 0):
        raise RecordingError(
            f"{call.line}: {call.operator} failed on replay: index "
            f"{greatest if greatest >= size else least} is out of bounds for size {size}."
        )
    return positions % size if least < 0 else positions


def _by_pages(source: View, dim: int, positions: Tensor, fill: Fill) -> Task[Tensor]:
    """Return the bits of `source` at `positions`, fetching each page that has one of them once."""
    region, size = source.region, source.region.shape[dim]
    room = max(1, _MAX_NUMEL * size // region.numel)  # positions in one scratch tensor
    page = max(1, min(room, _PAGE_NUMEL // max(1, region.strides[dim])))
    pages, numbers = (positions // page).unique(return_inverse=True)
    places = numbers * page + positions % page  # if the pages lay end to end
    out = as_bits(allocate(region.narrow(dim, 0, len(positions)).shape, source.dtype, CPU))
    for first in range(0, len(pages), room // page):
        batch = pages[first : first + room // page].tolist()
        values = allocate(region.narrow(dim, 0, len(batch) * page).shape, source.dtype, CPU)
        outputs = []
        for _, neighbours in itertools.groupby(enumerate(batch), lambda pair: pair[1] - pair[0]):
            at, number = (run := list(neighbours))[0]
            wanted = region.narrow(dim, number * page, min(size, (number + len(run)) * page))
            outputs.append((values.narrow(dim, at * page, wanted.shape[dim]), wanted))
        yield fill(source.state, outputs)
        if len(batch) == len(pages):
            return as_bits(values).index_select(dim, places)
        (mine,) = ((numbers >= first) & (numbers < first + len(batch))).nonzero(as_tuple=True)
        out.index_copy_(dim, mine, as_bits(values).index_select(dim, places[mine] - first * page))
    return out
