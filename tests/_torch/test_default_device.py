import torch
from torch import nn

import shardinit
from shardinit._torch.default_device import given_default_device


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
