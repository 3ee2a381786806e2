"""Turn a config's patterns into modules, and refuse what cannot work. Changes nothing."""

import warnings
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardinit.model import MAX_INDEX, join, match_modules, named_modules, parents
from shardinit.parallel.blocks import has_forward, is_norm_or_router, repeated_blocks
from shardinit.parallel.config import ShardConfig, job_of, located, refuse
from shardinit.parallel.config.nested_keys import Job
from shardinit.parallel.optional import optional_modules

Modules = dict[str, nn.Module]  # by canonical name, in the model's order

_KEYS = ("sub_modules_to_wrap", "ignored_modules", "recompute_modules", "moe_modules")
_HOOKS = "parallel.fsdp_plan.hook_modules"


@dataclass(frozen=True)
class Selection:
    """The part that each module plays. A *unit* is a module that `fully_shard` is applied to."""

    blocks: Modules  # the units that are listed or found, with their wrappers, in prefetch order
    aligned: Modules  # norms and routers that are units of their own
    experts: Modules  # units of their own if the expert-parallel size is above 1
    ignored: Modules
    recomputed: Modules


def select(
    model: nn.Module, config: ShardConfig, on_miss: Callable[[str], None] | None = None
) -> Selection:
    """A pattern that matches nothing raises `ConfigError`, unless `on_miss` takes the message."""
    problems: list[str] = []
    listed, ignored, recomputed, experts, hooks = (
        _match(model, config, key, patterns, problems, on_miss or problems.append)
        for key, patterns in _patterns(config).items()
    )
    refuse(problems)
    outermost: Modules = {}
    for name, module in named_modules(model):
        outermost.setdefault(name, module)
    sharded = {name for name, module in named_modules(model) if isinstance(module, FSDPModule)}
    experts = {name: module for name, module in experts.items() if not is_under(name, ignored)}
    closed = {*ignored, *sharded, *(experts if config.expert_parallel_size > 1 else ())}

    is_default = config.sub_modules_to_wrap is None
    optional = optional_modules(model) if is_default or config.align_fsdp_param_groups else set()
    wanted = set(repeated_blocks(model, optional) if is_default else listed)
    wanted = {_gatherer(name, hooks) for name in wanted} - {""}
    blocks = {n: m for n, m in outermost.items() if n in wanted and not is_under(n, closed)}
    if job := job_of(config):
        blocks = _in_listed_order(model, blocks, config.sub_modules_to_wrap or ())
        _warn_of_dispatcher(job, config, experts)
    aligned: Modules = {}
    if config.align_fsdp_param_groups:
        closed |= optional - {around for name in blocks for around in (name, *parents(name))}
        for name, module in dict(named_modules(model)).items():
            is_open = name not in blocks and not is_under(name, closed)
            if is_open and is_under(name, blocks) and is_norm_or_router(name, module):
                aligned[name] = outermost[name]
                closed.add(name)
    return Selection(blocks, aligned, experts, ignored, recomputed)


def is_under(name: str, names: Container[str]) -> bool:
    """Whether `name` is one of `names`, or lies below one."""
    return name in names or any(parent in names for parent in parents(name))


def _patterns(config: ShardConfig) -> dict[str, Sequence[str]]:
    patterns = {key: getattr(config, key) or () for key in _KEYS}
    job = job_of(config)
    if job and config.expert_parallel_size == 1:  # job files list their experts even so
        patterns["moe_modules"] = ()
    return patterns | {_HOOKS: job.parallel.fsdp_plan.hook_modules if job else ()}


def _match(
    model: nn.Module,
    config: ShardConfig,
    key: str,
    patterns: Sequence[str],
    problems: list[str],
    on_miss: Callable[[str], None],
) -> Modules:
    found: dict[nn.Module, str] = {}
    misses: list[str] = []
    is_nested = job_of(config) is not None
    for pattern in patterns:
        matched, missed = (_match_nested if is_nested else _match_flat)(pattern, model)
        misses += [located(config, key, miss, pattern) for miss in missed]
        if key in ("sub_modules_to_wrap", "recompute_modules", _HOOKS):
            problems += [located(config, key, m, pattern) for m in _never_called(matched)[:1]]
        found = {module: name for name, module in matched.items()} | found
    # One job file serves models that lack some of its parts.
    if not (is_nested and found):
        for miss in misses:
            on_miss(miss)
    if not found:
        return {}
    # An ignored module is ignored at each of its paths. For the other keys, one path is enough.
    return {
        name: module
        for name, module in named_modules(model)
        if module in found and (key == "ignored_modules" or found[module] == name)
    }


def _match_flat(pattern: str, model: nn.Module) -> tuple[Modules, list[str]]:
    misses: list[str] = []
    return match_modules(pattern, model, on_miss=misses.append), misses


def _match_nested(pattern: str, model: nn.Module) -> tuple[Modules, list[str]]:
    """In a job file, `{*}` stands only for a number, and a listed index need not exist."""
    matched, _ = _match_flat(pattern.replace("{*}", f"{{0-{MAX_INDEX}}}"), model)
    if matched:
        return matched, []
    _, misses = _match_flat(pattern, model)
    return {}, misses or [f"{pattern!r} matches no module: here '{{*}}' stands only for a number."]


def _gatherer(name: str, hooks: Container[str]) -> str:
    """A unit inside one of `hook_modules` is gathered with it, so it joins that module's unit."""
    return next((around for around in (name, *parents(name)) if around in hooks), name)


def _in_listed_order(model: nn.Module, blocks: Modules, patterns: Sequence[str]) -> Modules:
    """By the last pattern that matches each, with a unit before those inside it."""
    places = {name: i for i, text in enumerate(patterns) for name in _match_nested(text, model)[0]}
    for name, place in list(places.items()):
        for parent in parents(name):  # one of `hook_modules` need not be listed itself
            places.setdefault(parent, place)
    return {
        around: blocks[around]
        for name in sorted(blocks, key=lambda name: places.get(name, 0))
        for around in reversed((name, *parents(name)))
        if around in blocks
    }


def _warn_of_dispatcher(job: Job, config: ShardConfig, experts: Modules) -> None:
    dispatcher = job.parallel.ep_plan.dispatcher
    plain = [name for name, module in experts.items() if not hasattr(module, "ep_forward")]
    if plain and dispatcher != "alltoall":
        message = (
            f"{dispatcher} is for an ep_forward to read, and {plain[0]!r} has none. "
            "Its tokens go by all-to-all, with the same results."
        )
        warnings.warn(located(config, "parallel.ep_plan.dispatcher", message), stacklevel=5)


def _never_called(matched: Modules) -> list[str]:
    return [
        f"{name!r} is a {type(module).__name__} with no forward, so it is never called. "
        f"Did you mean {join(name, '{*}')!r}?"
        for name, module in matched.items()
        if name and not has_forward(module)
    ]
