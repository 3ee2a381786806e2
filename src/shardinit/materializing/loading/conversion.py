"""Turn a checkpoint into a state dict of recorded tensors, in the layout that the model has.

Call it while recording. Model libraries add their own translations to `CONVERTERS`.
"""

import functools
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shardinit._torch import EXTRA_STATE_KEY, no_modes
from shardinit.dtypes import raw_bytes
from shardinit.errors import CheckpointError
from shardinit.formats import Checkpoint, ExtraState
from shardinit.layout import chunks, global_shape_of
from shardinit.materializing.loading.keys import KeyMap
from shardinit.materializing.loading.packed import plain_entries
from shardinit.messages import listed
from shardinit.model import ModelTensor, global_names, is_extra_state, join, named_modules
from shardinit.recipe import Recipe, direct_source, lazy_replay, saved_in
from shardinit.recording import tensor_of, view_of
from shardinit.sources import Read, Reader, computed

_CHECKSUM_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Conversion:
    """Saved tensors under the names, and in the shapes, that a model has for them."""

    tensors: Mapping[str, Tensor]
    never_saved: Collection[str] = ()  # the model's library leaves these to the constructor
    # Keys that fit no tensor: the name that each would have, or None if the library ignores it.
    unmatched: Mapping[str, str | None] = field(default_factory=dict)
    packed_keys: Collection[str] = ()  # of the codes and scales that are decoded
    refusal: str = ""  # if the quantisation is one that we do not decode, why tensors may not fit


class Converter(Protocol):
    def __call__(
        self, model: nn.Module, saved: Conversion, wanted: Collection[str], /
    ) -> Conversion:
        """Translate the keys and layouts that the library publishes into those of `model`.

        Return `saved` for another library's model. This runs while recording, so any torch code
        will do, and nothing is read.
        """


CONVERTERS: list[Converter] = []  # each takes the result of the one before


def converted_for(
    model: nn.Module,
    state: Mapping[str, Tensor],
    checkpoint: Checkpoint,
    key_map: KeyMap | None,
    wanted: set[str],
) -> Conversion:
    """Return the checkpoint's tensors and extra state, under the model's names.

    `state` is the model's state dict, and `wanted` has the names in it that are to be loaded.
    """
    global_keys = global_names(model) if checkpoint.extra_state else {}
    takes_extra_state = {
        global_keys.get(key := join(name, EXTRA_STATE_KEY), key).rpartition(".")[0]
        for name, module in (named_modules(model) if checkpoint.extra_state else ())
        if type(module).set_extra_state is not nn.Module.set_extra_state
    }
    with no_modes():
        entries, plain = plain_entries(model, state, checkpoint, key_map)
    ready: dict[str, Any] = {}
    to_convert = {}
    for name, entry in entries.items():
        if isinstance(entry, ExtraState):
            if name.rpartition(".")[0] in takes_extra_state:  # other modules' may be unreadable
                with no_modes():
                    ready[name] = entry.read()
        # Some conversions keep the name and the shape, and would scramble a model's own state dict.
        elif is_extra_state(name) or (
            checkpoint.is_state_dict
            and name in state
            and global_shape_of(state[name]) == entry.shape
        ):
            ready[name] = tensor_of(entry)
        else:
            to_convert[name] = tensor_of(entry)
    conversion = Conversion(to_convert)
    for convert in CONVERTERS:
        conversion = convert(model, conversion, wanted - ready.keys())
    tensors = {**conversion.tensors, **ready}
    return replace(
        conversion, tensors=tensors, packed_keys=plain.packed_keys, refusal=plain.refusal
    )


def with_ties_compared(
    saved: Mapping[str, Tensor], targets: Iterable[ModelTensor]
) -> dict[str, Tensor]:
    """Return `saved`, with one tensor under all names of a tie that is saved several times.

    Reading that tensor raises where the saved copies differ. Each rank compares its own windows.
    """
    result = dict(saved)
    for target in targets:
        copies = [saved[name] for name in target.names if name in saved]
        if len(copies) > 1 and all(copy.shape == global_shape_of(target.tensor) for copy in copies):
            result |= dict.fromkeys(target.names, _one_of_equals(copies, target.tensor.dtype))
    return result


def _one_of_equals(copies: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    recipes = [Recipe(view_of(copy)).cast(dtype) for copy in copies]
    sources = tuple(saved for recipe in recipes for saved in saved_in(recipe.view))
    if len(set(sources)) < 2:
        return copies[0]
    files = [direct_source(recipe.view) for recipe in recipes]
    if (first := files[0]) and all(
        f and (f.location, f.shape) == (first.location, first.shape) for f in files
    ):
        return tensor_of(replace(first, made_from=sources))  # stored only once
    key, shape, serve = (
        sources[0].key,
        recipes[0].shape,
        functools.partial(_read_and_compare_, recipes),
    )
    return tensor_of(computed(key, shape, dtype, serve, made_from=sources))


def _read_and_compare_(recipes: Sequence[Recipe], read: Read, reader: Reader) -> None:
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
