"""Checkpoints behind fsspec URLs, read by ranges."""

import contextlib
import errno
import os
import posixpath
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from http.client import IncompleteRead
from pathlib import Path
from typing import IO, Any, TypeVar

from shardinit.errors import CheckpointError
from shardinit.redaction import redacted
from shardinit.storage.files import File, LocalFile
from shardinit.storage.retries import is_transient, retried, retry_after, status_of
from shardinit.storage.stored import LARGE_BUFFER_BYTES, LARGE_STREAMS, SMALL_BUFFER_BYTES

T = TypeVar("T")

_SCHEME = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_URL_AS_PATH = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+:/")  # `Path` makes one slash of the two
_WEB = re.compile(r"(^|::)https?://")
_ABSENT, _DENIED = (404, 410), (401, 403, 405)  # HTTP statuses
# What file systems call the facts that change when a file is written.
_VERSION_FIELDS = frozenset(
    "size etag content-md5 digest last-modified lastmodified last_modified versionid generation "  # noqa: SIM905
    "mtime created updated blob_id".split()
)
# Each request in flight holds its answer in memory.
_LARGE_READS = threading.BoundedSemaphore(LARGE_STREAMS)


class AccessDeniedError(CheckpointError):
    """A store refused a request, and would refuse it again."""


@dataclass(frozen=True, repr=False)
class Url:
    """The part of `pathlib.Path` that finding a checkpoint needs.

    fsspec's own `exists` and `isdir` take any failure for a no, so they are not used.
    """

    system: Any  # fsspec's
    path: str
    given: str  # the whole URL that the user passed, with its secrets

    def __repr__(self) -> str:
        return redacted(self.without_query)

    def __truediv__(self, name: str) -> "Url":
        path, query = self._split()
        return replace(self, path=posixpath.join(path, name) + query)

    @property
    def is_web(self) -> bool:
        return bool(_WEB.match(self.path))

    @property
    def without_query(self) -> str:
        return str(self.system.unstrip_protocol(self._split()[0]))

    @property
    def name(self) -> str:
        return posixpath.basename(self._split()[0].rstrip("/"))

    @property
    def parent(self) -> "Url":
        path, query = self._split()
        return replace(self, path=posixpath.dirname(path.rstrip("/")) + query)

    def exists(self) -> bool:
        return self._type() is not None

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def iterdir(self) -> Iterator["Url"]:
        for path in self._ask_afresh(lambda: self.system.ls(self.path, detail=False)):
            yield self / replace(self, path=path).name

    def info(self) -> dict[str, Any]:
        return dict(self._ask_afresh(lambda: self.system.info(self.path)))

    def read(self, start: int, end: int, check: Callable[[bytes], None]) -> bytes:
        """Return a range of the file. If `check` finds the answer cut short, it is asked again."""
        from fsspec import AbstractFileSystem

        # fsspec's default opens the file, and reads a block of 5 MiB beyond the range.
        cat_file = self.system.cat_file
        is_default = getattr(cat_file, "__func__", None) is AbstractFileSystem.cat_file
        options = {"block_size": 64} if is_default else {}

        def request() -> bytes:
            # By keyword: s3fs takes a version before the range.
            check(data := bytes(cat_file(self.path, start=start, end=end, **options)))
            return data

        return self._ask(request)

    def _split(self) -> tuple[str, str]:
        """Return the path, and its query or fragment. In a bucket, `#` is an ordinary letter."""
        path = re.split("[?#]" if self.is_web else "[?]", self.path)[0]
        return path, self.path[len(path) :]

    def _type(self) -> str | None:
        try:
            return str(self.info().get("type"))
        except FileNotFoundError:
            return None

    def _ask(self, request: Callable[[], T]) -> T:
        return _answer(request, str(self), self.given)

    def _ask_afresh(self, request: Callable[[], T]) -> T:
        self._ask(lambda: self.system.invalidate_cache(self.path))
        with contextlib.suppress(KeyError):  # adlfs would still answer from the folder's listing
            del self.system.dircache[self.parent.path]
        return self._ask(request)


