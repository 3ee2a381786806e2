"""Loading into transformers models, against `from_pretrained`."""

import hashlib
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from transformers import conversion_mapping
from transformers import core_model_loading as core

import shardinit
import shardinit.integrations.transformers
from shardinit import CheckpointError
from tests.cli.commands import invoke
from tests.formats.hub import need_from_hub
from tests.support.bits import bytes_of, model_bytes, tensors_of
from tests.support.ranks import run_alone, run_ranks
from tests.zoo.models import constructor

TOKENS = torch.tensor([[1, 17, 42, 5, 9, 33, 2]])
SMALL = {
    "vocab_size": 67,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
# Between them: experts, renamed towers, transposes, fused attention and weight norm.
ARCHITECTURES = ["deepseek_v3", "gemma3", "gpt_neox", "qwen3_vl_moe", "nomic_bert", "wav2vec2"]


def mixtral(experts=11):
    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=1, num_local_experts=experts)
    return transformers.MixtralForCausalLM(config)


def llava():
    text = transformers.LlamaConfig(**SMALL)
    vision = transformers.CLIPVisionConfig(**SMALL, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=66)
    return transformers.LlavaForConditionalGeneration(config)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))


def loaded(build, checkpoint, **options):
    model = shardinit.defer(build)
    shardinit.materialize(model, checkpoint=checkpoint, **options)
    return model


def hashes(model):
    tensors = tensors_of(model).items()
    return {name: hashlib.sha1(bytes_of(tensor)).digest() for name, tensor in tensors}


def outputs(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def load_sharded(class_name, checkpoint, config_changes, options):
    config = transformers.AutoConfig.from_pretrained(checkpoint, **config_changes)
    model = shardinit.defer(getattr(transformers, class_name), config)
    shardinit.shard(model)
    report = shardinit.materialize(model, checkpoint=checkpoint, **options)
    return outputs(model), report.initialized, report.unused


def assert_logits_on_3_ranks(model_class, checkpoint):
    ranks = run_ranks(3, load_sharded, model_class.__name__, checkpoint, {}, {})
    expected = outputs(model_class.from_pretrained(checkpoint, dtype=torch.float32))
    for logits, _, _ in ranks:
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("openai-community/gpt2", "GPT2LMHeadModel"),  # saved without the base model's prefix
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM"),  # tied, and saved in bf16
    ],
)
def test_models_of_the_hub_give_the_logits_of_from_pretrained(name, class_name):
    need_from_hub(name)
    assert_logits_on_3_ranks(getattr(transformers, class_name), name)


def test_mixtral_saved_by_expert_gives_the_logits_of_from_pretrained(tmp_path):
    mixtral().save_pretrained(tmp_path, max_shard_size="20KB")
    index = (tmp_path / "model.safetensors.index.json").read_text()
    assert "block_sparse_moe.experts.10.w1.weight" in index
    assert_logits_on_3_ranks(transformers.MixtralForCausalLM, tmp_path)


def test_bert_with_legacy_names_and_a_new_head():
    name, model_class = "google-bert/bert-base-uncased", transformers.BertForSequenceClassification
    need_from_hub(name)
    options = {"seed": 3, "allow_missing": ["classifier"]}
    ranks = run_ranks(3, load_sharded, model_class.__name__, name, {"num_labels": 2}, options)

    expected = model_class.from_pretrained(name, num_labels=2)
    for part in ("weight", "bias"):
        nn.init.zeros_(getattr(expected.classifier, part))
    key = shardinit.Key(3, "classifier.weight")
    shardinit.init.normal_(expected.classifier.weight, std=0.02, key=key)
    for logits, initialized, unused in ranks:
        torch.testing.assert_close(logits, outputs(expected), rtol=1e-4, atol=1e-4)
        assert {"classifier.weight", "classifier.bias"} <= set(initialized)
        assert {key.split(".")[0] for key in unused} == {"cls"}
    with pytest.raises(CheckpointError, match=r"classifier\.weight, classifier\.bias"):
        loaded(lambda: model_class(expected.config), name, seed=3)


def load_like_from_pretrained(model_type, folder):
    """Then export, and open that with from_pretrained too."""
    saved = constructor(model_type)()
    with torch.no_grad():
        for parameter in saved.parameters():  # so that no two hold the same constant
            parameter.add_(torch.rand_like(parameter))
    saved.save_pretrained(folder / "saved")
    expected = type(saved).from_pretrained(folder / "saved")
    build = partial(type(saved), expected.config)
    assert state_bytes(loaded(build, folder / "saved")) == state_bytes(expected)

    assert invoke("export", folder / "saved", folder / "export", "--seed", 2).code == 0
    shardinit.materialize(fresh := shardinit.defer(build), seed=2)
    assert state_bytes(type(saved).from_pretrained(folder / "export")) == state_bytes(fresh)


