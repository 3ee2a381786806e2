"""Make sure that all ranks are about to fill in parts of one and the same model."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardinit.errors import RecordingError
from shardinit.materializing.rank_seeds import RankSeeds, Spread, from_first_ranks
from shardinit.messages import listed
from shardinit.ranks import Ranks, identify
from shardinit.recipe import Recipe

_SEED, _ORDER, _OWN_SEEDS = "<seed>", "<order>", "<own seeds>"


def check_agreement(
    digests: Mapping[str, bytes],
    seed: int | None,
    ranks: Ranks,
    *,
    same_tensors: bool = True,
    order: Sequence[str] = (),
    seeded: Mapping[str, tuple[Recipe, Spread]] | None = None,
) -> dict[str, Recipe]:
    """Raise on every rank if they differ in the seed, or in the digest of a tensor's source.

    Without `same_tensors`, as across pipeline stages, only tensors of the same name must agree.
    Ranks with the same parameters must also have them in the same `order`: FSDP2 and DDP pack
    them into buffers by position.

    Ranks may differ in the seeds that the recorded code set. `seeded` has the tensors that depend
    on those. Returns a new recipe for each of them that takes another rank's seed.
    """
    mine: dict[str, Any] = {**digests} if seed is None else {**digests, _SEED: seed}
    mine[f"{_ORDER}{identify(sorted(order))}"] = tuple(order)
    mine[_OWN_SEEDS] = RankSeeds.of(seeded or {})
    disputed = ranks.disagreements(mine, same_keys=same_tensors)
    everyones_seeds = [seeds for seeds in disputed.pop(_OWN_SEEDS, {}) if seeds is not None]
    orders = [disputed.pop(key) for key in list(disputed) if key.startswith(_ORDER)]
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
    for differing in orders:
        (first, rank), (second, other), *_ = differing.items()
        a, b = next(
            ((a, b) for a, b in zip(first or (), second or (), strict=False) if a != b), ("?", "?")
        )
        raise RecordingError(
            f"The ranks register their parameters in different orders: rank {rank} has {a} where "
            f"rank {other} has {b}. Build modules in one order on every rank: iterate over a "
            "sorted list, not over a set."
        )
    return from_first_ranks(seeded or {}, everyones_seeds)
