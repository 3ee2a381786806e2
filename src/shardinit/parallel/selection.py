"""Turn a config's patterns into modules, and refuse what cannot work. Changes nothing."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardinit.model import is_under, join, named_modules, parents
from shardinit.parallel.blocks import is_norm_or_router, repeated_blocks
from shardinit.parallel.config import (
    PATTERN_KEYS,
    Match,
    Modules,
    ShardConfig,
    dialect_of,
    located,
    refuse,
)
from shardinit.parallel.optional import optional_modules
from shardinit.parallel.runtime import has_forward

# Gathering fewer parameters than this, with their gradients, takes at most 2 GiB in float32.
LARGE_NUMEL = 2**28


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
    """Return the part that `config` gives each module of `model`.

    A pattern that matches nothing raises `ConfigError`, unless `on_miss` takes the message.
    """
    dialect = dialect_of(config)
    patterns = dialect.patterns(dict(config))
    matches = {key: dialect.match(texts, model) for key, texts in patterns.items()}
    _check_matches(config, matches, on_miss)
    found = {key: _matched_modules(model, key, matches[key]) for key in matches}
    listed, ignored, recomputed, experts = (found[key] for key in PATTERN_KEYS)
    outermost: Modules = {}
    for name, module in named_modules(model):
        outermost.setdefault(name, module)
    sharded = {name for name, module in named_modules(model) if isinstance(module, FSDPModule)}
    experts = {name: module for name, module in experts.items() if not is_under(name, ignored)}
    closed = {*ignored, *sharded, *(experts if config.expert_parallel_size > 1 else ())}

    is_default = config.sub_modules_to_wrap is None
    optional = optional_modules(model) if is_default or config.align_fsdp_param_groups else set()
    wanted = set(repeated_blocks(model, optional) if is_default else listed)
    wanted = {dialect.unit_of(name, found) for name in wanted} - {""}
    blocks = {n: m for n, m in outermost.items() if n in wanted and not is_under(n, closed)}
    order = dialect.in_prefetch_order(blocks, matches["sub_modules_to_wrap"])
    blocks = {name: blocks[name] for name in order}
    for key, message in dialect.expert_warnings(experts).items():
        warnings.warn(located(config, key, message), stacklevel=4)
    aligned: Modules = {}
    if config.align_fsdp_param_groups:
        closed |= optional - {around for name in blocks for around in (name, *parents(name))}
        for name, module in dict(named_modules(model)).items():
            is_open = name not in blocks and not is_under(name, closed)
            if is_open and is_under(name, blocks) and is_norm_or_router(name, module):
                aligned[name] = outermost[name]
                closed.add(name)
    return Selection(blocks, aligned, experts, ignored, recomputed)


def warn_of_large_root(model: nn.Module, selection: Selection, config: ShardConfig) -> None:
    """Warn if the default units leave large towers to the root, and say how to shard those."""
    if config.sub_modules_to_wrap is not None:
        return
    modules = dict(named_modules(model))
    sharded = {name for name, module in modules.items() if isinstance(module, FSDPModule)}
    closed = {*selection.blocks, *selection.ignored, *selection.experts, *sharded}
    left = [name for name in repeated_blocks(model, ()) if not is_under(name, closed)]
    numel = sum(p.numel() for p in {p for name in left for p in modules[name].parameters()})
    if numel >= LARGE_NUMEL:
        every = _as_patterns([*left, *selection.blocks])
        warnings.warn(
            f"Ranks may skip {_as_patterns(left)}, so these are no FSDP2 units, and each rank "
            f"gathers their {numel:,} parameters at once. If every rank calls them in every step, "
            f"save that memory with sub_modules_to_wrap: {every}.",
            stacklevel=5,
        )


def _as_patterns(names: Iterable[str]) -> list[str]:
    """Return patterns for exactly these modules, with one for each run of indices."""
    patterns: list[str] = []
    indices: dict[str, list[int]] = defaultdict(list)
    for name in names:
        parent, _, part = name.rpartition(".")
        if part.isdecimal():
            indices[parent].append(int(part))
        else:
            patterns.append(name)
    for parent, found in indices.items():
        is_run = len(found) > 1 and found == list(range(found[0], found[-1] + 1))
        text = f"{found[0]}-{found[-1]}" if is_run else ",".join(map(str, found))
        patterns.append(join(parent, f"{{{text}}}"))
    return patterns


def _check_matches(
    config: ShardConfig,
    matches: Mapping[str, Sequence[Match]],
    on_miss: Callable[[str], None] | None,
) -> None:
    problems: list[str] = []
    for key in matches:
        for pattern, modules, misses in matches[key]:
            for miss in misses:
                (on_miss or problems.append)(located(config, key, miss, pattern))
            if key not in ("ignored_modules", "moe_modules"):
                problems += [located(config, key, m, pattern) for m in _never_called(modules)[:1]]
    refuse(problems)


def _matched_modules(model: nn.Module, key: str, matches: Sequence[Match]) -> Modules:
    """Return the modules of one key's patterns, in the model's order."""
    found: dict[nn.Module, str] = {}
    for match in matches:
        found = {module: name for name, module in match.modules.items()} | found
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
