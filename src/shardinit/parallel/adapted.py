"""Experts inside adapters that change their stacked weights, as LoRA does.

The outermost adapter is what gets split, and the experts inside it exchange the tokens.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from shardinit.model import named_modules, parents
from shardinit.parallel.config import Modules, ShardConfig, located, refuse


@dataclass(frozen=True)
class AdaptedExperts:
    """A module that changes the weights of stacked experts, and then calls them."""

    inner: nn.Module  # the experts, or another such module
    interleaved: Collection[Tensor]  # its matrices whose column `j` belongs to expert `j % count`
    attributes: Mapping[str, object]  # to set on it while it sees only one rank's experts


class AdapterFinder(Protocol):
    def __call__(self, module: nn.Module, ranks: int, /) -> AdaptedExperts | None:
        """Return how `module` works on experts that are split over `ranks`, if it adapts any.

        Raises `ValueError`, with the rest of a sentence about `module`, if it cannot be split.
        """


ADAPTER_FINDERS: list[AdapterFinder] = []  # one for each library of adapters


def adapters_of(module: nn.Module, ranks: int) -> tuple[nn.Module, dict[nn.Module, AdaptedExperts]]:
    """Return the experts that `module` is or adapts, and their adapters, outermost first."""
    adapters = {}
    while found := _adapted(module, ranks):
        adapters[module], module = found, found.inner
    return module, adapters


def with_adapters(model: nn.Module, experts: Modules, config: ShardConfig) -> Modules:
    """Return `experts`, each replaced by the outermost adapter around it."""
    wanted, inside = set(experts.values()), set[nn.Module]()
    around = {path for name in experts for path in (name, *parents(name))}
    result: Modules = {}
    for name, module in named_modules(model):
        if module in inside or name not in around:
            continue
        try:
            inner, adapters = adapters_of(module, config.expert_parallel_size)
        except ValueError as error:
            refuse([located(config, "moe_modules", f"{name!r} {error}")])
        if not wanted.isdisjoint(chain := {inner, *adapters}):
            result[name] = module
            inside |= chain
    return result


def _adapted(module: nn.Module, ranks: int) -> AdaptedExperts | None:
    return next(filter(None, (find(module, ranks) for find in ADAPTER_FINDERS)), None)
