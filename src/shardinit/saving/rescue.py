"""Write a model's state dict before `save` refuses it, so that the refusal costs no run."""

import glob
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from shardinit.errors import CheckpointError
from shardinit.exchange import Catalog, Exchange
from shardinit.messages import listed
from shardinit.ranks import Ranks
from shardinit.recipe import read_by
from shardinit.saving.folders import Folder, state_dict_folder, without_lost_state
from shardinit.saving.weights_files import can_store, check_dtypes
from shardinit.saving.writer import write
from shardinit.storage import RESCUE_PREFIX


def check_storable(folders: Sequence[Folder], catalog: Catalog) -> None:
    """Raise for tensors that safetensors cannot hold, while the others can still be rescued."""
    tensors = [tensor for folder in folders for tensor in folder.tensors]
    check_dtypes(tensors)
    names = dict.fromkeys(source.location for tensor in tensors for source in read_by(tensor))
    if odd := [name for name in names if not catalog.listings[name].is_plain]:
        raise CheckpointError(
            f"{listed(odd)} is quantised or sparse, and safetensors holds only plain tensors. "
            "Save this model with torch.distributed.checkpoint."
        )


def rescue(
    exchange: Exchange, path: Path, max_file_bytes: int, ranks: Ranks, *, force: bool
) -> str:
    """Write the state dict to a new subfolder of `path`, and return sentences that say so.

    Every rank calls this. An earlier subfolder is never replaced. Without `force`, the folder of
    another model must stay as it is, so the new folder is made beside it.
    """
    has_model = bool(glob.glob("*.safetensors", root_dir=path))
    is_taken = os.path.isfile(path) or (has_model and not force)
    home = path.resolve().parent if is_taken else path
    places = (home / f"{RESCUE_PREFIX}{number}" for number in itertools.count(1))
    place = ranks.gather(next(each for each in places if not os.path.lexists(each)))[0][1]
    tied, listings = exchange.tied_tensors(), exchange.catalog.listings
    fits = {name for name, each in listings.items() if each.is_plain and can_store(each.dtype)}
    left_out = [names[0].key for names in tied if names[0].key not in fits]
    if not (plain := [names for names in tied if names[0].key in fits]):
        return "Nothing was written."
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
        news += f" It lacks {listed(left_out)}, which safetensors cannot hold: pass allow_missing."
    if lost:
        news += f" It lacks {listed(lost)}, which cannot be pickled."
    return news
