"""Config strings, such as `nn.init.trunc_normal_,mean=0.0,std=0.0125`, as initialisers."""

import ast
import difflib
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardinit import expressions
from shardinit.expressions import Constant
from shardinit.init.legacy import legacy_trunc_normal_
from shardinit.init.redirect import INITIALISERS
from shardinit.stream import Key

_NOT_IN_STRINGS = ("tensor", "generator", "key", "window", "max_scratch_bytes")


@dataclass(frozen=True, repr=False)
class InitFn:
    """An initialiser with its arguments bound. Spellings of one meaning are equal, as are their
    reprs."""

    func: Callable[..., Tensor]
    arguments: tuple[tuple[str, Constant], ...]

    def __call__(self, tensor: Tensor, **options: Any) -> Tensor:
        """Fill `tensor`. The options are the initialiser's: `key=`, `window=`, `generator=`."""
        return self.func(tensor, **dict(self.arguments), **options)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments)
        return f"shardinit.init.{self.func.__name__}({arguments})"


def create_init_fn(text: str) -> InitFn:
    """Turn a config string into an initialiser. The text is parsed, and never run.

    With `USE_INPLACE_TRUNC_NORMAL=1` in the environment, `trunc_normal_` means
    `legacy_trunc_normal_`.

    Args:
        text: A function of `torch.nn.init`, as `name,argument,...` or `name(argument, ...)`.
            Arguments are numbers, quoted strings, arithmetic and `calculate_gain(...)`.

    Returns:
        A function that fills a tensor in place and returns it. It takes the initialiser's `key=`,
        `window=` and `generator=`. It pickles, and spellings of one meaning are equal.

    Raises:
        ConfigError: For whatever is wrong with `text`: here, and not at the first fill.

    Examples:
        >>> init_fn = shardinit.create_init_fn("nn.init.normal_,std=0.02/2")
        >>> init_fn
        shardinit.init.normal_(mean=0.0, std=0.01)
        >>> table = init_fn(torch.empty(100, 8), key=shardinit.Key(0, "users"))
    """
    with expressions.reading(text):
        call = _as_call(text)
        function = _look_up(expressions.name_in_init(call.func))
        arguments = _bind(function, *expressions.arguments(call.args, call.keywords))
        _try_out(function, arguments)
    if function.__name__ == "trunc_normal_" and os.environ.get("USE_INPLACE_TRUNC_NORMAL") == "1":
        function = legacy_trunc_normal_
    return InitFn(function, tuple(arguments.items()))


def is_legacy(init_fn: object) -> bool:
    """Return whether `init_fn` is `legacy_trunc_normal_`, also from a string or in a `partial`."""
    while isinstance(init_fn, InitFn | functools.partial):
        init_fn = init_fn.func
    return init_fn is legacy_trunc_normal_


def _as_call(text: str) -> ast.Call:
    if "#" in text:
        raise ValueError("a comment is not allowed, as it could hide arguments")
    name, _, rest = text.partition(",")
    call = expressions.parse(text if "(" in name else f"{name.strip()}({rest})")
    if not isinstance(call, ast.Call):
        raise ValueError("write an initialiser as 'normal_,std=0.02' or 'normal_(std=0.02)'")
    return call


def _look_up(name: str) -> Callable[..., Tensor]:
    if name in INITIALISERS:
        return INITIALISERS[name]
    choices = difflib.get_close_matches(name, INITIALISERS, n=1) or INITIALISERS
    raise ValueError(f"{name!r} is not an initialiser. Use {' or '.join(choices)}")


def _bind(
    function: Callable[..., Tensor], args: list[Constant], kwargs: dict[str, Constant]
) -> dict[str, Constant]:
    """Return every argument by name, in order, with defaults, and numbers in one spelling."""
    parameters = inspect.signature(function).parameters
    allowed = {name: each for name, each in parameters.items() if name not in _NOT_IN_STRINGS}
    try:
        bound = inspect.Signature(list(allowed.values())).bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(allowed) or "no arguments"
        raise ValueError(f"{error}. {function.__name__} takes {takes}") from None
    bound.apply_defaults()
    return {
        name: _as_float(value) if allowed[name].annotation is float else value
        for name, value in bound.arguments.items()
    }


def _as_float(value: Constant) -> Constant:
    """Return a number as a float, unless that would round it. Adding 0.0 turns -0.0 into 0.0."""
    return value + 0.0 if isinstance(value, int | float) and float(value) == value else value


def _try_out(function: Callable[..., Tensor], arguments: dict[str, Constant]) -> None:
    """Let the initialiser check its own arguments, on a tensor with no elements."""
    shape = (0, 0, 0) if function.__name__ == "dirac_" else (0, 0)
    function(torch.empty(shape, dtype=torch.float64, device="meta"), **arguments, key=Key(0, ""))
