"""Activation checkpointing in place, so that parameter names and module classes stay."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardinit._torch import flatten, uncompiled, version
from shardinit.parallel.runtime.forwards import Forward, needs_grad, with_attributes, wrap_forward

# For each model library: whether `forward` adds to this argument, as it does to a key-value cache.
IS_CACHE: list[Callable[[object], bool]] = []


def recompute_(module: nn.Module, *, use_reentrant: bool) -> None:
    """Make `module` drop its activations in forward, and compute them again in backward."""
    wrap_forward(module, _forward, module, use_reentrant)


def _forward(
    module: nn.Module, use_reentrant: bool, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    values = [*args, *kwargs.values()]
    has_cache = any(map(_is_cache, values))
    if not torch.is_grad_enabled() or (has_cache and not module.training):
        return forward(*args, **kwargs)
    count, keywords = len(args), list(kwargs)

    def run(*values: Any) -> Any:
        return forward(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    if has_cache:
        return _with_caches(module, run, values)
    if use_reentrant:
        return _reentrant(module, run, values)
    return checkpoint(run, *values, use_reentrant=False)


def _is_cache(value: object) -> bool:
    return any(is_cache(value) for is_cache in IS_CACHE)


@uncompiled
def _with_caches(module: nn.Module, run: Forward, values: list[Any]) -> Any:
    """Let the first run add to the key-value caches, and give later runs copies as they were.

    A recurrent layer may keep its part of the cache in attributes, so those are put back too.
    This is never reentrant, since that form would not follow gradients into or out of a cache.
    """
    shared: list[Tensor] = []
    before = {i: _snapshot(value, shared) for i, value in enumerate(values) if _is_cache(value)}
    versions, unused = list(map(version, shared)), {i: values[i] for i in before}

    states = {inner: _tensor_attributes(inner) for inner in module.modules()}

    def run_with_caches(*inputs: Any) -> Any:
        is_first = bool(unused)
        caches = dict(unused) or {i: _snapshot(cache, []) for i, cache in before.items()}
        unused.clear()
        with contextlib.ExitStack() as stack:
            for inner, state in () if is_first else states.items():
                stack.enter_context(with_attributes(inner, state))
            return run(*(caches.get(i, value) for i, value in enumerate(inputs)))

    inputs = (None if i in before else value for i, value in enumerate(values))
    output = checkpoint(run_with_caches, *inputs, use_reentrant=False)
    if versions != list(map(version, shared)):
        raise ValueError(
            f"{type(module).__name__} overwrites tensors of its cache, so it cannot be computed "
            "again. Pass no cache and use_cache=False, or take it out of recompute_modules."
        )
    return output


def _tensor_attributes(module: nn.Module) -> dict[str, Tensor | None]:
    return {name: value for name, value in vars(module).items() if isinstance(value, Tensor | None)}


def _snapshot(value: Any, shared: list[Tensor]) -> Any:
    """Copy a cache's objects and counters. Keep its other tensors, and list them in `shared`."""
    if isinstance(value, Tensor):
        if value.numel() == 1:
            return value.clone()
        shared.append(value)
    elif type(value) in (list, tuple):
        return type(value)(_snapshot(item, shared) for item in value)
    elif isinstance(value, dict):
        value = copy.copy(value)
        value.update({key: _snapshot(item, shared) for key, item in value.items()})
    elif hasattr(value, "__dict__") and not callable(value):
        value = copy.copy(value)
        vars(value).update(_snapshot(vars(value), shared))
    return value


def _reentrant(module: nn.Module, run: Forward, values: list[Any]) -> Any:
    """Use torch's reentrant form, which follows only tensors that are passed and returned bare."""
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
