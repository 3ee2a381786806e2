"""Draws from a seed that the constructor sets itself."""

import copy
import pickle
import threading

import pytest
import torch
import transformers
from torch import Tensor, nn

import shardinit
from shardinit import Key, Window, init
from shardinit.recording.generators import MAX_EARLIER_NUMEL
from tests.support.bits import bytes_of, model_bytes, same_bits
from tests.support.eager import materialized


def own(seed=7):
    return torch.Generator().manual_seed(seed)


def with_buffer(make, persistent=False):
    def build():
        model = nn.Linear(4, 4)
        model.register_buffer("made", make(), persistent=persistent)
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


def _after_draws_on_meta():
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(3)
        nn.utils.skip_init(nn.Linear, 3, 3)
        with torch.device("meta"):
            nn.Linear(3, 3), torch.rand(3), nn.init.trunc_normal_(torch.empty(3))
        return torch.rand(3)


def _after_our_initialiser():
    generator = own()
    init.normal_(torch.empty(40), generator=generator)
    return torch.rand(3, generator=generator)


TABLES = {
    "op_without_generator": lambda: _forked(
        lambda: seeded(3, lambda: torch.native_dropout(torch.ones(9), 0.5, True)[0] + torch.rand(9))
    ),
    "after_draws_on_meta": _after_draws_on_meta,
    "after_our_initialiser": _after_our_initialiser,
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
def test_a_buffer_gets_torchs_values(name):
    for persistent in (False, True):
        model = materialized(with_buffer(TABLES[name], persistent))
        assert same_bits(model.made, TABLES[name]())
        assert same_bits(model.weight, materialized(lambda: nn.Linear(4, 4)).weight)


def test_a_rule_gives_a_buffer_torchs_values():
    def rule(tensor):
        return tensor.normal_(generator=own())

    model = materialized(with_buffer(lambda: torch.empty(9)), rules={"made": rule})
    assert same_bits(model.made, rule(torch.empty(9)))


def test_what_is_made_from_a_parameter_follows_it():
    def build():
        torch.manual_seed(1)
        model = nn.Linear(4, 4)
        model.register_buffer("copy", model.weight.detach().clone())
        model.register_buffer("signs", torch.bernoulli((model.weight.detach() > 0).float()))
        return model

    model = shardinit.defer(build)
    report = shardinit.materialize(model, seed=0)
    assert same_bits(model.weight, materialized(lambda: seeded(1, nn.Linear, 4, 4)).weight)
    assert same_bits(model.copy, model.weight)
    assert torch.equal(model.signs.bool(), model.weight > 0)
    assert all(entry.seed_set_aside for entry in report.entries)


@pytest.mark.parametrize(
    ("draw", "apply"),
    [
        (lambda: torch.rand(4, 4, generator=own()) > 0.5, Tensor.mul_),
        (lambda: torch.randperm(4, generator=own()), lambda weight, order: weight[order]),
    ],
    ids=["mask", "permutation"],
)
def test_a_buffer_that_shapes_a_parameter_keeps_torchs_values(draw, apply):
    def build():
        model = with_buffer(draw)()
        model.weight.data = apply(model.weight.data, model.made)
        return model

    model, plain = materialized(build), materialized(lambda: nn.Linear(4, 4))
    assert same_bits(model.made, draw())
    assert same_bits(model.weight, apply(plain.weight.data, draw()))


def test_a_copy_of_a_parameter_that_is_then_changed_stays_in_the_stream():
    def build(keeps_copy):
        model = seeded(1, nn.Linear, 4, 4)
        model.copy = model.weight.detach().clone() if keeps_copy else None
        model.weight.data.mul_(2)
        return model.bfloat16()

    first, second = materialized(lambda: build(True)), materialized(lambda: build(False))
    assert same_bits(first.weight, second.weight)


@pytest.mark.parametrize("put_back", ["own method", "set_rng_state", "other generator"])
@pytest.mark.parametrize("draws_before", [0, 1])
def test_twins_from_a_state_that_was_taken_unseen_are_refused(put_back, draws_before):
    def build(take_state):
        for _ in range(draws_before):
            torch.rand(3)
        state, first = take_state(), torch.rand(9)
        generator = torch.Generator() if put_back == "other generator" else torch.default_generator
        (torch.set_rng_state if put_back == "set_rng_state" else generator.set_state)(state)
        return nn.ParameterList([first, torch.rand(9, generator=generator)])

    torch.manual_seed(0)
    with pytest.raises(shardinit.RecordingError, match=r"with torch\.get_rng_state"):
        shardinit.defer(build, torch.default_generator.get_state)
    assert same_bits(*materialized(lambda: build(torch.get_rng_state)))


@pytest.mark.parametrize("numel", [0, 5])
def test_unseeded_code_leaves_the_default_generator_alone(numel):
    torch.manual_seed(3)
    torch.rand(numel)
    before = torch.get_rng_state()
    shardinit.defer(lambda: nn.Sequential(nn.Linear(4, 4), _forked(lambda: nn.Linear(4, 4))))
    shardinit.defer(nn.Linear, 4, 4)
    assert torch.equal(torch.get_rng_state(), before)


def test_passing_the_default_generator_sets_no_seed():
    def build(generator):
        return nn.ParameterList([torch.randn(9, generator=generator)])

    given = materialized(lambda: build(torch.default_generator))
    assert model_bytes(given) == model_bytes(materialized(lambda: build(None)))


def test_a_parameter_that_was_read_has_the_values_that_were_read():
    def build():
        weight = torch.randn(9, generator=own())
        return nn.ParameterList([weight / weight.max().item(), torch.randn(9, generator=own())])

    assert model_bytes(materialized(build)) == model_bytes(build())


def test_a_parameter_that_is_a_buffers_twin_equals_it():
    def build():
        model = nn.ParameterList([torch.randn(9, generator=own())])
        model.register_buffer("twin", torch.randn(9, generator=own()))
        return model

    assert model_bytes(materialized(build)) == model_bytes(build())


def _late(generator=None):
    torch.manual_seed(0)
    torch.rand(MAX_EARLIER_NUMEL + 1)
    return torch.rand(2, generator=generator)


@pytest.mark.parametrize(
    "make",
    [
        _late,
        lambda: init.normal_(torch.empty(2), generator=own()),
        lambda: seeded(0, torch.rand, 2, device="cuda"),
    ],
    ids=["late", "our_initialiser", "gpu"],
)
def test_a_buffer_that_cannot_have_torchs_values_is_refused(make):
    model = shardinit.defer(with_buffer(make))
    with pytest.raises(shardinit.RecordingError, match=r"draws of made\..*\n.*torch.Generator"):
        shardinit.materialize(model, seed=0)
    shardinit.materialize(model, seed=0, rules={"made": "nn.init.ones_"})
    assert model.made.tolist() == [1, 1]


def test_a_late_buffer_with_a_generator_of_its_own_is_right():
    made = materialized(with_buffer(lambda: _late(own()))).made
    assert same_bits(made, torch.rand(2, generator=own()))


def seeded(seed, make, *args, **kwargs):
    torch.manual_seed(seed)
    return make(*args, **kwargs)


def _forked(make):
    with torch.random.fork_rng(devices=()):
        return make()


def _rewound(generator):
    torch.rand(3, generator=generator)
    state = generator.get_state()
    yield from (torch.rand(8, generator=generator) for _ in range(2))
    yield torch.rand(8, generator=generator.clone_state())
    yield torch.rand(8, generator=generator)
    yield torch.rand(8, generator=generator.set_state(state))


def _default_rewound():
    state = torch.get_rng_state()
    yield from (torch.randn(8), torch.randn(8))
    torch.set_rng_state(state)
    yield from (torch.randn(8), torch.randn(8))
    yield torch.randn(8, generator=torch.Generator().set_state(state))


def _used(count):
    generator = own()
    torch.rand(count, generator=generator)
    return generator


_STATES = [_used(count).get_state() for count in (1, 2, 1)]
_SEEDS = (1, 2, 1)
DRAWS = {
    "manual_seed": lambda: [seeded(seed, torch.randn, 8) for seed in _SEEDS],
    "default_generator": lambda: [
        (torch.default_generator.manual_seed(seed), torch.randn(8))[1] for seed in (0, 1, 0, 0)
    ],
    "one_after_another": lambda: seeded(1, lambda: [torch.randn(8), torch.randn(8)]),
    "generators": lambda: [*(torch.rand(8, generator=own(s)) for s in _SEEDS), torch.rand(8)],
    "both_ways": lambda: [torch.rand(8, generator=own(0)), seeded(0, torch.rand, 8)],
    "unseeded_generators": lambda: [torch.rand(8, generator=torch.Generator()) for _ in range(2)],
    "torch_seed": lambda: [(torch.seed(), torch.rand(8))[1] for _ in range(2)],
    "fork": lambda: [_forked(lambda: torch.rand(8)), torch.rand(8), torch.rand(8)],
    "seeded_fork": lambda: seeded(1, DRAWS["fork"]),
    "rewound": lambda: list(_rewound(own())),
    "default_rewound": lambda: list(_default_rewound()),
    "given_states": lambda: [(torch.set_rng_state(s), torch.rand(8))[1] for s in _STATES],
    "dropped_draws": lambda: [
        seeded(1, lambda draw=draw, n=n: (draw(n), torch.rand(8))[1])
        for draw in (torch.rand, torch.randn)
        for n in (0, 5, 16, 20, 36)
    ],
    "std": lambda: [seeded(1, nn.init.normal_, torch.empty(16), std=s) / s for s in (1, 4)],
    "shape": lambda: [seeded(1, torch.rand, n).view(-1)[:8] for n in ((8,), (2, 4), (5, 7))],
    "fused": lambda: seeded(1, torch.rand, 2, 8).unbind() + seeded(1, lambda: _two(torch.rand, 8)),
    "other_ops": lambda: [t.float() for s in _SEEDS for t in seeded(s, _two, torch.randperm, 32)],
    "trunc_normal": lambda: [
        nn.init.trunc_normal_(torch.empty(8), generator=own(seed)) for seed in _SEEDS
    ],
    "our_initialisers": lambda: [
        tensor
        for generator in map(own, _SEEDS)
        for tensor in _two(lambda g: init.normal_(torch.empty(8), generator=g), generator)
    ],
    "gpu_seed_on_the_cpu": lambda: [
        seeded(1, lambda s=s: (torch.cuda.manual_seed_all(s), torch.rand(8))[1]) for s in _SEEDS
    ],
}


def _two(make, argument):
    return make(argument), make(argument)


def _twins(tensors):
    """For each tensor, the number of the first that equals it."""
    values = [bytes_of(tensor) for tensor in tensors]
    return [values.index(each) for each in values]


@pytest.mark.parametrize("name", DRAWS)
def test_parameters_are_equal_where_torch_makes_them_equal(name):
    def build():
        return nn.ParameterList([tensor.clone() for tensor in DRAWS[name]()])

    assert _twins(materialized(build)) == _twins(build())


def test_seeds_hold_across_recordings_prefixes_and_copies():
    def part(seed, name):
        return nn.ModuleDict({name: seeded(seed, nn.Linear, 4, 4, bias=False)})

    parts = [shardinit.defer(part, *pair) for pair in [(1, "a"), (2, "a"), (1, "a"), (1, "b")]]
    parts += [copy.deepcopy(parts[1]), pickle.loads(pickle.dumps(parts[1]))]
    shardinit.prefix(parts[2], "2")
    model = nn.ModuleList(parts)
    shardinit.materialize(model, seed=0)
    assert _twins(model.parameters()) == [0, 1, 0, 0, 1, 1]


def test_a_generator_goes_on_from_one_recording_to_the_next():
    def draw(generator):
        return nn.ParameterList([torch.rand(8, generator=generator)])

    generator = own()
    apart = nn.ModuleList(shardinit.defer(draw, generator) for _ in range(2))
    apart.append(shardinit.defer(draw, generator.manual_seed(7)))
    shardinit.materialize(apart, seed=0)
    assert _twins(apart.parameters()) == [0, 1, 0]
    together = materialized(lambda: nn.ModuleList(_two(draw, own())))
    assert model_bytes(together) == model_bytes(apart[:2])

    generator.manual_seed(7)
    ruled = materialized(
        lambda: nn.Linear(1, 8), rules={"{*}": lambda t: t.uniform_(generator=generator)}
    )
    assert list(model_bytes(ruled).values()) == list(model_bytes(together).values())


def test_a_generator_that_drew_only_buffers_is_left_as_torch_leaves_it():
    generator = own()
    shardinit.defer(with_buffer(lambda: torch.rand(5, generator=generator)))
    assert torch.equal(generator.get_state(), _used(5).get_state())


def test_a_recording_changes_no_number_that_a_generator_gives():
    generator = own()
    shardinit.defer(lambda: nn.ParameterList([torch.rand(5, generator=generator)]))
    assert torch.equal(torch.rand(2000, generator=generator), torch.rand(2000, generator=own()))


def test_set_seed_is_a_seed():
    def build():
        return nn.ModuleList((transformers.set_seed(s), nn.Linear(4, 4))[1] for s in _SEEDS)

    assert _twins(layer.weight for layer in materialized(build)) == [0, 1, 0]


def test_an_init_may_seed():
    def reset(model):
        for seed, layer in zip(_SEEDS, model, strict=True):
            seeded(seed, layer.reset_parameters)

    def build():
        return nn.Sequential(*(nn.Linear(4, 4) for _ in _SEEDS))

    model = materialized(build, init=reset)
    assert _twins(layer.weight for layer in model) == [0, 1, 0]
    assert model_bytes(model) == model_bytes(materialized(lambda: (reset(m := build()), m)[1]))


def test_seeds_leave_the_unseeded_draws_alone():
    def build():
        _forked(lambda: nn.Linear(4, 4))
        first = nn.Linear(4, 4)
        _forked(lambda: seeded(5, nn.Linear, 4, 4))
        other = threading.Thread(target=torch.manual_seed, args=(9,))
        other.start(), other.join()
        return nn.Sequential(first, nn.Linear(4, 4))

    unseeded = materialized(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    assert model_bytes(materialized(build)) == model_bytes(unseeded)


def test_a_recording_leaves_the_default_generator_as_it_was_last_seeded():
    shardinit.defer(lambda: (seeded(7, nn.Linear, 4, 4), _forked(lambda: seeded(8, torch.rand, 2))))
    assert torch.equal(torch.get_rng_state(), own(7).get_state())


def test_a_gpu_that_is_seeded_apart_is_refused():
    def build(gpu_seed):
        torch.manual_seed(1)
        torch.cuda.manual_seed(gpu_seed)
        return nn.Linear(4, 4, device="cuda")

    with pytest.raises(shardinit.RecordingError, match=r"seeded apart.*torch.manual_seed"):
        shardinit.defer(build, 2)
    on_cpu = materialized(lambda: seeded(1, nn.Linear, 4, 4))
    assert model_bytes(materialized(lambda: build(1))) == model_bytes(on_cpu)


def test_the_names_of_seeded_draws_are_pinned():
    def build():
        torch.manual_seed(3)
        drawn = [torch.rand(3), torch.randn(5), torch.randn(16), torch.randperm(9).float()]
        drawn += [init.normal_(torch.empty(3)), torch.rand(3), torch.rand(3, device="meta")]
        return nn.ParameterList([*drawn, torch.rand(3, generator=used)])

    def part(fill_, name, start, size):
        return fill_(torch.empty(size), key=Key(5, name), window=Window((99,), (start,)))

    used, number = _used(1), torch.empty((), dtype=torch.int64).random_(generator=_used(1))
    model = materialized(build, seed=5)
    expected = [
        part(init.uniform_, "manual_seed(3)", 0, 3),
        part(init.normal_, "manual_seed(3)", 3, 5),
        part(init.normal_, "manual_seed(3)", 24, 16),
        torch.randperm(9, generator=own(Key(5, "manual_seed(3)+40").value)).float(),
        part(init.normal_, "manual_seed(3)+49", 0, 3),
        part(init.uniform_, "manual_seed(3)", 51, 3),
        part(init.uniform_, "meta.manual_seed(3)", 0, 3),
        part(init.uniform_, f"state({number})", 0, 3),
    ]
    assert list(map(bytes_of, model)) == list(map(bytes_of, expected))
    assert [bytes_of(model[index]).hex() for index in (0, 5, 7)] == [
        "06ea513eac7b7a3f9d57433f",
        "6506653fcbc61d3eff07d13e",
        "21c6ec3d82aa513fdc6d4e3f",
    ]
