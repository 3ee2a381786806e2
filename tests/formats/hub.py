"""Pretrained models for tests."""

from huggingface_hub import constants, errors, snapshot_download

from tests.support.needs import missing


def need_from_hub(name):
    """Fetch a model into the hub's cache. If the hub cannot be reached, skip, or fail in CI."""
    try:
        return snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        missing(f"{name} is not cached, and {constants.ENDPOINT} cannot be reached: {error}")
