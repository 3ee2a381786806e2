"""Job files on ranks: sizes are checked, and the model trains as in one process."""

import re

import pytest
import torch
import torch.distributed as dist
import yaml
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import shardinit
from shardinit import ConfigError, FSDP2Mixin
from tests.docs.blocks import run_page
from tests.integrations.mindspeed.test_job_files import JOB, under_parallel
from tests.parallel.models import OwnMethod, Stacked, Toy
from tests.parallel.training import assert_same_training, optimiser_for, train, train_alone
from tests.support.bits import model_bytes
from tests.support.ranks import fake_rank, run_ranks

MOE = """\
parallel:
  fully_shard_parallel_size: 2
  fsdp_plan:
    apply_modules: [embed, mtp, "layers.{*}", "layers.{*}.up", "layers.{*}.experts", head]
    hook_modules: &layers
      - layers.{*}
    num_to_forward_prefetch: 1
    num_to_backward_prefetch: 1
  expert_parallel_size: 2
  ep_plan:
    apply_modules: layers.{*}.experts
    dispatcher: allgather
features:
  recompute: true
  recompute_plan:
    apply_modules: *layers
training:
  lr: 0.01
"""


class ReadsPlan(OwnMethod):
    def ep_forward(self, hidden_states, index, weights, ep_group=None, ep_plan=None):
        self.plan = ep_plan.dispatcher, ep_plan.use_npu_fused_ops, ep_plan.apply_modules
        return super().ep_forward(hidden_states, index, weights, ep_group)


class Mixed(Toy, FSDP2Mixin):
    pass


def _as_their_trainer_shards(model):
    """Experts are split and then sharded on dim 1, unless the model says it has sharded itself."""
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("efsdp", "ep"))
    world = init_device_mesh("cpu", (4,))
    for layer in model.layers:
        for name, parameter in list(layer.experts.named_parameters()):
            split = distribute_tensor(parameter, grid["ep"], [Shard(0)])
            layer.experts.register_parameter(name, nn.Parameter(split))
        fully_shard(layer.experts, mesh=grid["efsdp"], shard_placement_fn=lambda _: Shard(1))
    if not model.fully_shard(fsdp_plan=object()):
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=world)


def _train(path):
    model = shardinit.shard(shardinit.defer(Toy, ReadsPlan), path)
    shardinit.materialize(model, seed=0)
    seen = train(model, optimiser_for(model), range(3), dist.get_rank(), 4)
    theirs = shardinit.defer(Mixed, ReadsPlan)
    _as_their_trainer_shards(theirs)
    shardinit.materialize(theirs, seed=0)
    return seen | {
        "units": [name for name, m in model.named_modules() if isinstance(m, FSDPModule)],
        "plan": model.layers[0].experts.plan,
        "theirs": model_bytes(theirs),
    }


def test_an_moe_from_a_job_file_takes_the_steps_of_one_process(tmp_path):
    (path := tmp_path / "job.yaml").write_text(MOE)
    by_rank = run_ranks(4, _train, path)
    alone = shardinit.defer(Toy, ReadsPlan)
    shardinit.materialize(alone, seed=0)
    assert all(seen["theirs"] == model_bytes(alone) for seen in by_rank)
    assert_same_training(by_rank, train_alone(alone))
    layers = [f"layers.{i}{part}" for i in range(3) for part in ("", ".experts")]
    assert by_rank[0]["units"] == ["", "embed", *layers, "head"]
    assert by_rank[0]["plan"] == ("allgather", True, ("layers.{*}.experts",))


def test_the_mixin_leaves_a_plan_to_the_trainer_and_lets_no_step_be_forgotten():
    class Hooked(nn.Linear, FSDP2Mixin):
        def _fully_shard(self, fsdp2_kwargs, fsdp2_config):
            raise AssertionError

        def post_meta_init(self):
            nn.init.ones_(self.bias)

    model = shardinit.defer(Hooked, 2, 2)
    with pytest.warns(UserWarning, match="does not call _fully_shard of Hooked"):
        assert model.fully_shard(fsdp_plan=object()) is False
    with pytest.raises(TypeError, match="the other arguments would do nothing"):
        model.fully_shard(fsdp_plan=object(), seed=0)
    assert shardinit.is_deferred(model)
    assert not isinstance(model, FSDPModule)

    shardinit.materialize(model, seed=0)
    with pytest.raises(shardinit.UninitializedError, match=r"Call model\.post_meta_init\(\)"):
        model(torch.zeros(2))
    model.post_meta_init()
    assert model(torch.zeros(2)).tolist() == [1, 1]
    assert "post_meta_init" not in vars(model)


def test_the_pages_code_runs(tmp_path):
    assert run_page("docs/reference/mindspeed.md", tmp_path) == [""]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JOB.replace(": 4", ": 3"), ":2: parallel.fully_shard_parallel_size: 3 does not divide"),
        (under_parallel("data_parallel_size: 4"), ":2: parallel.data_parallel_size: 4 differs"),
        (
            under_parallel("expert_fully_shard_parallel_size: 2"),
            ":2: parallel.expert_fully_shard_parallel_size: a rank's experts are sharded over",
        ),
        (JOB.replace(".experts", ".expert"), ":11: parallel.ep_plan.apply_modules: 'layers.{*}.e"),
    ],
)
def test_what_does_not_fit_the_ranks_or_the_model_keeps_its_line(tmp_path, content, message):
    (config := tmp_path / "job.yaml").write_text(content, "utf-8")
    model = shardinit.defer(Toy, Stacked)
    with fake_rank(0, 8), pytest.raises(ConfigError, match=re.escape(message)):
        shardinit.shard(model, config)


def test_sizes_that_fit_the_ranks_pass():
    config = yaml.safe_load(
        under_parallel("data_parallel_size: 8", "expert_fully_shard_parallel_size: 4")
    )
    with fake_rank(0, 8):
        model = shardinit.shard(shardinit.defer(Toy, Stacked), config)
    assert model.layers[0].experts.up.device_mesh.shape == (4, 2)
    assert model.layers[0].up.weight.device_mesh.shape == (2, 4)
