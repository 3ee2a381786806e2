"""Read the configs that lie beside a checkpoint's weights, when a model's library asks for them."""

import json
from typing import Any

from shardinit.errors import CheckpointError
from shardinit.storage import AccessDeniedError, AnyPath, download_beside, open_file

_MAX_BYTES = 16 * 2**20


def read_config(folder: AnyPath, repository: str | None, name: str) -> dict[str, Any] | None:
    """Return the JSON file `name` of `folder`, or None. `repository` is its name on the hub."""
    if repository is not None:
        download_beside(repository, folder.name, name)
    try:
        file = open_file(folder / name)
        if file.size > _MAX_BYTES:
            raise ValueError(f"it has {file.size:,} bytes")
        if not isinstance(content := json.loads(file.read(0, file.size)), dict):
            raise ValueError("it is no JSON object")
    except (FileNotFoundError, AccessDeniedError):  # a bucket that hides its list denies both
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"Cannot read {folder / name}: {error}. Copy it again, or pass the path of the "
            "weights' file or index, to load those alone."
        ) from error
    return content
