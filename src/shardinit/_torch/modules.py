"""The private parts of a module: its dicts of parameters, buffers and children, and its hooks.

`named_parameters` and its relatives skip ties and can be overridden, and `setattr` runs hooks and
refuses a plain tensor in a parameter's place. The dicts do none of that.
"""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from shardinit._torch.interrupts import undoing

# Where activation checkpointing, `torch.compile` and FSDP1 keep the module that they wrap.
WRAPPER_ATTRIBUTES = frozenset({"_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module"})
EXTRA_STATE_KEY = "_extra_state"  # `state_dict` stores the result of `get_extra_state` under it
_LOADING_METHODS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
_FSDP_PARAMETERS = "torch.distributed.fsdp._fully_shard._fsdp_param"


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_dict(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_dict(module: nn.Module) -> dict[str, Any]:
    return module._modules


def non_persistent_buffers(module: nn.Module) -> Collection[str]:
    """Return their names. The only public way to tell is `state_dict`, which runs hooks."""
    return module._non_persistent_buffers_set


def reset_method(module: nn.Module) -> Callable[[], object] | None:
    """The module's `reset_parameters`. Torch's attention and transformer keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def make_contiguous(module: nn.Module, parameter: Tensor) -> None:
    """Convert one parameter as `Module.to` converts all, so that its recipe follows it."""
    module._apply(lambda t: t.contiguous() if t is parameter else t, recurse=False)


def loads_plainly(module: nn.Module) -> bool:
    """Whether `load_state_dict` would only copy into this module's own tensors.

    FSDP2's hook does not count: it does nothing for a shard on the meta device.
    """
    kind, own = type(module), vars(module)
    return (
        all(getattr(kind, name) is getattr(nn.Module, name) for name in _LOADING_METHODS)
        and own.keys().isdisjoint(_LOADING_METHODS)
        and not module._load_state_dict_pre_hooks
        and all(
            getattr(hook, "__module__", None) == _FSDP_PARAMETERS
            for hook in module._load_state_dict_post_hooks.values()
        )
    )


def recomputed_attributes(module: nn.Module) -> set[str]:
    """The attributes that `weight_norm`, `spectral_norm` or pruning set before each forward."""
    hooks = module._forward_pre_hooks.values()
    normed = {hook.name for hook in hooks if isinstance(hook, WeightNorm | SpectralNorm)}
    return normed | {hook._tensor_name for hook in hooks if isinstance(hook, BasePruningMethod)}


def refresh_normed_weights_(model: nn.Module) -> None:
    """Compute each normed weight from its two parameters, as the next forward would."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm):
                hook(module, ())


@contextmanager
def hearing_of_children(hook: Callable[..., None]) -> Iterator[None]:
    """Call `hook` for each submodule that is set. A Ctrl-C could lose a public hook's handle."""
    hooks: dict[Any, Any] = torch.nn.modules.module._global_module_registration_hooks
    with undoing(lambda: hooks.pop(hook, None)):
        hooks[hook] = hook
        yield


def hear_of_tensors_while_alive(holder: object, hook: Callable[..., Any]) -> None:
    """Call `hook` for each parameter and buffer that is registered, until `holder` is freed."""
    module, key = torch.nn.modules.module, object()
    tables: list[dict[Any, Any]] = [
        module._global_parameter_registration_hooks,
        module._global_buffer_registration_hooks,
    ]
    for hooks in tables:
        weakref.finalize(holder, hooks.pop, key, None)
        hooks[key] = hook
