import contextlib

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, ones

from shardinit import deterministic, empty
from tests.checks.dtypes import DTYPES, OPAQUE
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:BComplex32")
SETTINGS = torch.utils.deterministic


@contextlib.contextmanager
def torchs_mode(fill=True, warn_only=False):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    SETTINGS.fill_uninitialized_memory = fill
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        SETTINGS.fill_uninitialized_memory = True


def stored(tensor):
    return bytes(tensor.untyped_storage().tolist())


def expected(dtype, count):
    """What torch itself fills with, or zeros where it cannot."""
    if dtype in OPAQUE:
        return bytes(count * dtype.itemsize)
    with torchs_mode():
        return stored(torch.empty(1, dtype=dtype)) * count  # it can fill only one bcomplex32


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_empty_fills_every_dtype_in_deterministic_mode(dtype):
    assert empty(2, 3, dtype=dtype).dtype == dtype
    with torchs_mode():
        tensor = empty(2, 3, dtype=dtype)
        assert SETTINGS.fill_uninitialized_memory
    assert (tensor.shape, tensor.dtype, stored(tensor)) == ((2, 3), dtype, expected(dtype, 6))


ALLOCATIONS = {
    "empty": lambda like: torch.empty(6, dtype=like.dtype),
    "shardinit.empty": lambda like: empty(6, dtype=like.dtype),
    "empty_like": torch.empty_like,
    "empty_strided": lambda like: torch.empty_strided((2, 2), (4, 1), dtype=like.dtype),
    "empty_permuted": lambda like: torch.empty_permuted((2, 3), (1, 0), dtype=like.dtype),
    "new_empty": lambda like: like.new_empty(2, 3),
    "new_empty_strided": lambda like: like.new_empty_strided((2,), (5,)),
    "resize_": lambda like: like.new_empty(0).resize_(6),
}


@pytest.mark.parametrize("allocate", ALLOCATIONS.values(), ids=ALLOCATIONS)
def test_the_block_fills_torchs_allocations_and_counts_the_bytes(allocate):
    for dtype in DTYPES:
        like = torch.empty(6, dtype=dtype)
        with deterministic() as mode:
            tensor = allocate(like)
        assert (stored(tensor), mode.filled_bytes) == (expected(dtype, 6), 6 * dtype.itemsize)
        with deterministic(fill=False) as mode:
            assert allocate(like).dtype == dtype
            assert torch.are_deterministic_algorithms_enabled()
        assert mode.filled_bytes == 0


def test_resize_fills_only_new_memory():
    tensor = torch.tensor([1, 2, 3], dtype=torch.int8)
    with deterministic() as mode:
        tensor.resize_(1).resize_(5)
    assert (tensor.tolist(), mode.filled_bytes) == ([1, 2, 3, 127, 127], 2)


@pytest.mark.parametrize("dtype", [torch.bits8, torch.bits16, torch.float4_e2m1fn_x2], ids=str)
def test_zeros_and_clone_of_opaque_types_work_and_pay_no_fill(dtype):
    with deterministic() as mode:
        copy = torch.zeros(4, dtype=dtype).clone()
    assert (stored(copy), mode.filled_bytes) == (bytes(4 * dtype.itemsize), 0)


def test_torchs_fill_setting_is_obeyed():
    with deterministic() as mode:
        SETTINGS.fill_uninitialized_memory = False
        empty(4), torch.empty(4)
    assert mode.filled_bytes == 0
    with torchs_mode(fill=False), torch.profiler.profile() as profile:
        empty(4, dtype=torch.bits8)
    assert "aten::fill_" not in {event.name for event in profile.events()}


def test_the_inner_block_decides():
    with deterministic() as outer:
        with deterministic(fill=False):
            torch.empty(4)
        assert outer.filled_bytes == 0
        assert torch.empty(4).isnan().all()


def test_settings_are_restored_after_an_error():
    with pytest.raises(RuntimeError, match="negative"), deterministic(fill=False):
        torch.empty(-1)
    assert not torch.are_deterministic_algorithms_enabled()
    assert SETTINGS.fill_uninitialized_memory
    with torchs_mode(fill=False, warn_only=True):
        with deterministic():
            assert not torch.is_deterministic_algorithms_warn_only_enabled()
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        assert not SETTINGS.fill_uninitialized_memory


def test_tensors_without_memory_are_not_filled():
    with deterministic() as mode:
        assert empty(2**40, device="meta").is_meta
        torch.empty(3, 3, layout=torch.sparse_coo)
        assert torch.empty(0).shape == (0,)
    assert mode.filled_bytes == 0


def test_leaves_and_inference_tensors_are_filled():
    with deterministic():
        leaf = torch.empty(2, requires_grad=True)
        with torch.inference_mode():
            assert torch.empty(2).isnan().all()
    assert leaf.is_leaf
    assert leaf.isnan().all()


def empty_like_a_dtensor():
    tensor = ones(4, device_mesh=init_device_mesh("cpu", (2,)), placements=[Shard(0)])
    with deterministic() as mode:
        local = torch.empty_like(tensor).to_local()
    return bool(local.isnan().all()), mode.filled_bytes


def test_a_dtensors_shard_is_filled():
    assert run_ranks(2, empty_like_a_dtensor) == [(True, 8)] * 2


@pytest.mark.parametrize(
    ("size", "shape"), [((), ()), (((),), ()), ((3,), (3,)), (([2, 3],), (2, 3)), ((2, 0), (2, 0))]
)
def test_empty_takes_sizes_as_torch_does(size, shape):
    assert empty(*size).shape == shape


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="quantised"):
        empty(2, dtype=torch.qint8)
    with pytest.raises(TypeError, match="fill"), deterministic(fill="no"):
        pass
