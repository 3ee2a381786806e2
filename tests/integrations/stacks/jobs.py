"""One small training job, which each stack runs from an ordinary model and from a deferred one."""

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

import shardinit
from tests.integrations.stacks import machine
from tests.support.models import llama

BATCH, STEPS = 6, 4
TOKENS = torch.randint(1, 60, (BATCH * STEPS, 8), generator=torch.Generator().manual_seed(0))
EXAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]

tiny_llama = llama  # tied, and its vocabulary splits evenly over neither 2 nor 3 ranks


def fsdp(**config):
    return {"fsdp": True, "fsdp_config": {"version": 2, **config}}


def pretrained(folder, is_deferred, **options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return shardinit.defer(load, folder, **options) if is_deferred else load(folder, **options)


def with_values(build, seed):
    """An ordinary model with the values that `seed` stands for."""
    model = shardinit.defer(build)
    shardinit.materialize(model, seed=seed)
    return model


def whole_state(model):
    return {
        name.replace("_checkpoint_wrapped_module.", ""): (
            tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()
        )
        for name, tensor in model.state_dict().items()
    }


def my_batch(step):
    return TOKENS[step * BATCH : (step + 1) * BATCH].chunk(dist.get_world_size())[dist.get_rank()]


def train_steps(model, optimizer, backward=torch.Tensor.backward, batch=my_batch):
    losses = []
    for step in range(STEPS):
        loss = model(batch(step), labels=batch(step), use_cache=False).loss
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def training_arguments(folder, kind=None, **options):
    machine.forget_accelerators()
    size = dist.get_world_size() if dist.is_initialized() else 1
    defaults = {
        "max_steps": STEPS,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": BATCH // size,
        "per_device_eval_batch_size": BATCH * STEPS // size,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
    }
    options = {name: dict(v) if isinstance(v, dict) else v for name, v in options.items()}
    return (kind or transformers.TrainingArguments)(str(folder), **defaults | options)


def with_mixin(kind):
    return type("Ours", (shardinit.integrations.transformers.TrainerMixin, kind), {})


def make_trainer(model, arguments, kind=None, *, is_ours=True, **options):
    kind = kind or transformers.Trainer
    options = {"train_dataset": EXAMPLES, "eval_dataset": EXAMPLES} | options
    trainer = (with_mixin(kind) if is_ours else kind)(model, arguments, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged_losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