AnyPath = Path | Url


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def looks_like_url(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is no local file but a URL, perhaps one that went through `Path`."""
    return bool(_URL_AS_PATH.match(os.fspath(path))) and not os.path.exists(path)


def as_path(where: str | os.PathLike[str] | Url) -> AnyPath:
    """Return the local path or the URL that a user means by `where`."""
    if isinstance(where, Url):
        return where
    if not (isinstance(where, str) and is_url(where)):
        if looks_like_url(where):
            raise CheckpointError(f"{where} does not exist. Pass a URL as a string, with its //.")
        return Path(where).expanduser()
    from fsspec.core import url_to_fs  # it comes with torch
    from fsspec.implementations.local import LocalFileSystem

    try:
        system, path = _answer(lambda: url_to_fs(where), redacted(where), where)
    except FileNotFoundError as error:  # a chain opens its archive at once
        raise CheckpointError(f"The checkpoint {where} does not exist.") from error
    return Path(path) if isinstance(system, LocalFileSystem) else Url(system, path, where)


def open_file(where: AnyPath, *, open_now: bool = True) -> File:
    """Open a file. If it is absent, raise FileNotFoundError, so the caller can say who wants it."""
    if isinstance(where, Url):
        return RemoteFile(where)
    try:
        return LocalFile(where, open_now=open_now)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {where}: {error.strerror or error}.") from error


class RemoteFile(File):
    """A file behind a URL. Until the server is known to honour ranges, reads take turns."""

    page = 2**16
    max_read = max_buffered = LARGE_BUFFER_BYTES

    def __init__(self, url: Url) -> None:
        self.name, self._url = url.without_query, url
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
        with _LARGE_READS if len(buffer) > SMALL_BUFFER_BYTES else contextlib.nullcontext():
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
        def check(data: bytes) -> None:
            if len(data) not in (count, self.size):
                self.check_unchanged()
                raise IncompleteRead(data, count - len(data))

        if self._copy is None:
            try:
                data = self._url.read(offset, offset + count, check)
            except FileNotFoundError as error:
                raise self.changed() from error
            if not count < len(data) == self.size:
                self._has_ranges = count < self.size
                return data
            # The server ignores ranges, and would send the whole file for each.
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (it closes with this object)
            self._copy.write(data)
        self._copy.seek(offset)
        return self._copy.read(count)

    def _current_version(self) -> dict[str, Any]:
        info = self._url.info()
        return {key: value for key, value in info.items() if key.lower() in _VERSION_FIELDS}


def _answer(request: Callable[[], T], name: str, given: str) -> T:
    """Return the result of a call of fsspec. Only a real "not found" raises FileNotFoundError."""
    try:
        return retried(request, name)
    except CheckpointError:
        raise
    except Exception as error:  # each file system has exceptions of its own
        failure = _translated(error, name, given)
    raise failure  # out here it is not chained to `error`, which may show the URL's secrets


def _translated(error: BaseException, name: str, given: str) -> Exception:
    if isinstance(error, FileNotFoundError):
        cause = error.__cause__
        while isinstance(cause, FileNotFoundError):
            cause = cause.__cause__
        if cause is None or not _is_failure(cause, is_web=bool(_WEB.search(given))):
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        error = cause
    status, text = status_of(error), redacted(error, given)
    if status is not None and str(status) not in text:
        text = f"{text} (status {status})"
    message = f"Cannot read {name}: {type(error).__name__}: {text}"
    if is_transient(error):
        wait = f"in {seconds:.0f} s, as it asks" if (seconds := retry_after(error)) else "later"
        return CheckpointError(f"{message}\nThe store stays busy or faulty. Try again {wait}.")
    if isinstance(error, PermissionError) or status in _DENIED:
        return AccessDeniedError(
            f"{message}\nCheck the credentials. If you may read files there but not list them, a "
            "store such as S3 also denies those that do not exist: then pass the URL of the "
            "weights file or of its index, not of the folder."
        )
    return CheckpointError(message)


def _is_failure(cause: BaseException, *, is_web: bool) -> bool:
    """Return whether a FileNotFoundError hides another failure, as fsspec's do over HTTP."""
    if (status := status_of(cause)) is not None:
        return status not in _ABSENT
    return is_web or isinstance(cause, OSError)
