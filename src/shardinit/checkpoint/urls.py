"""Checkpoints behind fsspec URLs, read by ranges."""

import contextlib
import os
import posixpath
import re
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from shardinit.checkpoint.files import File, LocalFile
from shardinit.errors import CheckpointError

_SCHEME = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
# What file systems call the facts that change when a file is written.
_VERSION_FIELDS = frozenset(
    "size etag content-md5 digest last-modified lastmodified last_modified versionid generation "  # noqa: SIM905
    "mtime created updated blob_id".split()
)


@dataclass(frozen=True)
class Url:
    """The part of `pathlib.Path` that finding a checkpoint needs."""

    system: Any  # fsspec's
    path: str

    def __str__(self) -> str:
        return str(self.system.unstrip_protocol(self.path.partition("?")[0]))  # a query may sign it

    def __truediv__(self, name: str) -> "Url":
        path, mark, query = self.path.partition("?")
        return Url(self.system, posixpath.join(path, name) + mark + query)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path.partition("?")[0].rstrip("/"))

    @property
    def parent(self) -> "Url":
        path, mark, query = self.path.partition("?")
        return Url(self.system, posixpath.dirname(path.rstrip("/")) + mark + query)

    def exists(self) -> bool:
        with _asking(self):
            return bool(self.system.exists(self.path))

    def is_dir(self) -> bool:
        with _asking(self):
            return bool(self.system.isdir(self.path))

    def iterdir(self) -> Iterator["Url"]:
        with _asking(self):
            self.system.invalidate_cache(self.path)
            for path in self.system.ls(self.path, detail=False):
                yield self / Url(self.system, path).name


Location = Path | Url


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def location(where: str | os.PathLike[str] | Url) -> Location:
    """A local path or a URL, as a user gave it."""
    if isinstance(where, Url):
        return where
    if not (isinstance(where, str) and is_url(where)):
        return Path(where).expanduser()
    from fsspec.core import url_to_fs  # it comes with torch
    from fsspec.implementations.local import LocalFileSystem

    try:
        system, path = url_to_fs(where)
    except (ImportError, ValueError) as error:  # they name the package or the unknown protocol
        raise CheckpointError(f"Cannot open {where.partition('?')[0]}: {error}") from error
    return Path(path) if isinstance(system, LocalFileSystem) else Url(system, path)


def open_file(where: Location, *, open_now: bool = True) -> File:
    """Raises FileNotFoundError as it is, so that the caller can say who wanted the file."""
    if isinstance(where, Url):
        return RemoteFile(where)
    try:
        return LocalFile(where, open_now=open_now)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {where}: {error.strerror or error}.") from error


class RemoteFile(File):
    page = 2**16
    max_read = 2**20  # each request in flight holds its answer in memory

    def __init__(self, url: Url) -> None:
        self.name, self._url = str(url), url
        self._version = self._current_version()
        if (size := self._version.get("size")) is None:
            raise CheckpointError(f"The server does not tell the size of {url}. Download it first.")
        self.size = int(size)
        self.stamp = repr((self.name, sorted(self._version.items()))).encode()
        self._copy: IO[bytes] | None = None
        self._has_ranges = False
        self._first_read = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copy": None, "_first_read": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _first_read=threading.Lock())

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with contextlib.nullcontext() if self._has_ranges else self._first_read:
            data = self._fetch(offset, len(buffer))
        if len(data) != len(buffer):
            raise self.changed()
        buffer[:] = data

    def check_unchanged(self) -> None:
        try:
            if self._current_version() != self._version:
                raise self.changed()
        except FileNotFoundError as error:
            raise self.changed() from error

    def _fetch(self, offset: int, count: int) -> bytes:
        if self._copy is None:
            try:
                with _asking(self._url):
                    data = self._url.system.cat_file(self._url.path, offset, offset + count)
            except FileNotFoundError as error:
                raise self.changed() from error
            if not count < len(data) == self.size:
                self._has_ranges = count < self.size
                return bytes(data)
            # The server ignores ranges, and would send the whole file for each.
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (it closes with this object)
            self._copy.write(data)
        self._copy.seek(offset)
        return self._copy.read(count)

    def _current_version(self) -> dict[str, Any]:
        with _asking(self._url):
            self._url.system.invalidate_cache(self._url.path)
            info = self._url.system.info(self._url.path)
        return {key: value for key, value in info.items() if key.lower() in _VERSION_FIELDS}


@contextlib.contextmanager
def _asking(url: Url) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except Exception as error:  # each file system has exceptions of its own
        raise CheckpointError(f"Cannot read {url}: {type(error).__name__}: {error}") from error
