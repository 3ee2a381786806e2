"""The deferred tensors of a model as lazy tensors, which replay what `materialize` would write."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import nn

from shardinit.errors import CheckpointError
from shardinit.layout import has_no_values, holds_no_window
from shardinit.materializing import (
    Spread,
    agree_on_recipes,
    check_same_files,
    no_guard,
    plan_sources,
    plan_with_stand_ins,
)
from shardinit.messages import listed
from shardinit.model import ModelTensor
from shardinit.parallel import fsdp_units
from shardinit.ranks import Ranks
from shardinit.recipe import DrawName, Recipe, lazy_replay, saved_in
from shardinit.sources import LazyTensor


@no_guard()
def deferred_tensors(
    stages: Sequence[nn.Module],
    ranks: Ranks,
    seed: int | None,
    max_scratch_bytes: int,
    *,
    verify: bool = True,
) -> dict[int, LazyTensor]:
    """Return a lazy tensor for the `id` of each meta tensor, with its global values. Collective.

    The ranks agree on the seed, the recipes and, with `verify`, the files, as in `materialize`.
    The model stays deferred.
    """
    targets: dict[str, list[tuple[nn.Module, ModelTensor]]] = {}
    recipes: dict[str, Recipe] = {}
    with ranks.fail_together() as is_deferred:
        for stage in stages:
            for target, recipe in _planned(stage, seed, max_scratch_bytes):
                targets.setdefault(target.name, []).append((stage, target))
                first = recipes.setdefault(target.name, recipe)
                if first is not recipe and first.digest() != recipe.digest():
                    raise CheckpointError(
                        f"Two stages would give {target.name} different values. Give each "
                        "pipeline stage its names from the whole model."
                    )
        is_deferred.is_set = bool(recipes)
    units = functools.cache(fsdp_units)

    def spread_of(name: str) -> Spread:
        stage, target = targets[name][0]
        return Spread.of(target.slots[0], units(stage))

    agreed: Mapping[str, Recipe] = recipes
    if is_deferred.is_set and ranks.groups:
        used_seed = seed if any(recipe.is_random for recipe in recipes.values()) else None
        agreed, is_loading = agree_on_recipes(
            recipes, ranks, used_seed, spread_of, (), same_tensors=False
        )
        if is_loading and verify and not ranks.is_fake:
            check_same_files([t for each in agreed.values() for t in saved_in(each.view)], ranks)
    return {
        id(target.tensor): replace(
            lazy_replay(name, recipe, seed, max_scratch_bytes), stamp=_own_seeds(recipe)
        )
        for name, recipe in agreed.items()
        for _, target in targets[name]
    }


def _planned(
    model: nn.Module, seed: int | None, max_scratch_bytes: int
) -> list[tuple[ModelTensor, Recipe]]:
    tensors = [*model.parameters(), *model.buffers()]
    if not any(map(has_no_values, tensors)):
        return []
    plan = functools.partial(plan_sources, model, seed=seed, max_scratch_bytes=max_scratch_bytes)
    sources = plan_with_stand_ins(model, tensors, plan).sources
    if empty := [target.name for target, _ in sources if holds_no_window(target.tensor)]:
        raise CheckpointError(
            f"This rank holds no window of {listed(empty)}, so it has recorded no values for that. "
            "Call shardinit.materialize before save."
        )
    return [(target, chosen.recipe) for target, chosen in sources]


def _own_seeds(recipe: Recipe) -> bytes:
    """Describe the seeds that the recorded code set. Agreed recipes differ only in those."""
    seeds = [
        (each.origin, each.text, each.start) if isinstance(each, DrawName) else each.origin
        for each in recipe.seeded()
    ]
    return repr(seeds).encode()
