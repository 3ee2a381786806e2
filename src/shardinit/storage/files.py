"""An open file, which gives the bytes that it had when it was opened, or an error."""

import abc
import contextlib
import hashlib
import io
import os
import re
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from shardinit.errors import CheckpointError

_HUB_BLOB = re.compile(r".*/blobs/([0-9a-f]{64})")
_SECOND = 10**9
_SMALL_PAGE = 4096


class File(abc.ABC):
    """An open file that any thread may read. It pickles as a reference to this version of it."""

    name: str
    size: int
    stamp: bytes  # files that have the same count as one copy, even on two machines
    page: int  # bytes that cost no more to fetch than to skip
    max_read: int  # bytes in one request
    max_buffered = 2**20  # the same, for values that go through a buffer

    @abc.abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill `buffer`. Its bytes can be trusted once `check_unchanged` has passed."""

    @abc.abstractmethod
    def check_unchanged(self) -> None:
        """Raise if the file was written to since it was opened."""

    def prefetch(self, offset: int, count: int) -> None:  # noqa: B027 (only a hint)
        """Start fetching bytes that will soon be read, if the system has a cache for them."""

    def add_to_stamp(self, header: bytes | bytearray) -> None:
        """Make the stamp depend on `header`, which a format's reader has parsed."""
        self.stamp = hashlib.blake2b(self.stamp + header, digest_size=16).digest()

    def read(self, offset: int, count: int) -> bytearray:
        """Return `count` bytes, or fewer at the end of the file."""
        data = bytearray(max(0, min(count, self.size - offset)))
        if data:
            self.read_into(memoryview(data), offset)
        return data

    def stream(self, start: int = 0, length: int | None = None) -> IO[bytes]:
        """Return a range of the file as a file object, for parsers that make many small reads."""
        stop = self.size if length is None else start + length
        page = self.page if length is None else _SMALL_PAGE  # around a part lie others' values
        return io.BufferedReader(_Range(self, start, min(stop, self.size), page), 512)

    def changed(self) -> CheckpointError:
        return CheckpointError(
            f"{self.name} changed while it was being loaded. Wait until it is fully written, "
            "then build the model and load it again."
        )

    def truncated(self, needed: int) -> CheckpointError:
        return CheckpointError(
            f"{self.name} is truncated: it has {self.size:,} of {needed:,} bytes. "
            "Copy or download it again."
        )


def stamp_of(files: Iterable[File]) -> bytes:
    """Return one stamp that changes if any of `files` does."""
    return hashlib.blake2b(b"\n".join(file.stamp for file in files), digest_size=16).digest()


class LocalFile(File):
    """A file that stays open, so that its bytes stay readable if another file takes its name.

    When descriptors run short it is closed, and opened again only if it is still the same file.
    """

    page = 4096
    max_read = 8 * 2**20

    def __init__(self, path: Path, *, open_now: bool = True) -> None:
        self.name = str(path.absolute())
        self.descriptor: _Descriptor | None = None
        self._opening = threading.Lock()
        descriptor = _Descriptor(self.name) if open_now else None
        self._status = os.fstat(descriptor.number) if descriptor else os.stat(self.name)
        if descriptor:
            _keep_open(self, descriptor)
        self.size = self._status.st_size
        _outwait_clock_tick(self._status)
        self._ends = self._digest_of_ends(descriptor) if descriptor else None
        self.stamp = repr(_hub_checksum(path) or (_version(self._status), self._ends)).encode()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "descriptor": None, "_opening": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _opening=threading.Lock())

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            descriptor = self.descriptor or self._reopen()
            while (count := os.preadv(descriptor.number, [buffer], offset)) < len(buffer):
                if not count:
                    raise self.changed()
                buffer, offset = buffer[count:], offset + count
        except OSError as error:
            raise self._unreadable(error) from error

    def prefetch(self, offset: int, count: int) -> None:
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):  # the read will report it
                descriptor = self.descriptor or self._reopen()
                os.posix_fadvise(descriptor.number, offset, count, os.POSIX_FADV_WILLNEED)

    def check_unchanged(self) -> None:
        try:
            is_unchanged = self._is_unchanged(self.descriptor)
        except OSError as error:
            raise self._unreadable(error) from error
        if not is_unchanged:
            raise self.changed()

    def _is_unchanged(self, descriptor: "_Descriptor | None") -> bool:
        then, now = self._status, os.fstat(descriptor.number) if descriptor else os.stat(self.name)
        if _version(then) != _version(now):
            return False
        if self._ends is None or (then.st_ino, then.st_ctime_ns) == (now.st_ino, now.st_ctime_ns):
            return True
        # A chmod moves ctime, and a mount may renumber a file. So does a write that restores mtime.
        return self._digest_of_ends(descriptor or _Descriptor(self.name)) == self._ends

    def _digest_of_ends(self, descriptor: "_Descriptor") -> bytes:
        """Return a digest of the first and the last page."""
        starts = 0, max(0, self.size - _SMALL_PAGE)
        pages = b"".join(os.pread(descriptor.number, _SMALL_PAGE, start) for start in starts)
        return hashlib.blake2b(pages, digest_size=16).digest()

    def _reopen(self) -> "_Descriptor":
        with self._opening:
            if descriptor := self.descriptor:
                return descriptor
            descriptor = _Descriptor(self.name)
            if not self._is_unchanged(descriptor):
                raise self.changed()
            _keep_open(self, descriptor)
            return descriptor

    def _unreadable(self, error: OSError) -> CheckpointError:
        return CheckpointError(
            f"Cannot read {self.name}: {error.strerror or error}. It must stay in place, and "
            "readable, until materialize returns."
        )


