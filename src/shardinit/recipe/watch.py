"""What torch tells us while any model is deferred, so that edits to it do not go unseen."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as hooks

from shardinit.init.patching import observed

_DATA = vars(Tensor.__base__)["data"]
_SKIP_META = [
    getattr(nn.init, name) for name in ("trunc_normal_", "orthogonal_", "sparse_", "dirac_")
]


def watch(
    on_assignment: Callable[[nn.Module, str, Tensor | None], None],
    is_watched: Callable[[Tensor], bool],
) -> ExitStack:
    """Until closed, report new parameters and buffers, and count writes that torch does not.

    Torch gives `.data` a version counter of its own, which hides `weight.data.normal_()`.
    `detach()` is the same but for that, so it stands in on watched meta tensors, and no others.
    """

    def get_data(tensor: Tensor) -> Tensor:
        return tensor.detach() if is_watched(tensor) else own_data(tensor)

    def set_data(tensor: Tensor, data: Tensor) -> None:
        if isinstance(tensor, DTensor) and is_watched(tensor) and data.dtype == tensor.dtype:
            increment_version(tensor)  # it has no storage whose change would show
        _DATA.__set__(tensor, data)

    undo = ExitStack()
    undo.enter_context(hooks.register_module_parameter_registration_hook(on_assignment))
    undo.enter_context(hooks.register_module_buffer_registration_hook(on_assignment))
    for kind in (nn.Parameter, DTensor):
        kind.data = property(get_data, set_data)  # type: ignore[assignment]
        undo.callback(delattr, kind, "data")
    for function in _SKIP_META:
        undo.enter_context(observed(function, _count_skipped_write))
    return undo


def own_data(tensor: Tensor) -> Tensor:
    """Torch's `.data`: the same storage, with a version counter of its own."""
    data: Tensor = _DATA.__get__(tensor)
    return data


def _count_skipped_write(tensor: object = None, *args: object, **kwargs: object) -> None:
    if (type(tensor) is Tensor or isinstance(tensor, nn.Parameter | DTensor)) and tensor.is_meta:
        increment_version(tensor)
