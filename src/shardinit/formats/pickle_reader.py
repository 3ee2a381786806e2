"""Find the tensors in a file of `torch.save`, with torch's `weights_only` unpickler."""

import contextlib
import copy
import io
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from shardinit._torch import is_strided, is_wrapper, no_modes, unpickle_weights_only
from shardinit.errors import CheckpointError
from shardinit.formats.checkpoints import Checkpoint, ExtraState
from shardinit.formats.limits import (
    MAX_DEPTH,
    MAX_KEY_LENGTH,
    SPARE_VALUES,
    LimitError,
    check_pickle,
    check_shape,
)
from shardinit.messages import listed
from shardinit.model import PICKLED_SUFFIX, is_extra_state
from shardinit.sources import LazyTensor, unreadable
from shardinit.storage import File, Index, InOneFile, Position, Stored, in_files, span

Convert = Callable[[LazyTensor, Tensor], Any]

ZIP_MAGIC = b"PK\x03\x04"
_MAX_INFLATED = 2**20  # bytes. Torch compresses nothing, but another zip tool may have.
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the magic, and the lengths of a name and of padding


def is_pickle(head: bytes | bytearray) -> bool:
    """Return whether a file that starts with `head` is from `torch.save`."""
    # Safetensors starts with a length, which may look like either magic, and then with a brace.
    return head.startswith((ZIP_MAGIC, pickle.PROTO)) and head[8:9] != b"{"


@dataclass(eq=False)
class _Record:
    """The bytes of one storage. In a zip file, a header of unknown length comes first."""

    file: File
    position: int
    nbytes: int
    start: int | None = None  # of the values, once it is known

    def located(self) -> int:
        if self.start is None:
            self.start = self._after_header()
        return self.start

    def _after_header(self) -> int:
        header = self.file.read(self.position, _LOCAL_HEADER.size)
        if len(header) < _LOCAL_HEADER.size or not header.startswith(ZIP_MAGIC):
            self.file.check_unchanged()
            raise CheckpointError(f"{self.file.name} is damaged. Copy or download it again.")
        return self.position + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(header)[1:])


@dataclass(frozen=True)
class _InRecord(InOneFile):
    record: _Record
    offset: int  # elements
    strides: Index
    dtype: torch.dtype

    @property
    def position(self) -> Position:
        return self.record.file.name, self.record.position

    @property
    def is_located(self) -> bool:
        return self.record.start is not None

    def located(self) -> Stored:
        start = self.record.located() + self.offset * self.dtype.itemsize
        return Stored(self.record.file, start, self.strides, self.dtype)


