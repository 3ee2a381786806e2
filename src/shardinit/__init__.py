"""Initialise sharded PyTorch models in place, with the same bits at any world size."""

import importlib

_HOMES = {
    "errors": "Error ConfigError RecordingError UninitializedError CheckpointError SyncError",
    "stream": "Key Window",
    "kernels": "warmup",
    "init": "patched_init create_init_fn",
    "recipe": "defer prefix",
    "checks": "fingerprint audit Finding detect_syncs forbid_syncs Sync empty deterministic",
    "parallel": "shard ShardConfig clip_grad_norm_",
    "weights": "materialize Report",
    "weights.rows": "init_rows_",
    "weights.index_put": "index_put_",
    "integrations.mixins": "FSDP2Mixin WeightInitMixin",
}


def __getattr__(name: str) -> object:
    if name in ("init", "integrations"):
        return importlib.import_module(f"shardinit.{name}")
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"shardinit.{home}"), name)
    raise AttributeError(name)
