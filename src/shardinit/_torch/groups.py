"""Process groups, and the devices that they run on. Each patch lasts for a block, on one thread."""

from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardinit._torch import internals
from shardinit._torch.patching import patched


def timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """Return the longest timeout of the group's backends, which torch keeps private."""
    private: Any = group
    backends = (private._get_backend(device) for device in private._device_types)
    options = (getattr(backend, "options", None) for backend in backends)  # MPI has none
    timeouts = (each._timeout for each in options if each is not None)
    return max(filter(None, timeouts), default=None)


def inheriting_timeout(group: dist.ProcessGroup) -> AbstractContextManager[object]:
    """Give the timeout of `group` to new groups, in place of torch's default.

    `DeviceMesh` takes no timeout, and FSDP2 makes meshes of its own.
    """
    if (timeout := timeout_of(group)) is None:
        return nullcontext()
    return patched(*internals.DEFAULT_TIMEOUT.place(), lambda *args, **kwargs: timeout)


def without_splitting() -> AbstractContextManager[object]:
    """Let a new group connect through the store, which only its own ranks need to do.

    After `init_process_group(device_id=...)`, `new_group` splits the world's NCCL communicator.
    That waits for every rank of the job, even with `use_local_synchronization`.
    """
    return patched(*internals.SPLIT_SOURCE.place(), lambda *args, **kwargs: None)


def may_have_context(device: torch.device) -> bool:
    """Return False only if this process has neither selected `device` nor run anything on it.

    `current_device()` is 0 both before any choice and after `set_device(0)`. Only the choice makes
    a CUDA context, and there is no public way to ask for that.
    """
    if device.type != "cuda" or not torch.backends.cuda.is_built():
        return True
    return bool(torch._C._cuda_hasPrimaryContext(device.index))  # type: ignore[attr-defined]


def init_fake_process_group(rank: int, world_size: int) -> None:
    """Be one rank of a world whose collectives do nothing. Torch ships this with its tests."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # registers the backend

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def naming_groups(name: str) -> AbstractContextManager[object]:
    """Give `name` to the process group that this thread makes.

    Torch's own names hold a count of groups. That differs between ranks that have made different
    groups, such as pipeline stages, which then wait for each other under different names.
    """
    return patched(*internals.GROUP_NAME.place(), lambda *args, **kwargs: name)
