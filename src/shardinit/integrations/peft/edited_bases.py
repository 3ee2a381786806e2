"""Find the frozen weights that no longer are those of the base which an adapter names.

Reading all of a large base would take far longer than saving its adapter. So each rank compares the
start of its own shards, which shows any change that is spread over a tensor, such as a merge.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardinit.errors import CheckpointError
from shardinit.exchange import Exchange
from shardinit.formats import open_checkpoint
from shardinit.integrations.transformers import unconverted_keys
from shardinit.messages import listed
from shardinit.model import join
from shardinit.sources import LazyTensor, Read, Reader

_SAMPLE_NUMEL = 4096
_MAX_DRIFT = 0.002  # of the norm. Merging and unmerging in bfloat16 leaves less.

logger = logging.getLogger("shardinit")


def edited_names(
    built: Any, path: str, config: Any, ours: Mapping[str, str], exchange: Exchange
) -> list[str]:
    """Return the names whose values on this rank differ from the base's files, if it has those.

    Args:
        built: The published base, on the meta device.
        path: Where the base lies in the model.
        config: The adapter's config.
        ours: The names to compare, by what they would be without the adapter's wrappers.
        exchange: Has this rank's shards.
    """
    from transformers.utils import cached_file

    base, listings = config.base_model_name_or_path, exchange.catalog.listings
    samples = {
        name: found
        for name in ours.values()
        if _is_plain_float(listings[name].dtype)
        if (found := list(exchange.own_samples(name, _SAMPLE_NUMEL)))
    }
    if not samples or getattr(built.config, "quantization_config", None):
        return []
    compared = []
    try:
        file = cached_file(base, "config.json", revision=config.revision, local_files_only=True)
        saved = open_checkpoint(Path(file).parent, verify=False).tensors if file else {}
        for name, key in unconverted_keys(built, saved).items():
            own, theirs = ours.get(join(path, name), ""), saved[key]
            if own in samples and _is_comparable(theirs, listings[own].shape):
                for (offsets, shape), values in samples[own]:
                    out = torch.empty(shape, dtype=torch.float32, device="cpu")
                    compared.append((own, values, Read(theirs, out, offsets)))
        with Reader() as reader:
            reader.read_many(read for *_, read in compared)
    except (OSError, ValueError, CheckpointError) as error:  # ValueError: no name of the hub
        logger.debug("The frozen weights were not compared with %s: %s", base, error)
        return []
    edited = list(dict.fromkeys(own for own, mine, read in compared if _differs(mine, read.out)))
    if edited:
        logger.warning("The adapter also holds what differs from %s: %s.", base, listed(edited))
    return edited


def _is_plain_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _is_comparable(saved: LazyTensor, shape: tuple[int, ...]) -> bool:
    return saved.shape == shape and _is_plain_float(saved.dtype)


def _differs(ours: Tensor, saved: Tensor) -> bool:
    """Return whether no cast explains the difference. The base may have been loaded in any."""
    casts = (saved.to(d).to(ours.dtype) for d in (torch.float32, torch.bfloat16, torch.float16))
    limit = _MAX_DRIFT * saved.norm()
    return all(torch.dist(ours.float(), cast.float()) > limit for cast in casts)
