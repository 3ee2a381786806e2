"""The save's id and the checksums in our files. docs/reference/fingerprint.md specifies them."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace

from shardinit.formats.checkpoints import Checkpoint
from shardinit.messages import listed
from shardinit.sources import Checksum, LazyTensor

SAVE_ID_KEY = "shardinit_save_id"
_SUMS_KEY = "shardinit_sums_v1"  # another kind of checksum would get another key
_ID_BYTES = 16
BLANK_SAVE_ID = "00" * _ID_BYTES  # as long as any


def digest_of(content: bytes) -> str:
    """Return a hash in the form of a save's id."""
    return hashlib.blake2b(content, digest_size=_ID_BYTES).hexdigest()


def checksum_metadata(save_id: str, sums: Mapping[str, int]) -> dict[str, str]:
    """Return the entries for a file's metadata. Their length depends only on the keys."""
    digits = {key: f"{total % 2**64:016x}" for key, total in sums.items()}
    return {SAVE_ID_KEY: save_id, _SUMS_KEY: json.dumps(digits, separators=(",", ":"))}


def with_checksums(
    tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str], file: str
) -> Mapping[str, LazyTensor]:
    """Return a file's tensors, each with the checksum that its `metadata` has for it."""
    if SAVE_ID_KEY not in metadata:
        return tensors
    save_id, problem = str(metadata[SAVE_ID_KEY]), ""
    try:
        sums = {k: int(text, 16) for k, text in json.loads(metadata.get(_SUMS_KEY, "{}")).items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        sums = dict.fromkeys(tensors, 0)
        problem = f"The checksums in {file} are damaged. Copy or download it again."
    return {
        key: replace(
            tensor, checksum=Checksum(save_id, key, tensor.shape, sums[key], file, problem)
        )
        if key in sums
        else tensor
        for key, tensor in tensors.items()
    }


def marked_if_mixed(
    checkpoint: Checkpoint, metadata: Mapping[str, Mapping[str, str]]
) -> Checkpoint:
    """Give the checksums a problem if the files, whose `metadata` is by name, are of two saves."""
    files = {str(m[SAVE_ID_KEY]): name for name, m in metadata.items() if SAVE_ID_KEY in m}
    if len(files) < 2:
        return checkpoint
    problem = (
        f"These files come from different saves: {listed(sorted(files.values()))}. If a save or "
        "a copy is under way, wait for it and load again. Otherwise copy all files of one save."
    )
    tensors = {
        key: replace(tensor, checksum=replace(tensor.checksum, problem=problem))
        if tensor.checksum
        else tensor
        for key, tensor in checkpoint.tensors.items()
    }
    return replace(checkpoint, tensors=tensors)


def checked(checkpoint: Checkpoint, *, verify: bool) -> Checkpoint:
    """Raise for what the headers show to be wrong, or else mark the tensors as not to verify."""
    if not verify:
        tensors = {key: replace(tensor, verify=False) for key, tensor in checkpoint.tensors.items()}
        return replace(checkpoint, tensors=tensors)
    for tensor in checkpoint.tensors.values():
        tensor.check_headers()
    return checkpoint
