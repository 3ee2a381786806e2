"""Fetch files of a repository on the Hugging Face Hub into the hub's cache."""

import contextlib
import fnmatch
import logging
import re
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from shardinit._torch import no_modes
from shardinit.errors import CheckpointError
from shardinit.ranks import once_per_job
from shardinit.storage.retries import MAX_SECONDS, is_transient, retried, retry_after, status_of

T = TypeVar("T")

_logger = logging.getLogger("shardinit")

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_DOWNLOADS = 8  # files at a time, as in `snapshot_download`


class HubBusyError(CheckpointError):
    """The hub refused or cut short every attempt at a request."""


@dataclass(frozen=True)
class HubFiles:
    """Which files of a repository to fetch.

    Attributes:
        patterns: Patterns of top-level files, best first. Only the first that matches is fetched.
        best: The patterns that none outranks. With no connection, the cache counts only for these.
        listed_by: Returns the names of the other files that a fetched file needs.
    """

    patterns: Sequence[str]
    best: Sequence[str]
    listed_by: Callable[[Path], Iterable[str]]


def is_repository_name(text: str) -> bool:
    """Return whether `text` looks like `owner/name`, and not like a path that starts here."""
    if not _NAME.fullmatch(text):
        return False
    first = Path(text.split("/")[0])
    return not (first.is_symlink() or first.exists())  # the link's disk may not be mounted


def hub_failure(error: BaseException | None) -> str | None:
    """Describe how the hub failed. Return None for a "not found", or if it was never reached."""
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, FileNotFoundError):  # the library's word for any failure with no cache
        error = error.__cause__
    if error is None:
        return None
    status = status_of(error)
    if status == HTTPStatus.NOT_FOUND or not (status or is_transient(error)):
        return None
    if isinstance(error, GatedRepoError):
        advice = (
            "The repository is gated. Accept its terms on its page, and give every node that "
            "account's token, in HF_TOKEN or with `hf auth login`."
        )
    elif status == HTTPStatus.TOO_MANY_REQUESTS:
        advice = (
            f"The hub is throttling your requests. Try again in {retry_after(error) or 300:.0f} s, "
            "or set HF_TOKEN, since an account is allowed more."
        )
    elif is_transient(error):
        advice = "The hub stays busy or faulty. Try again later."
    else:
        advice = "Check the name and your token."
    return (
        f"{type(error).__name__}: {error}\n{advice} To use only what is in the hub's cache, set "
        "HF_HUB_OFFLINE=1."
    )


def ask_hub(endpoint: str, call: str, arguments: Mapping[str, object], ask: Callable[[], T]) -> T:
    """Return `ask()`, a call of the hub's API, which one rank makes and retries for the whole job.

    Raises:
        HubBusyError: If the retries ran out. Other errors are the hub library's own.
    """
    from huggingface_hub import constants

    def ask_patiently() -> T:
        try:
            with no_modes():  # a recording would send the call here again
                return retried(ask, f"{arguments['repo_id']} on the hub")
        except Exception as error:  # the hub's errors have no common base
            if not is_transient(error):
                raise
            failure = hub_failure(error)
        raise HubBusyError(failure)

    if constants.HF_HUB_OFFLINE:
        return ask()
    question = {"revision": "main"} | {name: value for name, value in arguments.items() if value}
    key = endpoint, call, sorted(question.items())
    return once_per_job(key, ask_patiently, HubBusyError, timeout=MAX_SECONDS + 60)


def retried_download(fetch: Callable[[], T], name: str) -> T:
    """Return `fetch()`, a download by the hub's library, repeated if a file's GET gets a 5xx.

    That library itself repeats the probe before it, a throttled request, and a cut answer.
    """

    def is_left_to_us(error: BaseException) -> bool:
        is_of_probe = isinstance(error, FileNotFoundError)
        return not is_of_probe and (status_of(error) or 0) >= HTTPStatus.INTERNAL_SERVER_ERROR

    return retried(fetch, f"a file of {name} on the hub", only=is_left_to_us)


