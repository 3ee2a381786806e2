"""What torch tells us while any model is deferred, so that no edit to it goes unseen."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as hooks

_DATA = vars(Tensor.__base__)["data"]


def watch(
    on_assignment: Callable[[nn.Module, str, Tensor | None], None],
    is_watched: Callable[[Tensor], bool],
) -> ExitStack:
    """Report each new parameter or buffer, and count writes through `.data`, until closed.

    Torch gives `.data` a version counter of its own, which hides `weight.data.normal_()`.
    `detach()` is the same but for that, so it stands in on watched meta tensors, and no others.
    """

    def data(tensor: Tensor) -> Tensor:
        return tensor.detach() if is_watched(tensor) else own_data(tensor)

    undo = ExitStack()
    undo.enter_context(hooks.register_module_parameter_registration_hook(on_assignment))
    undo.enter_context(hooks.register_module_buffer_registration_hook(on_assignment))
    for kind in (nn.Parameter, DTensor):
        kind.data = property(data, _DATA.__set__)  # type: ignore[assignment]
        undo.callback(delattr, kind, "data")
    return undo


def own_data(tensor: Tensor) -> Tensor:
    """Torch's `.data`: the same storage, with a version counter of its own."""
    data: Tensor = _DATA.__get__(tensor)
    return data
