"""Shards made of plain slices, `Partial` buffers, and ties that sharding parts, on two ranks."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import shardinit
from shardinit import CheckpointError, RecordingError
from shardinit.layout import PlainShard
from tests.support.bits import model_bytes
from tests.support.eager import materialized
from tests.support.ranks import run_ranks


def linear():
    return nn.Linear(6, 7, bias=False)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.init_weights()

    def init_weights(self):
        self.embedding.weight = self.head.weight
        nn.init.normal_(self.head.weight)

    def forward(self, tokens):
        return self.head(self.embedding(tokens)).square().mean()


def on_meta(build):
    with torch.device("meta"):
        return build()


def declare(module, mesh, dim, cut, *, in_two_steps=True):
    """Replace the weight by a DTensor over `cut(weight)`."""
    whole = module.weight
    local = cut(whole.detach())
    if in_two_steps:
        module.weight = nn.Parameter(local)
        local = module.weight.data
    layout = {"shape": whole.shape, "stride": whole.stride()}
    module.weight = nn.Parameter(DTensor.from_local(local, mesh, [Shard(dim)], **layout))


def own_part(dim):
    return lambda whole: whole.chunk(2, dim)[dist.get_rank()].clone()


def a_declared_slice_has_the_bits_of_one_process(mesh):
    expected = model_bytes(materialized(linear))
    for dim in (0, 1):
        for in_two_steps in (False, True):
            model = shardinit.defer(linear)
            declare(model, mesh, dim, own_part(dim), in_two_steps=in_two_steps)
            shardinit.materialize(model, seed=0)
            assert model_bytes(model) == expected


def a_slice_may_be_cast(mesh):
    model = shardinit.defer(linear)
    declare(model, mesh, 1, lambda whole: own_part(1)(whole).bfloat16())
    shardinit.materialize(model, seed=0)
    assert model_bytes(model) == model_bytes(materialized(linear).bfloat16())


def another_ranks_slice_or_a_changed_one_is_refused(mesh):
    cuts = [
        lambda whole: whole.chunk(2, 1)[0].clone(),
        lambda whole: whole[:, dist.get_rank() :: 2].clone(),
        lambda whole: own_part(1)(whole) * 2,
    ]
    for cut in cuts:
        for in_two_steps in (False, True):
            model = shardinit.defer(linear)
            declare(model, mesh, 1, cut, in_two_steps=in_two_steps)
            with pytest.raises(RecordingError, match=r"weight .*(unchanged slice|replaced after)"):
                shardinit.materialize(model, seed=0)
            assert model.weight.is_meta


def counting(start):
    model = linear()
    model.register_buffer("counts", torch.full((8,), start), persistent=False)
    return model


def a_partial_buffer_of_zeros_is_zero_on_every_rank(mesh):
    model = shardinit.defer(counting, 0.0)
    model.counts = distribute_tensor(model.counts, mesh, [Partial()])
    shardinit.materialize(model, seed=0)
    assert model.counts.placements == (Partial(),)
    assert model.counts.to_local().tolist() == [0] * 8
    assert not shardinit.audit(model)


def any_other_partial_buffer_is_refused(mesh):
    model = shardinit.defer(counting, 1.0)
    model.counts = distribute_tensor(model.counts, mesh, [Partial()])
    with pytest.raises(RecordingError, match=r"counts \(only zeros can be placed as Partial"):
        shardinit.materialize(model, seed=0)
    assert model.weight.is_meta


def assert_trains_as_one_process(model, expected):
    assert model.embedding.weight is model.head.weight
    assert model_bytes(model) == model_bytes(expected)
    for each in (model, expected):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for _ in range(2):
            each(torch.arange(7)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert model.embedding.weight is model.head.weight
    torch.testing.assert_close(model.head.weight.full_tensor(), expected.head.weight)


def wrapped_anew(model, mesh):
    for part in model.children():
        part.weight = nn.Parameter(part.weight)
    return fully_shard(model, mesh=mesh)


def a_deferred_tie_is_joined_again(mesh):
    model = wrapped_anew(shardinit.defer(Tied), mesh)
    with pytest.raises(ValueError, match="seed is required"):  # which must not lose the tie
        shardinit.materialize(model)
    shardinit.materialize(model, seed=0)
    assert_trains_as_one_process(model, materialized(Tied))


def a_tie_between_slices_is_joined_again(mesh):
    model = shardinit.defer(Tied)
    for part in model.children():
        declare(part, mesh, 0, own_part(0))
    shardinit.materialize(model, seed=0)
    assert model.embedding.weight is model.head.weight
    assert model_bytes(model) == model_bytes(materialized(Tied))


def a_tie_between_plain_shards_is_joined_again(mesh):
    model, start = shardinit.defer(Tied), 2 * dist.get_rank()
    for part in model.children():
        part.weight = nn.Parameter(own_part(1)(part.weight.detach()))
        PlainShard((7, 4), ((0, start),), ((0, 0),), ((7, 2),)).mark_(part.weight)
    shardinit.materialize(model, seed=0)
    assert model.embedding.weight is model.head.weight
    assert torch.equal(model.head.weight, own_part(1)(materialized(Tied).head.weight))


def a_tie_between_unlike_slices_is_refused(mesh):
    model = shardinit.defer(Tied)
    for dim, part in enumerate(model.children()):
        declare(part, mesh, dim, own_part(dim))
    with pytest.raises(RecordingError, match=r"untied embedding\.weight .* and head\.weight"):
        shardinit.materialize(model, seed=0)


def a_tie_whose_parts_got_other_values_is_refused(mesh):
    model = wrapped_anew(shardinit.defer(Tied), mesh)
    model.head.weight.data.mul_(2)
    with pytest.raises(RecordingError, match="untied"):
        shardinit.materialize(model, seed=0)


def a_copy_unties(mesh):
    model = shardinit.defer(Tied)
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    shardinit.materialize(fully_shard(model, mesh=mesh), seed=0)
    assert model.embedding.weight is not model.head.weight


def init_weights_restores_a_tie(mesh):
    model, expected = wrapped_anew(on_meta(Tied), mesh), on_meta(Tied)
    with pytest.raises(ValueError, match="seed is required"):
        shardinit.materialize(model)
    assert model.embedding.weight is not model.head.weight
    shardinit.materialize(model, seed=0)
    shardinit.materialize(expected, seed=0)
    assert_trains_as_one_process(model, expected)


def init_weights_cannot_tie_unlike_shards(mesh):
    model = on_meta(Tied)
    for part, placement in zip(model.children(), [Shard(0), Replicate()], strict=True):
        part.weight = nn.Parameter(distribute_tensor(part.weight.detach(), mesh, [placement]))
    with pytest.raises(RecordingError, match=r"ties head\.weight to embedding\.weight.*Replicate"):
        shardinit.materialize(model, seed=0)


def init_weights_restores_a_tie_although_it_gives_no_values(mesh, folder):
    expected = materialized(Tied)
    shardinit.save(expected, folder / "once")
    copies = {name: tensor.clone() for name, tensor in expected.state_dict().items()}
    save_file(copies, twice := folder / f"twice-{dist.get_rank()}.safetensors")
    rules = dict.fromkeys(copies, nn.init.normal_)
    for options in [{"checkpoint": folder / "once"}, {"checkpoint": twice}, {"rules": rules}]:
        model = wrapped_anew(on_meta(Tied), mesh)
        shardinit.materialize(model, seed=0, **options)
        assert_trains_as_one_process(model, materialized(Tied))
    model = shardinit.load(wrapped_anew(on_meta(Tied), mesh), twice)
    with pytest.raises(RecordingError, match=r"init_weights ties .*materialize\(checkpoint="):
        shardinit.materialize(model)


def a_checkpoint_needs_no_init_weights_that_works(mesh, folder):
    shardinit.save(expected := materialized(linear), folder / "linear")
    model = fully_shard(on_meta(linear), mesh=mesh)
    model.init_weights = lambda: 1 / 0
    shardinit.materialize(model, checkpoint=folder / "linear")
    assert model_bytes(model) == model_bytes(expected)


def a_parted_tie_is_materialized_before_it_is_saved_or_resumed(mesh, folder):
    with pytest.raises(RecordingError, match=r"untied .* Call shardinit\.materialize first"):
        shardinit.save(wrapped_anew(shardinit.defer(Tied), mesh), folder / "parted", seed=0)
    for step in range(2):
        model = wrapped_anew(shardinit.defer(Tied), mesh)
        early = {"optimizer": torch.optim.AdamW(model.parameters())}
        shardinit.materialize(model, seed=step)
        with pytest.raises(CheckpointError, match="after materialize"):  # noqa: SIM117
            with shardinit.Checkpoints(folder / "early", model, early) as run:
                run.save(1)
        state = {"optimizer": torch.optim.AdamW(model.parameters())}
        with shardinit.Checkpoints(folder / "run", model, state) as run:
            assert run.resume() == step
            run.save(step + 1)
        assert model_bytes(model) == model_bytes(materialized(Tied))


CASES = [
    a_declared_slice_has_the_bits_of_one_process,
    a_slice_may_be_cast,
    another_ranks_slice_or_a_changed_one_is_refused,
    a_partial_buffer_of_zeros_is_zero_on_every_rank,
    any_other_partial_buffer_is_refused,
    a_deferred_tie_is_joined_again,
    a_tie_between_slices_is_joined_again,
    a_tie_between_plain_shards_is_joined_again,
    a_tie_between_unlike_slices_is_refused,
    a_tie_whose_parts_got_other_values_is_refused,
    a_copy_unties,
    init_weights_restores_a_tie,
    init_weights_cannot_tie_unlike_shards,
]


CASES_WITH_FILES = [
    init_weights_restores_a_tie_although_it_gives_no_values,
    a_checkpoint_needs_no_init_weights_that_works,
    a_parted_tie_is_materialized_before_it_is_saved_or_resumed,
]


def run_cases(folder):
    mesh = init_device_mesh("cpu", (2,))
    for case in CASES:
        case(mesh)
    for case in CASES_WITH_FILES:
        case(mesh, folder)


def test_every_case_holds_on_two_ranks(tmp_path):
    run_ranks(2, run_cases, tmp_path)
