"""The private parts of torch that sharding relies on."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch._compile import _disable_dynamo
from torch.distributed import distributed_c10d
from torch.utils import _pytree as pytree

from shardinit.init.patching import patched


def flatten(
    tree: object, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Callable[[Any], Any]]:
    """The leaves of nested containers, and a function that puts new ones in their places."""
    leaves, spec = pytree.tree_flatten(tree, is_leaf)
    return leaves, functools.partial(pytree.tree_unflatten, treespec=spec)


def make_contiguous(module: nn.Module, parameter: nn.Parameter) -> None:
    """By the way that `Module.to` goes, which a deferred module's recipes follow."""
    module._apply(lambda t: t.contiguous() if t is parameter else t, recurse=False)


def naming_groups(name: str) -> AbstractContextManager[object]:
    """Give `name` to the process group that this thread makes.

    Torch's own names hold a count of groups. That differs between ranks that have made different
    groups, such as pipeline stages, which then wait for each other under different names.
    """
    return patched(distributed_c10d, "_process_group_name", lambda *args, **kwargs: name)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which would import the compiler at once."""
    return _disable_dynamo(function)
