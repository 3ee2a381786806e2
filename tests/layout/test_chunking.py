import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from shardinit.layout import chunks


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 5)), max_size=4), st.integers(1, 200))
def test_chunks_cover_a_window_in_order_within_their_span(dims, limit):
    shape, within = [size for size, _ in dims], [size + more for size, more in dims]
    positions = torch.arange(math.prod(within)).view(within)[tuple(map(slice, shape))]
    cut = list(chunks(shape, limit, within))
    parts = [positions[chunk.slices].flatten() for chunk in cut]
    assert [n for part in parts for n in part.tolist()] == positions.flatten().tolist()
    assert all(part[-1] - part[0] < limit for part in parts)
    assert [chunk.start(positions.stride()) for chunk in cut] == [part[0] for part in parts]
