"""`save` of a model with adapters writes what peft writes: the adapters alone."""

import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import shardinit
from tests.integrations.test_saving_transformers import opened_files
from tests.integrations.test_transformers import TOKENS
from tests.saving.test_saving import Counting
from tests.support.bits import tensors_of, whole
from tests.support.models import llama
from tests.support.needs import needs
from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore::UserWarning")]
peft = needs("peft")

PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
TARGETS = {"target_modules": r".*\.[qv]_proj"}


def with_adapter(config, base):
    return peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained(base), config)


def resized(base):
    model = transformers.LlamaForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(104, mean_resizing=False)
    return peft.get_peft_model(model, peft.LoraConfig(**TARGETS))


def two_adapters(base):
    model = with_adapter(peft.LoraConfig(**TARGETS), base)
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["up_proj"]))
    return model


def added_by_transformers(base):
    model = transformers.LlamaForCausalLM.from_pretrained(base)
    model.add_adapter(peft.LoraConfig(**TARGETS), adapter_name="mine")
    return model


CONFIGS = {
    "lora": lambda: peft.LoraConfig(**TARGETS, task_type="CAUSAL_LM", modules_to_save=["norm"]),
    "dora": lambda: peft.LoraConfig(**TARGETS, use_dora=True),
    "ia3": lambda: peft.IA3Config(**TARGETS, feedforward_modules=r"none"),
    "computed as it is saved": lambda: peft.VBLoRAConfig(
        **TARGETS, num_vectors=5, vector_length=8, save_only_topk_weights=True
    ),
    "prompt": lambda: peft.PromptTuningConfig(**PROMPT),
    "prefix": lambda: peft.PrefixTuningConfig(**PROMPT, prefix_projection=True),
}
SET_UPS = {
    **{name: lambda base, make=make: with_adapter(make(), base) for name, make in CONFIGS.items()},
    "resized": resized,
    "two": two_adapters,
    "added": added_by_transformers,
}


def train_and_save(root):
    for name, set_up in SET_UPS.items():
        model = shardinit.defer(set_up, root / "base")
        shardinit.materialize(shardinit.shard(model), seed=0)
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        torch.optim.SGD(model.parameters(), 1.0, foreach=False).step()
        shardinit.save(model, root / "ours" / name, max_file_mb=1e-3)
        values = {key: whole(tensor) for key, tensor in tensors_of(model).items()}
        if dist.get_rank() == 0:
            torch.save(values, root / f"{name}.pt")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("peft")
    llama().save_pretrained(root / "base")
    run_ranks(2, train_and_save, root)
    return root


@functools.cache
def twin(root, name):
    model, values = SET_UPS[name](root / "base"), torch.load(root / f"{name}.pt")
    for key, tensor in tensors_of(model).items():
        tensor.detach().copy_(values[key])
    return model.eval()


@pytest.mark.parametrize("name", SET_UPS)
def test_the_files_are_those_that_one_process_saves(root, name):
    twin(root, name).save_pretrained(root / "theirs" / name)
    ours, theirs = (opened_files(root / side / name) for side in ("ours", "theirs"))
    assert ours == theirs


@pytest.mark.parametrize("name", ["lora", "resized", "prompt", "added"])
def test_peft_opens_the_trained_adapter(root, name):
    base = transformers.LlamaForCausalLM.from_pretrained(root / "base")
    if name == "resized":
        base.resize_token_embeddings(104)
    opened = peft.PeftModel.from_pretrained(base, root / "ours" / name)
    assert torch.equal(opened(input_ids=TOKENS).logits, twin(root, name)(input_ids=TOKENS).logits)


@pytest.mark.parametrize("calls", [None, {"calls": 3}])
def test_only_the_extra_state_of_trained_modules_goes_with_an_adapter(tmp_path, calls):
    base = torch.nn.Sequential(torch.nn.Linear(2, 2), Counting(2, 2), Counting(2, 2))
    base[1].calls, base[2].calls = (lambda: "no pickle holds this"), calls
    config = peft.LoraConfig(target_modules=["0"], modules_to_save=["2"])
    shardinit.save(peft.get_peft_model(base, config), tmp_path)
    keys = {"0.lora_A.weight", "0.lora_B.weight", "2.weight", "2.bias"}
    keys |= {"2._extra_state.pickle"} if calls else set()
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert {key.removeprefix("base_model.model.") for key in saved} == keys
