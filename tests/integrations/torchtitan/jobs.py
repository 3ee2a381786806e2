"""torchtitan's debug models, set up as its trainer does, on the CPU."""

import types
from dataclasses import dataclass
from importlib import import_module

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
from torchtitan.distributed import ParallelDims, full_dtensor, parallel_dims
from torchtitan.distributed.utils import set_spmd_backend
from torchtitan.models.common.attention import ScaledDotProductAttention

import shardinit
from shardinit.model import canonical
from tests.support.bits import same_bits, tensors_of

ROWS, LENGTH = 4, 8
TOKENS = torch.arange(ROWS * (LENGTH + 1)).view(ROWS, -1) * 53 % 2048


@dataclass(frozen=True)
class Job:
    model: str
    start: str  # "meta", "defer" or "folder"
    tp: int = 1
    pp: int = 1
    ep: int = 1
    replicas: int = 1
    backend: str = "partial_dtensor"

    def parallelism(self):
        return ParallelismConfig(
            tensor_parallel_degree=self.tp,
            pipeline_parallel_degree=self.pp,
            expert_parallel_degree=self.ep,
            data_parallel_replicate_degree=self.replicas,
            pipeline_parallel_schedule="1F1B",
            spmd_backend=self.backend,
        )


def spec_of(job, depth):
    spec = import_module(f"torchtitan.models.{job.model}").model_registry("debugmodel")
    spec.model.layers = spec.model.layers[:depth]
    for layer in spec.model.layers:  # flex attention has no backward on the CPU
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    set_spmd_backend(job.backend)
    spec.model.update_from_config(config=types.SimpleNamespace(parallelism=job.parallelism()))
    return spec


def initialised(spec):
    model = spec.model.build()
    model.init_weights()
    return model


def pretrained(spec, folder):
    model = spec.model.build()
    adapter = spec.state_dict_adapter(spec.model, None)
    model.load_state_dict(adapter.from_hf(load_file(folder / "model.safetensors")))
    return model


def write_folder(name, depth, folder):
    """Have transformers write a model of the debug model's shapes."""
    sizes = {"hidden_size": 256, "num_attention_heads": 16, "vocab_size": 2048}
    own = {
        "llama3": {"model_type": "llama", "intermediate_size": 768},
        "qwen3": {
            "model_type": "qwen3",
            "intermediate_size": 3072,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "tie_word_embeddings": True,
        },
        "deepseek_v3": {
            "model_type": "deepseek_v3",
            "intermediate_size": 1024,
            "num_key_value_heads": 16,
            "q_lora_rank": None,
            "first_k_dense_replace": 1,
            "moe_intermediate_size": 256,
            "n_routed_experts": 8,
            "n_shared_experts": 2,
        },
    }[name]
    config = transformers.AutoConfig.for_model(**own, **sizes, num_hidden_layers=depth)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def loss_of(logits, labels, **_):
    return CrossEntropyLoss.Config().build()(logits, labels, torch.tensor(ROWS * LENGTH))


def write_references(jobs, depths, root):
    """Save what one process with no sharding gets: the tensors, the loss and the gradients."""
    for name, is_pretrained in {(job.model, job.start == "folder") for job in jobs}:
        spec = spec_of(Job(name, "meta"), depths[name])
        if is_pretrained:
            write_folder(name, depths[name], root / name)
            model = pretrained(spec, root / name)  # no shardinit at all
        else:
            with torch.device("meta"):
                model = spec.model.build()
            shardinit.materialize(model, seed=0)
        tensors = {key: tensor.detach().clone() for key, tensor in tensors_of(model).items()}
        loss, _ = loss_of(model(TOKENS[:, :-1]), TOKENS[:, 1:])
        loss.backward()
        gradients = {key: p.grad for key, p in model.named_parameters(remove_duplicate=False)}
        torch.save((tensors, loss.item(), gradients), root / f"{name}-{is_pretrained}.pt")


