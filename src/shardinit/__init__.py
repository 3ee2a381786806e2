"""Initialise sharded PyTorch models in place, with the same bits at any world size."""

from shardinit import init, integrations
from shardinit.checks import (
    Finding,
    Sync,
    audit,
    detect_syncs,
    deterministic,
    empty,
    fingerprint,
    forbid_syncs,
)
from shardinit.deferred import defer, is_deferred, prefix
from shardinit.errors import (
    CheckpointError,
    ConfigError,
    Error,
    RecordingError,
    SyncError,
    UninitializedError,
)
from shardinit.init import create_init_fn, patched_init
from shardinit.integrations import FSDP2Mixin, WeightInitMixin
from shardinit.kernels import warmup
from shardinit.materializing import Report, ReportEntry, index_put_, init_rows_, load, materialize
from shardinit.parallel import ShardConfig, clip_grad_norm_, shard
from shardinit.saving import save
from shardinit.stream import Key, Window
from shardinit.training import Checkpoints

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "ConfigError",
    "Error",
    "FSDP2Mixin",
    "Finding",
    "Key",
    "RecordingError",
    "Report",
    "ReportEntry",
    "ShardConfig",
    "Sync",
    "SyncError",
    "UninitializedError",
    "WeightInitMixin",
    "Window",
    "audit",
    "clip_grad_norm_",
    "create_init_fn",
    "defer",
    "detect_syncs",
    "deterministic",
    "empty",
    "fingerprint",
    "forbid_syncs",
    "index_put_",
    "init",
    "init_rows_",
    "integrations",
    "is_deferred",
    "load",
    "materialize",
    "patched_init",
    "prefix",
    "save",
    "shard",
    "warmup",
]
