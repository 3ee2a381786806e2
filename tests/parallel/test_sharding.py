"""What `shard` builds and what it refuses, as one rank of a fake process group."""

import copy
import inspect
import re
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardinit import ConfigError, ShardConfig, defer, shard
from shardinit.parallel import select
from tests.parallel import models
from tests.parallel.models import Block, Toy
from tests.parallel.training import batch
from tests.support.ranks import fake_rank

LAYERS = ["layers.0", "layers.1", "layers.2"]
EP = "moe_modules: layers.{*}.experts\nexpert_parallel_size: "
moe = partial(Toy, models.Stacked)


@pytest.fixture(scope="module", autouse=True)
def _rank():
    with fake_rank(5, 8):
        yield


def units(model):
    return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]


def group_of(unit):
    return unit._get_fsdp_state()._fsdp_param_group


def changed(build, name, value):
    def rebuild():
        model = build()
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, value(model))
        return model

    return rebuild


REFUSALS = [
    (Toy, "ignored_modules:\n- side\n- layer.{*}", ":3: ignored_modules: 'layer.{*}' matches no"),
    (Toy, "recompute_modules: Blok", "Did you mean 'Block'?"),
    (Toy, "moe_modules: nothing", ":1: moe_modules: 'nothing' matches no module"),
    (Toy, "sub_modules_to_wrap: layers.{0-3}", "does not exist: layers.3"),
    (Toy, "sub_modules_to_wrap: layers", "never called. Did you mean 'layers.{*}'?"),
    (Toy, "\nsharding_size: 5", ":2: sharding_size: 5 does not divide the 8 data-parallel ranks"),
    (Toy, "sharding_size: 16", "Did you mean 8?"),
    (Toy, "sharding_size: 4\nreshard_after_forward: 8", ":2: reshard_after_forward: 8 does not"),
    (Toy, "expert_parallel_size: 2", ":1: expert_parallel_size: 2 needs moe_modules"),
    (moe, EP + "3", ":2: expert_parallel_size: 3 does not divide the 8"),
    (moe, EP + "8", "8 does not divide the 4 experts of 'layers.0.experts'. Did you mean 4?"),
    (partial(Toy, models.Flattened), EP + "8", "8 does not divide the 4 experts"),
    (moe, "moe_modules: Block\nexpert_parallel_size: 2", "Did you mean its child 'experts'?"),
    (partial(Toy, lambda: nn.ModuleList([Block(), Block()])), EP + "2", "stacked in 3-D"),
    (changed(moe, "layers.2.experts.up", lambda m: m.layers[0].experts.up), EP + "2", "shares a"),
    (
        changed(moe, "layers.2.experts.odd", lambda _: nn.Parameter(torch.ones(6))),
        EP + "2",
        "dim 0 of 'layers.2.experts.odd', 6, does not split",
    ),
    (
        changed(moe, "layers.2.experts.scales", lambda _: nn.Buffer(torch.ones(4))),
        EP + "2",
        "has a buffer for each expert",
    ),
]


