"""Read constants and calls from config text. The text is parsed, and never run."""

import ast
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from shardinit.errors import ConfigError

Constant = bool | int | float | str | None

_MAX_CHARACTERS = 1000
_MAX_INTEGER = 2**64

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_INIT_PREFIXES = ("torch.nn.init.", "nn.init.", "shardinit.init.", "init.")


@contextmanager
def reading(text: str) -> Iterator[None]:
    """Check the text's type and length, and turn any fault in the block into a `ConfigError`."""
    if not isinstance(text, str):
        raise ConfigError(f"A config string must be a str, not {type(text).__name__}.")
    if len(text) > _MAX_CHARACTERS:
        raise ConfigError(
            f"{text[:40]!r}... has {len(text):,} characters, but at most "
            f"{_MAX_CHARACTERS:,} are allowed."
        )
    try:
        yield
    except SyntaxError as error:
        raise ConfigError(f"{text!r}: {error.msg}.") from None
    except (RecursionError, MemoryError):  # Python's parser raises either
        raise ConfigError(f"{text!r}: this is nested too deeply.") from None
    except (ValueError, TypeError, ArithmeticError) as error:
        raise ConfigError(f"{text!r}: {str(error).rstrip('.')}.") from None


def parse(text: str) -> ast.expr:
    """Return the syntax tree of one expression."""
    return ast.parse(text.strip(), mode="eval").body


def name_in_init(node: ast.expr) -> str:
    """Return the text of `node`, without `nn.init.` or another spelling of it in front."""
    text = ast.unparse(node)
    return next((text[len(start) :] for start in _INIT_PREFIXES if text.startswith(start)), text)


def arguments(
    positional: Sequence[ast.expr], keywords: Sequence[ast.keyword]
) -> tuple[list[Constant], dict[str, Constant]]:
    """Return the values of a call's arguments."""
    named: dict[str, Constant] = {}
    for keyword in keywords:
        if keyword.arg is None:
            raise ValueError("** is not allowed. Write each argument out")
        if keyword.arg in named:
            raise ValueError(f"{keyword.arg} is given twice")
        named[keyword.arg] = constant(keyword.value)
    return [constant(node) for node in positional], named


def constant(node: ast.expr) -> Constant:
    """Return the value of a literal, of arithmetic on numbers, or of a call of `calculate_gain`."""
    match node:
        case ast.Constant(value=bool() | int() | float() | str() | None as value):
            return value
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _calculate(node, op, number(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _calculate(node, op, number(left), number(right))
        case ast.Call(func=func) if name_in_init(func) == "calculate_gain":
            calculate_gain: Callable[..., float] = torch.nn.init.calculate_gain
            args, kwargs = arguments(node.args, node.keywords)
            return calculate_gain(*args, **kwargs)
    raise ValueError(
        f"{ast.unparse(node)} is not allowed. Use numbers, quoted strings, + - * / // % ** and "
        "calculate_gain"
    )


def number(node: ast.expr) -> int | float:
    """Return the value of a constant that must be a number."""
    value = constant(node)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{ast.unparse(node)} is not a number")
    return value


def _calculate(node: ast.expr, op: ast.AST, *operands: int | float) -> int | float:
    apply = _OPERATORS[type(op)]
    try:
        # Floats first: they overflow at once, where a power of integers could run for hours.
        estimate = apply(*map(float, operands))
    except OverflowError:
        estimate = math.inf
    if isinstance(estimate, complex) or not math.isfinite(estimate):
        raise ValueError(f"{ast.unparse(node)} is not a finite real number")
    result: int | float = apply(*operands) if abs(estimate) <= _MAX_INTEGER else estimate
    return result
