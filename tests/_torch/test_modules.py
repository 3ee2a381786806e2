import pytest
import torch
from torch import nn

from shardinit._torch.modules import refresh_normed_weights_


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_normed_weight_follows_its_parameters():
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 3)))
    nn.init.constant_(model[0].weight_g, 5)
    refresh_normed_weights_(model)
    torch.testing.assert_close(model[0].weight.norm(dim=1), torch.full((3,), 5.0))