@pytest.mark.parametrize(("build", "text", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_a_config_that_does_not_fit_leaves_the_model_alone(tmp_path, build, text, message):
    def snapshot():
        modules = [(type(module), set(vars(module))) for module in model.modules()]
        return modules, [id(parameter) for parameter in model.parameters()]

    model, path = build(), tmp_path / "fsdp2.yaml"
    path.write_text(text)
    before = snapshot()
    for config in (path, ShardConfig.load(path)):
        with pytest.raises(ConfigError, match=r"fsdp2\.yaml.*" + re.escape(message)):
            shard(model, config)
    assert snapshot() == before


def test_if_not_strict_unknown_keys_and_unmatched_patterns_warn():
    config = {"colour": 1, "sub_modules_to_wrap": ["layers.{1-7}", "absent"]}
    with pytest.warns(UserWarning, match="unknown key|does not exist|matches no") as caught:
        model = shard(Toy(), config, strict=False)
    assert len(caught) == 3
    assert units(model) == ["", *LAYERS[1:]]


def test_wrong_arguments():
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("a", "b", "c"))
    for error, message, model, options in [
        (ValueError, "already sharded", shard(Toy()), {}),
        (ValueError, "has no forward", nn.ModuleList([Block()]), {}),
        (TypeError, "takes an nn.Module", Toy, {}),
        (TypeError, "a path, a mapping", Toy(), {"config": 8}),
        (ValueError, "not both", Toy(), {"mesh": mesh["a"], "process_group": dist.group.WORLD}),
        (ValueError, "as mesh=", Toy(), {"process_group": mesh["a"]}),
        (ValueError, "data-parallel part", Toy(), {"mesh": mesh}),
        (ConfigError, "last axis", Toy(), {"mesh": mesh["a"], "config": {"sharding_size": 8}}),
        (
            ConfigError,
            "only when all ranks",
            Toy(),
            {"process_group": dist.new_group([4, 5, 6, 7]), "config": {"reshard_after_forward": 2}},
        ),
    ]:
        with pytest.raises(error, match=message):
            shard(model, **options)


def _tower(*children):
    return nn.ModuleDict({"tower": nn.Sequential(*children)})


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (Toy, LAYERS),
        (partial(Toy, depth=1), LAYERS[:1]),
        (partial(Toy, lambda: nn.ModuleList([Block(), Block()])), LAYERS),
        (models.llama, ["lm.model.layers.0", "lm.model.layers.1"]),
        (lambda: _tower(nn.Linear(1, 1), Block(), nn.ReLU(), Block()), ["tower.1", "tower.3"]),
        (lambda: nn.ModuleDict({"7": Block()}), ["7"]),
        (lambda: nn.ModuleList([nn.ModuleList([Block(), Toy()])]), ["0.0", "0.1"]),
        (lambda: nn.ModuleList([nn.Embedding(2, 2), nn.Embedding(2, 2)]), []),
    ],
)
def test_repeated_blocks_are_found(build, expected):
    assert list(select(build(), ShardConfig()).blocks) == expected


def test_placements():
    config = {"sharding_size": 4, "ignored_modules": ["side", "embed", "layers.2"]}
    model = shard(models.frozen("embed"), config)
    assert units(model) == ["", *LAYERS[:2]]
    assert model.head.weight.device_mesh.shape == (2, 4)
    assert model.head.weight.placements == (Replicate(), Shard(0))
    assert model.side[0].weight.placements == (Replicate(), Replicate())
    assert type(model.embed.weight) is nn.Parameter


@pytest.mark.parametrize(
    ("size", "reshard", "local_shape"),
    [(4, True, (1, 3, 8)), (4, False, (1, 6, 8)), (2, True, (2, 6, 2)), (1, True, (4, 6, 1))],
)
def test_experts_keep_their_global_shape_and_spread_evenly(size, reshard, local_shape):
    config = {"expert_parallel_size": size, "reshard_local_experts": reshard}
    model = shard(moe(), config | {"moe_modules": models.Stacked, "sharding_size": "auto"})
    up = model.layers[0].experts.up
    assert (up.shape, up.to_local().shape) == ((4, 6, 8), local_shape)
    for name, parameter in model.named_parameters():
        assert getattr(parameter, "allreduce", True) == ("experts" not in name or size == 1)


def test_a_tie_between_units_stays_one_sharded_parameter():
    model = shard(models.tied(), {"sub_modules_to_wrap": ["embed", "Block", "head"]})
    assert model.head.weight is model.embed.weight
    assert model.layers[0].up.weight is model.layers[2].up.weight
    assert {parameter.placements for parameter in model.parameters()} == {(Shard(0),)}
    assert list(model.state_dict()) == list(Toy().state_dict())


def test_aligned_blocks_hold_only_linear_layers():
    layer = shard(models.qwen3_moe(), {"align_fsdp_param_groups": True}).lm.model.layers[0]
    holders = {type(p._module_info.module).__name__ for p in group_of(layer).fsdp_params}
    assert holders == {"Linear", "Qwen3MoeExperts"}
    assert len(units(layer)) == 6  # itself, four norms and the router


def test_prefetching_follows_the_order_of_the_model():
    config = {"num_to_forward_prefetch": 2, "num_to_backward_prefetch": 1}
    model = shard(Toy(), config | {"sub_modules_to_wrap": ["head", "layers.{*}"]})
    states = [unit._get_fsdp_state() for unit in (*model.layers, model.head)]
    forward = [[states.index(s) for s in state._states_to_forward_prefetch] for state in states]
    backward = [[states.index(s) for s in state._states_to_backward_prefetch] for state in states]
    assert (forward, backward) == ([[1, 2], [2, 3], [3], []], [[], [0], [1], [2]])