class _Descriptor:
    """A file descriptor that closes with its last reference, so never during a thread's read."""

    number = -1

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        if hasattr(os, "posix_fadvise"):  # what lies ahead is mostly other ranks' bytes
            os.posix_fadvise(self.number, 0, 0, os.POSIX_FADV_RANDOM)

    def __del__(self, close: Any = os.close) -> None:  # `os` may be gone at exit
        if self.number >= 0:
            close(self.number)


_open_files: OrderedDict[int, weakref.ref[LocalFile]] = OrderedDict()


def _keep_open(file: LocalFile, descriptor: _Descriptor) -> None:
    """Give `file` its descriptor, and close the oldest files beyond a quarter of the limit."""
    file.descriptor = descriptor
    key, forget = id(file), _open_files.pop
    _open_files[key] = weakref.ref(file, lambda _: forget(key, None))
    limit = os.sysconf("SC_OPEN_MAX")
    while limit > 0 and len(_open_files) > limit // 4:
        if oldest := _open_files.popitem(last=False)[1]():
            oldest.descriptor = None


def _version(status: os.stat_result) -> tuple[int, int]:
    """Return what all machines see alike. A FUSE mount has its own inodes and ctimes on each."""
    return status.st_size, status.st_mtime_ns


def _outwait_clock_tick(status: os.stat_result) -> None:
    """Sleep until the file system's clock has moved on, so that any later write changes mtime."""
    tick = _SECOND // 100 if status.st_ctime_ns % _SECOND else _SECOND
    if 0 <= (age := time.time_ns() - status.st_ctime_ns) < tick:
        time.sleep((tick - age) / _SECOND)


def _hub_checksum(path: Path) -> str | None:
    """Return the SHA-256 of a file in the hub's cache, which is the name of its link's target."""
    if "snapshots" in path.parts and path.is_symlink():
        match = _HUB_BLOB.fullmatch(os.readlink(path))
        return match[1] if match else None
    return None


class _Range(io.RawIOBase):
    """A range of a file as a raw stream. Small reads share cached pages; a large one is direct."""

    def __init__(self, file: File, start: int, stop: int, page: int) -> None:
        self._page = page
        self._file, self._start, self._stop, self._at = file, start, stop, start
        self._pages: dict[int, bytearray] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        at = offset + (self._start, self._at, self._stop)[whence]
        if at < self._start:
            raise OSError("the file is too short")
        self._at = at
        return at - self._start

    def readinto(self, buffer: Any) -> int:
        wanted, size = memoryview(buffer)[: max(0, self._stop - self._at)], self._page
        if len(wanted) > size:
            self._file.read_into(wanted, self._at)
            count = len(wanted)
        else:
            number, skip = divmod(self._at, size)
            if number not in self._pages:
                self._pages[number] = self._file.read(number * size, size)
            data = self._pages[number][skip : skip + len(wanted)]
            wanted[: (count := len(data))] = data
        self._at += count
        return count
