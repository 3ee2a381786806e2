import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import shardinit
from shardinit._torch import given_default_device
from shardinit._torch.modes import is_unobserved
from tests.support.needs import needs_jit


def test_plain_tensors_and_parameters_are_unobserved():
    assert is_unobserved(torch.ones(2))
    assert is_unobserved(torch.nn.Parameter(torch.ones(2)))
    assert not is_unobserved(torch.ones(2, device="meta"))
    assert not is_unobserved(torch.ones(2).as_subclass(type("Sub", (torch.Tensor,), {})))


@pytest.mark.parametrize(
    "observer",
    [lambda: FlopCounterMode(display=False), lambda: torch.device("cpu"), torch.profiler.profile],
    ids=["dispatch mode", "function mode", "profiler"],
)
def test_modes_and_the_profiler_observe(observer):
    tensor = torch.ones(2)
    with observer():
        assert not is_unobserved(tensor)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        torch.func.functionalize,
        lambda f: lambda x: needs_jit().trace(f, x, check_trace=False),
    ],
    ids=["vmap", "functionalize", "trace"],
)
def test_transforms_observe(transform):
    seen = []

    def look(x):
        seen.append(is_unobserved(x))
        return x + 1

    transform(look)(torch.ones(2))
    assert seen == [False]


def test_the_given_device_shows_through_a_recording():
    seen = []

    def build():
        seen.append(given_default_device())
        with torch.device("meta"):
            seen.append(given_default_device())
        seen.append(given_default_device())
        return nn.Identity()

    shardinit.defer(build)
    assert seen == [None, torch.device("meta"), None]
