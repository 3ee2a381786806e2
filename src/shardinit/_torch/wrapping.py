"""Patches that shorten `fully_shard`, and keep its time from growing with the number of ranks.

They change no result, last for one block of code on one thread, and are left out on a version of
torch whose source they were not checked against.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardinit._torch import internals
from shardinit._torch.distributed import local_tensor, placed_like
from shardinit._torch.edit_guard import Watched, no_subclass_functions
from shardinit._torch.patching import patched
from shardinit._torch.tensors import is_wrapper

CHECKED_VERSIONS = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")


@dataclass(frozen=True)
class LazyChunks:
    """FSDP2's `_chunk_with_empty`, which makes a tensor for every rank although two are read."""

    tensor: Tensor
    count: int
    dim: int

    def __getitem__(self, index: int) -> Tensor:
        with no_subclass_functions():  # FSDP2 only reads the chunk, so nothing need watch it
            size = self.tensor.shape[self.dim]
            step = -(-size // self.count)
            start = step * range(self.count)[index]
            if start >= size > 0:
                return self.tensor.new_empty(0)
            return self.tensor.narrow(self.dim, start, min(step, size - start))


@contextmanager
def wrapping_quickly() -> Iterator[None]:
    """Cut only the chunks that are read, and make the groups of `reshard_after_forward` once."""
    if ".".join(torch.__version__.split(".")[:2]) not in CHECKED_VERSIONS:
        yield
        return
    made: dict[tuple[int, int], object] = {}
    their_chunks: Callable[..., Any]
    their_mesh: Callable[..., Any]
    their_strides: Callable[..., Any]

    def chunks(tensor: Tensor, num_chunks: int, dim: int) -> Any:
        if is_wrapper(tensor):  # a quantised tensor may know `chunk` alone
            return their_chunks(tensor, num_chunks, dim)
        return LazyChunks(tensor, num_chunks, dim)

    def mesh_after_forward(reshard: bool | int, info: Any) -> object:
        if isinstance(reshard, bool) or reshard == info.shard_mesh_size:
            return their_mesh(reshard, info)
        if (key := (reshard, id(info.mesh))) not in made:
            made[key] = their_mesh(reshard, info)
        return made[key]

    strides = functools.cache(lambda shape: their_strides(shape))
    with (
        patched(*internals.CHUNKS.place(), chunks) as their_chunks,
        patched(*internals.STRIDES.place(), strides) as their_strides,
        patched(*internals.MESH_AFTER_FORWARD.place(), mesh_after_forward) as their_mesh,
        _cutting_deferred_parameters(),
    ):
        yield


@contextmanager
def _cutting_deferred_parameters() -> Iterator[None]:
    """Spare the work that is only for parameters with values, and the guard against edits."""
    is_cutting = False
    their_init: Callable[..., None]
    their_new_zeros: Callable[..., Tensor]
    their_detach: Callable[..., Tensor]

    def init(record: object, parameter: Tensor, *args: Any, **kwargs: Any) -> None:
        nonlocal is_cutting
        is_cutting = isinstance(parameter, Watched) and parameter.own_class is nn.Parameter
        try:
            with no_subclass_functions() if is_cutting else nullcontext():
                their_init(record, parameter, *args, **kwargs)
        finally:
            is_cutting = False

    def new_zeros(parameter: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """For the meta device, torch has this op only in Python."""
        if is_cutting and not kwargs:
            return torch.empty(*args, dtype=parameter.dtype, device="meta")
        return their_new_zeros(parameter, *args, **kwargs)

    def detach(shard: DTensor) -> Tensor:
        """`nn.Parameter` calls this on each new shard, and torch would infer its placements."""
        if is_cutting:
            return placed_like(shard, local_tensor(shard).detach())
        return their_detach(shard)

    with (
        patched(*internals.FSDP_PARAM_INIT.place(), init) as their_init,
        patched(nn.Parameter, "new_zeros", new_zeros) as their_new_zeros,
        patched(DTensor, "detach", detach) as their_detach,
    ):
        yield
