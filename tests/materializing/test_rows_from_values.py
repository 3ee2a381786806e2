"""`init_rows_` with an `init_fn` that copies values from memory or from a file."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardinit import Key, RecordingError, init_rows_

KEY = Key(0, "table")
SHAPE = (20_000, 64)


@pytest.fixture
def source():
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def from_file(source, tmp_path):
    safetensors.torch.save_file({"vectors": source}, path := tmp_path / "vectors.safetensors")
    return lambda table: table.copy_(safetensors.torch.load_file(path)["vectors"])


class Uploads(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_copy = func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
        if is_copy and result.is_cuda:
            self.bytes += sum(a.nbytes for a in args if torch.is_tensor(a) and a.is_cpu)
        return result


def _bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_on_the_cpu_only_the_wanted_rows_of_a_file_are_read(source, from_file):
    table, rows = torch.zeros(SHAPE), torch.tensor([19_999, 3, 500, 3])
    init_rows_(table, rows[:1], from_file, key=KEY)  # imports what it needs
    before = _bytes_read()
    init_rows_(table, rows, lambda t: from_file(t).mul_(2), key=KEY)
    assert _bytes_read() - before < source.nbytes / 10
    assert torch.equal(table, torch.zeros(SHAPE).index_put_((rows,), source[rows] * 2))


@pytest.mark.gpu
@pytest.mark.parametrize("is_saved", [False, True])
def test_values_go_to_the_device_once_for_all_tiles(source, from_file, is_saved):
    def init_fn(table):
        from_file(table) if is_saved else table.copy_(source)
        table[:10_000].neg_()

    table, rows = torch.zeros(SHAPE, device="cuda"), torch.arange(0, 20_000, 2, device="cuda")
    with Uploads() as uploads:
        init_rows_(table, rows, init_fn, key=KEY)
    assert source.nbytes <= uploads.bytes <= 1.1 * source.nbytes
    assert torch.equal(table.cpu()[::2], torch.cat([-source[:10_000], source[10_000:]])[::2])


@pytest.mark.gpu
def test_a_file_that_would_go_whole_to_the_device_is_bounded(from_file):
    table = torch.zeros(SHAPE, device="cuda")
    with pytest.raises(RecordingError, match="5,120,000 bytes of a checkpoint"):
        init_rows_(table, torch.tensor([0]), from_file, key=KEY, max_scratch_bytes=2**20)
    assert not table.any()
