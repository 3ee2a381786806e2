"""Keep libraries from taking a file that the hub failed to give for absent."""

from collections.abc import Callable
from typing import Any

from shardinit.integrations.loaders.gates import bound, refuse
from shardinit.integrations.loaders.internals import DOWNLOAD, KNOWN_AS_ABSENT
from shardinit.storage import hub_failure


def download(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Call `hf_hub_download`, and refuse a failure that is not a real "not found"."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return original(*args, **options)
    except LocalEntryNotFoundError as error:
        asked = bound(DOWNLOAD, original, args, options, "repo_id", "filename").arguments
        if not (failure := hub_failure(error.__cause__)) or _is_known_as_absent(asked):
            raise
    question = f"whether {asked['repo_id']} has {asked['filename']}"
    return refuse(f"the hub did not say {question}. {failure}")


def _is_known_as_absent(asked: dict[str, Any]) -> bool:
    """Return whether the cache remembers the hub's answer that it does not have the file."""
    from huggingface_hub import try_to_load_from_cache

    name = "/".join(filter(None, [asked.get("subfolder"), asked["filename"]]))
    where = {key: asked.get(key) for key in ("cache_dir", "revision", "repo_type")}
    return try_to_load_from_cache(asked["repo_id"], name, **where) is KNOWN_AS_ABSENT.get()
