"""Have one rank ask the hub for all, and keep libraries from taking a failure for absence."""

from collections.abc import Callable
from typing import Any

from shardinit.integrations.loaders.gates import bound, refuse
from shardinit.integrations.loaders.internals import (
    DOWNLOAD,
    KNOWN_AS_ABSENT,
    LIST_TREE,
    MODEL_INFO,
    SNAPSHOT,
)
from shardinit.internals import Target
from shardinit.recording import current_recording
from shardinit.storage import HubBusyError, ask_hub, hub_failure, retried_download


def model_info(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Return a repository's revision, as the first rank to ask was told."""
    return _asked_once(MODEL_INFO, original, args, options, lambda info: info)


def list_tree(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Return a repository's files, as the first rank to ask was told."""
    return iter(_asked_once(LIST_TREE, original, args, options, list))


def _asked_once(
    target: Target, original: Callable[..., Any], args: Any, options: Any, keep: Callable[..., Any]
) -> Any:
    asked = bound(target, original, args, options, "self", "repo_id").arguments
    question = {name: asked[name] for name in asked.keys() - {"self", "token", "timeout"}}
    endpoint, call = asked["self"].endpoint, original.__name__
    try:
        return ask_hub(endpoint, call, question, lambda: keep(original(*args, **options)))
    except HubBusyError as error:
        return refuse(f"the hub did not say what {asked['repo_id']} holds. {error}")


def download(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Call `hf_hub_download`, and refuse a failure that is not a real "not found"."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    current_recording().raise_if_refused()
    asked = bound(DOWNLOAD, original, args, options, "repo_id", "filename").arguments
    try:
        return retried_download(lambda: original(*args, **options), asked["repo_id"])
    except LocalEntryNotFoundError as error:
        if not (failure := hub_failure(error.__cause__)) or _is_known_as_absent(asked):
            raise
    question = f"whether {asked['repo_id']} has {asked['filename']}"
    return refuse(f"the hub did not say {question}. {failure}")


def snapshot(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Call `snapshot_download`, whose threads no gate reaches. A retry keeps the fetched files."""
    asked = bound(SNAPSHOT, original, args, options, "repo_id").arguments
    return retried_download(lambda: original(*args, **options), asked["repo_id"])


def _is_known_as_absent(asked: dict[str, Any]) -> bool:
    """Return whether the cache remembers the hub's answer that it does not have the file."""
    from huggingface_hub import try_to_load_from_cache

    name = "/".join(filter(None, [asked.get("subfolder"), asked["filename"]]))
    where = {key: asked.get(key) for key in ("cache_dir", "revision", "repo_type")}
    return try_to_load_from_cache(asked["repo_id"], name, **where) is KNOWN_AS_ABSENT.get()
