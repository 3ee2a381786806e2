"""Patches to how torch makes process groups. Each lasts for one block of code, on one thread."""

from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from shardinit._torch.patching import patched


def timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """The longest timeout of the group's backends, if they state one. It has no accessor."""
    private: Any = group
    backends = (private._get_backend(device) for device in private._device_types)
    timeouts = (getattr(getattr(b, "options", None), "_timeout", None) for b in backends)
    return max(filter(None, timeouts), default=None)


def inheriting_timeout(group: dist.ProcessGroup) -> AbstractContextManager[object]:
    """Give the timeout of `group` to new groups, in place of torch's default.

    `DeviceMesh` takes no timeout, and FSDP2 makes meshes of its own.
    """
    if (timeout := timeout_of(group)) is None:
        return nullcontext()
    return patched(distributed_c10d, "_get_default_timeout", lambda *args, **kwargs: timeout)


def without_splitting() -> AbstractContextManager[object]:
    """Let a new group connect through the store, which only its own ranks need to do.

    After `init_process_group(device_id=...)`, `new_group` splits the world's NCCL communicator.
    That waits for every rank of the job, even with `use_local_synchronization`.
    """
    return patched(distributed_c10d, "_get_split_source", lambda *args, **kwargs: None)