class Pickled:
    """An object that `torch.save` wrote to a range of a file. No tensor's values are read."""

    def __init__(self, file: File, start: int = 0, length: int | None = None) -> None:
        self._file, self._start = file, start
        self.length = 0  # of its pickles, in bytes
        self._storages: dict[str, tuple[torch.UntypedStorage, int]] = {}
        stream = file.stream(start, length)
        try:
            is_zip = stream.read(4) == ZIP_MAGIC
            stream.seek(0)
            with no_modes():
                self.content, records = (self._read_zip if is_zip else self._read_old)(stream)
            self._records = {self._storages[key][0]: record for key, record in records.items()}
        except CheckpointError:
            raise
        except Exception as error:  # unpickling can raise anything
            raise _refusal(file, stream, error) from error

    def converted(self, convert: Convert, content: Any, prefix: str = "") -> Any:
        """Return a copy of `content` with `convert(lazy, meta)` in place of each meta tensor."""
        results: dict[object, Any] = {}
        replacements = {}
        with _within_limits(self._file):
            tensors = list(_tensors_in(content, prefix, set(), 0))
        for key, tensor in tensors:
            lazy = self.lazy_tensor(key, tensor)
            view = lazy.location, lazy.shape, type(tensor), tensor.requires_grad
            if view not in results:
                results[view] = convert(lazy, tensor)
            replacements[id(tensor)] = results[view]
        return copy.deepcopy(content, replacements)

    def entries(self) -> list[tuple[str, object]]:
        """Return the tensors and the extra state in `content`, by their dotted keys."""
        found: list[tuple[str, object]] = []
        spare = SPARE_VALUES + 4 * self.length  # a value that is not repeated has at least a byte

        def visit(value: object, key: str, depth: int) -> None:
            nonlocal spare
            if isinstance(value, Tensor) or is_extra_state(key):
                found.append((key, value))
                spare -= 16  # a reference takes 2 bytes, and its lazy tensor far more
            elif isinstance(value, Mapping | list | tuple):
                for name, child in _children(value, key, depth):
                    spare -= 4
                    visit(child, name, depth + 1)
            if spare < 0:
                raise LimitError("it repeats its containers too often")

        with _within_limits(self._file):
            visit(self.content, "", 0)
        return found

    def read(self, content: Any, prefix: str = "") -> Any:
        """Return a copy of `content` whose tensors have their values."""
        return self.converted(lambda lazy, _: lazy.read(), content, prefix)

    def lazy_tensor(self, key: str, tensor: Tensor) -> LazyTensor:
        """Return the lazy tensor with the values of `tensor`, a meta tensor in `content`."""
        shape = () if tensor.is_nested else tuple(tensor.shape)
        with _within_limits(self._file):
            check_shape(key, shape)
        if problem := self._problem(tensor):
            return unreadable(key, shape, f"{self._file.name}: {key!r} {problem}.")
        record, offset = self._records[tensor.untyped_storage()], int(tensor.storage_offset())
        if (
            tensor.numel()
            and (offset + span(shape, tensor.stride())) * tensor.itemsize > record.nbytes
        ):
            return unreadable(key, shape, f"{self._file.name}: {key!r} is larger than its storage.")
        location = _InRecord(record, offset, tensor.stride(), tensor.dtype)
        return in_files(key, shape, tensor.dtype, location, self._file.stamp)

    def _problem(self, tensor: Tensor) -> str | None:
        if is_wrapper(tensor):
            return f"is a {type(tensor).__name__}, not a plain tensor"
        if not is_strided(tensor):
            return "is sparse, nested or quantised"
        if tensor.is_conj() or tensor.is_neg():
            return "was saved without resolve_conj() or resolve_neg()"
        if tensor.untyped_storage() not in self._records:
            return "was on the meta device, so it has no values"
        return None

    def _unpickle(self, stream: IO[bytes]) -> Any:
        def note(key: str, storage: torch.UntypedStorage) -> None:
            self._storages[key] = storage, storage.nbytes()  # before a view can grow it

        self.length += check_pickle(stream)
        return unpickle_weights_only(stream, note)

    def _read_zip(self, stream: IO[bytes]) -> tuple[Any, dict[str, _Record]]:
        with zipfile.ZipFile(stream) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

            checksums = repr([entry.CRC for entry in entries.values()]).encode()

            def read(name: str) -> bytes:
                if entries[name].file_size > max(entries[name].compress_size, _MAX_INFLATED):
                    raise self._unsupported("compressed", "torch.load(path)")
                entries[name].CRC = None  # type: ignore[assignment]  # torch may not compute it
                with archive.open(entries[name]) as entry:
                    return entry.read(entries[name].file_size)

            if "constants.pkl" in entries:
                raise self._unsupported(
                    "a TorchScript program", "torch.jit.load(path).state_dict()"
                )
            if "byteorder" in entries and read("byteorder") != b"little":
                raise self._unsupported("from a big-endian machine", "torch.load(path)")
            self._file.add_to_stamp(checksums + (header := read("data.pkl")))
            content = self._unpickle(io.BytesIO(header))
        records = {}
        for key, (_, nbytes) in self._storages.items():
            entry = entries[f"data/{key}"]
            if entry.compress_type != zipfile.ZIP_STORED:
                raise self._unsupported("compressed", "torch.load(path)")
            position = self._start + entry.header_offset
            records[key] = _Record(self._file, position, min(nbytes, entry.file_size))
        return content, records

    def _read_old(self, stream: IO[bytes]) -> tuple[Any, dict[str, _Record]]:
        """Parse the format before torch 1.6: five pickles, then each storage after its length."""
        if self._unpickle(stream) != torch.serialization.MAGIC_NUMBER:
            raise ValueError("it does not start as torch's files do")
        _, _, content, keys = (self._unpickle(stream) for _ in range(4))
        position, records = self._start + stream.tell(), {}
        for key in keys:
            nbytes = self._storages[key][1]
            records[key] = _Record(self._file, position, nbytes, position + 8)
            position += 8 + nbytes
        if position > self._file.size:
            raise self._file.truncated(position)
        return content, records

    def _unsupported(self, what: str, loading: str) -> CheckpointError:
        return CheckpointError(
            f"{self._file.name} is {what}, so it cannot be read in parts. "
            f"Save it again: torch.save({loading}, new_path)."
        )


