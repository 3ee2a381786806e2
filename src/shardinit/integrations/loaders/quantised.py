"""Give a library's loader plain weights, and keep it from casting codes as if they were values."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor, nn

from shardinit._torch import no_modes
from shardinit.errors import CheckpointError
from shardinit.formats import Quantisation, may_be_packed, unpacked
from shardinit.materializing import dtype_message, rearranged_message
from shardinit.model import ModelTensor, persistent_tensors, slots, ties
from shardinit.recipe import Recipe, direct_source, lazy_replay, saved_in
from shardinit.recording import tensor_of, view_of
from shardinit.sources import LazyTensor


@contextmanager
def decoding(
    model: nn.Module, saved: Mapping[str, Tensor], stated: Quantisation | None = None
) -> Iterator[dict[str, Tensor]]:
    """Yield `saved`, decoded, for a loader to put into `model`.

    Afterwards, raise if the loader has cast codes as if they were values, or has found no place
    for packed weights that the model needs, as `load` would.
    """
    if stated is None and not may_be_packed(saved):
        yield dict(saved)
        return
    start = f"from_pretrained of {type(model).__name__}"
    lazy = {key: _as_lazy(key, each) for key, each in saved.items() if isinstance(each, Tensor)}
    with no_modes():
        result = unpacked(lazy, list(persistent_tensors(model)), stated)
    if result.refusal:
        raise CheckpointError(f"{start}: {result.refusal}")
    yield {key: each for key, each in saved.items() if key not in lazy} | {
        key: saved[key] if each is lazy.get(key) else tensor_of(each)
        for key, each in result.tensors.items()
    }
    with no_modes():
        targets = [ModelTensor(tied) for tied in ties(slots(model)) if tied[0].tensor.is_meta]
    views = {target: view_of(target.tensor) for target in targets if target.is_persistent}
    used = {each.key for view in views.values() for each in saved_in(view)}
    unused = [key for key in saved if key not in used]
    if message := dtype_message(views, unused, result.packed_keys):
        raise CheckpointError(f"{start}: {message}")
    unfilled = [target.name for target, view in views.items() if not saved_in(view)]
    if message := rearranged_message(unfilled, unused, result.packed_keys):
        raise CheckpointError(f"{start}: {message}")


def _as_lazy(key: str, tensor: Tensor) -> LazyTensor:
    """Return the saved tensor that `tensor` stands for. The user's `state_dict` may hold others."""
    view = view_of(tensor)
    source = direct_source(view)
    if source and (source.shape, source.dtype) == (view.region.shape, view.dtype):
        return source
    return replace(lazy_replay(key, Recipe(view)), made_from=tuple(saved_in(view)))
