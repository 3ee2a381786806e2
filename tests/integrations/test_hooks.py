"""A library of one's own plugs in through the lists that `integrations/` fills."""

import pytest
from torch import nn

import shardinit
from shardinit.materializing import TIES_IN_INIT
from shardinit.model import PATH_UNMANGLERS, match_modules
from tests.support.models import on_meta


class Mangled(nn.Linear):
    __module__ = "my_DASH_library"


class Tying(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight

    def init_weights(self):
        self.embed.reset_parameters()
        self.head.reset_parameters()
        self.head.weight = self.embed.weight


@pytest.fixture(params=[False, True])
def is_listed(request):
    if request.param:
        PATH_UNMANGLERS.append(lambda path: path.replace("_DASH_", "-"))
        TIES_IN_INIT.append(lambda module: isinstance(module, Tying))
    yield request.param
    if request.param:
        del PATH_UNMANGLERS[-1], TIES_IN_INIT[-1]


def test_patterns_follow_its_spelling(is_listed):
    model = nn.Sequential(Mangled(2, 2))
    assert bool(match_modules("my-library.Mangled", model, on_miss=str)) == is_listed


def test_its_init_starts_untied(is_listed):
    model = on_meta(Tying)
    shardinit.materialize(model, seed=0)
    assert bool((model.embed.weight[0] == 0).all()) == is_listed