def read_pickle(file: File) -> Checkpoint:
    """Parse a pickled state dict. The keys of nested dicts are joined with dots."""
    pickled = Pickled(file)
    tensors: dict[str, LazyTensor] = {}
    extra_state = {}
    for key, value in pickled.entries():
        if key in tensors:
            raise CheckpointError(f"{file.name} has two tensors at {key!r}. Save only one of them.")
        if isinstance(value, Tensor):
            tensors[key] = pickled.lazy_tensor(key, value)
        elif is_extra_state(key):
            extra_state[key] = ExtraState(key, partial(pickled.read, value, key))
    if not isinstance(pickled.content, Mapping | list | tuple):
        raise CheckpointError(
            f"{file.name} holds a {type(pickled.content).__name__}, not a state dict. "
            "Save a dict of tensors, as in torch.save(model.state_dict(), path)."
        )
    # Libraries publish their converted layouts as .bin files.
    return Checkpoint(tensors, not file.name.endswith(".bin"), extra_state)


def with_pickled_extra_state(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` with the tensors that hold pickles, as `save` writes, as extra state."""
    tensors, extra_state = dict(checkpoint.tensors), dict(checkpoint.extra_state)
    for key, tensor in checkpoint.tensors.items():
        is_pickled = key.endswith(PICKLED_SUFFIX) and is_extra_state(key)
        if is_pickled and isinstance(tensor.location, Stored):
            name = key.removesuffix(PICKLED_SUFFIX)
            extra_state[name] = ExtraState(name, partial(_unpickle, tensors.pop(key), name))
    return replace(checkpoint, tensors=tensors, extra_state=extra_state)


def _unpickle(tensor: LazyTensor, key: str) -> object:
    if tensor.checksum and tensor.verify:
        tensor.read()  # which verifies it
    pickled = Pickled(tensor.location.file, tensor.location.start, tensor.nbytes)
    return pickled.read(pickled.content, key)


@contextlib.contextmanager
def _within_limits(file: File) -> Iterator[None]:
    try:
        yield
    except LimitError as error:
        raise _beyond_limits(file, error) from error


def _beyond_limits(file: File, error: LimitError) -> CheckpointError:
    return CheckpointError(
        f"{file.name} is damaged, or is no usual state dict: {error}. Copy or download it again, "
        "or save only its tensors."
    )


def _tensors_in(
    value: object, key: str, seen: set[int], depth: int
) -> Iterator[tuple[str, Tensor]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield key or "tensor", value
        return
    for name, child in _children(value, key, depth):
        yield from _tensors_in(child, name, seen, depth + 1)


def _children(value: object, key: str, depth: int) -> Iterator[tuple[str, object]]:
    if depth > MAX_DEPTH:
        raise LimitError(f"a container is inside itself, or nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        items = list(enumerate(value))
    else:  # a class that the user has allowed
        items = [] if isinstance(value, type) else list(getattr(value, "__dict__", {}).items())
    # A key that is cut here is still too long for a tensor.
    key = key[: MAX_KEY_LENGTH + 1]
    return ((f"{key}.{name}" if key else str(name), child) for name, child in items)


def _forbidden_classes(stream: IO[bytes]) -> list[str]:
    """Return what a zipped pickle names that `weights_only` does not allow. No code runs."""
    stream.seek(0)
    try:
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(stream))
    except (ValueError, RuntimeError, pickle.UnpicklingError):  # an old format, or a new protocol
        return []


def _refusal(file: File, stream: IO[bytes], error: Exception) -> CheckpointError:
    file.check_unchanged()
    if isinstance(error, LimitError):
        return _beyond_limits(file, error)
    if isinstance(error, pickle.UnpicklingError) and (names := _forbidden_classes(stream)):
        return CheckpointError(
            f"{file.name} holds a {listed(names)}, and pickles are read only with "
            "weights_only=True, since they can run code. If you trust the file, first call "
            f"torch.serialization.add_safe_globals([{', '.join(names)}]), or save only its tensors."
        )
    cause = f"{type(error).__name__}: {str(error).partition('. ')[0]}"
    if isinstance(error, pickle.UnpicklingError | NotImplementedError):
        return CheckpointError(
            f"{file.name} cannot be opened with weights_only=True and without its values "
            f"({cause}). If you trust it, read it with torch.load(path, weights_only=False), and "
            "save only its plain tensors, with torch.save's defaults."
        )
    return CheckpointError(
        f"{file.name} is truncated, or is not a file that torch.load reads with weights_only=True "
        f"({cause}). Copy or download it again; in a git clone, run `git lfs pull`."
    )
