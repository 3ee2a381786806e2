"""The patches that last while a model is deferred, so that edits to it do not go unseen."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as hooks

from shardinit._torch.patching import observed

_DATA = vars(Tensor.__base__)["data"]
_SKIP_META = [
    getattr(nn.init, name) for name in ("trunc_normal_", "orthogonal_", "sparse_", "dirac_")
]


def watch_edits(
    on_assignment: Callable[[nn.Module, str, Tensor | None], None],
    is_watched: Callable[[Tensor], bool],
) -> ExitStack:
    """Until closed, report new parameters and buffers, and count writes that torch does not.

    Torch gives `.data` a version counter of its own, which hides `weight.data.normal_()`.
    On watched tensors it therefore gives `detach()`, which differs only in sharing the counter.
    Four initialisers return at once for a meta tensor, so their calls are counted as writes.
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


def intercept_apply(module: nn.Module, interceptor: Callable[..., Any] | None) -> None:
    """Send this module's `to`, `half` and `to_empty` through `interceptor(module, convert)`.

    They all end in `Module._apply`, which has no hook. `None` removes the interceptor.
    """
    if interceptor is None:
        del vars(module)["_apply"]
    else:
        vars(module)["_apply"] = functools.partial(_apply, module, interceptor)


def _apply(module: nn.Module, interceptor: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return interceptor(module, lambda: type(module)._apply(module, *args, **kwargs))


def own_data(tensor: Tensor) -> Tensor:
    """Torch's `.data`: the same storage, with a version counter of its own."""
    data: Tensor = _DATA.__get__(tensor)
    return data


def _count_skipped_write(tensor: object = None, *args: object, **kwargs: object) -> None:
    if (type(tensor) is Tensor or isinstance(tensor, nn.Parameter | DTensor)) and tensor.is_meta:
        increment_version(tensor)
