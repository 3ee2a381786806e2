"""Work out, once and without reading, what a window of a recipe needs from lazy tensors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardinit.layout import CopyRequest, Piece, StridedRegion, as_windows, direct_out, translate
from shardinit.recipe.calls import wide
from shardinit.recipe.steps import Copy, Draw, Elementwise, Load, View, Write, trace
from shardinit.sources import LazyTensor, Read, TensorWindow
from shardinit.stream import Normal

MAX_STAGED_NUMEL = 2**19  # of a window that is read into scratch, and then copied to its place


@dataclass
class ReadPlan:
    """How to fill some tensors from a recipe. Each element is in one read or in one step.

    Attributes:
        reads: Windows of lazy tensors that go straight into place, at most cast on the way.
        steps: The writes that give all other elements, newest first, each with the requests that
            it must serve and the tensors that they address.
        inputs: The windows that `steps` will read in small parts. Those of steps that make a few
            large reads, such as a matrix product, are left out.
    """

    reads: list[Read] = field(default_factory=list)
    steps: dict[Write, list[tuple[CopyRequest, Tensor]]] = field(default_factory=dict)
    inputs: list[TensorWindow] = field(default_factory=list)


def plan_pieces(view: View, pieces: Sequence[Piece]) -> ReadPlan:
    """Plan to fill each piece with its window of `view`."""
    if tensor := direct_source(view):
        return ReadPlan([Read(tensor, p.tensor, tuple(p.window.offsets)) for p in pieces])
    outputs = ((p.tensor, view.region.window(p.window.offsets, p.tensor.shape)) for p in pieces)
    return plan_regions(view.state, outputs)


def plan_regions(state: Write, outputs: Iterable[tuple[Tensor, StridedRegion]]) -> ReadPlan:
    """Plan to fill each tensor with the elements of `state` in its region."""
    plan = ReadPlan()
    work = [(state, CopyRequest(StridedRegion.of(out), region), out) for out, region in outputs]
    for state, request, out in work:  # copies add to the list
        for write, parts in trace(state, request):
            for part in parts:
                if source := _copied_source(write, out):
                    work += [(source.state, inner, out) for inner in _to_input(write, part, source)]
                elif reads := _direct_reads(write, part, out):
                    plan.reads += reads
                else:
                    plan.steps.setdefault(write, []).append((part, out))
    plan.inputs += _windows_behind(
        (write, part)
        for write, requests in plan.steps.items()
        if write.traits.is_saved
        for part, _ in requests
    )
    return plan


def direct_source(view: View) -> LazyTensor | None:
    """Return the lazy tensor that `view` equals element for element, after at most one cast."""
    dtypes = [view.dtype]
    while view.region == view.state.region:
        step = view.state.step
        if view.dtype != dtypes[-1]:
            dtypes.append(view.dtype)
        if isinstance(step, Load):
            return step.tensor if len(dtypes) <= 2 else None
        if not (isinstance(step, Copy) and step.source.region.shape == view.region.shape):
            break
        view = step.source
    return None


def rounds_alike(source: View, dtype: torch.dtype, out_dtype: torch.dtype) -> bool:
    """Return whether `source` can be computed straight into the output of a copy to `dtype`."""
    if source.dtype == dtype:
        return True
    if out_dtype == dtype and source.traits.is_saved and not source.traits.is_random:
        return True  # the reader casts
    if out_dtype != dtype or source.dtype != torch.float32 or wide(dtype) != torch.float32:
        return False
    steps = [write.step for write in source.live]
    return all(isinstance(s, Draw) and isinstance(s.distribution, Normal) for s in steps)


def _copied_source(write: Write, out: Tensor) -> View | None:
    """Return the view that `write` copies, if saved values of it can go straight into `out`.

    A copy of a whole-tensor op's result stays one step, which is how `check_scratch` counts it.
    """
    step = write.step
    if not isinstance(step, Copy) or not write.traits.is_saved or write.traits.calls:
        return None
    return step.source if rounds_alike(step.source, write.dtype, out.dtype) else None


def _direct_reads(write: Write, request: CopyRequest, out: Tensor) -> list[Read]:
    """Return the reads that serve all of `request` with no scratch, or none if it needs some."""
    if not isinstance(write.step, Load):
        return []
    reads = []
    for window, part in as_windows(request, write.region, MAX_STAGED_NUMEL):
        if not (place := direct_out(part, window.shape)):
            return []
        reads.append(Read(write.step.tensor, place.view_of(out), window.offsets))
    return reads


def _windows_behind(requests: Iterable[tuple[Write, CopyRequest]]) -> Iterator[TensorWindow]:
    """Follow `requests` back through copies and elementwise steps to the lazy tensors."""
    work = list(requests)
    seen = set(work)
    for write, request in work:  # inputs add to the list
        if isinstance(write.step, Load):
            for window, _ in as_windows(request, write.region, write.region.numel):
                yield TensorWindow(write.step.tensor, window)
        elif isinstance(write.step, Copy | Elementwise):
            earlier = [
                (origin, part)
                for source in write.inputs
                if source.traits.is_saved
                for inner in _to_input(write, request, source)
                for origin, parts in trace(source.state, inner)
                for part in parts
            ]
            work += [each for each in dict.fromkeys(earlier) if each not in seen]
            seen.update(earlier)


def _to_input(write: Write, request: CopyRequest, source: View) -> list[CopyRequest]:
    """Readdress `request` to the elements of `source`, which `write` broadcasts to its shape."""
    return translate(request, write.region, source.region.expand(write.region.shape))
