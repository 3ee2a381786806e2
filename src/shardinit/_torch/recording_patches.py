"""Functions of torch's that look at values unseen by any mode, or only to check their work."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrizations

from shardinit._torch.patching import replaced

# These read their arguments through raw pointers, though they are registered as composite ops.
SOBOL_FUNCTIONS = (
    torch._sobol_engine_draw,
    torch._sobol_engine_ff_,
    torch._sobol_engine_initialize_state_,
    torch._sobol_engine_scramble_,
)
Wrapper = Callable[..., Any]
"""Is given the original function, and then the arguments."""


@contextmanager
def wrapping_value_readers(
    *, pickle: Wrapper, save: Wrapper, is_orthogonal: Wrapper, trace: Wrapper
) -> Iterator[None]:
    """On this thread, send each of these through its wrapper.

    A plain tensor is pickled with no call of `__torch_function__`.
    """
    places = [
        (Tensor, "_reduce_ex_internal", pickle),
        (torch.serialization, "save", save),
        (parametrizations, "_is_orthogonal", is_orthogonal),
        (torch.jit._trace, "trace", trace),
        (torch.jit._trace, "trace_module", trace),
    ]
    with ExitStack() as stack:
        for owner, name, wrapper in places:
            _wrap(stack, owner, name, wrapper)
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
