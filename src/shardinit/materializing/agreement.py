"""Make sure that all ranks are about to fill in parts of one and the same model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardinit.errors import RecordingError
from shardinit.materializing.rank_seeds import RankSeeds, Spread, from_first_ranks
from shardinit.messages import listed
from shardinit.ranks import Ranks, identify
from shardinit.recipe import Recipe

_SEED, _ORDER = "<seed>", "<order>"


class Agreed(NamedTuple):
    recipes: Mapping[str, Recipe]  # in which each tensor has its first rank's seeds
    is_loading: bool  # whether any rank reads saved values


def agree_on_recipes(
    recipes: Mapping[str, Recipe],
    ranks: Ranks,
    seed: int | None,
    spread_of: Callable[[str], Spread],
    order: Sequence[str],
    same_tensors: bool,
) -> Agreed:
    """Raise on every rank if they differ in the seed or a recipe. See `fill` for the rest.

    Ranks may differ in the seeds that the recorded code set.
    """
    with ranks.fail_together() as shared:
        seeded = {name: (r, spread_of(name)) for name, r in recipes.items() if r.seeded()}
        mine: dict[str, Any] = {name: recipe.digest() for name, recipe in recipes.items()}
        if seed is not None:
            mine[_SEED] = seed
        mine[order_key := f"{_ORDER}{identify(sorted(order))}"] = identify(tuple(order))
        seeds = RankSeeds.of(seeded)
        shared.is_set = any(recipe.view.traits.is_saved for recipe in recipes.values())
        shared.compare((sorted(mine.items()), seeds.summary))
    reseeded = {}
    if shared.differs:
        disputed = ranks.differences(mine, same_keys=same_tensors)
        orders = [key for key in disputed if key.startswith(_ORDER)]
        _refuse_disputed({key: by for key, by in disputed.items() if key not in orders})
        if orders:
            own = {order_key: tuple(order)} if order_key == orders[0] else {}
            _refuse_orders(ranks.differences(own, same_keys=False))
        reseeded = from_first_ranks(seeded, seeds, ranks)
    return Agreed({**recipes, **reseeded} if reseeded else recipes, shared.is_set)


def _refuse_disputed(disputed: dict[str, dict[Any, int]]) -> None:
    """Raise for the first kind of difference, if there is any."""
    if seeds := disputed.get(_SEED):
        shown = listed(f"rank {rank} has {seed}" for seed, rank in seeds.items())
        raise RecordingError(
            f"The ranks disagree on the seed: {shown}. Pass the same seed on every rank: "
            "shards differ from each other without help."
        )
    if disputed:
        shown = listed("{} (ranks {} and {})".format(n, *by.values()) for n, by in disputed.items())
        raise RecordingError(
            f"The ranks disagree on {len(disputed)} of the model's tensors: {shown}.\n"
            "Build the same model on every rank. If its constructor uses Python's or NumPy's "
            "generator, give that one seed on all ranks before defer. If it seeds torch, do so "
            "on every rank, and with one seed for any values that it reads."
        )


def _refuse_orders(orders: dict[str, dict[Any, int]]) -> None:
    """Raise if ranks have the same names in different orders, since FSDP2 packs by position."""
    for differing in orders.values():
        (first, rank), (second, other) = differing.items()
        a, b = next((a, b) for a, b in zip(first, second, strict=True) if a != b)
        raise RecordingError(
            f"The ranks register their parameters in different orders: rank {rank} has {a} where "
            f"rank {other} has {b}. Build modules in one order on every rank: iterate over a "
            "sorted list, not over a set."
        )
