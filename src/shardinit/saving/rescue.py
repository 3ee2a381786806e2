"""Write a model's state dict before `save` refuses it, so that the refusal costs no run."""

import itertools
import os
from pathlib import Path

from shardinit.errors import CheckpointError
from shardinit.exchange import Exchange
from shardinit.messages import listed
from shardinit.ranks import Ranks
from shardinit.saving.folders import state_dict_folder, without_lost_state
from shardinit.saving.writer import write
from shardinit.storage import RESCUE_PREFIX


def rescue(exchange: Exchange, path: Path, max_file_bytes: int, ranks: Ranks) -> str:
    """Write the state dict to a new subfolder of `path`, and return sentences that say so.

    Every rank calls this. An earlier subfolder is never replaced.
    """
    places = (path / f"{RESCUE_PREFIX}{number}" for number in itertools.count(1))
    place = ranks.gather(next(each for each in places if not os.path.lexists(each)))[0][1]
    tied, listings = exchange.tied_tensors(), exchange.catalog.listings
    left_out = [names[0].key for names in tied if not listings[names[0].key].is_plain]
    plain = [names for names in tied if listings[names[0].key].is_plain]
    try:
        folders, lost = without_lost_state([state_dict_folder(plain)])
        write(folders, place, max_file_bytes=max_file_bytes, ranks=ranks, exchange=exchange)
    except CheckpointError as error:
        return f"The state dict could not be written either: {error}"
    news = (
        f"The state dict is saved in {place}, with the lowest rank's copy of each tensor. To get "
        f"it back, build the model again and call shardinit.load(model, {str(place)!r})."
    )
    if left_out:
        news += f" It lacks the quantised or sparse {listed(left_out)}: pass allow_missing."
    if lost:
        news += f" It lacks {listed(lost)}, which cannot be pickled."
    return news
