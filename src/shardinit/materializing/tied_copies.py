"""A checkpoint may hold a tied tensor once for each name. Each rank compares its own windows."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from shardinit.dtypes import raw_bytes
from shardinit.errors import CheckpointError
from shardinit.layout import chunks
from shardinit.messages import listed
from shardinit.recipe import Recipe, direct_source, lazy_replay, saved_in
from shardinit.recording import tensor_of, view_of
from shardinit.sources import Read, Reader, computed

_CHECKSUM_BYTES = 8 * 2**20


def one_of_equals(copies: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """A recorded tensor with the values of `copies`, whose replay raises where they differ."""
    recipes = [Recipe(view_of(copy)).cast(dtype) for copy in copies]
    sources = tuple(saved for recipe in recipes for saved in saved_in(recipe.view))
    if len(set(sources)) < 2:
        return copies[0]
    files = [direct_source(recipe.view) for recipe in recipes]
    if (first := files[0]) and all(
        f and (f.location, f.shape) == (first.location, first.shape) for f in files
    ):
        return tensor_of(dataclasses.replace(first, made_from=sources))  # stored only once
    key, shape, serve = sources[0].key, recipes[0].shape, functools.partial(_read_, recipes)
    return tensor_of(computed(key, shape, dtype, serve, made_from=sources))


def _read_(recipes: Sequence[Recipe], read: Read, reader: Reader) -> None:
    checksums = set()
    for recipe in recipes:  # one over the other, so comparing them takes no memory
        reader.read_many([Read(lazy_replay(read.tensor.key, recipe), read.out, read.offsets)])
        checksums.add(_checksum(read.out))
    if len(checksums) > 1:
        keys = [saved_in(recipe.view)[0].key for recipe in recipes]
        raise CheckpointError(
            f"The model ties {listed(keys)}, but the checkpoint has different values for "
            f"them, so it is of an untied model. Untie yours before you shard it: inside defer, "
            "give each its own nn.Parameter. transformers does so itself, if you call "
            "from_pretrained inside defer."
        )


def _checksum(tensor: Tensor) -> int:
    checksum = 0
    for chunk in chunks(tensor.shape, _CHECKSUM_BYTES // tensor.dtype.itemsize):
        checksum = zlib.crc32(raw_bytes(tensor[chunk.slices]), checksum)
    return checksum
