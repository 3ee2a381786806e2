"""The admission filters of zero-collision-hash tables, from config strings."""

import ast
import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torchrec.modules import mc_modules

from shardinit import expressions

Admission = tuple[Tensor, Tensor | float]

_FILTERS = (
    "average_threshold_filter",
    "dynamic_threshold_filter",
    "probabilistic_threshold_filter",
)
_COMPARISONS: dict[type[ast.cmpop], Callable[[Tensor, float], Tensor]] = {
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
}
_FORMS = (
    "write 'lambda x: (x > 10, 10)', 'lambda x: FILTER(x, ...)', 'partial(FILTER, name=...)' or "
    f"'FILTER', where FILTER is {' or '.join(_FILTERS)}"
)


@dataclass(frozen=True)
class CountFilter:
    """Admits the ids whose counts compare so with `limit`, and reports `threshold`."""

    compare: Callable[[Tensor, float], Tensor]
    limit: float
    threshold: float

    def __call__(self, id_counts: Tensor) -> Admission:
        return self.compare(id_counts, self.limit), self.threshold


@dataclass(frozen=True)
class TorchRecFilter:
    """One of TorchRec's own filters, with its arguments bound."""

    name: str
    arguments: tuple[tuple[str, float], ...]

    def __call__(self, id_counts: Tensor) -> Admission:
        admission: Admission = getattr(mc_modules, self.name)(id_counts, **dict(self.arguments))
        return admission


def create_threshold_filter(text: str) -> Callable[[Tensor], Admission]:
    """Turn a config string into the admission filter of a zero-collision-hash (ZCH) table.

    The text is parsed, and never run.

    Args:
        text: A comparison such as "lambda x: (x > 10, 10)", or one of TorchRec's three threshold
            filters, as "FILTER", "lambda x: FILTER(x, ...)" or "partial(FILTER, name=...)".

    Returns:
        The `threshold_filtering_func` of an eviction policy: from counts of ids, it gives a mask
        of those admitted, and the threshold. It pickles, and equals the result of the same text.

    Raises:
        ConfigError: If `text` has another form, or a wrong argument.

    Examples:
        >>> from shardinit.integrations.torchrec import create_threshold_filter
        >>> admit = create_threshold_filter("lambda x: (x > 10, 10)")
        >>> admit(torch.tensor([3, 30]))
        (tensor([False,  True]), 10)
    """
    with expressions.reading(text):
        match expressions.parse(text):
            case ast.Lambda(args=parameters, body=body):
                return _read_lambda(ast.unparse(parameters), body)
            case ast.Call(func=func, args=[ast.Name(id=name)], keywords=keywords) if ast.unparse(
                func
            ) in ("partial", "functools.partial"):
                return _bind(name, [], keywords)
            case ast.Name(id=name):
                return _bind(name, [], [])
        raise ValueError(_FORMS)


def _read_lambda(parameters: str, body: ast.expr) -> CountFilter | TorchRecFilter:
    match body:
        case ast.Call(func=ast.Name(id=name), args=[ast.Name(id=counts), *rest]) if (
            counts == parameters != name
        ):
            return _bind(name, rest, body.keywords)
        case ast.Tuple(
            elts=[ast.Compare(left=ast.Name(id=counts), ops=[op], comparators=[limit]), threshold]
        ) if counts == parameters and type(op) in _COMPARISONS:
            return CountFilter(_COMPARISONS[type(op)], _finite(limit), _finite(threshold))
    raise ValueError(_FORMS)


def _bind(name: str, positional: list[ast.expr], keywords: list[ast.keyword]) -> TorchRecFilter:
    if name not in _FILTERS:
        raise ValueError(f"{name!r} is not a filter: {_FORMS}")
    args, kwargs = expressions.arguments(positional, keywords)
    for node in (*positional, *(keyword.value for keyword in keywords)):
        _finite(node)
    _, *parameters = inspect.signature(getattr(mc_modules, name)).parameters.values()
    bound = inspect.Signature(parameters).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = {argument: float(value) for argument, value in bound.arguments.items()}
    if not 0 <= arguments.get("per_id_probability", 0) <= 1:
        raise ValueError("per_id_probability must be between 0 and 1")
    return TorchRecFilter(name, tuple(arguments.items()))


def _finite(node: ast.expr) -> float:
    value = expressions.number(node)
    if not math.isfinite(value):
        raise ValueError(f"{ast.unparse(node)} is not finite")
    if isinstance(value, int) and abs(value) >= 2**63:
        raise ValueError(f"{ast.unparse(node)} is too large to compare with a count")
    return value
