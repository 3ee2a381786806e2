import pytest
import torch

from shardinit.dtypes import to_device


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scales_that_are_expanded_over_their_blocks_cross_to_a_device_once(device):
    scales = torch.arange(6.0).view(2, 1, 3, 1).expand(2, 128, 3, 128)
    moved = to_device(scales, torch.device(device))
    assert (moved.shape, moved.untyped_storage().nbytes()) == (scales.shape, 6 * 4)
    assert moved.is_meta or torch.equal(moved.cpu(), scales)
