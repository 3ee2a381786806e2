"""Folders that the real `torch_checkpointing` wrote."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardinit
from shardinit import CheckpointError
from shardinit.formats import open_checkpoint
from tests.formats.test_limits import fuzz
from tests.support.needs import needs
from tests.support.ranks import fake_rank, run_ranks

pytestmark = pytest.mark.integration
needs("torch_checkpointing")


class Counting(nn.Linear):
    steps = 0

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 7), nn.BatchNorm1d(7), Counting(7, 1))


def gather_over_gloo(manager, data, group):
    dist.all_gather_object(everyone := [None] * dist.get_world_size(group), data, group)
    return dict(enumerate(everyone))


def save_in_each_layout(root):
    from torch_checkpointing import CheckpointManager
    from torch_checkpointing.checkpoint_layout import LayoutInfo, SafetensorsSerialization
    from torch_checkpointing.checkpoint_writer import CheckpointWriterConfig
    from torch_checkpointing.config import SyncCheckpointSaverConfig
    from torch_checkpointing.default_resharder import DefaultResharder
    from torch_checkpointing.metadata_manager import DefaultMetadataManager
    from torch_checkpointing.schema import ItemSpec
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    DefaultMetadataManager._all_gather_pickled_data = gather_over_gloo  # its own needs CUDA

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallel, replicated = build(), build()
    parallelize_module(parallel, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(parallel, mesh=mesh["dp"])
    fully_shard(replicated, mesh=mesh)
    parallel[3].steps = replicated[3].steps = 5
    tensors = {k: v for k, v in parallel.state_dict().items() if torch.is_tensor(v)}
    flat = LayoutInfo("weights/{rank}.safetensors", SafetensorsSerialization())
    for name, state, layout in [
        ("parallel", parallel.state_dict(), None),
        ("replicated", replicated.state_dict(), None),
        ("safetensors", tensors, flat),
    ]:
        # Its own barrier would listen on a port.
        writer = CheckpointWriterConfig(barrier_config=None, write_to_temp_dir=False)
        manager = CheckpointManager.Config(
            items={"model": ItemSpec(resharder=DefaultResharder(), layout=layout)},
            save=SyncCheckpointSaverConfig(writer_config=writer),
            storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
        ).build()
        manager.save(str(root / name), {"model": state, "step": 3})
        dist.barrier()
        manager.close()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    run_ranks(4, save_in_each_layout, root := tmp_path_factory.mktemp("saved"))
    return root


@pytest.mark.parametrize("name", ["parallel", "replicated", "safetensors"])
def test_a_folder_loads_at_another_world_size(root, name):
    expected = build()
    options = {"checkpoint": root / name, "key_map": {"model.": ""}}
    if name == "safetensors":
        options["allow_missing"] = "3._extra_state"
    shardinit.materialize(model := shardinit.defer(build), **options)
    assert shardinit.fingerprint(model) == shardinit.fingerprint(expected)
    assert model[3].steps == (0 if name == "safetensors" else 5)
    with fake_rank(1, 3):
        shardinit.materialize(model := shardinit.shard(shardinit.defer(build)), **options)
        assert torch.equal(model[1].weight.to_local(), expected[1].weight[3:6])


def test_a_damaged_folder_is_refused(root):
    fuzz(root / "parallel", root / "parallel/metadata.pkl", rounds=150)
    (file := root / "parallel/model_3.pt").rename(root / "away")
    with pytest.raises(CheckpointError, match=r"model_3\.pt', which is missing"):
        open_checkpoint(root / "parallel")
    (root / "away").rename(file)
