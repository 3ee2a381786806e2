"""The judge of the zoo rejects planted faults."""

import pytest
import torch
from torch import nn

from tests.zoo.one_process import assert_as_in_one_process


def table(edit=None):
    model = nn.Sequential(nn.Embedding(128, 128, padding_idx=3), nn.LayerNorm(4))
    with torch.no_grad():
        if edit:
            edit(model)
    return model


def test_the_same_code_passes():
    assert_as_in_one_process(table)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda model: model[0].weight.mul_(1.1), "another distribution"),
        (lambda model: model[0].weight[3, 5].fill_(1e-3), "1 wrong elements"),
        (lambda model: model[1].weight.add_(1e-6), "4 wrong elements"),
        (lambda model: model[1].eval(), "1 trains"),
        (lambda model: model[1].half(), "float16"),
        (lambda model: model[1].requires_grad_(False), "grad False"),
        (lambda model: setattr(model[1], "bias", model[1].weight), "1.weight is 1.bias"),
    ],
)
def test_a_fault_is_rejected(fault, message):
    with pytest.raises(AssertionError, match=message):
        assert_as_in_one_process(lambda: table(fault), reference=table)
