"""Nested containers. Torch has no public pytree that knows the classes registered with it."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils import _pytree as pytree


def flatten(
    tree: object, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Callable[[Any], Any]]:
    """The leaves of nested containers, and a function that puts new ones in their places."""
    leaves, spec = pytree.tree_flatten(tree, is_leaf)
    return leaves, functools.partial(pytree.tree_unflatten, treespec=spec)
