"""The dicts in which a module keeps its parameters, buffers and children.

`named_parameters` and its relatives skip ties and can be overridden, and `setattr` runs hooks and
refuses a plain tensor in a parameter's place. The dicts do none of that.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

# Where activation checkpointing, `torch.compile` and FSDP1 keep the module that they wrap.
WRAPPER_ATTRIBUTES = frozenset({"_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module"})
EXTRA_STATE_KEY = "_extra_state"  # `state_dict` stores the result of `get_extra_state` under it


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_dict(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_dict(module: nn.Module) -> dict[str, Any]:
    return module._modules


def non_persistent_buffers(module: nn.Module) -> Collection[str]:
    """The only public way to tell is `state_dict`, which runs hooks."""
    return module._non_persistent_buffers_set


def reset_method(module: nn.Module) -> Callable[[], object] | None:
    """The module's `reset_parameters`. Torch's attention and transformer keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def make_contiguous(module: nn.Module, parameter: Tensor) -> None:
    """Convert one parameter as `Module.to` converts all, so that its recipe follows it."""
    module._apply(lambda t: t.contiguous() if t is parameter else t, recurse=False)
