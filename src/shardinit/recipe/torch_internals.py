"""The private parts of torch that recording relies on, apart from op schemas."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import torch._dynamo, which takes seconds


def undisguised() -> contextlib.AbstractContextManager[None]:
    """Let tensors tell the truth about their device."""
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Run ops for real, unseen by any mode."""
    with undisguised(), _disable_current_modes(), torch.no_grad():
        yield


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this is a subclass, like `DTensor`, that keeps its values in other tensors."""
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def version(tensor: Tensor) -> int:
    """A count of the writes to `tensor` and its views."""
    return 0 if tensor.is_inference() else tensor._version


def alike(model: Tensor, data: Tensor) -> Tensor:
    """`data` with the class, `requires_grad` and attributes of `model`, or of its plain form."""
    is_parameter = isinstance(model, torch.nn.Parameter)
    plain = torch.nn.Parameter if is_parameter else Tensor
    kind = plain if is_wrapper(model) else type(model)
    twin: Tensor = Tensor._make_subclass(kind, data, model.requires_grad)
    vars(twin).update(vars(model))
    return twin


def swap_contents(tensor: Tensor, values: Tensor) -> None:
    """Make the object `tensor` hold `values`. Unlike `swap_tensors`, keep attributes and hooks."""
    hooks = ("_backward_hooks", "_post_accumulate_grad_hooks")
    kept = {name: getattr(tensor, name) for name in hooks}
    # A new object, since the swap refuses one that a profiler has seen as an op's input.
    values = values.detach().requires_grad_(tensor.requires_grad and tensor.is_leaf)
    torch._C._swap_tensor_impl(tensor, values)
    for name, registered in kept.items():
        if registered is not None and tensor.requires_grad:
            setattr(tensor, name, registered)  # the setter attaches them to the new contents
