"""Experts inside adapters that change their stacked weights, as LoRA does.

The outermost adapter is what gets split, and the experts inside it exchange the tokens.
"""

from torch import nn

from shardinit.adapters import ADAPTERS, AdaptedExperts
from shardinit.model import named_modules, parents
from shardinit.parallel.config import ShardConfig, located, refuse
from shardinit.parallel.selection import Modules


def adapters_of(module: nn.Module, ranks: int) -> tuple[nn.Module, dict[nn.Module, AdaptedExperts]]:
    """The experts that `module` is or adapts, and the adapters around them, outermost first."""
    adapters = {}
    while found := _adapted(module, ranks):
        adapters[module], module = found, found.inner
    return module, adapters


def with_adapters(model: nn.Module, experts: Modules, config: ShardConfig) -> Modules:
    """`experts`, each replaced by the outermost adapter around it."""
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
    return next(filter(None, (a.adapted_experts(module, ranks) for a in ADAPTERS)), None)
