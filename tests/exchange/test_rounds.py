"""Any rank reads any window of the ranks' shards, also through conversions that compute."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from shardinit.exchange import Exchange, all_to_all, catalog_of, rounds
from shardinit.ranks import Ranks
from shardinit.recording import converted
from shardinit.sources import Read, Reader
from tests.support.bits import same_bits
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_alone, run_ranks

WHOLE = {"a": torch.arange(48.0).view(8, 6) - 20, "b": torch.arange(48.0).view(8, 6).flip(0) / 4}


def convert(state):
    a, b = state["a"], state["b"]
    return {
        "sum": a * 2 + b,
        "cast": a.to(torch.bfloat16),
        "cast and summed": (a.half() + b.half()).float(),
        "broadcast": a * b[:1] - b[:, 2:3],
        "two views": a[::2] * a[1::2],
        "transposed": a.t() + 1,
        "interleaved": torch.stack([a, -b], 1).flatten(0, 1),
        "flipped": (a + b).flip(0),
        "product": a @ b.t(),
        "normalised": a - b.sum(1, keepdim=True),
        "sorted": (a * b).sort(0).values + a,
    }


def read_in_every_way():
    rounds.SLICE_BYTES, all_to_all._SEND_BYTES = 16, 32  # so a round takes several collectives
    rank, mesh, ranks = dist.get_rank(), init_device_mesh("cpu", (3,)), Ranks((dist.group.WORLD,))
    model = nn.Module()
    for dim, (name, tensor) in enumerate(WHOLE.items()):
        model.register_buffer(name, distribute_tensor(tensor, mesh, [Shard(dim)]))

    def read(rows):
        """Return each converted tensor from its row `rank` on, or nothing where `rows` is 0."""
        exchange = Exchange(catalog_of(model, ranks, frozenset(range(3))), ranks)
        tensors = converted([names[0] for names in exchange.tied_tensors()], convert)
        outs = {t: torch.empty(rows, t.shape[1], dtype=t.dtype) for t in tensors}
        with Reader() as reader:
            exchange.run(lambda: reader.read_many(Read(t, o, (rank, 0)) for t, o in outs.items()))
        return {tensor.key: out for tensor, out in outs.items()}

    rows = [4, 0, 2][rank]
    for budget in (0, 100, 2**20):
        rounds._PREFETCH_BYTES = budget
        for key, values in read(rows).items():
            assert same_bits(values, convert(WHOLE)[key][rank : rank + rows]), key

    # Each copy is a rank's own slice or one that it has received, early or late in a round.
    real, copies = rounds.copy_values_, []
    rounds.copy_values_ = lambda *args: copies.append(real(*args))
    read(rows)
    count = ranks.first_object(len(copies))
    for failing in {*range(8), count - 1}:
        copies.clear()

        def copy(*args, failing=failing):
            if rank == 0 and len(copies) == failing:
                raise MemoryError("on one rank")
            copies.append(real(*args))

        rounds.copy_values_ = copy
        with pytest.raises(MemoryError, match="on one rank"):
            read(rows)


def test_windows_of_conversions_are_right_and_a_failure_reaches_every_rank():
    run_ranks(3, read_in_every_way, timeout=100)


def read_a_mask_of_many_inputs():
    rounds._PREFETCH_BYTES = 8 * MiB
    model = nn.Module()
    model.register_buffer("a", torch.ones(24, 2**20))
    exchange = Exchange(catalog_of(model, Ranks(), frozenset([0])), Ranks())
    (mask,) = converted(exchange.tied_tensors()[0], lambda state: {"mask": sum(state["a"]) == 24})
    out = torch.zeros(2**20, dtype=torch.bool)
    exchange.run(lambda: mask.read_(out[:8], (0,)))  # imports what a replay needs
    with peak_growth() as growth:
        exchange.run(lambda: mask.read_(out, (0,)))
    assert out.all()
    return growth.bytes


def test_inputs_that_are_larger_than_the_output_are_not_all_held():
    assert run_alone(read_a_mask_of_many_inputs) <= 48 * MiB  # of 96