def test_precision_and_offload_reach_fsdp():
    config = {"param_dtype": "bf16", "reduce_dtype": "fp16", "output_dtype": "fp32"}
    model = shard(Toy(), config | {"offload_to_cpu": True, "ignored_modules": "side"})
    unit = model.layers[0]
    assert unit._get_fsdp_state()._mp_policy.reduce_dtype == torch.half
    assert not group_of(unit).offload_policy.pin_memory
    seen = []
    for module in (model.side, model.layers[0].up, model.layers[0], model.head):
        module.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    model(batch(0))
    assert seen == [torch.bfloat16, torch.bfloat16, torch.float32, torch.bfloat16]
    assert model.side(torch.ones(models.WIDTH)).dtype == torch.float32, "alone, it is not cast"


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recompute_runs_twice_and_keeps_names_and_signatures(use_reentrant):
    model = shard(Toy(), {"recompute_modules": "layers.{0,2}", "use_reentrant": use_reentrant})
    calls = []
    for index, layer in enumerate(model.layers):
        layer.norm.register_forward_hook(lambda *_, index=index: calls.append(index))
    model(batch(0)).backward()
    assert calls == [0, 1, 2, 2, 0]
    assert dict(model.named_parameters()).keys() == dict(Toy().named_parameters()).keys()
    assert inspect.signature(model.layers[0].forward) == inspect.signature(Block().forward)


def test_reentrant_recompute_refuses_an_output_that_it_cannot_follow():
    @dataclass
    class Output:
        value: torch.Tensor

    class Layer(nn.Linear):
        def forward(self, x):
            return Output(super().forward(x))

    model = shard(nn.Sequential(Layer(8, 8)), {"recompute_modules": "0", "use_reentrant": True})
    with pytest.raises(TypeError, match="use_reentrant: false"):
        model(torch.ones(8))


def test_a_copy_of_an_ignored_module_uses_its_own_parameters():
    model = shard(Toy(), {"ignored_modules": "side"})
    twin, x = copy.deepcopy(model.side[0]), torch.ones(models.WIDTH)
    with torch.no_grad():
        twin.weight.zero_()
    assert torch.equal(twin(x), twin.bias.to_local())
    assert not torch.equal(model.side[0](x), twin(x))


def test_the_users_own_wrappers_and_units_are_kept():
    model = Toy()
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    fully_shard(model.layers[1], mesh=init_device_mesh("cpu", (2, 4), mesh_dim_names=("r", "s")))
    shard(model, {"sub_modules_to_wrap": "Block"})(batch(0)).backward()
    assert units(model) == ["", *LAYERS]
    assert [layer.up.weight.device_mesh.ndim for layer in model.layers] == [1, 2, 1]
    assert all(isinstance(parameter.grad, DTensor) for parameter in model.parameters())


@pytest.mark.parametrize(
    ("shape", "config", "dim"),
    [
        ((4, 512, 512), {}, 1),
        ((4, 513, 512), {}, 2),
        ((2, 8, 256, 256), {}, 1),
        ((4, 513, 513), {}, 0),  # no dim divides
        ((4, 8, 8), {}, 0),  # small
        ((4, 2**18), {}, 0),  # a matrix
        ((12, 512, 512), {}, 0),  # enough rows
        ((4, 512, 512), {"sharding_size": 4}, 0),
        ((4, 512, 512), {"reshard_after_forward": 2}, 0),
    ],
)
def test_only_a_large_stack_with_too_few_rows_leaves_dim_0(shape, config, dim):
    with torch.device("meta"):
        model = nn.Sequential(nn.Conv1d(512, 4, 512))
        model.stack = nn.Parameter(torch.empty(shape))
    shard(model, config)
    assert model.stack.placements[-1] == Shard(dim)
    assert model[0].weight.placements[-1] == Shard(0)


def test_a_deferred_model_is_not_cut_into_a_chunk_for_every_rank(monkeypatch):
    model = defer(moe)
    monkeypatch.setattr(torch, "chunk", lambda *args, **kwargs: pytest.fail("cut into all chunks"))
    shard(model, {"moe_modules": "Stacked", "expert_parallel_size": 2})
    assert model.head.weight.to_local().shape == (4, models.WIDTH)
