"""Patches that keep the time of `fully_shard` from growing with the number of ranks.

They change no result, last for one block of code on one thread, and are left out on a version of
torch whose source they were not checked against.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardinit._torch.edit_guard import no_subclass_functions
from shardinit._torch.patching import patched
from shardinit._torch.tensors import is_wrapper

CHECKED_VERSIONS = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")
_PACKAGE = "torch.distributed.fsdp._fully_shard"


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
    parameters = importlib.import_module(f"{_PACKAGE}._fsdp_param")
    entry = importlib.import_module(f"{_PACKAGE}._fully_shard")
    made: dict[tuple[int, int], object] = {}
    their_chunks: Callable[..., Any]
    their_mesh: Callable[..., Any]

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

    with (
        patched(parameters, "_chunk_with_empty", chunks) as their_chunks,
        patched(entry, "_get_post_forward_mesh_info", mesh_after_forward) as their_mesh,
    ):
        yield
