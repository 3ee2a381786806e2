"""Stream version 1, end to end. A failure here means that users' seeds give other models."""

import hashlib

import pytest
import torch
from torch import nn

import shardinit
from tests.support.bits import model_bytes
from tests.support.eager import materialized


class Pinned(nn.Module):
    """Draws, constants and slice writes alone, so that nothing depends on torch's maths."""

    def __init__(self, dtype):
        super().__init__()

        def empty(*shape):
            return nn.Parameter(torch.empty(shape, dtype=dtype))

        self.embed, self.qkv, self.columns = empty(37, 12), empty(30, 12), empty(9, 20)
        self.blocks = nn.ModuleList(nn.ParameterDict({"w": empty(5, 3, 7)}) for _ in range(2))
        self.head = self.embed
        with torch.no_grad():
            self.embed.uniform_().normal_(0, 0.02)[5].zero_()
            self.qkv[20:].uniform_(-0.5, 0.25)
            self.qkv[:10].normal_(1, 2)
            nn.init.trunc_normal_(self.qkv[10:20], std=0.5, a=-1, b=0.75)
            self.columns.fill_(0.125)
            self.columns[:, 1::3].t().normal_()
            self.blocks[0].w.permute(2, 0, 1).uniform_(-1, 1)
            self.blocks[1].w.normal_()[:2].uniform_()
            self.blocks[1].w[2:].copy_(self.blocks[0].w[:3])
        self.register_buffer("noise", torch.randn(11, dtype=dtype))
        self.register_buffer("copy", self.noise[2:].clone())
        self.register_buffer("count", torch.tensor([3, 4]))


PINS = {
    torch.float32: ("49e7efc3bb38886a", "v1:4eb1042164defa5c35adc7052e03aaaf"),
    torch.bfloat16: ("5722b4dc0422c424", "v1:bfaee1036d515660b53fe966ae39a778"),
    torch.float16: ("7329c13e939bf106", "v1:699572c1c78caf7d907af6ffeed8a6ed"),
    torch.float64: ("f4ca0edc0531d1ab", "v1:d38c142642df71bd4032bc5fb4e3df63"),
}


@pytest.mark.parametrize("dtype", PINS, ids=str)
def test_a_seed_gives_the_pinned_model(dtype):
    model = materialized(lambda: Pinned(dtype), seed=2026)
    digest = hashlib.sha256(b"".join(model_bytes(model).values())).hexdigest()[:16]
    assert (digest, shardinit.fingerprint(model)) == PINS[dtype]
