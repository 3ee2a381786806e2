"""Make sure that all ranks are about to fill in parts of one and the same model."""

from collections.abc import Mapping

from shardinit.errors import RecordingError
from shardinit.layout import Ranks
from shardinit.messages import listed

_SEED = "<seed>"


def check_agreement(
    digests: Mapping[str, bytes], seed: int | None, ranks: Ranks, *, same_tensors: bool = True
) -> None:
    """Raise on every rank if they differ in the seed, or in the digest of a tensor's source.

    Without `same_tensors`, as across pipeline stages, only tensors of the same name must agree.
    """
    mine: dict[str, object] = {**digests} if seed is None else {**digests, _SEED: seed}
    disputed = ranks.disagreements(mine, same_keys=same_tensors)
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
            "generator, give that one seed on all ranks before defer."
        )
