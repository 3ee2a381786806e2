"""Give a checkpoint's tensors the model's names, with plain weights in the place of packed ones."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace

from torch import nn

from shardinit.errors import CheckpointError
from shardinit.formats import (
    Checkpoint,
    ExtraState,
    Quantisation,
    Unpacked,
    may_be_packed,
    stated_in,
    unpacked,
)
from shardinit.materializing.loading.keys import KeyMap, renamed, renamer
from shardinit.sources import LazyTensor

QUANTISATION_FINDERS: list[Callable[[nn.Module], Quantisation | None]] = []
"""Each returns what a model's own config says about the checkpoint that it was published with."""


def plain_entries(
    model: nn.Module, names: Collection[str], checkpoint: Checkpoint, key_map: KeyMap | None
) -> tuple[dict[str, LazyTensor | ExtraState], Unpacked]:
    """Return the renamed tensors and extra state, and what was decoded. `names` are the model's."""
    entries: dict[str, LazyTensor | ExtraState] = {**checkpoint.tensors, **checkpoint.extra_state}
    if not may_be_packed(checkpoint.tensors):
        return renamed(entries, key_map, names), Unpacked({})
    stated, decoded = _quantisation(model, checkpoint), frozenset[str]()
    if key_map is not None:
        found = Unpacked(checkpoint.tensors)
        with contextlib.suppress(CheckpointError):  # `key_map` may mend that, or leave it out
            found = unpacked(checkpoint.tensors, names, stated)
        key_map = renamer(key_map, [*entries, *found.tensors])
        weights = {key: t for key, t in found.tensors.items() if t is not entries.get(key)}
        if moved := {key: t for key, t in weights.items() if _leaves_its_scales(t, key_map)}:
            decoded = frozenset(part.key for weight in moved.values() for part in weight.made_from)
            kept = {*found.tensors, *found.packed_keys, *checkpoint.extra_state} - decoded
            entries = {key: entry for key, entry in entries.items() if key in kept} | moved
    entries = renamed(entries, key_map, names)
    stored = {name: entry for name, entry in entries.items() if isinstance(entry, LazyTensor)}
    plain = unpacked(stored, names, stated) if may_be_packed(stored) else Unpacked(stored)
    entries = {name: entry for name, entry in entries.items() if name not in stored}
    return entries | {**plain.tensors}, replace(plain, packed_keys=plain.packed_keys | decoded)


def _leaves_its_scales(weight: LazyTensor, rename: Callable[[str], str | None]) -> bool:
    """Return whether `rename` moves or drops a weight by its own key, and not with its module.

    Such a weight is decoded first, or it would get the scales that lie under its new name.
    """
    module, dot, name = weight.key.rpartition(".")
    places = set()
    for key in (part.key for part in weight.made_from if part.key != weight.key):
        own = key.removeprefix(module + dot)
        if (new := rename(key)) is None or new.rpartition(".")[2] != own:
            return False  # the user says where the scales go
        places.add(new.removesuffix(own) + name)
    return places != {rename(weight.key)}


def _quantisation(model: nn.Module, checkpoint: Checkpoint) -> Quantisation | None:
    """Return what the folder's config states, or else the model's, as for a file by itself."""
    if stated := stated_in(checkpoint.read_config("config.json") or {}):
        return stated
    found = (find(model) for find in QUANTISATION_FINDERS)
    return next((each for each in found if each and each.is_decoded), None)
