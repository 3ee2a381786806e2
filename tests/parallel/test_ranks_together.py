"""On real ranks: what differs between ranks is refused by all, or is trained as one process."""

from dataclasses import dataclass
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import shardinit
from shardinit._torch.groups import timeout_of
from tests.parallel import models
from tests.parallel.models import Toy
from tests.parallel.training import batch
from tests.support.bits import whole
from tests.support.ranks import fake_rank, run_ranks


class Mixed(Toy, shardinit.FSDP2Mixin):
    pass


@dataclass
class Foreign:
    size: int


class Interrupted(Toy):
    """Ctrl-C arrives on rank 1, while FSDP2 wraps the root."""

    def register_forward_hook(self, *args, **kwargs):
        if dist.get_rank() == 1:
            raise KeyboardInterrupt
        return super().register_forward_hook(*args, **kwargs)


def heads(order):
    return nn.Sequential(nn.ModuleDict({name: nn.Linear(8, 8) for name in order}))


def either(*values):
    return values[dist.get_rank()]


REFUSALS = {
    "configs": (
        lambda: shardinit.shard(Toy(), either({}, {"param_dtype": "bf16", "sharding_size": 1})),
        shardinit.ConfigError,
        "sharding_size: rank 0 has 'auto', rank 1 has 1\nparam_dtype: rank 0 has None, rank 1 has",
    ),
    "missing file": (
        lambda: shardinit.shard(Toy(), either(None, "absent.yaml")),
        shardinit.ConfigError,
        "absent.yaml",
    ),
    "missing file in the mixin": (
        lambda: Mixed().fully_shard(None, either("absent.yaml", None)),
        shardinit.ConfigError,
        "absent.yaml",
    ),
    "no match": (
        lambda: shardinit.shard(Toy(depth=either(3, 2)), {"recompute_modules": "layers.2"}),
        shardinit.ConfigError,
        "layers.2",
    ),
    "a library's config": (
        lambda: shardinit.shard(Toy(), Foreign(either(1, 2))),
        shardinit.ConfigError,
        "size: rank 0 has 1, rank 1 has 2",
    ),
    "two kinds of config": (
        lambda: shardinit.shard(Toy(), either(None, Foreign(2))),
        shardinit.ConfigError,
        "different configs",
    ),
    "order": (
        lambda: shardinit.shard(heads(either("abc", "acb")), {"sub_modules_to_wrap": []}),
        shardinit.RecordingError,
        "where rank 0 has 0.b.weight, rank 1 has 0.c.weight",
    ),
    "depth": (
        lambda: shardinit.shard(Toy(depth=either(2, 3))),
        shardinit.RecordingError,
        "layers.2.norm.weight: rank 0 has none, rank 1 has torch.float32 (8,)",
    ),
    "frozen": (
        lambda: shardinit.shard(models.frozen(either("head", "embed"))),
        shardinit.RecordingError,
        "head.bias: rank 0 has torch.float32 (31,) frozen, rank 1 has torch.float32 (31,)",
    ),
    "Ctrl-C": (lambda: shardinit.shard(Interrupted()), KeyboardInterrupt, ""),
}


class Routed(nn.Module):
    """Rank `r` calls expert `r`. Its `gate` is no router, and must not become a unit."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(self.expert() for _ in range(2))

    def expert(self):
        expert = nn.Sequential(nn.LayerNorm(8))
        expert.add_module("gate", nn.Linear(8, 8))
        return expert

    def forward(self, x, rank):
        return self.experts[rank](x)


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Routed(), Routed()])

    def forward(self, x, rank):
        for layer in self.layers:
            x = layer(x, rank)
        return x


UNEVEN = {
    "in the root": (Routed, {}),
    "in blocks": (Layered, {"align_fsdp_param_groups": True, "recompute_modules": "Routed"}),
    "replicated": (Layered, {"sharding_size": 1}),
    "ignored": (Layered, {"ignored_modules": "layers.{*}.experts"}),
}


def _uneven_gradients(name, ranks):
    build, config = UNEVEN[name]
    model = shardinit.defer(build)
    if dist.is_initialized():
        shardinit.shard(model, config)
    shardinit.materialize(model, seed=0)
    for rank in ranks:
        x = torch.randn(3, 8, generator=torch.Generator().manual_seed(rank))
        (model(x, rank).square().mean() / len(ranks)).backward()
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


def _added_gradients(ranks):
    """A layer is added to the user's own unit, and then ignored, as the error advises."""
    torch.manual_seed(0)
    model = Toy()
    if dist.is_initialized():
        fully_shard(model.side)
    model.side.append(nn.Linear(8, 8))
    if dist.is_initialized():
        with pytest.raises(ValueError, match=r"not manage: side\.3\.weight.*ignored_modules"):
            shardinit.shard(model)
        shardinit.shard(model, {"ignored_modules": "side.3"})
    for rank in ranks:
        tokens = batch(0, rank, 2)
        model.encode = lambda x, _: (model.side(x),)
        (model(tokens) / len(ranks)).backward()
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


