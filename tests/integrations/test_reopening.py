"""Adapters, diffusers' models and wrapped models reopen in their own libraries, or are refused."""

import os

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM as Auto

import shardinit
from tests.saving.test_reopening import assert_loads, first_layers, logits, qwen, refusal, stage
from tests.support.bits import model_bytes
from tests.support.needs import needs
from tests.support.ranks import run_alone, run_ranks
from tests.zoo.one_process import perturbed

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore::UserWarning")]
peft = needs("peft")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    qwen().save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options)


def trained(model):
    torch.manual_seed(1)
    perturbed(nn.ParameterList(p for p in model.parameters() if p.requires_grad))
    return model


@pytest.mark.parametrize("init", [True, "pissa_niter_2"])
@pytest.mark.parametrize("is_added", [False, True])
def test_an_adapter_holds_what_its_loader_would_not_make_again(base, tmp_path, init, is_added):
    model = inner = Auto.from_pretrained(base)
    if is_added:
        model.add_adapter(lora(init_lora_weights=init))
    else:
        model = peft.get_peft_model(model, lora(init_lora_weights=init))
    inner.lm_head.requires_grad_(True)
    shardinit.save(trained(model), tmp_path)
    assert model.peft_config["default"].init_lora_weights == init
    by_peft = peft.PeftModel.from_pretrained(Auto.from_pretrained(base), tmp_path)
    for opened in (by_peft, Auto.from_pretrained(tmp_path)):
        assert torch.equal(logits(opened), logits(model))


def on_an_earlier_adapter(base):
    torch.manual_seed(0)
    first = lora(target_modules=["v_proj", "q_proj"], init_lora_weights=False)
    merged = peft.get_peft_model(Auto.from_pretrained(base), first).merge_and_unload()
    return peft.get_peft_model(merged, lora(init_lora_weights=False))


def save_on_an_earlier_adapter(base, folder):
    model = on_an_earlier_adapter(base)
    model.get_base_model().model.norm.weight.data[-1] = 3  # in the last rank's shard alone
    shardinit.save(fully_shard(model), folder)


def test_an_adapter_holds_frozen_weights_that_were_edited(base, tmp_path):
    def opened(name):
        return peft.PeftModel.from_pretrained(Auto.from_pretrained(base), tmp_path / name)

    shardinit.save(model := on_an_earlier_adapter(base), tmp_path / "live")
    assert model_bytes(opened("live")) == model_bytes(model)
    assert len(load_file(tmp_path / "live/adapter_model.safetensors")) == 4 * (2 + 2)
    deferred = shardinit.defer(on_an_earlier_adapter, base)
    shardinit.save(deferred, tmp_path / "deferred", seed=0)
    shardinit.materialize(deferred, seed=0)
    assert model_bytes(opened("deferred")) == model_bytes(deferred)
    run_ranks(2, save_on_an_earlier_adapter, base, tmp_path / "sharded")
    model.get_base_model().model.norm.weight.data[-1] = 3
    assert model_bytes(opened("sharded")) == model_bytes(model)


def test_an_edited_tied_weight_reopens_under_both_names(tmp_path):
    qwen(tie_word_embeddings=True).save_pretrained(base := tmp_path / "base")
    (inner := Auto.from_pretrained(base)).lm_head.weight.data.mul_(2)
    shardinit.save(model := peft.get_peft_model(inner, lora()), folder := tmp_path / "adapter")
    for library in (Auto, peft.AutoPeftModelForCausalLM):
        assert torch.equal(logits(library.from_pretrained(folder)), logits(model))


def test_a_step_holds_frozen_weights_that_the_set_up_code_edited(base, tmp_path):
    with shardinit.Checkpoints(tmp_path / "run", model := on_an_earlier_adapter(base), {}) as run:
        run.resume()
        run.save(1)
        assert run.resume() == 1
    opened = peft.PeftModel.from_pretrained(Auto.from_pretrained(base), run.latest)
    assert model_bytes(opened) == model_bytes(model)


