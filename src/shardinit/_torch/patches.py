"""The patches that last for one block of code on one thread, and torch's registration hooks."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch
from torch.distributed import distributed_c10d
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from shardinit._torch.interrupts import undoing
from shardinit._torch.patching import patched, rerouted

# Taken at import: libraries wrap these for a while, and their wrappers must keep working.
_INITIALISERS = dict(vars(torch.nn.init))


@contextmanager
def replacing_initialisers(replacements: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Replace functions of `torch.nn.init` by name. Most of them are hidden from function modes."""
    with ExitStack() as patches:
        for name, ours in replacements.items():
            patches.enter_context(_replacing(name, ours))
        yield


def _replacing(name: str, ours: Callable[..., Any]) -> AbstractContextManager[Callable[..., Any]]:
    theirs = _INITIALISERS[name]
    if isinstance(theirs, FunctionType) and theirs.__closure__ is None:
        return rerouted(theirs, ours)
    return patched(torch.nn.init, name, ours)  # another library wrapped it before we were imported


def replacing_trunc_normal(
    replacement: Callable[..., Any],
) -> AbstractContextManager[Callable[..., Any]]:
    """Replace the sampler behind every spelling of `trunc_normal_`.

    Torch's loops until no value is out of bounds, which cannot be recorded.
    """
    return _replacing("_no_grad_trunc_normal_", replacement)


def naming_groups(name: str) -> AbstractContextManager[object]:
    """Give `name` to the process group that this thread makes.

    Torch's own names hold a count of groups. That differs between ranks that have made different
    groups, such as pipeline stages, which then wait for each other under different names.
    """
    return patched(distributed_c10d, "_process_group_name", lambda *args, **kwargs: name)


@contextmanager
def hearing_of_children(hook: Callable[..., None]) -> Iterator[None]:
    """As `register_module_module_registration_hook`, whose handle an interrupt could lose."""
    hooks: dict[Any, Any] = torch.nn.modules.module._global_module_registration_hooks
    with undoing(lambda: hooks.pop(hook, None)):
        hooks[hook] = hook
        yield


def hear_of_tensors_while_alive(holder: object, hook: Callable[..., Any]) -> None:
    """The same for new parameters and buffers, until `holder` is freed."""
    module, key = torch.nn.modules.module, object()
    tables: list[dict[Any, Any]] = [
        module._global_parameter_registration_hooks,
        module._global_buffer_registration_hooks,
    ]
    for hooks in tables:
        weakref.finalize(holder, hooks.pop, key, None)
        hooks[key] = hook


def ignoring_loads_in_fsdp() -> AbstractContextManager[object]:
    """After `load_state_dict`, FSDP2 takes whatever is in a parameter's slot for its new shard.

    During a recording that is a placeholder.
    """
    return patched(FSDPParam, "reset_sharded_param", lambda self: None)
