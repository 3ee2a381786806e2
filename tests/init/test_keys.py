"""Draws without `key=`, and draws inside a recording."""

import threading

import pytest
import torch

import shardinit
from shardinit import Key, RecordingError, Window, init
from shardinit.init.keys import deferred_keys, keys_are_deferred
from tests.init.cases import CALLS, CONSTANT, KEY, RANDOM, blank, fill_
from tests.support.bits import same_bits


@pytest.mark.parametrize("name", RANDOM)
def test_manual_seed_decides_the_values(name):
    def two_draws(seed):
        torch.manual_seed(seed)
        return fill_(name, blank(name)), fill_(name, blank(name))

    first, second = two_draws(1)
    assert all(map(torch.equal, two_draws(1), (first, second)))
    assert not torch.equal(first, second)
    assert not torch.equal(first, two_draws(2)[0])


@pytest.mark.parametrize("name", RANDOM)
def test_a_generator_stands_in_for_the_default_one(name):
    state = torch.get_rng_state()
    values = fill_(name, blank(name), generator=torch.Generator().manual_seed(5))
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert torch.equal(fill_(name, blank(name)), values)


def test_every_keyless_draw_advances_the_generator_equally():
    def state_after(call):
        torch.manual_seed(0)
        call()
        return torch.get_rng_state().numpy().tobytes()

    states = {state_after(lambda name=name: fill_(name, blank(name))) for name in RANDOM}
    states.add(state_after(lambda: init.normal_(torch.empty(0), window=Window((9,), (9,)))))
    states.add(state_after(lambda: init.normal_(torch.empty(9, device="meta"))))
    assert len(states) == 1

    untouched = {state_after(lambda name=name: fill_(name, blank(name))) for name in CONSTANT}
    untouched |= {state_after(lambda name=n: fill_(name, blank(name), key=KEY)) for n in RANDOM}
    assert untouched == {state_after(lambda: None)} != states


def test_reading_the_generator_is_not_a_sync():
    with shardinit.forbid_syncs():
        values = init.normal_(torch.zeros(3))
    assert values.all()


def test_deferred_keys_touch_no_generator_and_no_other_thread():
    state, seen = torch.get_rng_state(), []
    with deferred_keys():
        init.normal_(torch.empty(3, device="meta"))
        with pytest.raises(RecordingError, match="already has values"):
            init.normal_(torch.empty(3))
        thread = threading.Thread(target=lambda: seen.append(keys_are_deferred()))
        thread.start()
        thread.join()
    assert seen == [False]
    assert not keys_are_deferred()
    assert torch.equal(torch.get_rng_state(), state)


def _holder(initialise, name):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(torch.empty(CALLS[name][0]))
    initialise(module.weight, **CALLS[name][1])
    return module


@pytest.mark.parametrize("name", CALLS)
def test_a_deferred_call_equals_the_call_under_the_tensors_name(name):
    module = shardinit.defer(_holder, getattr(init, name), name)
    shardinit.materialize(module, seed=3)
    assert same_bits(module.weight, fill_(name, blank(name), key=Key(3, "weight")))


@pytest.mark.parametrize("name", [name for name in CALLS if name != "sparse_"])
def test_a_deferred_call_of_torchs_initialiser_equals_ours(name):
    module = shardinit.defer(_holder, getattr(torch.nn.init, name), name)
    shardinit.materialize(module, seed=3)
    assert same_bits(module.weight, fill_(name, blank(name), key=Key(3, "weight")))
