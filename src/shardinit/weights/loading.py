"""Match a checkpoint's tensors to a model's. No collectives; only a fill reads values."""

import hashlib
import os
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shardinit.adapters import ADAPTERS, Conversion
from shardinit.checkpoint import (
    Checkpoint,
    KeyMap,
    Lazy,
    open_saved,
    renamed,
    saved_in,
    suggest_key_map,
)
from shardinit.dtypes import raw_bytes
from shardinit.errors import CheckpointError
from shardinit.layout import Piece, chunks
from shardinit.messages import listed
from shardinit.model import ModelTensor, match_tensors, persistent_tensors

_CHECKSUM_BYTES = 8 * 2**20


@dataclass(frozen=True)
class CheckpointSource:
    """Fills a tensor from a checkpoint, which may hold it once for each of its tied names."""

    copies: tuple[Lazy, ...]
    stamp: bytes
    kind: str = "checkpoint"

    def describe(self) -> str:
        first, *rest = saved_in(self.copies[0])
        return f"loaded from {first.key}" + (f" and {len(rest)} more" if rest else "")

    def digest(self) -> bytes:
        return hashlib.blake2b(self.stamp + repr(self.copies).encode(), digest_size=16).digest()

    def fill_(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            checksums = set()
            for copy in self.copies:  # one over the other, so comparing them takes no memory
                copy.read_(piece.tensor, piece.window.offsets)
                checksums.add(_checksum(piece.tensor) if len(self.copies) > 1 else 0)
            if len(checksums) > 1:
                keys = [saved_in(copy)[0].key for copy in self.copies]
                raise CheckpointError(
                    f"The model ties {listed(keys)}, but the checkpoint has different values for "
                    f"them. Untie them, or leave one out, as in key_map={{{keys[-1]!r}: None}}."
                )


@dataclass(frozen=True)
class Loading:
    """A source for each tensor that the checkpoint holds, and the keys that nothing reads."""

    sources: dict[str, CheckpointSource]
    unused: tuple[str, ...]


def open_checkpoint(
    model: nn.Module,
    targets: Sequence[ModelTensor],
    checkpoint: str | os.PathLike[str],
    *,
    key_map: KeyMap | None = None,
    allow_missing: str | Iterable[str] = (),
) -> Loading:
    """Find the persistent `targets` in `checkpoint`, or raise `CheckpointError`."""
    targets = [target for target in targets if target.is_persistent]
    wanted = {name for target in targets for name in target.names}
    allowed: set[str] = set()
    for pattern in [allow_missing] if isinstance(allow_missing, str) else allow_missing:
        allowed |= match_tensors(pattern, model, wanted, strict=False)

    opened, state = open_saved(checkpoint), persistent_tensors(model)
    conversion = _convert(model, state, opened, key_map, wanted)
    found = conversion.tensors
    sources = {
        target.name: CheckpointSource(copies, opened.stamp)
        for target in targets
        if (copies := tuple(found[name] for name in target.names if name in found))
    }
    used = {saved.key for name in wanted & found.keys() for saved in saved_in(found[name])}
    unused = tuple(key for key in opened.tensors if key not in used)

    # Whatever is allowed, a checkpoint that fits nothing is a mistake.
    fits = not state.keys().isdisjoint(found)
    missing = [
        target.name
        for target in targets
        if target.name not in sources
        and not (fits and allowed.intersection(target.names))
        and not all(name in conversion.never_saved for name in target.names)
    ]
    problems = [
        _missing_message(missing, unused),
        _shape_message(state, found, wanted),
        _dtype_message(state, found, wanted, unused),
    ]
    if any(problems):
        raise CheckpointError(f"{checkpoint}: " + "\n".join(filter(None, problems)))
    if kept := [name for name in found if name in state and not state[name].is_meta]:
        message = f"These tensors already have values, so {checkpoint} is not loaded into them"
        warnings.warn(f"{message}: {listed(kept)}.", stacklevel=2)
    return Loading(sources, unused)


def _convert(
    model: nn.Module,
    state: Mapping[str, Tensor],
    checkpoint: Checkpoint,
    key_map: KeyMap | None,
    wanted: set[str],
) -> Conversion:
    by_name = renamed(checkpoint.tensors, key_map, state)
    # Some conversions keep the name and the shape, and would scramble a model's own state dict.
    native = {
        name: saved
        for name, saved in by_name.items()
        if checkpoint.is_state_dict and name in state and state[name].shape == saved.shape
    }
    foreign = {name: saved for name, saved in by_name.items() if name not in native}
    conversion = Conversion(foreign)
    for adapter in ADAPTERS:
        conversion = adapter.from_saved(model, conversion, wanted - native.keys())
    return Conversion({**conversion.tensors, **native}, conversion.never_saved)


def _missing_message(missing: list[str], unused: Sequence[str]) -> str:
    if not missing:
        return ""
    message = f"no values for {len(missing)} of the model's tensors: {listed(missing)}."
    if key_map := suggest_key_map(missing, unused):
        return f"{message} Did you mean key_map={key_map!r}?"
    message += f" To initialise them, pass allow_missing=[{missing[0]!r}, ...]."
    return message + (f" To rename keys, pass key_map. Unused: {listed(unused)}." if unused else "")


def _shape_message(state: Mapping[str, Tensor], found: Mapping[str, Lazy], wanted: set[str]) -> str:
    wrong = [
        f"{name} is {list(found[name].shape)} there and {list(tensor.shape)} in the model"
        for name, tensor in state.items()
        if name in wanted and name in found and found[name].shape != tensor.shape
    ]
    advice = "Check the model's config. To initialise a tensor instead, give it a rule, or"
    advice += " leave its key out with key_map={key: None} and allow it to be missing."
    return f"wrong shapes: {listed(wrong, '; ')}. {advice}" if wrong else ""


def _dtype_message(
    state: Mapping[str, Tensor], found: Mapping[str, Lazy], wanted: set[str], unused: Sequence[str]
) -> str:
    has_scales = any("scale" in key for key in unused)
    wrong = [
        f"{saved.key} is {saved.dtype} there and {tensor.dtype} in the model"
        for name, tensor in state.items()
        if name in wanted and name in found
        for saved in saved_in(found[name])
        if not _casts(saved.dtype, tensor.dtype, has_scales)
    ]
    advice = "If the checkpoint is quantised, dequantise it first."
    return f"a cast would change the meaning: {listed(wrong, '; ')}. {advice}" if wrong else ""


def _casts(saved: torch.dtype, model: torch.dtype, has_scales: bool) -> bool:
    if saved == model:
        return True
    if torch.float4_e2m1fn_x2 in (saved, model):
        return False
    if saved.itemsize == 1 and saved != torch.bool and model.is_floating_point:
        return saved.is_floating_point and not has_scales  # else the codes of quantised values
    return model == torch.bool or torch.can_cast(saved, model)


def _checksum(tensor: Tensor) -> int:
    checksum = 0
    for chunk in chunks(tensor.shape, _CHECKSUM_BYTES // tensor.dtype.itemsize):
        checksum = zlib.crc32(raw_bytes(tensor[chunk.slices]), checksum)
    return checksum
