"""What a job file means once the model and the ranks are known."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardinit.integrations.mindspeed.schema import PATHS, ExpertPlan, Parallel
from shardinit.model import MAX_INDEX, parents
from shardinit.parallel.config import Dialect, Match, Modules, ShardConfig, dialect_of

_HOOKS = "parallel.fsdp_plan.hook_modules"


@dataclass(frozen=True)
class JobDialect(Dialect):
    parallel: Parallel

    def key_path(self, key: str) -> str:
        return PATHS.get(key, key)

    def patterns(self, flat: Mapping[str, Any]) -> dict[str, Sequence[str]]:
        patterns = super().patterns(flat)
        if flat["expert_parallel_size"] == 1:  # job files list their experts even so
            patterns["moe_modules"] = ()
        return patterns | {_HOOKS: self.parallel.fsdp_plan.hook_modules}

    def match(self, patterns: Sequence[str], model: nn.Module) -> list[Match]:
        """One job file serves models that lack some of its parts, so one match is enough."""
        matches = [_match_numbers(pattern, model) for pattern in patterns]
        return [match for match in matches if match.modules] or matches

    def unit_of(self, name: str, found: Mapping[str, Modules]) -> str:
        """A module inside one of `hook_modules` is gathered with it, so it joins that unit."""
        return next((outer for outer in (name, *parents(name)) if outer in found[_HOOKS]), name)

    def in_prefetch_order(self, units: Modules, listed: Sequence[Match]) -> Iterable[str]:
        """Order by the last pattern that matches each unit, with a unit before those inside it."""
        places = {name: place for place, match in enumerate(listed) for name in match.modules}
        for name, place in list(places.items()):
            for parent in parents(name):  # one of `hook_modules` need not be listed itself
                places.setdefault(parent, place)
        return dict.fromkeys(
            outer
            for name in sorted(units, key=lambda name: places.get(name, 0))
            for outer in reversed((name, *parents(name)))
            if outer in units
        )

    def expert_warnings(self, experts: Modules) -> Mapping[str, str]:
        dispatcher = self.parallel.ep_plan.dispatcher
        plain = [name for name, module in experts.items() if not hasattr(module, "ep_forward")]
        if not plain or dispatcher == "alltoall":
            return {}
        return {
            "parallel.ep_plan.dispatcher": (
                f"{dispatcher} is for an ep_forward to read, and {plain[0]!r} has none. "
                "Its tokens go by all-to-all, with the same results."
            )
        }

    def rank_problems(self, ranks: int) -> Mapping[str, str]:
        parallel, problems = self.parallel, {}
        if parallel.data_parallel_size not in (None, ranks):
            problems["parallel.data_parallel_size"] = (
                f"{parallel.data_parallel_size} differs from the {ranks} data-parallel ranks. "
                "Remove the key."
            )
        rest, remainder = divmod(ranks, parallel.expert_parallel_size)
        shards = parallel.expert_fully_shard_parallel_size
        if parallel.splits_experts and not remainder and shards not in (None, 1, rest):
            problems[PATHS["reshard_local_experts"]] = (
                f"a rank's experts are sharded over all {rest} ranks that hold them or over none, "
                f"not over {shards}. Remove the key, or write 1."
            )
        return problems

    def settings(self) -> Mapping[str, object]:
        hooks, plan = self.parallel.fsdp_plan.hook_modules, self.parallel.ep_plan
        return {"hook_modules": hooks, "ep_plan": tuple(plan)}


def expert_plan(config: ShardConfig) -> ExpertPlan:
    """Return what an `ep_forward` gets as `ep_plan=`. A flat config gives the defaults."""
    dialect = dialect_of(config)
    plan = dialect.parallel.ep_plan if isinstance(dialect, JobDialect) else ExpertPlan()
    modules = config.moe_modules
    return plan.model_copy(update={"apply_modules": modules, "apply_efsdp_modules": modules})


def _match_numbers(pattern: str, model: nn.Module) -> Match:
    """In a job file, `{*}` stands only for a number, and a listed index need not exist."""
    if modules := Match.of(pattern.replace("{*}", f"{{0-{MAX_INDEX}}}"), model).modules:
        return Match(pattern, modules, [])
    other = f"{pattern!r} matches no module: here '{{*}}' stands only for a number."
    return Match(pattern, {}, Match.of(pattern, model).misses or [other])
