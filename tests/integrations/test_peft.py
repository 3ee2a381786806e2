"""The ways to open a saved adapter inside `defer`, and what the whole set-up costs a rank."""

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM as Causal

import shardinit
from shardinit.integrations.loaders import files
from tests.docs.blocks import run_page
from tests.formats.hub import need_from_hub
from tests.support.memory import MiB, peak_growth
from tests.support.needs import needs
from tests.support.ranks import run_ranks
from tests.zoo.one_process import assert_as_in_one_process, perturbed

pytestmark = pytest.mark.integration
peft = needs("peft")

from tests.zoo.adapters import adapted, base, save_base  # noqa: E402


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    save_base(root := tmp_path_factory.mktemp("saved"))
    perturbed(adapted("LORA:dora", root)).save_pretrained(root / "dora", safe_serialization=False)
    return root


def with_two(root):
    model = peft.PeftModel.from_pretrained(base(root), root / "expert", is_trainable=True)
    model.load_adapter(root / "dora", "second")
    return model


def by_transformers(root):
    (model := base(root)).load_adapter(str(root / "expert"))
    return model


OPENINGS = {
    "two, of which one is pickled": with_two,
    "merged": lambda root: peft.PeftModel.from_pretrained(
        base(root), root / "dora"
    ).merge_and_unload(),
    "on meta first": lambda root: peft.PeftModel.from_pretrained(
        base(root).bfloat16(), root / "expert", low_cpu_mem_usage=True
    ),
    "with its base": lambda root: peft.AutoPeftModel.from_pretrained(root / "expert"),
    "by from_pretrained of transformers": lambda root: Causal.from_pretrained(root / "expert"),
    "by load_adapter of transformers": by_transformers,
}


@pytest.mark.parametrize("way", OPENINGS)
def test_a_saved_adapter_opens_as_in_one_process(way, root, monkeypatch):
    monkeypatch.setattr(files, "SMALL_FILE_BYTES", 0)
    assert_as_in_one_process(lambda: OPENINGS[way](root), 1e-6)


def grown_with_lora(folder, mean_resizing):
    model = Causal.from_pretrained(folder)
    model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=mean_resizing)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


def peaks_beyond_the_shard(small, large):
    def bytes_of_shard(folder, mean_resizing):
        model = shardinit.shard(shardinit.defer(grown_with_lora, folder, mean_resizing))
        shardinit.materialize(model, seed=0)
        return sum(parameter.to_local().nbytes for parameter in model.parameters())

    bytes_of_shard(small, True)  # imports
    peaks = []
    for mean_resizing in (False, True):
        with peak_growth() as growth:
            shard = bytes_of_shard(large, mean_resizing)
        peaks.append(growth.bytes - shard)
    return peaks


def test_a_ranks_peak_is_its_shard_and_64_mib(root, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=100_000, num_hidden_layers=2, **sizes)
    config.save_pretrained(tmp_path)
    shapes = shardinit.defer(transformers.LlamaForCausalLM, config).state_dict()
    state = {key: torch.rand(tensor.shape) for key, tensor in shapes.items()}  # 209 MiB
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    for peaks in run_ranks(2, peaks_beyond_the_shard, root / "base", tmp_path, timeout=500):
        assert max(peaks) < 64 * MiB, [peak // MiB for peak in peaks]


def test_the_guides_adapter_reopens(tmp_path):
    need_from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert run_page("docs/guides/peft.md", tmp_path) == [""]  # the page asserts its own claim