def download(name: str, wanted: HubFiles) -> Path:
    """Return the cache's folder with the wanted files. All ranks get the same revision."""
    unknown = f"{name!r} is no file or folder here"
    if find_spec("huggingface_hub") is None:
        raise CheckpointError(f"{unknown}. To load from the hub, run: pip install 'shardinit[hub]'")
    try:
        return _download(name, wanted)
    except HubBusyError as error:
        message = f"{unknown}, and the hub did not give it. {error}"
    except CheckpointError:
        raise
    except Exception as error:  # the hub's errors have no common base
        if failure := hub_failure(error):
            message = f"{unknown}, and the hub did not give it. {failure}"
        else:
            message = (
                f"{unknown}, its weights are not in the hub's cache, and the hub did not give "
                f"them: {error}\nIf the name is right and this machine is offline, run "
                f"`hf download {name}` on one that is not, and copy the folder. If the cache has "
                "the weights in another format, set HF_HUB_OFFLINE=1."
            )
    raise CheckpointError(message)  # not chained: the hub redirects to signed URLs


def download_beside(name: str, commit: str, file: str) -> None:
    """Add `file` to the folder of an earlier `download`, if the hub is there and has it."""
    try:
        _fetch_one(name, commit, file)
    except Exception as error:  # the hub's errors have no common base
        if failure := hub_failure(error):
            raise CheckpointError(f"The hub did not give {file} of {name}. {failure}") from None
        _logger.info("Going on without %s of %s: %s", file, name, type(error).__name__)


def _download(name: str, wanted: HubFiles) -> Path:
    """Choose from the hub's own list of files: `snapshot_download` answers failures from cache."""
    from huggingface_hub import constants, model_info

    ask = partial(model_info, name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    try:
        info = ask_hub(constants.ENDPOINT, "model_info", {"repo_id": name}, ask)
    except HubBusyError:
        raise
    except Exception as error:
        if not hub_failure(error):
            for pattern in wanted.patterns if constants.HF_HUB_OFFLINE else wanted.best:
                with contextlib.suppress(FileNotFoundError):
                    if any((folder := _cached(name, pattern, wanted)).glob(pattern)):
                        _logger.info("Taking %s from the cache, without the hub's answer", name)
                        return folder
        raise
    files = [file.rfilename for file in info.siblings or ()]
    for pattern in wanted.patterns:
        if found := fnmatch.filter([file for file in files if "/" not in file], pattern):
            folder = _fetch(name, str(info.sha), found)
            if listed := {each for file in found for each in wanted.listed_by(folder / file)}:
                _fetch(name, str(info.sha), [file for file in files if file in listed])
            _note_as_main(folder)
            return folder
    folders = sorted({file.split("/")[0] for file in files if "/" in file})
    raise CheckpointError(
        f"{name} has no weights under a usual name at its top level. Fetch it with "
        "huggingface_hub.snapshot_download, and pass the path of the file or folder to load"
        + (f", such as {folders[0]!r}." if folders else ".")
    )


def _fetch(name: str, commit: str, files: Sequence[str]) -> Path:
    """Return the folder of `commit` with `files`. Of the ranks that share a cache, one fetches."""
    from huggingface_hub import constants
    from huggingface_hub.utils import WeakFileLock

    cache, repository = Path(constants.HF_HUB_CACHE), "--".join(["models", *name.split("/")])
    folder = cache / repository / "snapshots" / commit
    if not all((folder / file).exists() for file in files):
        (locks := cache / ".locks" / repository).mkdir(parents=True, exist_ok=True)
        # The library's own lock comes after a request for each file, which every rank would make.
        with WeakFileLock(locks / "shardinit.lock"), ThreadPoolExecutor(_DOWNLOADS) as pool:
            list(pool.map(partial(_fetch_one, name, commit), files))
    return folder


def _fetch_one(name: str, commit: str, file: str) -> None:
    from huggingface_hub import hf_hub_download

    retried_download(partial(hf_hub_download, name, file, revision=commit), name)


def _note_as_main(folder: Path) -> None:
    """Tell the cache that `main` is the commit in `folder`, so that it is found offline."""
    ref = folder.parents[1] / "refs" / "main"
    with contextlib.suppress(OSError):  # a cache may be read-only
        if not ref.exists() or ref.read_text() != folder.name:
            ref.parent.mkdir(exist_ok=True)
            (staged := folder.parents[1] / f".{uuid.uuid4().hex}").write_text(folder.name)
            staged.replace(ref)


def _cached(name: str, pattern: str, wanted: HubFiles) -> Path:
    """Return the cache's folder with the files that match `pattern`, and those that they list."""
    from huggingface_hub import snapshot_download

    find = partial(snapshot_download, name, local_files_only=True)
    folder = Path(str(find(allow_patterns=[pattern], ignore_patterns=["*/*"])))
    if files := {file for path in folder.glob(pattern) for file in wanted.listed_by(path)}:
        find(revision=folder.name, allow_patterns=sorted(files))
    return folder