def _timeouts():
    """Of groups that we make for the world, and for a group of the user's."""
    config = {"moe_modules": "layers.{*}.experts", "expert_parallel_size": 2, "sharding_size": 1}
    found = []
    for group in (None, dist.new_group(timeout=timedelta(seconds=321))):
        _clear_sharding_prop_cache()  # it would hand out an equal mesh with other groups
        model = shardinit.shard(Toy(models.Stacked, depth=1), config, process_group=group)
        groups = {g for p in model.parameters() for g in p.device_mesh.get_all_groups()}
        found.append({timeout_of(g).total_seconds() for g in groups})
    return found


def _on_two_ranks():
    errors = {}
    for name, (call, _, _) in REFUSALS.items():
        try:
            call()
        except (Exception, KeyboardInterrupt) as error:
            errors[name] = type(error), str(error)
    only_here = Toy()  # a frozen module that stays whole is the rank's own business
    only_here.extra = nn.Linear(either(2, 3), 2).requires_grad_(False)
    shardinit.shard(only_here, {"ignored_modules": "extra"})
    gradients = {name: _uneven_gradients(name, [dist.get_rank()]) for name in UNEVEN}
    gradients["added"] = _added_gradients([dist.get_rank()])
    return {"errors": errors, "gradients": gradients, "timeouts": _timeouts()}


@pytest.fixture(scope="module")
def by_rank():
    return run_ranks(2, _on_two_ranks)


@pytest.mark.parametrize("name", REFUSALS)
def test_all_ranks_raise_and_name_what_differs(by_rank, name):
    _, kind, message = REFUSALS[name]
    for results in by_rank:
        assert results["errors"][name][0] is kind
        assert message in results["errors"][name][1]


@pytest.mark.parametrize("name", UNEVEN)
def test_listed_experts_that_ranks_use_unevenly_get_the_gradients_of_one_process(by_rank, name):
    for results in by_rank:
        torch.testing.assert_close(results["gradients"][name], _uneven_gradients(name, [0, 1]))


def test_a_torch_whose_reductions_cannot_be_hooked_is_refused(monkeypatch):
    monkeypatch.delattr(FSDPParamGroup, "finalize_backward")
    with fake_rank(0, 2), pytest.raises(shardinit.Error, match="only some ranks use"):
        shardinit.shard(Layered())


def test_new_groups_have_the_timeout_of_the_group_that_they_come_from(by_rank):
    assert [results["timeouts"] for results in by_rank] == [[{180}, {321}]] * 2


def test_a_parameter_added_after_sharding_is_refused_while_it_trains():
    with fake_rank(0, 2):
        model = shardinit.shard(Toy())
        model(batch(0)).backward()
        model.layers[1].up = nn.Sequential(model.layers[1].up, late := nn.Linear(5, 5))
        with torch.no_grad():
            model(batch(0))
        late.requires_grad_(False)
        model(batch(0)).backward()
        late.requires_grad_(True)
        with pytest.raises(ValueError, match=r"already sharded: 0\.layers\.1\.up\.1\.weight"):
            shardinit.shard(nn.Sequential(model))
        with pytest.raises(ValueError, match=r"already sharded: layers\.1\.up\.1\.weight.*drift"):
            model(batch(0))


def test_a_late_module_may_be_sharded_itself_or_lie_outside():
    with fake_rank(0, 2):
        model = shardinit.shard(Toy())
        late = fully_shard(nn.Linear(5, 5), mesh=model.head.weight.device_mesh)
        model.layers[1].up = nn.Sequential(model.layers[1].up, late)
        outer = shardinit.shard(nn.Sequential(model, nn.Flatten(0), nn.Linear(1, 1)))
        outer(batch(0)).sum().backward()
        assert all(parameter.grad is not None for parameter in outer.parameters())


def test_a_parameter_added_to_the_users_own_unit_is_refused_or_averaged(by_rank):
    for results in by_rank:
        torch.testing.assert_close(results["gradients"]["added"], _added_gradients([0, 1]))


def test_the_mixin_refuses_steps_that_it_would_skip():
    class Ported(Mixed):
        def _post_fully_shard(self): ...

    with fake_rank(0, 2), pytest.raises(TypeError, match="_post_fully_shard, which fully_shard"):
        Ported().fully_shard()
