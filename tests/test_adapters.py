"""A library of one's own plugs in through the list of adapters alone."""

import pytest
from torch import nn

import shardinit
from shardinit.adapters import ADAPTERS, Adapter
from shardinit.model import match_modules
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


class Mine(Adapter):
    def plain_module_path(self, path):
        return path.replace("_DASH_", "-")

    def ties_in_init(self, module):
        return isinstance(module, Tying)


@pytest.fixture(params=[False, True])
def is_listed(request):
    before = list(ADAPTERS)
    ADAPTERS.extend([Mine()] * request.param)
    yield request.param
    ADAPTERS[:] = before


def test_patterns_follow_its_spelling(is_listed):
    model = nn.Sequential(Mangled(2, 2))
    assert bool(match_modules("my-library.Mangled", model, on_miss=str)) == is_listed


def test_its_init_starts_untied(is_listed):
    model = on_meta(Tying)
    shardinit.materialize(model, seed=0)
    assert bool((model.embed.weight[0] == 0).all()) == is_listed
