import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from shardinit.layout import chunks


@given(st.lists(st.integers(0, 7), max_size=4), st.integers(1, 200))
def test_chunks_cover_a_shape_in_order_within_their_limit(shape, limit):
    positions = torch.arange(math.prod(shape)).view(shape)
    cut = list(chunks(shape, limit))
    parts = [positions[chunk.slices].flatten() for chunk in cut]
    assert [n for part in parts for n in part.tolist()] == positions.flatten().tolist()
    assert all(part[-1] - part[0] < limit for part in parts)
    assert [chunk.start(positions.stride()) for chunk in cut] == [part[0] for part in parts]
