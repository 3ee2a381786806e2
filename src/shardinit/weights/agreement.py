"""Make sure that all ranks are about to fill in parts of one and the same model."""

import hashlib

import torch

from shardinit.errors import RecordingError
from shardinit.layout import Ranks
from shardinit.weights.plan import Plan

_SEED = "<seed>"


def check_agreement(plan: Plan, ranks: Ranks, *, same_tensors: bool) -> None:
    """One small all-reduce on each group, and more only where ranks differ.

    Without `same_tensors`, as across pipeline stages, only tensors of the same name must agree.
    """
    if not ranks.groups:
        return
    mine = {target.name: source.digest().hex() for target, source in plan.sources}
    if plan.seed is not None:
        mine[_SEED] = str(plan.seed)
    digest = hashlib.blake2b(repr(sorted(mine.items())).encode(), digest_size=7).digest()
    number = int.from_bytes(digest)
    bounds = torch.tensor([number, -number], dtype=torch.int64, device="cpu")
    highest, negated_lowest = ranks.max(bounds).tolist()
    if highest == -negated_lowest:
        return

    everyone = ranks.gather(mine)
    holders: dict[str, dict[str | None, int]] = {}  # the first rank with each value of each name
    for name in dict.fromkeys(name for _, theirs in everyone for name in theirs):
        for rank, theirs in everyone:
            if same_tensors or name in theirs:
                holders.setdefault(name, {}).setdefault(theirs.get(name), rank)
    disputed = {name: values for name, values in holders.items() if len(values) > 1}
    if seeds := disputed.get(_SEED):
        listed = ", ".join(f"rank {rank} has {seed}" for seed, rank in list(seeds.items())[:4])
        raise RecordingError(
            f"The ranks disagree on the seed: {listed}. Pass the same seed on every rank: "
            "shards differ from each other without help."
        )
    if disputed:
        listed = ", ".join(
            "{} (ranks {} and {})".format(name, *values.values())
            for name, values in list(disputed.items())[:10]
        )
        raise RecordingError(
            f"The ranks disagree on {len(disputed)} of the model's tensors: {listed}.\n"
            "Build the same model on every rank. If its constructor uses Python's or NumPy's "
            "generator, give that one seed on all ranks before defer."
        )
