"""A write to a deferred tensor's storage is applied, inside `defer` and after it, or refused."""

import pytest
import torch
from torch import nn

import shardinit
from tests.support.bits import model_bytes

VALUES = torch.arange(4.0)
WRITES = [
    lambda m: m.weight.untyped_storage().copy_(VALUES.untyped_storage()),
    lambda m: m.weight.untyped_storage().copy_((m.weight * 2).untyped_storage()),
    lambda m: m.weight.untyped_storage().fill_(1),
    lambda m: m.weight.untyped_storage().__setitem__(slice(4, 8), 0),
    lambda m: m.weight.untyped_storage().__setitem__(3, 64),
    lambda m: m.weight.untyped_storage().resize_(64),
    lambda m: m.weight.untyped_storage().resize_(0).resize_(16).copy_(VALUES.untyped_storage()),
    lambda m: m.weight.storage().fill_(2),
    lambda m: m.weight.storage().__setitem__(1, 2.0),
    lambda m: m.weight.storage().copy_(VALUES.storage()),
    lambda m: m.weight.set_(VALUES.view(2, 2)),
    lambda m: m.weight.set_(VALUES.untyped_storage(), 0, (2, 2)),
    lambda m: m.bias.set_(m.weight[1]),
    lambda m: m.weight.new_empty(0).set_(m.weight).fill_(3),
    lambda m: m.weight.new_empty(0).set_(m.weight.untyped_storage())[1:].mul_(3),
]


def layer(edit=id):
    model = nn.Linear(2, 2)
    with torch.no_grad():
        model.weight.copy_(VALUES.view(2, 2) + 5)
        model.bias.fill_(9)
        edit(model)
    return model


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("write", WRITES, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_a_write_is_applied(write):
    inside, after = shardinit.defer(layer, write), shardinit.defer(layer)
    torch.no_grad()(write)(after)
    for model in (inside, after):
        shardinit.materialize(model, seed=0)
        assert model_bytes(model) == model_bytes(layer(write))


def test_a_freed_storage_is_refused():
    def free(model):
        model.weight.untyped_storage().resize_(0)

    inside, after = shardinit.defer(layer, free), shardinit.defer(layer)
    free(after)
    for model in (inside, after):
        with pytest.raises(shardinit.RecordingError, match=r"weight \(its storage was shrunk"):
            shardinit.materialize(model, seed=0)


def test_what_needs_values_is_refused():
    storage = (model := shardinit.defer(layer)).weight.untyped_storage()
    with pytest.raises(shardinit.UninitializedError, match="byteswap"):
        storage.byteswap(torch.float32)
    with pytest.raises(RuntimeError, match="size does not match"):
        storage.copy_(torch.UntypedStorage(1))
    shardinit.materialize(model, seed=0)
    assert model_bytes(model) == model_bytes(layer())
