"""Set-up code under autocast gets the dtypes and values that it gets in one process."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import shardinit
from tests.support.bits import model_bytes


def matrix():
    return torch.arange(16.0).view(4, 4).sin() + 3 * torch.eye(4)


OUTSIDE = matrix()
COMPUTED = {
    "matmul": lambda x: x @ x,
    "real operand": lambda x: OUTSIDE @ x,
    "linear": lambda x: F.linear(x, x, x[0]),
    "einsum": lambda x: torch.einsum("ij,jk->ik", x, x),
    "power": lambda x: torch.linalg.matrix_power(x, 3),
    "conv": lambda x: F.conv1d(x[None], x[..., None]),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
    "to float32": lambda x: torch.linalg.qr(x @ x).R,
    "loss": lambda x: F.mse_loss(x.bfloat16(), x.t().bfloat16()),
    "promoted": lambda x: torch.cat([x, x @ x]),
    "not cast": lambda x: F.normalize(x).softmax(0),
    "in place": lambda x: x.addmm_(x.clone(), x.clone()),
    "turned off": lambda x: torch.autocast("cpu", enabled=False)(torch.mm)(x, x),
    "read": lambda x: torch.tensor((x @ x).tolist()),
}


def tables():
    model = nn.Module()
    for name, compute in COMPUTED.items():
        model.register_buffer(name, compute(matrix()))
    return model


def assert_same(model, eager):
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_counts_inside_defer_and_around_it(dtype):
    cast = torch.autocast("cpu", dtype)
    for model in (shardinit.defer(cast(tables)), cast(shardinit.defer)(tables)):
        shardinit.materialize(model, seed=0)
        assert model.matmul.dtype == dtype
        assert_same(model, cast(tables)())


def test_autocast_around_materialize_changes_nothing():
    def build():
        return nn.ModuleList([nn.Linear(4, 4), tables()])

    models = [shardinit.defer(build) for _ in range(2)]
    for model, enabled in zip(models, (False, True), strict=True):
        with torch.autocast("cpu", enabled=enabled):
            rules = {"0.weight": lambda weight: weight.copy_(matrix() @ matrix())}
            shardinit.materialize(model, seed=0, rules=rules)
    assert model_bytes(models[0]) == model_bytes(models[1])


def test_autocast_counts_in_an_edit_outside_defer():
    models = shardinit.defer(tables), tables()
    for model in models:
        with torch.autocast("cpu"):
            model.register_buffer("square", model.matmul @ model.linear)
    shardinit.materialize(models[0], seed=0)
    torch.testing.assert_close(models[0].square, models[1].square, rtol=0, atol=0)


def test_a_forward_under_autocast_keeps_its_graph():
    def build():
        model = nn.Linear(4, 4)
        with torch.autocast("cpu"):
            output = model(matrix())
        assert (output.dtype, output.requires_grad) == (torch.bfloat16, True)
        return model

    shardinit.defer(build)


def test_autocast_beside_an_accelerator_is_refused_and_the_advice_works():
    def build(by_hand):
        model, x = nn.Module(), matrix().cuda()
        with torch.autocast("cpu", enabled=not by_hand):
            x = x.bfloat16() if by_hand else x
            model.register_buffer("table", torch.einsum("ij,jk->ik", x, x))
        return model

    with pytest.raises(shardinit.RecordingError, match=r"uses cuda.*cast its operands"):
        shardinit.defer(build, by_hand=False)
    shardinit.materialize(model := shardinit.defer(build, by_hand=True), device="cpu")
    assert torch.equal(model.table, matrix().bfloat16() @ matrix().bfloat16())
