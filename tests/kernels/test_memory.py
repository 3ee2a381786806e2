"""Shards that share huge pages are still separate tensors."""

import io

import torch

from shardinit.kernels import allocate_together
from tests.support.memory import MiB


def test_each_has_its_own_aligned_storage_of_its_size():
    sizes = [3, 0, 64, 3 * MiB + 1, 65 * MiB, 1, 40 * MiB, 40 * MiB, 7]
    tensors = list(allocate_together(sizes))
    assert [tensor.untyped_storage().nbytes() for tensor in tensors] == sizes
    assert [tensor.numel() for tensor in tensors] == sizes
    assert not any(tensor.data_ptr() % 64 or tensor._version for tensor in tensors)
    for number, tensor in enumerate(tensors):
        tensor.fill_(number)
    assert all((tensor == number).all() for number, tensor in enumerate(tensors))


def test_one_outlives_its_neighbours_and_is_saved_alone():
    small = [*allocate_together([4 * MiB, 5, 4 * MiB])][1].fill_(7)
    torch.save(small, file := io.BytesIO())
    assert file.tell() < 4096
    assert small.share_memory_().tolist() == [7] * 5