def set_up(job, spec, dims, folder):
    """Return this rank's materialised part of the model, and the pipeline's schedule, if any."""
    if job.start == "meta":
        with torch.device("meta"):
            model = spec.model.build()
    elif job.start == "defer":
        model = shardinit.defer(initialised, spec)
    else:
        model = shardinit.defer(pretrained, spec, folder)
    rows = ROWS // (dims.dp_shard * dims.dp_replicate)
    options = {
        "parallel_dims": dims,
        "training": TrainingConfig(local_batch_size=rows, mixed_precision_param="float32"),
        "parallelism": job.parallelism(),
        "compile_config": CompileConfig(),
        "ac_config": None,
        "dump_folder": str(folder),
    }
    schedule = None
    if dims.pp_enabled:
        schedule, (model,), _, _ = spec.pipelining_fn(
            model,
            device=torch.device("cpu"),
            model_config=spec.model,
            parallelize_fn=spec.parallelize_fn,
            loss_fn=loss_of,
            **options,
        )
    else:
        model = spec.parallelize_fn(model, **options)
    shardinit.materialize(model, seed=0, process_group=dist.group.WORLD)
    for module in model.modules():
        if isinstance(module, FSDPModule):  # gloo has no reduction with a factor
            module.set_force_sum_reduction_for_comms(True)
    return model, schedule


def backward(job, model, schedule, dims):
    """Run this rank's rows forward and backward, and return the loss of the whole batch."""
    batch = dims.get_optional_mesh("batch")
    tokens = TOKENS.chunk(batch.size())[batch.get_local_rank()] if batch else TOKENS
    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    if job.backend == "full_dtensor":
        inputs, labels, _ = full_dtensor.parallelize_inputs(dims, inputs, labels, {})
    if schedule is None:
        losses = [loss_of(model(inputs), labels)[0]]
        losses[0].backward()
    elif model.lm_head is None:
        losses = []
        schedule.step(inputs)
    else:
        schedule.step(target=labels, losses=(losses := []))
    dist.all_reduce(total := torch.tensor(sum(local(loss).item() for loss in losses) / job.tp))
    return total.item()


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def own_part(whole, like):
    """What torch gives this rank of `whole` in the layout of `like`, with no communication."""
    if not isinstance(like, DTensor):
        return whole
    return local(distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None))


def check(job, depth, root):
    dims = ParallelDims.from_config(job.parallelism(), dist.get_world_size())
    model, schedule = set_up(job, spec_of(job, depth), dims, root / job.model)
    path = root / f"{job.model}-{job.start == 'folder'}.pt"
    tensors, loss, gradients = torch.load(path, mmap=True)
    found = {canonical(key): tensor for key, tensor in tensors_of(model).items()}
    dist.all_gather_object(names := [None] * dist.get_world_size(), list(found))
    assert {name for part in names for name in part} == tensors.keys()
    before = {name: own_part(tensors[name], tensor) for name, tensor in found.items()}
    assert not [name for name in found if not same_bits(local(found[name]), before[name])]
    if job.model == "qwen3":
        assert model.tok_embeddings.weight is model.lm_head.weight

    torch.testing.assert_close(backward(job, model, schedule, dims), loss, rtol=1e-3, atol=0)
    torch.optim.SGD(model.parameters(), lr=1, foreach=False).step()
    tolerance = 0.03 if job.model == "deepseek_v3" else 1e-3  # its experts compute in bfloat16
    for name in filter(gradients.__contains__, found):
        error = before[name] - local(found[name]) - own_part(gradients[name], found[name])
        assert error.norm() <= tolerance * gradients[name].norm() + 1e-5, name


def check_all(jobs, depths, root):
    parallel_dims.device_type = "cpu"  # it takes "cuda" where there is no accelerator
    for job in jobs:
        _clear_sharding_prop_cache()  # it would hand on the last job's equal mesh
        try:
            check(job, depths[job.model], root)
        except Exception as error:
            error.add_note(f"In {job}")
            raise
