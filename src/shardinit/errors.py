"""The exceptions that shardinit raises, beside `TypeError` and `ValueError` for bad arguments."""

from shardinit.redaction import redacted


class Error(Exception):
    """The base of shardinit's own exceptions. No message shows a URL's password or signature."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(each) if isinstance(each, str) else each for each in args))


class ConfigError(Error, ValueError):
    """A config file, config string or pattern is wrong."""


class RecordingError(Error):
    """A constructor, or an edit to a deferred model, cannot be replayed faithfully."""


class UninitializedError(Error):
    """Some elements of a tensor would never be written."""


class CheckpointError(Error):
    """A checkpoint cannot be read, or does not fit the model."""


class SyncError(Error):
    """An op made the host wait for a device where that was forbidden."""
