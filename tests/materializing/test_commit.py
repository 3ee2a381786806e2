"""`materialize` changes all of a model or none of it, and no option is ignored in silence."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import shardinit
from shardinit import _torch
from tests.support.bits import model_bytes, same_bits, tensors_of
from tests.support.eager import materialized
from tests.support.models import Net, on_meta
from tests.support.needs import needs_jit
from tests.support.ranks import run_alone, run_ranks


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_submodule_is_filled():
    model = materialized(lambda: nn.Sequential(needs_jit().script(nn.Linear(4, 4))))
    plain = materialized(lambda: nn.Sequential(nn.Linear(4, 4)))
    assert same_bits(model(torch.ones(4)), plain(torch.ones(4)))


def _under_the_profiler():
    with torch.profiler.profile(record_shapes=True):
        models = [shardinit.defer(Net), shardinit.shard(shardinit.defer(Net))]
        for model in models:
            shardinit.materialize(model, seed=0)
        models[1](torch.tensor([1])).sum().backward()
        held = shardinit.defer(Net)
        optimiser = torch.optim.SGD(held.parameters())
        with _torch.no_subclass_functions():
            torch.empty_like(held.head.weight)  # the profiler keeps the inputs of an op
        assert not _torch.can_swap(held.head.weight)
        shardinit.materialize(held, seed=0)
    held(torch.tensor([1])).sum().backward()
    for use in (optimiser.zero_grad, optimiser.step):
        with pytest.raises(shardinit.RecordingError, match="the optimiser after materialize"):
            use()
    torch.optim.SGD(held.parameters()).step()
    assert model_bytes(held) != model_bytes(materialized(Net))
    early = shardinit.defer(Net)
    assert _torch.can_swap(weight := early.head.weight)
    with torch.profiler.profile(record_shapes=True):
        shardinit.materialize(early, seed=0)
    assert early.head.weight is weight
    return [model_bytes(model) for model in (*models, early)]


def test_under_the_profiler():
    assert run_ranks(1, _under_the_profiler) == [[model_bytes(materialized(Net))] * 3]


def _interrupted():
    class Interrupting(dict):
        def __getitem__(self, name):
            if not super().__getitem__(name).is_meta:
                os.kill(os.getpid(), signal.SIGINT)
            return super().__getitem__(name)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = shardinit.defer(Net)
    vars(model.embed)["_parameters"] = Interrupting(model.embed._parameters)
    with pytest.raises(KeyboardInterrupt):
        shardinit.materialize(model, seed=0)
    return shardinit.is_deferred(model), model_bytes(model)


def test_ctrl_c_waits_for_the_commit():
    assert run_alone(_interrupted) == (False, model_bytes(materialized(Net)))


def test_a_module_that_keeps_its_meta_tensor_undoes_the_commit():
    class Stubborn(dict):
        def __getitem__(self, name):
            return torch.empty(11, 6, device="meta")

    model = shardinit.defer(Net)
    plain = model.head._parameters
    vars(model.head)["_parameters"] = Stubborn(plain)
    with pytest.raises(shardinit.UninitializedError, match=r"head\.weight"):
        shardinit.materialize(model, seed=0)
    assert all(tensor.is_meta for tensor in tensors_of(model).values())
    vars(model.head)["_parameters"] = plain
    shardinit.materialize(model, seed=0)
    assert model_bytes(model) == model_bytes(materialized(Net))


def test_an_init_for_a_model_that_has_values():
    with pytest.raises(ValueError, match="already has its values"):
        shardinit.materialize(nn.Linear(2, 2), init=lambda model: None)


def test_an_init_beside_a_whole_checkpoint_still_runs_and_warns(tmp_path):
    save_file(nn.Linear(2, 2).state_dict(), tmp_path / "model.safetensors")
    model = shardinit.defer(nn.Linear, 2, 2)
    with pytest.warns(UserWarning, match="none gets its values from init"):
        shardinit.materialize(model, checkpoint=tmp_path, init=lambda m: m.requires_grad_(False))
    assert not model.weight.requires_grad


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_rule_on_a_weight_that_forward_computes():
    model = shardinit.defer(lambda: nn.utils.weight_norm(nn.Linear(2, 2, bias=False)))
    with pytest.raises(shardinit.ConfigError, match="weight_g and weight_v"):
        shardinit.materialize(model, seed=0, rules={"weight": "zeros_"})
    shardinit.materialize(model, seed=0, rules={"weight_g": "zeros_"})
    assert not model(torch.ones(2)).any()


def _with_a_group():
    group = {"process_group": dist.group.WORLD, "seed": 0}
    order = ["ab", "ba"][dist.get_rank()]
    model = shardinit.defer(lambda: nn.ModuleDict({name: nn.Linear(2, 2) for name in order}))
    with pytest.raises(
        shardinit.RecordingError, match=r"0 has a\.weight where rank 1 has b\.weight"
    ):
        shardinit.materialize(model, **group)

    model = on_meta(nn.Conv2d, 3, 3, 2, 1, 0, 1, 1, False)
    source = torch.arange(36.0).view(3, 3, 2, 2).to(memory_format=torch.channels_last)
    model.register_buffer("source", source)
    shardinit.materialize(model, init=lambda m: m.weight.copy_(m.source), **group)
    return torch.equal(model.weight, source)


def test_ranks_compare_their_order_and_literals_of_any_strides():
    assert run_ranks(2, _with_a_group) == [True, True]


def test_a_parameter_that_quantises_as_it_moves_is_refused():
    class Packed(nn.Parameter):
        def _quantize(self):
            return self.char()

        def to(self, *args, **kwargs):
            return self._quantize()

    model = shardinit.defer(lambda: nn.ParameterList([Packed(torch.ones(4))]))
    with pytest.raises(shardinit.RecordingError, match=r"is a Packed.*torchao"):
        shardinit.materialize(model)
