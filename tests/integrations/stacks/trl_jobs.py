"""Small jobs for TRL's trainers, which run with the mixin on ranks and without it alone."""

import copy
from dataclasses import dataclass, field

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from torch import nn
from torch.distributed.tensor import DTensor

import shardinit
from tests.integrations.qlora_jobs import four_bits, uncompiled
from tests.integrations.stacks import machine
from tests.integrations.stacks.jobs import (
    TOKENS,
    fsdp,
    logged_losses,
    pretrained,
    tiny_llama,
    training_arguments,
    whole_state,
    with_mixin,
)

NEW_TOKEN = 101


def lora(task="CAUSAL_LM", **options):
    return peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type=task, **options)


def make_tokenizer():
    words = ["<eos>", *map(str, range(1, 101))]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<eos>")
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", pad_token="<eos>"
    )


def publish(folder):
    """Save the models that the jobs open. The judge has another architecture than the policy."""
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 8, "n_positions": 32, "vocab_size": 101}
    judge = transformers.GPT2ForSequenceClassification(
        transformers.GPT2Config(**sizes, num_labels=1, bos_token_id=0, eos_token_id=0)
    )
    untied = tiny_llama(**tiny_llama().config.to_diff_dict() | {"tie_word_embeddings": False})
    models = {"base": tiny_llama(), "other": tiny_llama(), "untied": untied, "judge": judge}
    for name, model in models.items():
        model.save_pretrained(folder / name)
        make_tokenizer().save_pretrained(folder / name)
    adapted = peft.get_peft_model(pretrained(folder / "base", False), lora(init_lora_weights=False))
    adapted.save_pretrained(folder / "adapter")
    template = make_tokenizer()
    template.add_tokens(["<new>"])
    template.chat_template = "{{ messages }}"
    template.save_pretrained(folder / "template")
    for kind, columns in _COLUMNS.items():  # TRL's ranks share their cache through this folder
        datasets.Dataset.from_dict(columns).save_to_disk(folder / kind)


def _texts(start, stop, end=""):
    return ["".join(f" {token}" for token in row[start:stop]) + end for row in TOKENS.tolist()]


_PAIRS = {"prompt": _texts(0, 3), "chosen": _texts(3, 6), "rejected": _texts(6, 8)}
_COLUMNS = {
    "SFT": {"text": _texts(0, 8, " <new> 5")},
    "DPO": _PAIRS,
    "Reward": _PAIRS,
    "KTO": {"prompt": _texts(0, 3), "completion": _texts(3, 8), "label": [True, False] * 12},
    "GRPO": {"prompt": _texts(0, 3)},
}


class KTOTrainer(trl.KTOTrainer):
    def _prepare_dataset(self, dataset, tokenizer, args, *more):
        """KTO pairs examples inside one rank's batch. Pair them alike on any number of ranks."""
        args = copy.copy(args)
        args.per_device_train_batch_size = 3
        return super()._prepare_dataset(dataset, tokenizer, args, *more)


TRAINERS = {kind: getattr(trl, f"{kind}Trainer") for kind in _COLUMNS} | {"KTO": KTOTrainer}


def fixed_completions(prompts, trainer):
    """Three tokens that follow from an example's place in the global batch."""
    first = trainer.accelerator.process_index * len(prompts)
    return {
        "prompt_ids": trainer.processing_class(prompts)["input_ids"],
        "completion_ids": TOKENS[first : first + len(prompts), 5:].tolist(),
        "logprobs": None,
    }


@dataclass(frozen=True)
class Job:
    """`model`, `reference` and `judge` say how each is passed: see `_open`."""

    kind: str
    model: str = "deferred"
    reference: str | None = None
    judge: str | None = None
    has_lora: bool = False
    options: dict = field(default_factory=dict)  # of the trainer's config
    sharding: dict = field(default_factory=fsdp)  # more of those, for the ranks alone
    base: str = "base"
    config: dict | None = None  # for `shard`, if `model` is "sharded"
    is_in_4_bits: bool = False  # if `model` is "name"


