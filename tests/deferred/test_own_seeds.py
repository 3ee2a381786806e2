"""Draws from a seed that the constructor sets itself."""

import pytest
import torch
from torch import nn

import shardinit
from shardinit.recording import seeds
from tests.support.bits import same_bits
from tests.support.eager import materialized


def own(seed=7):
    return torch.Generator().manual_seed(seed)


def unsaved(make):
    def build():
        model = nn.Linear(4, 4)
        model.register_buffer("made", make(), persistent=False)
        return model

    return build


def _after_other_draws():
    generator = own()
    torch.empty(5, 7).t().normal_(generator=generator)
    nn.init.trunc_normal_(torch.empty(40), a=-0.5, b=0.5, generator=generator)
    return torch.rand(9, generator=generator)


def _seeded_again():
    generator = own()
    torch.rand(3, generator=generator)
    return torch.randn(20, generator=generator.manual_seed(7))


def _state_put_back():
    generator = own()
    torch.rand(3, generator=generator)
    state = generator.get_state()
    torch.rand(5, generator=generator)
    return torch.rand(4, generator=generator.set_state(state))


def _by_manual_seed():
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(3)
        return nn.Linear(3, 3).bias.detach() * torch.rand(3)


TABLES = {
    "randperm": lambda: torch.randperm(64, generator=own())[:8],
    "computed": lambda: torch.stack([torch.randperm(9, generator=own()) // 3] * 2),
    "kaiming": lambda: nn.init.kaiming_uniform_(torch.empty(4, 6).bfloat16(), generator=own()),
    "bernoulli": lambda: torch.bernoulli(torch.rand(30, generator=own(1)), generator=own(2)),
    "orthogonal": lambda: nn.init.orthogonal_(torch.empty(1, 4), generator=own()).sign(),
    "item": lambda: torch.full((2,), torch.randn(99, generator=own()).max().item()),
    "numpy": lambda: torch.from_numpy(torch.rand(5, generator=own()).numpy() * 2),
    "sobol": lambda: torch.quasirandom.SobolEngine(3, scramble=True, seed=1).draw(8),
    "after_other_draws": _after_other_draws,
    "seeded_again": _seeded_again,
    "state_put_back": _state_put_back,
    "manual_seed": _by_manual_seed,
}


@pytest.mark.parametrize("name", TABLES)
def test_an_unsaved_tensor_gets_torchs_values(name):
    model = materialized(unsaved(TABLES[name]))
    assert same_bits(model.made, TABLES[name]())
    assert same_bits(model.weight, materialized(lambda: nn.Linear(4, 4)).weight)


def test_a_saved_tensor_and_its_copies_keep_the_streams_values():
    def build(generator):
        model = nn.Linear(4, 4)
        nn.init.normal_(model.weight, generator=generator)
        model.copy = model.weight.detach().clone()
        return model

    generator = own()
    model = shardinit.defer(build, generator)
    report = shardinit.materialize(model, seed=0)
    assert same_bits(model.weight, materialized(lambda: build(None)).weight)
    assert same_bits(model.copy, model.weight)
    assert [entry.name for entry in report.entries if entry.seed_set_aside] == ["weight", "copy"]
    assert torch.equal(generator.get_state(), own().get_state())


def test_a_saved_tensor_that_was_read_has_the_values_that_were_read():
    def build():
        weight = torch.randn(9, generator=own())
        return nn.ParameterList([weight / weight.max().item()])

    assert same_bits(materialized(build)[0], build()[0])


def test_seeding_alike_twice_warns():
    def twins():
        return nn.ModuleList((torch.manual_seed(0), nn.Linear(2, 2))[1] for _ in range(2))

    with pytest.warns(UserWarning, match=r"twins of 0\.weight and 1\.weight.*deepcopy"):
        shardinit.defer(twins)


def test_a_generator_that_first_draws_too_much_warns():
    def table():
        generator = own()
        torch.rand(seeds.MAX_EARLIER_NUMEL + 1, generator=generator)
        return torch.rand(2, generator=generator)

    with pytest.warns(UserWarning, match=r"made is not saved.*generator to itself"):
        shardinit.defer(unsaved(table))
