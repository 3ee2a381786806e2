"""Which windows of saved tensors a fill will read, found without running it."""

from collections.abc import Iterator, Sequence

from shardinit.checkpoint import Saved
from shardinit.layout import Chunk, CopyRequest, Piece, StridedRegion, as_windows, translate
from shardinit.recipe import Copy, Elementwise, Load, View, trace


def as_is(view: View) -> Saved | None:
    """The saved tensor that `view` is, element for element, after at most one cast. Most are."""
    dtypes = [view.dtype]
    while view.region == view.state.region:
        step = view.state.step
        if view.dtype != dtypes[-1]:
            dtypes.append(view.dtype)
        if isinstance(step, Load):
            return step.saved if len(dtypes) <= 2 else None
        if not (isinstance(step, Copy) and step.source.region.shape == view.region.shape):
            break
        view = step.source
    return None


def windows_behind(view: View, pieces: Sequence[Piece]) -> Iterator[tuple[Saved, Chunk]]:
    """What copies and elementwise steps read for `pieces`. Other steps make few, large reads."""
    work = []
    for piece in pieces:
        index = view.region.window(piece.window.offsets, piece.tensor.shape)
        work.append((view.state, CopyRequest(StridedRegion.contiguous(index.shape), index)))
    seen = set(work)
    for state, request in work:  # it grows
        for write, parts in trace(state, request):
            if isinstance(write.step, Load):
                for part in parts:
                    for window, _ in as_windows(part, write.region, write.region.numel):
                        yield write.step.saved, window
            elif isinstance(write.step, Copy | Elementwise):
                fresh = [
                    (source.state, inner)
                    for source in write.inputs
                    if source.traits.is_saved
                    for part in parts
                    for inner in translate(
                        part, write.region, source.region.expand(write.region.shape)
                    )
                ]
                work += [each for each in dict.fromkeys(fresh) if each not in seen]
                seen.update(fresh)