def _open(how, path, is_ours, config=None, auto=transformers.AutoModelForCausalLM, **options):
    if how == "name":
        return str(path)

    def build():
        model = auto.from_pretrained(path, **options)
        if "adapter" in how:
            model = peft.PeftModel.from_pretrained(
                model, path.parent / "adapter", is_trainable=True
            )
        if is_ours and how == "sharded adapter":
            model.add_adapter("ref", model.peft_config["default"])
        return model

    if not is_ours:
        return build()
    model = shardinit.defer(build)
    return shardinit.shard(model, config) if "sharded" in how else model


def make(job, folder, output, *, is_ours=True, **more):
    machine.without_telemetry()
    datasets.disable_progress_bars()
    options = {"bf16": False, "seed": 9} | job.options | (job.sharding if is_ours else {})
    if "chat_template_path" in options:
        options["chat_template_path"] = str(folder / options["chat_template_path"])
    classifier = {"auto": transformers.AutoModelForSequenceClassification, "num_labels": 1}
    if job.kind == "GRPO":
        options = {"num_generations": 3, "max_completion_length": 3, "beta": 0.5} | options
        more = {"rollout_func": fixed_completions} | more
    if job.is_in_4_bits:
        machine.without_repacked_codes()
        options["model_init_kwargs"] = {"quantization_config": four_bits()}
    if "eval_steps" in options:
        more["eval_dataset"] = datasets.load_from_disk(folder / job.kind)
    arguments = training_arguments(output, getattr(trl, f"{job.kind}Config"), **options)
    if job.judge:
        more["reward_funcs"] = _open(job.judge, folder / "judge", is_ours, **classifier)
    if job.reference:
        more["ref_model"] = _open(job.reference, folder / "other", is_ours)
    is_reward = job.kind == "Reward"
    if job.has_lora:
        more["peft_config"] = lora("SEQ_CLS" if is_reward else "CAUSAL_LM")
    kind = TRAINERS[job.kind]
    trainer = (with_mixin(kind) if is_ours else kind)(
        _open(job.model, folder / job.base, is_ours, job.config, **classifier if is_reward else {}),
        args=arguments,
        train_dataset=datasets.load_from_disk(folder / job.kind),
        **more,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def frozen_models(trainer):
    found = [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())]
    return [model for model in found if isinstance(model, nn.Module)]


def share_held(model):
    """The part of the parameters' elements that this rank holds now."""
    local = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
    return sum(p.numel() for p in local) / sum(p.numel() for p in model.parameters())


@dataclass
class Outcome(transformers.TrainerCallback):
    start: dict = field(default_factory=dict)
    end: dict = field(default_factory=dict)
    losses: list = field(default_factory=list)
    shares_at_rest: list = field(default_factory=list)  # of each frozen model
    shares_in_forward: list = field(default_factory=list)

    def on_train_begin(self, args, state, control, model, **more):
        self.start = whole_state(model)


def train(trainer, resume=None):
    trainer.add_callback(outcome := Outcome())
    for model in frozen_models(trainer):
        for layer in model.modules():
            if isinstance(layer, nn.Linear | transformers.Conv1D):
                layer.register_forward_hook(
                    lambda *_, model=model: outcome.shares_in_forward.append(share_held(model))
                )
    with uncompiled():
        trainer.train(resume_from_checkpoint=resume)
    outcome.losses, outcome.end = logged_losses(trainer), whole_state(trainer.model)
    outcome.shares_at_rest = [share_held(model) for model in frozen_models(trainer)]
    return outcome


def train_plain(job, folder, start):
    """Run TRL as it comes. Only the values that were drawn are taken from the ranks' `start`."""
    trainer = make(job, folder, folder / "plain", is_ours=False)
    for name, tensor in trainer.model.state_dict().items():
        is_drawn = ("lora_A" in name and job.has_lora) or "score" in name or "tokens_delta" in name
        if is_drawn:
            tensor.copy_(start[name])
        elif tensor.is_floating_point() and tensor.ndim == 2 and len(tensor) == 128:  # new rows
            tensor[NEW_TOKEN:] = start[name][NEW_TOKEN:]
    return train(trainer)
