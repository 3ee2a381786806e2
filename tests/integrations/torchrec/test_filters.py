"""`create_threshold_filter` against the Python that its strings spell, on TorchRec's filters."""

import pickle
from functools import partial

import pytest
import torch
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    MCHManagedCollisionModule,
    average_threshold_filter,
    dynamic_threshold_filter,
    probabilistic_threshold_filter,
)

import shardinit
from shardinit import ConfigError
from shardinit.integrations.torchrec import create_threshold_filter

COUNTS = torch.tensor([1, 2, 9, 10, 11, 30, 400]).repeat(20)
FILTERS = {
    "lambda x: (x > 10, 10)": lambda x: (x > 10, 10),
    " lambda counts:(counts>=2*5,9.5)\n": lambda x: (x >= 10, 9.5),
    "lambda x: probabilistic_threshold_filter(x,0.05)": (
        lambda x: probabilistic_threshold_filter(x, 0.05)
    ),
    "lambda x: dynamic_threshold_filter(x, threshold_skew_multiplier=0.15)": (
        lambda x: dynamic_threshold_filter(x, 0.15)
    ),
    "lambda x: average_threshold_filter(x)": average_threshold_filter,
    "partial(dynamic_threshold_filter, threshold_skew_multiplier=1.0)": (
        partial(dynamic_threshold_filter, threshold_skew_multiplier=1.0)
    ),
    "functools.partial(probabilistic_threshold_filter, per_id_probability=1/2)": (
        partial(probabilistic_threshold_filter, per_id_probability=0.5)
    ),
    "average_threshold_filter": average_threshold_filter,
    "dynamic_threshold_filter": dynamic_threshold_filter,
    "probabilistic_threshold_filter": probabilistic_threshold_filter,
}


@pytest.mark.parametrize("text", FILTERS)
def test_a_string_is_the_filter_that_it_spells(text):
    def apply(function):
        torch.manual_seed(0)
        return function(COUNTS)

    ours = create_threshold_filter(text)
    torch.testing.assert_close(apply(ours), apply(FILTERS[text]), rtol=0, atol=0)
    twin = pickle.loads(pickle.dumps(ours))
    assert (twin, repr(twin)) == (ours, repr(create_threshold_filter(text)))


def test_a_zch_module_admits_only_what_passes():
    policy = LFU_EvictionPolicy(create_threshold_filter("lambda x: (x > 2, 2)"))
    module = MCHManagedCollisionModule(8, torch.device("cpu"), policy, eviction_interval=1)
    ids = torch.tensor([70, 70, 70, 80, 80, 90, 90, 90, 90])
    slots = module({"f": JaggedTensor(ids, lengths=torch.ones_like(ids))})["f"].values()
    assert ids[slots != 7].unique().tolist() == [70, 90]  # the last slot takes the others


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "syntax"),
        ("import os", "syntax"),
        ("__import__('os')", "write 'lambda"),
        ("average_threshold_filter.__globals__", "write 'lambda"),
        ("print", "not a filter"),
        ("lambda x: print(x)", "not a filter"),
        ("partial(print, end=1)", "not a filter"),
        ("partial(dynamic_threshold_filter, 1.0)", "write 'lambda"),
        ("partial(dynamic_threshold_filter, skew=1.0)", "skew"),
        ("partial(dynamic_threshold_filter, id_counts=1)", "id_counts"),
        ("partial(dynamic_threshold_filter, **{})", "not allowed"),
        ("lambda x: average_threshold_filter(x, 1)", "too many"),
        ("lambda x: dynamic_threshold_filter(y)", "write 'lambda"),
        ("lambda x: dynamic_threshold_filter(x, 'a')", "not a number"),
        ("lambda x: dynamic_threshold_filter(x, 1e999)", "not finite"),
        ("lambda x: probabilistic_threshold_filter(x, 5)", "between 0 and 1"),
        ("lambda x: x > 10", "write 'lambda"),
        ("lambda x, y=print(): (x > 1, 1)", "write 'lambda"),
        ("lambda x: (x > 1 > 0, 1)", "write 'lambda"),
        ("lambda x: (x > 1, x.sum())", "not allowed"),
        ("lambda x: (x > 9**9**9, 1)", "not a finite"),
        ("lambda x: (x > 1" + "0" * 30 + ", 1)", "too large"),
        ("average_threshold_filter" + " " * 1000, "characters"),
        (None, "must be a str"),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_anything_else_is_refused_at_once(text, words):
    with pytest.raises(ConfigError, match=words):
        create_threshold_filter(text)


def test_the_integration_is_an_attribute_of_the_package():
    assert shardinit.integrations.torchrec.create_threshold_filter is create_threshold_filter
