"""Tensor subclasses, version counters, swaps of contents, and ops that have no public name."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from shardinit._torch.edit_guard import Watched, own_class, unwatch
from shardinit._torch.interrupts import undoing

assert_async = torch._assert_async  # the only check on a device that does not make the host wait
foreach_mul_ = torch._foreach_mul_  # one launch for many tensors, as in torch's own clipping
_NO_DISPATCH = Tensor.__torch_dispatch__


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this is a subclass, like `DTensor`, that keeps its values in other tensors."""
    return type(tensor).__torch_dispatch__ is not _NO_DISPATCH


def is_default_generator(generator: torch.Generator) -> bool:
    """Return whether this is the CPU's default generator. A dispatch mode gets a new object."""
    return bool(generator._cdata == torch.default_generator._cdata)  # type: ignore[attr-defined]


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that autograd knows `tensor` to be a view of, if any."""
    return tensor._base


def viewed_tensor(tensor: Tensor) -> Tensor:
    """The base of `tensor` if that needs a gradient, or else `tensor` itself."""
    base = tensor._base
    return base if base is not None and base.requires_grad else tensor


def is_view_without_grad(tensor: Tensor) -> bool:
    """Whether it is a view that was taken under `no_grad`. It has `requires_grad` all the same."""
    autograd = torch._C._autograd
    without = autograd.CreationMeta.NO_GRAD_MODE, autograd.CreationMeta.INFERENCE_MODE
    return tensor._is_view() and autograd._get_creation_meta(tensor) in without


def take_history_(tensor: Tensor, other: Tensor) -> None:
    """Make the object `tensor` be `other`, with its place in autograd."""
    torch._C._swap_tensor_impl(tensor, other)


def is_strided(tensor: Tensor) -> bool:
    """False for sparse, quantised and nested tensors."""
    return tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested


def has_own_data(tensor: Tensor) -> bool:
    """Whether the elements lie in the tensor's own storage, as its dtype and strides say."""
    return not is_wrapper(tensor) and is_strided(tensor)


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensors that a wrapper such as `DTensor` keeps its data in."""
    flatten = getattr(type(tensor), "__tensor_flatten__", None)
    parts = [getattr(tensor, name) for name in flatten(tensor)[0]] if flatten else []
    return [part for part in parts if isinstance(part, Tensor)]


def version(tensor: Tensor) -> int:
    """A count of the writes to `tensor` and its views. Torch lets one raise it, but not read it."""
    return 0 if tensor.is_inference() else tensor._version


def plain_like(original: Tensor, data: Tensor) -> Tensor:
    """`data` with the class, `requires_grad` and attributes of `original`, but never a wrapper."""
    plain = torch.nn.Parameter if isinstance(original, torch.nn.Parameter) else Tensor
    kind = plain if is_wrapper(original) else own_class(original)
    # A subclass's constructor may take any arguments, and `as_subclass` gives no leaf.
    result: Tensor = Tensor._make_subclass(kind, data, original.requires_grad)
    vars(result).update(vars(original))
    return result


def swap_contents_(tensor: Tensor, other: Tensor) -> None:
    """Exchange what two objects hold. Unlike `swap_tensors`, leave attributes and hooks."""
    if isinstance(tensor, Watched):
        tensor.on_filled()
        unwatch(tensor)
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    is_own = viewed_tensor(tensor) is tensor  # `is_leaf` raises for some views of a weight
    other.requires_grad = needs_grad = tensor.requires_grad and is_own and tensor.is_leaf
    torch._C._swap_tensor_impl(tensor, other)
    if needs_grad and before is not None:
        tensor._backward_hooks = before  # the setter attaches them to the new contents
    if needs_grad and after is not None:
        tensor._post_accumulate_grad_hooks = after


def can_swap(tensor: Tensor) -> bool:
    """Whether `tensor` can take other contents: not while a profiler that saw it is alive."""
    try:
        torch._C._swap_tensor_impl(tensor, tensor)
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Hide this thread's ops from profilers, which would hold on to their inputs."""
    with undoing(lambda: torch._C._autograd._enable_record_function(True)):
        torch._C._autograd._enable_record_function(False)
        yield


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a COO tensor's indices and values. The public way coalesces, which rounds."""
    return tensor._indices(), tensor._values()
