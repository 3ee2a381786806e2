"""Any window of a traced rearrangement equals that window of torch's result."""

import math
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardinit import CheckpointError
from shardinit.checkpoint import Lazy, Tracer, lazy


@dataclass
class Counted(Lazy):
    values: torch.Tensor
    reads: list = field(default_factory=list)

    @property
    def shape(self):
        return tuple(self.values.shape)

    def read_(self, out, offsets):
        box = self.values[tuple(slice(o, o + n) for o, n in zip(offsets, out.shape, strict=True))]
        assert box.shape == out.shape
        assert out.numel()
        self.reads.append(out.numel())
        out.copy_(box)


def numbered(*shape):
    return torch.arange(math.prod(shape)).view(shape)


def traced(function, *leaves):
    tracer = Tracer()
    stand_ins = [tracer.meta_tensor(leaf, leaf.values.dtype) for leaf in leaves]
    with tracer:
        result = function(*stand_ins)
    return tracer.lazy(result)


def draw_op(draw, shape):
    rank = len(shape)
    factors, left = [], math.prod(shape)
    for _ in range(draw(st.integers(0, 3))):
        factors.append(draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
        left //= factors[-1]
    new_dim = draw(st.integers(-rank - 1, rank))
    ops = [
        lambda x: x.reshape(*factors, left),
        lambda x: x.contiguous().view(*factors, left),
        lambda x: x.unsqueeze(new_dim),
        lambda x: x.squeeze(),
        lambda x: torch.stack([x, x.clone()], new_dim),
    ]
    if rank:
        dim, other = draw(st.integers(-rank, rank - 1)), draw(st.integers(-rank, rank - 1))
        order = draw(st.permutations(range(rank)))
        index, step = draw(st.integers(-shape[dim], shape[dim] - 1)), draw(st.integers(1, 3))
        ops += [
            lambda x: x.permute(order),
            lambda x: x.transpose(dim, other),
            lambda x: x.t() if rank <= 2 else x.mT,
            lambda x: x.select(dim, index),
            lambda x: x.unbind(dim)[index],
            lambda x: x.chunk(step, dim)[-1],
            lambda x: x.movedim(dim, 0)[index::step].movedim(0, dim),
            lambda x: torch.cat(x.split([1, shape[dim] - 1], dim)[::-1], dim),
        ]
    return draw(st.sampled_from(ops))


@settings(max_examples=400)
@given(st.data(), st.lists(st.integers(1, 6), max_size=3), st.sampled_from([1, 100, 2**20]))
def test_any_window_of_any_chain_of_ops(data, shape, staging_bytes):
    expected = numbered(*shape)
    leaf, ops = Counted(expected), []
    for _ in range(data.draw(st.integers(1, 5))):
        ops.append(draw_op(data.draw, expected.shape))
        expected = ops[-1](expected)

    def chain(x):
        for op in ops:
            x = op(x)
        return x

    result = traced(chain, leaf)
    assert result.shape == expected.shape
    starts = [data.draw(st.integers(0, size - 1)) for size in expected.shape]
    box = [slice(a, data.draw(st.integers(a + 1, n))) for a, n in zip(starts, expected.shape)]  # noqa: B905
    sizes = expected[tuple(box)].shape
    out = torch.full(sizes[::-1], -1).permute(list(reversed(range(len(sizes)))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "_STAGING_BYTES", staging_bytes)
        result.read_(out, tuple(starts))
    assert torch.equal(out, expected[tuple(box)])


def test_a_window_of_fused_experts_reads_only_those_experts():
    gates, ups = ([Counted(numbered(6, 4)) for _ in range(8)] for _ in range(2))
    fused = traced(lambda *x: torch.cat([torch.stack(x[:8]), torch.stack(x[8:])], 1), *gates, *ups)
    fused.read_(torch.empty(2, 3, 4), (5, 4, 0))
    assert [sum(leaf.reads) for leaf in gates] == [0, 0, 0, 0, 0, 8, 8, 0]
    assert [sum(leaf.reads) for leaf in ups] == [0, 0, 0, 0, 0, 4, 4, 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + 1, "aten.add"),
        (lambda x: x.mul_(2), "aten.mul_"),
        (lambda x: x.to(torch.int8), "changes the dtype"),
        (lambda x: x.view(torch.float64), "changes the dtype"),
        (lambda x: torch.cat([x, torch.zeros(1, dtype=x.dtype, device="meta")]), "no saved tensor"),
    ],
)
def test_what_is_no_rearrangement_is_refused(function, message):
    with pytest.raises(CheckpointError, match=message):
        traced(function, Counted(numbered(4)))
