"""`FSDP2Mixin` gives a model the values and the training of `shard` and `materialize`."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule, fully_shard

import shardinit
from shardinit import FSDP2Mixin, WeightInitMixin
from shardinit.model.paths import canonical
from tests.parallel import models
from tests.parallel.training import assert_same_training, optimiser_for, train, train_alone
from tests.support.bits import model_bytes
from tests.support.models import on_meta
from tests.support.ranks import fake_rank, run_ranks

CONFIG = {
    "ignored_modules": "side",
    "moe_modules": "layers.{*}.experts",
    "expert_parallel_size": 2,
    "recompute_modules": "Block",
}


class Model(models.Toy, FSDP2Mixin, WeightInitMixin):
    def __init__(self):
        super().__init__(models.Stacked, depth=2)
        self.on_meta_at_hook = []

    def post_meta_init(self):
        self.on_meta_at_hook.append(any(parameter.is_meta for parameter in self.parameters()))

    def _init_weights(self, module, std=0.3):
        super()._init_weights(module, std)


class OwnWrapping(Model):
    def freeze(self, config):
        self.get_submodule(config["frozen"]).requires_grad_(False)

    def _fully_shard(self, fsdp2_kwargs, fsdp2_config):
        assert fsdp2_config == shardinit.ShardConfig(**CONFIG)
        self.layers[1] = checkpoint_wrapper(self.layers[1])
        for module in (self.layers[1], self.head, self):
            fully_shard(module, **fsdp2_kwargs)


def frozen(model):
    model.freeze({"frozen": "embed"})
    return model


STARTS = {
    "deferred": lambda: shardinit.defer(Model),
    "meta": lambda: on_meta(Model),
    "eager": Model,
    "own wrapping, deferred": lambda: frozen(shardinit.defer(OwnWrapping)),
    "own wrapping, meta": lambda: frozen(on_meta(OwnWrapping)),
}


def by_canonical_name(model):
    return {canonical(name): value for name, value in model_bytes(model).items()}


def started(start):
    torch.manual_seed(0)
    return STARTS[start]()


def _trained(start, path):
    model = started(start)
    result = model.fully_shard(dist.group.WORLD, path, seed=3)
    initial = by_canonical_name(model)
    seen = train(model, optimiser_for(model), range(2), dist.get_rank(), 2)
    parameters = {canonical(name): parameter for name, parameter in model.named_parameters()}
    return seen | {
        "result": result,
        "initial": initial,
        "hook": model.on_meta_at_hook,
        "not reduced": {n for n, p in parameters.items() if not getattr(p, "allreduce", True)},
        "units": [n for n, module in model.named_modules() if isinstance(module, FSDPModule)],
    }


def _on_two_ranks(path):
    unequal = shardinit.defer(models.Toy if dist.get_rank() else lambda: models.Toy(depth=2))
    unequal.__class__ = type("Unequal", (models.Toy, FSDP2Mixin), {})
    with pytest.raises(shardinit.RecordingError, match="disagree on"):
        unequal.fully_shard(dist.group.WORLD, seed=0)
    return {start: _trained(start, path) for start in STARTS}


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixins") / "fsdp2_config.yaml"
    path.write_text("".join(f"{key}: {value}\n" for key, value in CONFIG.items()))
    return run_ranks(2, _on_two_ranks, str(path))


@pytest.mark.parametrize("start", STARTS)
def test_fully_shard_starts_and_trains_as_one_process(by_rank, start):
    alone, seen = started(start), [results[start] for results in by_rank]
    if start != "eager":
        shardinit.materialize(alone, seed=3)
    assert all(one["initial"] == model_bytes(alone) for one in seen)
    assert_same_training(seen, train_alone(alone, range(2)))
    assert seen[0]["result"] is True
    assert seen[0]["hook"] == [False]


@pytest.mark.parametrize("start", STARTS)
def test_only_experts_tell_megatron_not_to_reduce(by_rank, start):
    experts = {name for name, _ in Model().named_parameters() if ".experts." in name}
    assert by_rank[1][start]["not reduced"] == experts


def test_an_override_chooses_the_units(by_rank):
    trained = by_rank[0]
    assert "layers.0" in trained["meta"]["units"]
    units = trained["own wrapping, meta"]["units"]
    assert [name for name in units if "experts" not in name] == ["", "layers.1", "head"]
    assert "embed.weight" not in trained["own wrapping, meta"]["grads"]


def test_fully_shard_refuses_before_it_changes_the_model():
    with fake_rank(0, 2):
        for error, message, model, arguments in [
            (TypeError, "sead", on_meta(Model), {"sead": 0}),
            (ValueError, "already has its values", Model(), {"init": print}),
            (shardinit.ConfigError, "unknown key", Model(), {"fsdp2_config_path": {"a": 1}}),
            (TypeError, "must also inherit", FSDP2Mixin(), {}),
        ]:
            with pytest.raises(error, match=message):
                model.fully_shard(**arguments)
            assert not isinstance(model, FSDPModule)


def test_a_failed_materialize_can_be_repeated():
    with fake_rank(0, 2):
        model = shardinit.defer(Model)
        with pytest.raises(ValueError, match=r"(?s)seed is required.*still on meta"):
            model.fully_shard()
        shardinit.materialize(model, seed=0)
        assert not model.head.weight.is_meta


def test_an_override_can_change_the_default_wrapping():
    class Changed(Model):
        def _fully_shard(self, fsdp2_kwargs, fsdp2_config):
            config = fsdp2_config.model_copy(update={"sub_modules_to_wrap": ("head",)})
            super()._fully_shard(fsdp2_kwargs, config)

    with fake_rank(0, 2):
        model = Changed()
        with pytest.warns(UserWarning, match="matches no module") as caught:
            model.fully_shard(
                None, {"recompute_modules": "layers.0", "moe_modules": "x"}, strict=False
            )
    assert len(caught) == 1
    assert isinstance(model.head, FSDPModule)
    assert not isinstance(model.layers[0], FSDPModule)
