"""Make sure that all ranks read copies of one checkpoint."""

from collections.abc import Iterable

from shardinit.checkpoint.saved import Saved
from shardinit.errors import CheckpointError
from shardinit.layout import Ranks
from shardinit.messages import listed


def check_same_files(tensors: Iterable[Saved], ranks: Ranks) -> None:
    """Raise on every rank if a key that several read differs between their files. Collective."""
    if disputed := ranks.disagreements({t.key: t.stamp for t in tensors}, same_keys=False):
        raise CheckpointError(
            f"The ranks disagree on the saved values of {listed(disputed)}: their copies of the "
            "checkpoint differ. Give every rank the same files."
        )
