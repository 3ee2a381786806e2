"""Replay on any window equals what torch computes on the whole tensors."""

import math
import random

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardinit
from shardinit.deferred.values import recipe_for
from shardinit.materializing.plan import plan_sources
from shardinit.recipe import lazy_replay, replay, replay_rows, tables
from shardinit.recipe.coverage import unwritten_parts
from tests.deferred.constructors import holding
from tests.deferred.programs import run_program
from tests.support.bits import same_bits, whole
from tests.support.ranks import run_ranks

QUICK_AND_LONG = [range(250), pytest.param(range(250, 6000), marks=pytest.mark.sweep)]


def deferred(seed, **options):
    def build():
        return holding(dict(zip("abc", run_program(seed, **options), strict=True)))

    return shardinit.defer(build)


def random_box(rng, shape):
    starts = [rng.randrange(size) for size in shape]
    return tuple(slice(a, rng.randint(a + 1, n)) for a, n in zip(starts, shape, strict=True))


@pytest.mark.parametrize("seeds", QUICK_AND_LONG)
def test_windows_and_rows_equal_those_of_the_whole(seeds, monkeypatch):
    monkeypatch.setattr(replay, "_CHUNK_BYTES", 256)
    for seed in seeds:
        rng = random.Random(seed)
        monkeypatch.setattr(tables, "SMALL", rng.choice([0, 2**16]))
        sources = plan_sources(deferred(seed)).sources
        for (_, source), expected in zip(sources, run_program(seed), strict=True):
            box = random_box(rng, expected.shape)
            out = torch.empty(expected[box].shape[::-1]).permute([*range(expected.dim())][::-1])
            lazy_replay("a", source.recipe).read_(out, tuple(part.start for part in box))
            assert same_bits(out, expected[box]), seed
            if expected.dim():
                rows = torch.tensor([rng.randrange(len(expected)) for _ in range(4)])
                found = replay_rows(source.recipe, rows, box[1:], seed=None)
                assert same_bits(found, expected[rows][(slice(None), *box[1:])]), seed


@pytest.mark.parametrize("seeds", QUICK_AND_LONG)
def test_holes_are_where_garbage_would_end_up(seeds):
    for seed in seeds:
        model = deferred(seed, start=torch.empty)
        garbage = run_program(seed, start=lambda shape: torch.full(shape, math.nan))
        for entry, expected in zip(model._shardinit_recipes.values(), garbage, strict=True):
            found = torch.zeros(expected.shape, dtype=torch.bool)
            for hole in unwritten_parts(recipe_for(entry).view):
                hole.region.view_of(found).fill_(True)
            if recipe_for(entry).view.traits.calls:  # a step that runs whole spreads its holes
                assert found[expected.isnan()].all(), seed
                assert found.any() == expected.isnan().any(), seed
            else:
                assert torch.equal(found, expected.isnan()), seed


def _on_random_layouts(seeds):
    meshes = [init_device_mesh("cpu", shape) for shape in [(4,), (2, 2)]]
    wrong = []
    for seed in seeds:
        rng, model = random.Random(seed), deferred(seed)
        for name, tensor in list(model.named_buffers()):
            mesh = rng.choice(meshes)
            choices = [Replicate(), *map(Shard, range(tensor.dim()))]
            placements = rng.choices(choices, k=mesh.ndim)
            setattr(model, name, distribute_tensor(tensor, mesh, placements, src_data_rank=None))
        shardinit.materialize(model)
        pairs = zip(model.buffers(), run_program(seed), strict=True)
        wrong += [seed for found, expected in pairs if not same_bits(whole(found), expected)]
    return wrong


def test_dtensors_gather_to_the_whole():
    assert run_ranks(4, _on_random_layouts, range(40)) == [[]] * 4
