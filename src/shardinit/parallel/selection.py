"""Turn a config's patterns into modules, and refuse what cannot work. Changes nothing."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardinit.model import join, match_modules, named_modules, parents
from shardinit.parallel.blocks import has_forward, is_norm_or_router, repeated_blocks
from shardinit.parallel.config import ShardConfig, located, refuse

Modules = dict[str, nn.Module]  # by canonical name, in the model's order

_KEYS = ("sub_modules_to_wrap", "ignored_modules", "recompute_modules", "moe_modules")


@dataclass(frozen=True)
class Selection:
    """The part that each module plays. A *unit* is a module that `fully_shard` is applied to."""

    blocks: Modules  # the units that are listed or found, each with its wrappers
    aligned: Modules  # norms and routers that are units of their own
    experts: Modules  # units of their own if the expert-parallel size is above 1
    ignored: Modules
    recomputed: Modules


def select(
    model: nn.Module, config: ShardConfig, on_miss: Callable[[str], None] | None = None
) -> Selection:
    """A pattern that matches nothing raises `ConfigError`, unless `on_miss` takes the message."""
    problems: list[str] = []
    listed, ignored, recomputed, experts = (
        _match(model, config, key, problems, on_miss or problems.append) for key in _KEYS
    )
    refuse(problems)
    outermost: Modules = {}
    for name, module in named_modules(model):
        outermost.setdefault(name, module)
    sharded = {name for name, module in named_modules(model) if isinstance(module, FSDPModule)}
    experts = {name: module for name, module in experts.items() if not is_under(name, ignored)}
    closed = {*ignored, *sharded, *(experts if config.expert_parallel_size > 1 else ())}

    wanted = set(repeated_blocks(model) if config.sub_modules_to_wrap is None else listed) - {""}
    blocks = {n: m for n, m in outermost.items() if n in wanted and not is_under(n, closed)}
    aligned: Modules = {}
    if config.align_fsdp_param_groups:
        for name, module in dict(named_modules(model)).items():
            is_open = name not in blocks and not is_under(name, closed)
            if is_open and is_under(name, blocks) and is_norm_or_router(name, module):
                aligned[name] = outermost[name]
                closed.add(name)
    return Selection(blocks, aligned, experts, ignored, recomputed)


def is_under(name: str, names: Container[str]) -> bool:
    """Whether `name` is one of `names`, or lies below one."""
    return name in names or any(parent in names for parent in parents(name))


def _match(
    model: nn.Module,
    config: ShardConfig,
    key: str,
    problems: list[str],
    on_miss: Callable[[str], None],
) -> Modules:
    found: dict[nn.Module, str] = {}
    for pattern in getattr(config, key) or ():
        misses: list[str] = []
        matched = match_modules(pattern, model, on_miss=misses.append)
        for miss in misses:
            on_miss(located(config, key, miss, pattern))
        if key in ("sub_modules_to_wrap", "recompute_modules"):
            problems += [located(config, key, m, pattern) for m in _never_called(matched)[:1]]
        found = {module: name for name, module in matched.items()} | found
    if not found:
        return {}
    # An ignored module is ignored at each of its paths. For the other keys, one path is enough.
    return {
        name: module
        for name, module in named_modules(model)
        if module in found and (key == "ignored_modules" or found[module] == name)
    }


def _never_called(matched: Modules) -> list[str]:
    return [
        f"{name!r} is a {type(module).__name__} with no forward, so it is never called. "
        f"Did you mean {join(name, '{*}')!r}?"
        for name, module in matched.items()
        if name and not has_forward(module)
    ]
