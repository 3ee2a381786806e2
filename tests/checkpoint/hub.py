"""Pretrained models for tests."""

import pytest
from huggingface_hub import constants, errors, snapshot_download


def need_from_hub(name):
    """Fetch a model into the hub's cache. Skip the test only if the hub cannot be reached."""
    try:
        return snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        pytest.skip(f"{name} is not cached, and {constants.ENDPOINT} cannot be reached: {error}")
