"""A small model of each timm family against eager construction, and `pretrained=True`.

Each line of `timm_models.txt` has a family, and its model or why it has none.
"""

import pytest

import shardinit
from tests.formats.hub import need_from_hub
from tests.support.needs import needs
from tests.support.ranks import run_ranks
from tests.zoo.models import table
from tests.zoo.one_process import assert_as_in_one_process, assert_none_failed, failures

pytestmark = pytest.mark.sweep
timm = needs("timm")

FAMILIES = table("timm_models.txt")
RESNET = "resnet18.a1_in1k"
OPTIONS = {"as it is": {}, "a new head": {"num_classes": 10}, "one channel": {"in_chans": 1}}


def test_every_family_is_listed():
    assert sorted(FAMILIES) == timm.list_modules()


@pytest.mark.parametrize("name", [name for name in FAMILIES.values() if " " not in name])
def test_a_model_is_built_as_in_one_process(name):
    assert_as_in_one_process(lambda: timm.create_model(name, num_classes=10))


def check_pretrained(case):
    def set_up():
        return timm.create_model(RESNET, pretrained=True, **OPTIONS[case])

    assert_as_in_one_process(set_up, 1e-6 if "channel" in case else 0)
    assert "layer4.1.conv2.weight" in shardinit.materialize(shardinit.defer(set_up), seed=0).loaded


def test_pretrained_weights_are_deferred():
    need_from_hub(f"timm/{RESNET}")
    assert_none_failed(run_ranks(2, failures, check_pretrained, list(OPTIONS)))
