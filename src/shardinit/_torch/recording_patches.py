"""The patches that a recording makes to torch: to its initialisers, value readers and FSDP2."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from shardinit._torch import internals
from shardinit._torch.patching import patched, replaced

# Taken at import: libraries wrap these for a while, and their wrappers must keep working.
_INITIALISERS = dict(vars(torch.nn.init))


# These read their arguments through raw pointers, though they are registered as composite ops.
SOBOL_FUNCTIONS = (
    torch._sobol_engine_draw,
    torch._sobol_engine_ff_,
    torch._sobol_engine_initialize_state_,
    torch._sobol_engine_scramble_,
)
Wrapper = Callable[..., Any]
"""A function that takes the original function, and then its arguments."""


@contextmanager
def wrapping_value_readers(
    *, pickle: Wrapper, save: Wrapper, is_orthogonal: Wrapper, trace: Wrapper
) -> Iterator[None]:
    """On this thread, send each of these through its wrapper.

    A plain tensor is pickled with no call of `__torch_function__`.
    """
    places = [
        (internals.PICKLE, pickle),
        (internals.SAVE, save),
        (internals.IS_ORTHOGONAL, is_orthogonal),
        (internals.TRACE, trace),
        (internals.TRACE_MODULE, trace),
    ]
    with ExitStack() as stack:
        for target, wrapper in places:
            _wrap(stack, *target.place(), wrapper)
        yield


def traced_constants(traced: Any) -> list[Tensor]:
    """The tensors that a trace has baked into its graph. Only the graph's nodes tell."""
    is_module = isinstance(traced, torch.nn.Module)
    names = traced._c._method_names() if is_module else ()
    methods = [traced._c._get_method(name) for name in names] if is_module else [traced]
    graphs = [method.inlined_graph for method in methods]  # a node lives only as long as its graph
    return [
        node.t("value")
        for graph in graphs
        for node in graph.findAllNodes("prim::Constant")
        if node.hasAttribute("value") and node.kindOf("value") == "t"
    ]


def _wrap(stack: ExitStack, owner: object, name: str, wrapper: Wrapper) -> None:
    original: Wrapper = stack.enter_context(
        replaced(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    )


@contextmanager
def replacing_initialisers(replacements: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Replace functions of `torch.nn.init` by name. Most of them are hidden from function modes."""
    with ExitStack() as patches:
        for name, ours in replacements.items():
            patches.enter_context(replaced(torch.nn.init, name, ours, _INITIALISERS[name]))
        yield


def replacing_trunc_normal(
    replacement: Callable[..., Any],
) -> AbstractContextManager[Callable[..., Any]]:
    """Replace the sampler behind every spelling of `trunc_normal_`.

    Torch's loops until no value is out of bounds, which cannot be recorded.
    """
    return replaced(*internals.TRUNC_NORMAL.place(), replacement)


@contextmanager
def hearing_of_fans(note: Callable[..., None]) -> Iterator[None]:
    """On this thread, call `note(shape)` for both fans of a tensor, and add `(mode,)` for one."""

    def both(original: Wrapper, tensor: Tensor) -> Any:
        result = original(tensor)
        note(tuple(tensor.shape))
        return result

    def one(original: Wrapper, tensor: Tensor, mode: str) -> Any:
        result = original(tensor, mode)
        note(tuple(tensor.shape), (mode.lower(),))
        return result

    with ExitStack() as stack:
        _wrap(stack, *internals.FANS.place(), both)
        _wrap(stack, *internals.ONE_FAN.place(), one)
        yield


def ignoring_loads_in_fsdp() -> AbstractContextManager[object]:
    """Keep FSDP2 from taking a recording's placeholder for a parameter's new shard.

    After `load_state_dict`, it takes whatever is in the parameter's slot.
    """
    return patched(*internals.RESET_SHARD.place(), lambda self: None)