def state_bytes(model):
    return {name: bytes_of(tensor) for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_other_architectures_load_and_export(model_type, tmp_path):
    load_like_from_pretrained(model_type, tmp_path)


class Subclass(shardinit.FSDP2Mixin, transformers.MixtralForCausalLM):
    """To transformers, this is custom code, with no conversions of its own."""


def load_with_experts_and_recompute(folder):
    sharding = {
        "expert_parallel_size": 2,
        "moe_modules": ["model.layers.{*}.mlp.experts"],
        "recompute_modules": ["model.layers.{*}"],
    }
    model = shardinit.defer(Subclass, transformers.AutoConfig.from_pretrained(folder))
    shardinit.materialize(shardinit.shard(model, sharding), checkpoint=folder)
    return shardinit.fingerprint(model)


def test_a_subclass_with_parallel_experts_and_recompute(tmp_path):
    saved = mixtral(experts=6)
    saved.save_pretrained(tmp_path)
    ranks = run_ranks(4, load_with_experts_and_recompute, tmp_path)
    assert ranks == [shardinit.fingerprint(saved)] * 4


def test_the_base_models_prefix_may_be_present_or_absent(tmp_path):
    saved = mixtral()
    saved.save_pretrained(tmp_path / "with")
    saved.model.save_pretrained(tmp_path / "without")
    base = loaded(lambda: mixtral().model, tmp_path / "with")
    whole = loaded(mixtral, tmp_path / "without", seed=0, allow_missing=["lm_head"])
    assert model_bytes(base) == model_bytes(whole.model) == model_bytes(saved.model)


def test_a_transformers_model_inside_a_module_of_ones_own(tmp_path):
    saved = mixtral()
    saved.save_pretrained(tmp_path)
    model = loaded(
        lambda: nn.ModuleDict({"policy": mixtral(), "value": nn.Linear(16, 1)}),
        tmp_path,
        key_map={"": "policy."},
        allow_missing=["value"],
        seed=0,
    )
    assert model_bytes(model.policy) == model_bytes(saved)


def load_wrapped_llava(folder):
    model = shardinit.defer(llava)
    for part in (model.model.language_model, model.model.vision_tower, model.model):
        fully_shard(part)
    model.model.vision_tower = checkpoint_wrapper(model.model.vision_tower)
    shardinit.materialize(fully_shard(model), checkpoint=folder)
    return {k.replace("._checkpoint_wrapped_module", ""): v for k, v in model_bytes(model).items()}


def test_conversions_outlive_fsdp2s_classes_and_wrappers(tmp_path):
    saved = llava()
    saved.save_pretrained(tmp_path)
    assert saved.state_dict().keys().isdisjoint(load_file(tmp_path / "model.safetensors"))
    assert run_ranks(2, load_wrapped_llava, tmp_path) == [model_bytes(saved)] * 2


def test_what_save_pretrained_never_saves_comes_from_the_constructor(tmp_path):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 9}
    config = transformers.MarianConfig(
        vocab_size=11, decoder_vocab_size=11, pad_token_id=0, **sizes
    )
    saved = transformers.MarianMTModel(config)
    saved.save_pretrained(tmp_path)
    assert "model.encoder.embed_positions.weight" not in load_file(tmp_path / "model.safetensors")
    model = loaded(lambda: transformers.MarianMTModel(config), tmp_path)
    assert model_bytes(model) == model_bytes(saved)


def test_a_missing_expert_is_a_wrong_shape(tmp_path):
    mixtral().save_pretrained(tmp_path)
    dropped = {"model.layers.1.block_sparse_moe.experts.4": None}
    with pytest.raises(CheckpointError, match=r"gate_up_proj is \[10, 40, 16\] there"):
        loaded(mixtral, tmp_path, key_map=dropped)


def register_odd_layout():
    """Give Llama one conversion of each kind. Call this in a process of its own."""
    attention = [f"self_attn.{letter}_proj.weight" for letter in "qkv"]
    rope = core.PermuteForRope(permute_layer_names=["q_proj", "k_proj"])
    converters = [
        ("attn.qkv.weight", attention, [core.Chunk(0), rope]),
        (
            "mlp.w13.weight",
            ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
            [core.Interleave(0), core.Chunk(0)],
        ),
        ("self_attn.o_proj.weight", "self_attn.o_proj.weight", [core.Transpose(0, 1)]),
        (["head.a", "head.b"], "lm_head.weight", [core.Concatenate(1)]),
    ]
    mapping = [core.WeightConverter(*converter) for converter in converters]
    conversion_mapping.register_checkpoint_conversion_mapping("llama", mapping, overwrite=True)


def load_odd_layout(root):
    register_odd_layout()
    if torch.distributed.get_rank() == 0:
        llama().save_pretrained(root / "published")
    torch.distributed.barrier()
    expected = transformers.LlamaForCausalLM.from_pretrained(root / "published")
    dcp.save(expected.state_dict(), checkpoint_id=root / "state")
    results = [model_bytes(expected)]
    for name in ("published", "state"):
        model = fully_shard(shardinit.defer(llama))
        shardinit.materialize(model, checkpoint=root / name)
        results.append(model_bytes(model))
    return results


def test_every_kind_of_conversion_but_none_on_the_models_own_state_dict(tmp_path):
    for expected, published, state in run_ranks(3, load_odd_layout, tmp_path):
        assert published == expected
        assert state == expected
    assert "model.layers.0.mlp.w13.weight" in load_file(tmp_path / "published/model.safetensors")


class Double(core.ConversionOps):
    def convert(self, input_dict, source_patterns, target_patterns, **kwargs):
        return {target_patterns[0]: 2 * next(iter(input_dict.values()))[0]}


def load_through_arithmetic(folder):
    mapping = [core.WeightConverter("lm_head.weight", "lm_head.weight", [Double()])]
    conversion_mapping.register_checkpoint_conversion_mapping("llama", mapping, overwrite=True)
    return loaded(llama, folder).lm_head.weight


def test_a_conversion_may_compute_values(tmp_path):
    save_file(state := llama().state_dict(), tmp_path / "model.safetensors")
    assert torch.equal(run_alone(load_through_arithmetic, tmp_path), 2 * state["lm_head.weight"])


def test_a_plain_model_loads_without_importing_transformers(tmp_path):
    save_file(nn.Linear(2, 2).state_dict(), tmp_path / "model.safetensors")
    script = (
        "import sys, torch, shardinit\n"
        "shardinit.materialize(shardinit.defer(torch.nn.Linear, 2, 2), checkpoint=sys.argv[1])\n"
        "assert not {'transformers', 'huggingface_hub'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
