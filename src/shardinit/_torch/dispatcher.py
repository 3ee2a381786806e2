"""Whether an op has to go through torch's dispatcher."""

import torch
from torch import Tensor, nn


def is_unobserved(tensor: Tensor) -> bool:
    """Whether the dispatcher would take an op on `tensor` straight to its device's kernel.

    No mode, subclass, transform, tracer or profiler would see it. Torch has no public way to ask.
    """
    return not (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, nn.Parameter)
        or torch.overrides.has_torch_function_unary(tensor)
        or tensor.is_meta
        or tensor.is_neg()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._is_functional_tensor(tensor)
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )
