"""A plan says what a window reads, and replay reads that in as few calls as it can."""

import pytest
import torch

import shardinit
from shardinit import Window
from shardinit.deferred.values import recipe_for
from shardinit.layout import Chunk, Piece
from shardinit.recipe import lazy_replay
from shardinit.recipe.read_plans import plan_pieces
from shardinit.recording import converted
from shardinit.sources import LazyTensor, Read, Reader, Source

VALUES = {"a": torch.arange(48.0).view(6, 8), "b": torch.arange(48.0).view(6, 8) + 100}


class Noting(Source):
    def __init__(self):
        self.calls, self.prefetched = [], []

    def read_many(self, reads, reader, progress):
        self.calls.append([(read.tensor.key, read.window) for read in reads])
        for read in reads:
            read.out.copy_(VALUES[read.tensor.key][read.window.slices])

    def prefetch(self, windows, reader):
        self.prefetched += [(tensor.key, window) for tensor, window in windows]


def made(source, convert):
    tensors = [LazyTensor(key, (6, 8), torch.float32, source, None) for key in VALUES]
    return converted(tensors, convert)


def plan_of(tensor, window):
    piece = Piece(
        torch.empty(window.shape, dtype=tensor.dtype), Window(tensor.shape, window.offsets)
    )
    return plan_pieces(tensor.location.recipe.view, [piece])


@pytest.mark.parametrize(
    ("function", "window", "expected"),
    [
        (lambda a, b: a.bfloat16(), Chunk((2, 0), (2, 8)), {"a": Chunk((2, 0), (2, 8))}),
        (lambda a, b: b.t().contiguous(), Chunk((1, 0), (3, 6)), {"b": Chunk((0, 1), (6, 3))}),
        (
            lambda a, b: torch.cat([a, b]),
            Chunk((4, 0), (3, 8)),
            {"a": Chunk((4, 0), (2, 8)), "b": Chunk((0, 0), (1, 8))},
        ),
    ],
    ids=["cast", "transposed", "joined"],
)
def test_values_that_are_only_moved_are_direct_reads(function, window, expected):
    (tensor,) = made(source := Noting(), lambda tensors: {"x": function(**tensors)})
    plan = plan_of(tensor, window)
    assert {read.tensor.key: read.window for read in plan.reads} == expected
    assert not plan.steps
    assert not source.calls
    assert torch.equal(tensor.read(), function(**VALUES))


def test_a_computed_step_announces_its_inputs_and_reads_no_others():
    (tensor,) = made(source := Noting(), lambda t: {"x": torch.cat([t["a"], t["a"] * t["b"]])})
    tensor.read_(out := torch.empty(3, 8), (5, 0))
    rows = Chunk((0, 0), (2, 8))
    assert source.calls[0] == [("a", Chunk((5, 0), (1, 8)))]
    assert sorted(source.prefetched) == [("a", rows), ("b", rows)]
    assert sorted(read for call in source.calls[1:] for read in call) == [("a", rows), ("b", rows)]
    assert torch.equal(out, torch.cat([VALUES["a"], VALUES["a"] * VALUES["b"]])[5:8])


def test_the_direct_reads_of_many_tensors_are_one_call():
    tensors = made(source := Noting(), lambda t: {f"{n}": t["a"][n] for n in range(6)})
    out = torch.empty(6, 8)
    with Reader() as reader:
        reader.read_many(Read(tensor, row, (0,)) for tensor, row in zip(tensors, out, strict=True))
    assert len(source.calls) == 1
    assert torch.equal(out, VALUES["a"])


def test_a_wider_output_gets_the_rounded_values():
    layer = shardinit.defer(torch.nn.Linear, 8, 8, dtype=torch.bfloat16)
    weight, out = lazy_replay("weight", recipe_for(layer.weight), seed=0), torch.empty(8, 8)
    with Reader() as reader:
        reader.read_many([Read(weight, out, (0, 0))])
    shardinit.materialize(layer, seed=0)
    assert torch.equal(out, layer.weight.float())
