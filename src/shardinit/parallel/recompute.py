"""Activation checkpointing in place, so that parameter names and module classes stay."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardinit._torch import flatten
from shardinit.adapters import ADAPTERS
from shardinit.parallel.forwards import Forward, needs_grad, wrap_forward


def recompute(module: nn.Module, *, use_reentrant: bool) -> None:
    """Make `module` drop its activations in forward, and compute them again in backward."""
    wrap_forward(module, _forward, module, use_reentrant)


def _forward(
    module: nn.Module, use_reentrant: bool, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    values = [*args, *kwargs.values()]
    if not torch.is_grad_enabled() or (any(map(_is_cache, values)) and not module.training):
        return forward(*args, **kwargs)
    # The second run would add to a key-value cache again.
    values = [None if _is_cache(value) else value for value in values]
    count, keywords = len(args), list(kwargs)

    def run(*values: Any) -> Any:
        return forward(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    if use_reentrant:
        return _reentrant(module, run, values)
    return checkpoint(run, *values, use_reentrant=False)


def _is_cache(value: object) -> bool:
    return any(adapter.is_cache(value) for adapter in ADAPTERS)


def _reentrant(module: nn.Module, run: Forward, values: list[Any]) -> Any:
    """Torch's reentrant form, which follows only tensors that are passed and returned bare."""
    inputs, rebuild_inputs = flatten(values, lambda tree: not _holds_grad(tree))
    if not any(map(needs_grad, (*inputs, *module.parameters()))):
        return run(*values)
    rebuild_output: list[Forward] = []

    def run_flat(_: Tensor, *inputs: Any) -> tuple[Any, ...]:
        leaves, rebuild = flatten(run(*rebuild_inputs(inputs)))
        if hidden := [type(leaf).__name__ for leaf in leaves if dataclasses.is_dataclass(leaf)]:
            raise TypeError(
                f"{type(module).__name__} returns a {hidden[0]}, whose gradients reentrant "
                "checkpointing would drop. Set use_reentrant: false."
            )
        rebuild_output[:] = [rebuild]
        return tuple(leaves)

    # Behind a frozen embedding no input needs a gradient, and backward would skip the module.
    anchor = torch.empty(0, requires_grad=True)
    leaves = checkpoint(run_flat, anchor, *inputs, use_reentrant=True)
    return rebuild_output[0](leaves)


def _holds_grad(tree: object) -> bool:
    return any(map(needs_grad, flatten(tree)[0]))
