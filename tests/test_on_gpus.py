"""The README's path on NCCL: draw, train, save and load, beside one process on the CPU."""

import pytest
import torch
import torch.distributed as dist
import transformers

import shardinit
from tests.support.gpus import run_gpu_ranks
from tests.support.models import llama

TOKENS = torch.arange(48).view(4, 12) * 7 % 101


def losses_of(model, tokens):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(3):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def job(folder):
    rank = dist.get_rank()
    model = shardinit.shard(shardinit.defer(llama))
    shardinit.materialize(model, seed=0)
    seen = {"devices": {p.device for p in model.parameters()}, "findings": shardinit.audit(model)}
    seen["drawn"] = shardinit.fingerprint(model)
    seen["losses"] = losses_of(model, TOKENS.chunk(dist.get_world_size())[rank].cuda())
    seen["trained"] = shardinit.fingerprint(model)
    shardinit.save(model, folder)
    loaded = shardinit.shard(shardinit.defer(llama))
    shardinit.materialize(loaded, checkpoint=folder)
    return seen | {"loaded": shardinit.fingerprint(loaded)}


@pytest.mark.parametrize(
    "world_size", [pytest.param(count, marks=pytest.mark.gpu(count)) for count in (1, 2)]
)
def test_gpus_draw_train_save_and_load_as_one_cpu_does(world_size, tmp_path):
    ranks = run_gpu_ranks(world_size, job, tmp_path / "saved")
    model = shardinit.defer(llama)
    shardinit.materialize(model, seed=0, device="cpu")
    drawn = shardinit.fingerprint(model)
    saved = shardinit.fingerprint(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "saved"))
    for rank, seen in enumerate(ranks):
        assert (seen["devices"], seen["findings"]) == ({torch.device("cuda", rank)}, [])
        assert (seen["drawn"], seen["trained"], seen["loaded"]) == (drawn, saved, saved)
    mean = torch.tensor([seen["losses"] for seen in ranks]).mean(0)
    assert mean.tolist() == pytest.approx(losses_of(model, TOKENS), rel=1e-4)