def test_a_deferred_model_with_kernels_changes_its_mode(base):
    needs("kernels")
    model = shardinit.defer(Auto.from_pretrained, base).train()
    assert model.use_kernels
    shardinit.materialize(model)
    assert torch.equal(logits(model.eval()), logits(Auto.from_pretrained(base)))


@pytest.mark.parametrize("init", [False, "pissa", "olora"])
def test_casts_merging_and_repeatable_inits_are_no_edits(base, tmp_path, init):
    inner = Auto.from_pretrained(base, dtype=torch.bfloat16).float()
    model = peft.get_peft_model(inner, lora(init_lora_weights=init))
    if not init:
        model.merge_adapter()
    shardinit.save(model, tmp_path)
    assert all(".lora_" in key for key in load_file(tmp_path / "adapter_model.safetensors"))


@pytest.mark.parametrize("name", ["/a/folder/that/is/gone", "nobody/not-downloaded", "no weights"])
def test_a_base_that_is_not_on_this_disk_is_not_compared(base, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    model = peft.get_peft_model(Auto.from_pretrained(base), lora())
    model.config.save_pretrained("no weights")
    model.peft_config["default"].base_model_name_or_path = name
    shardinit.save(model, "out")
    assert all(".lora_" in key for key in load_file("out/adapter_model.safetensors"))


def test_an_adapter_is_not_saved_beside_the_weights_that_it_is_merged_into(base, tmp_path):
    model = peft.get_peft_model(Auto.from_pretrained(base), lora(init_lora_weights="pissa_niter_2"))
    model.merge_adapter()
    refusal(model, tmp_path, "unmerge_adapter")
    model.unmerge_adapter()
    shardinit.save(model, tmp_path)
    opened = peft.PeftModel.from_pretrained(Auto.from_pretrained(base), tmp_path)
    assert torch.equal(logits(opened), logits(model))


def test_a_prompt_holds_a_trained_norm(base, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(Auto.from_pretrained(base), config)
    model.base_model.model.norm.requires_grad_(True)
    shardinit.save(trained(model), tmp_path)
    opened = peft.PeftModel.from_pretrained(Auto.from_pretrained(base), tmp_path)
    assert torch.equal(logits(opened), logits(model))


def test_an_adapter_holds_a_new_frozen_head(base, tmp_path):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained
    shardinit.save(model := peft.get_peft_model(classifier(base), lora()), tmp_path)
    opened = peft.PeftModel.from_pretrained(classifier(base), tmp_path)
    assert torch.equal(logits(opened), logits(model))


def test_a_base_that_needs_a_field_of_its_own_is_not_refused(base, tmp_path):
    class Scaled(transformers.Qwen2ForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.scale = config.scale

    config = transformers.AutoConfig.from_pretrained(base)
    config.scale = 2.0
    model = trained(peft.get_peft_model(Scaled.from_pretrained(base, config=config), lora()))
    shardinit.save(model, tmp_path)
    opened = peft.PeftModel.from_pretrained(Scaled.from_pretrained(base, config=config), tmp_path)
    assert torch.equal(logits(opened), logits(model))


def test_an_adapter_holds_running_statistics(tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    model = peft.get_peft_model(build(), lora(target_modules=["0"]))
    model(torch.rand(4, 2))
    shardinit.save(model, tmp_path)
    assert model_bytes(peft.PeftModel.from_pretrained(build(), tmp_path)) == model_bytes(model)


def test_an_adapter_on_a_cut_base_is_refused_and_each_way_on_works(base, tmp_path):
    def cut():
        first_layers(model := Auto.from_pretrained(base))
        return model

    model = trained(peft.get_peft_model(cut(), lora()))
    _, kept = refusal(model, tmp_path, r"layers has 3 modules here, and 4.*merge_and_unload")
    assert_loads(lambda: peft.get_peft_model(cut(), lora()), kept, model)
    model.peft_config["default"].base_model_name_or_path = ""
    shardinit.save(model, tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(cut(), tmp_path)), logits(model))
    shardinit.save(model := model.merge_and_unload(), tmp_path / "merged")
    assert torch.equal(logits(Auto.from_pretrained(tmp_path / "merged")), logits(model))


def adapted(base):
    torch.manual_seed(0)
    model = peft.get_peft_model(Auto.from_pretrained(base), lora(modules_to_save=["lm_head"]))
    model.get_base_model().model.layers[1].input_layernorm.requires_grad_(True)
    return trained(model)


def save_staged_adapters(base, folder):
    layers = dist.get_rank(), dist.get_rank() + 2
    shardinit.save([stage(adapted(base), each) for each in layers], folder)


def test_an_adapter_over_stages_is_whole(base, tmp_path):
    run_ranks(2, save_staged_adapters, base, tmp_path)
    opened = peft.PeftModel.from_pretrained(Auto.from_pretrained(base), tmp_path)
    assert torch.equal(logits(opened), logits(adapted(base)))


def save_wrapped(root):
    from accelerate import Accelerator
    from accelerate.utils import compile_regions
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=1, precision="bf16-mixed")
    wrapped = {
        "fabric": fabric.setup(qwen()),
        "compiled in fabric": fabric.setup(torch.compile(qwen())),
        "accelerate": Accelerator(cpu=True, mixed_precision="bf16").prepare(qwen()),
        "regions": compile_regions(qwen()),
    }
    for name, model in wrapped.items():
        shardinit.save(model, root / name)
        assert model_bytes(Auto.from_pretrained(root / name)) == model_bytes(qwen()), name


def test_wrappers_of_fabric_and_accelerate_are_seen_through(tmp_path):
    needs("lightning_fabric")
    run_alone(save_wrapped, tmp_path)


def wan():
    diffusers = needs("diffusers")
    sizes = {"text_dim": 8, "freq_dim": 8, "ffn_dim": 8, "rope_max_seq_len": 8, "num_layers": 2}
    return diffusers.WanTransformer3DModel(num_attention_heads=1, attention_head_dim=12, **sizes)


def test_diffusers_config_follows_a_cut_and_dtype_keeps_float32(tmp_path):
    model = wan()
    model.blocks = model.blocks[:1]
    shardinit.save(model, tmp_path / "cut")
    assert model.config.num_layers == 2
    assert model_bytes(type(model).from_pretrained(tmp_path / "cut")) == model_bytes(model)
    shardinit.save(model, tmp_path / "cast", dtype=torch.bfloat16)
    expected = type(model).from_pretrained(tmp_path / "cut", torch_dtype=torch.bfloat16)
    saved = load_file(tmp_path / "cast/diffusion_pytorch_model.safetensors")
    torch.testing.assert_close(saved, dict(expected.state_dict()), rtol=0, atol=0)


def test_diffusers_refuses_what_an_adapters_file_cannot_hold(tmp_path):
    model = wan()
    model.add_adapter(lora(target_modules=["to_q"]))
    model.proj_out.requires_grad_(True)
    refusal(trained(model), tmp_path, r"proj_out\.weight.*fuse_lora")
    model.fuse_lora()
    model.unload_lora()
    shardinit.save(model, tmp_path)
    assert model_bytes(type(model).from_pretrained(tmp_path)) == model_bytes(model)


def test_a_sentence_transformer_is_refused_with_a_way_to_its_folder(tmp_path):
    library = needs("sentence_transformers")
    from sentence_transformers.base.modules import Dense

    def build():
        return library.SentenceTransformer(modules=[Dense(4, 2)], device="cpu")

    _, kept = refusal(model := build(), tmp_path, "SentenceTransformer.*save_pretrained")
    assert os.listdir(tmp_path) == ["rescued-state-dict-1"]
    shardinit.load(build(), kept).save_pretrained(str(tmp_path), create_model_card=False)
    assert model_bytes(library.SentenceTransformer(str(tmp_path))) == model_bytes(model)
