"""torchtitan's own parallelise functions give the bits, loss and gradients of one process."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import shardinit
from tests.docs.blocks import run_script, scripts_and_files
from tests.support.eager import materialized
from tests.support.needs import needs
from tests.support.ranks import fake_rank, run_ranks

pytestmark = pytest.mark.integration
needs("torchtitan")

from tests.integrations.torchtitan.jobs import Job, check_all, spec_of, write_references  # noqa: E402

FULL = "full_dtensor"
TWO_LAYERS = {"llama3": 2, "qwen3": 2, "deepseek_v3": 2}
ALL_LAYERS = {"llama3": 6, "qwen3": 8, "deepseek_v3": 6}


def run_jobs(world_size, jobs, depths, folder):
    write_references(jobs, depths, folder)
    run_ranks(world_size, check_all, jobs, depths, folder, timeout=550)


def test_each_model_and_each_kind_of_parallelism(tmp_path):
    jobs = [
        Job("llama3", "meta", pp=2),
        Job("llama3", "folder", tp=2, pp=2),
        Job("qwen3", "meta", tp=2),
        Job("qwen3", "folder", tp=2, backend=FULL),
        Job("deepseek_v3", "meta", tp=2, ep=2, backend=FULL),
        Job("deepseek_v3", "folder", pp=2, ep=2),
    ]
    run_jobs(4, jobs, TWO_LAYERS, tmp_path)


LAYOUTS = {
    "llama3": [{}, {"replicas": 2}, {"tp": 2}, {"pp": 2}, {"tp": 2, "pp": 2}],
    "qwen3": [{}, {"tp": 2}, {"tp": 4}],  # torchtitan refuses to pipeline a tied model
    "deepseek_v3": [{}, {"tp": 2}, {"ep": 4}, {"tp": 2, "ep": 2}, {"pp": 2, "ep": 2}],
}


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["partial_dtensor", FULL])
@pytest.mark.parametrize("start", ["meta", "defer", "folder"])
@pytest.mark.parametrize("model", LAYOUTS)
def test_every_layout_at_full_depth(tmp_path, model, start, backend):
    jobs = [Job(model, start, backend=backend, **layout) for layout in LAYOUTS[model]]
    run_jobs(4, jobs, ALL_LAYERS, tmp_path)


def test_the_guide_gives_the_fingerprint_of_one_process(tmp_path):
    with torch.device("meta"):
        model = spec_of(Job("llama3", "meta"), ALL_LAYERS["llama3"]).model.build()
    shardinit.materialize(model, seed=0)
    (script,), _ = scripts_and_files("docs/guides/torchtitan.md")
    on_cpu = "from torchtitan.distributed import parallel_dims\nparallel_dims.device_type = 'cpu'\n"
    printed = run_script(on_cpu + script, tmp_path, world_size=2)
    assert printed.count(shardinit.fingerprint(model)) == 2


@pytest.mark.parametrize("dim", [0, 1])
def test_a_slice_of_spmd_types_becomes_a_shard(dim):
    """As its default backend shards a weight, where `fully_shard` calls `from_local`."""
    spmd = needs("spmd_types")
    expected = materialized(lambda: nn.Linear(4, 6)).weight.chunk(2, dim)[1]
    with fake_rank(1, 2):
        mesh, model = init_device_mesh("cpu", (2,)), shardinit.defer(nn.Linear, 4, 6)
        own = spmd.shard(model.weight, mesh.get_group(), src=spmd.I, dst=spmd.S(dim))
        model.weight = nn.Parameter(own)
        model.weight = nn.Parameter(DTensor.from_local(model.weight.data, mesh, [Shard(dim)]))
        shardinit.materialize(model, seed=0)
        assert torch.equal(model.weight.to_local(), expected)
