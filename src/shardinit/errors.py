"""The exceptions that shardinit raises, beside `TypeError` and `ValueError` for bad arguments."""


class Error(Exception):
    """The base of shardinit's own exceptions."""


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
