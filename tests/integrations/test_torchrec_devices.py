"""`distribute` on NCCL ranks that have selected no GPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardinit
from tests.support.gpus import run_gpu_ranks
from tests.support.needs import needs


def _distributed(bare):
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.distributed.types import ShardingPlan

    def build():
        table = EmbeddingBagConfig(100, 8, "users", feature_names=["user"])
        return nn.Sequential(EmbeddingBagCollection([table]), nn.Linear(8, 1))

    device = "cuda" if bare else torch.device("cuda", 1 - dist.get_rank())
    # An empty plan needs none of FBGEMM's GPU kernels.
    options = {"plan": ShardingPlan({}), "init_data_parallel": False}
    distribute = shardinit.integrations.torchrec.distribute
    model = distribute(shardinit.defer(build), seed=0, device=device, **options)
    devices = {model.device, *(parameter.device for parameter in model.parameters())}
    return [device.index for device in devices], torch.cuda.current_device()


@pytest.mark.gpu(2)
@pytest.mark.integration
@pytest.mark.parametrize(("bare", "expected"), [(True, [0, 1]), (False, [1, 0])])
def test_each_rank_takes_its_own_device(bare, expected):
    needs("torchrec")
    assert run_gpu_ranks(2, _distributed, bare) == [([index], index) for index in expected]
