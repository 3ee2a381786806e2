"""Packed checkpoints through every way in, against `from_pretrained` of what they stand for."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig
from transformers import AutoModelForCausalLM as Causal

import shardinit
from shardinit import CheckpointError
from tests.cli.commands import invoke
from tests.docs.blocks import run_script, scripts_and_files
from tests.support import packed
from tests.support.bits import model_bytes
from tests.support.packed import compressed, write_packed
from tests.support.ranks import run_ranks

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,  # square experts, so that no shape tells a wrong transposition
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 50,
}
INT4 = compressed("pack-quantized", num_bits=4, group_size=16, symmetric=False)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_local_experts=4))


def gpt_oss():
    config = transformers.GptOssConfig(**SIZES, num_local_experts=4, head_dim=16)
    return transformers.GptOssForCausalLM(config)


def deepseek():
    """Its checkpoints have keys for each expert, as Kimi's do. The model stacks them."""
    experts = {"n_routed_experts": 12, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32}
    heads = {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 8}
    config = transformers.DeepseekV3Config(**SIZES | heads | experts, first_k_dense_replace=0)
    return transformers.DeepseekV3ForCausalLM(config)


def from_config(folder, **options):
    return Causal.from_config(AutoConfig.from_pretrained(folder), **options)


def filled(model, **options):
    shardinit.materialize(model, **options)
    return model


def assert_every_way_in(folder, plain, expected):
    """`plain` has the config of the same model, with no word of quantisation."""
    opened = filled(shardinit.defer(Causal.from_pretrained, folder))
    assert model_bytes(opened) == expected
    ways = {
        "checkpoint=": filled(shardinit.defer(from_config, folder), checkpoint=folder),
        "load": shardinit.load(from_config(folder), folder),
        "deferred load": filled(shardinit.load(shardinit.defer(from_config, folder), folder)),
        "a plain config": shardinit.load(model := from_config(plain), folder),
    }
    shardinit.save(model, saved := folder.with_name("saved"))
    for name, model in ways.items():
        assert "quantization_config" not in model.config.to_dict(), name
        for key, tensor in model.state_dict(keep_vars=True).items():  # 5.0's loader widens some
            dtype = torch.promote_types(tensor.dtype, opened.state_dict()[key].dtype)
            tensor.data = tensor.to(dtype)
        assert model_bytes(model) == expected, name
    outcome = invoke("convert", folder, converted := folder.with_name("converted"))
    assert outcome.code == 0, outcome.err
    for each in (saved, converted):
        assert "quantization_config" not in (each / "config.json").read_text()
        assert not (each / "hf_quant_config.json").exists()
        model, found = Causal.from_pretrained(each, output_loading_info=True)
        assert not any(found.values())
        assert model_bytes(model) == expected, each.name


def sharded_bytes(folders):
    """Of models on real ranks, whose windows cut blocks."""
    return [
        model_bytes(filled(shardinit.shard(shardinit.defer(Causal.from_pretrained, folder))))
        for folder in folders
    ]


CASES = {
    "float8": (mixtral, packed.float8, {"quant_method": "fp8", "weight_block_size": [12, 20]}),
    "mxfp4": (gpt_oss, packed.mxfp4, {"quant_method": "mxfp4"}, r"experts\.\w+_proj$"),
    "nvfp4": (mixtral, packed.nvfp4, None),  # ModelOpt once wrote only hf_quant_config.json
    "nvfp4 experts": (gpt_oss, packed.nvfp4_experts, {"quant_algo": "NVFP4"}, r"experts.*proj$"),
    "int4": (deepseek, packed.integers, INT4, r"experts.*weight$"),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: write_packed(build().bfloat16(), tmp_path_factory.mktemp("case"), *rest)
        for name, (build, *rest) in CASES.items()
    }


@pytest.mark.parametrize("name", CASES)
def test_every_way_in_gives_the_plain_model(name, folders):
    folder, plain = folders[name]
    (folder / "hf_quant_config.json").write_text("{}")
    assert_every_way_in(folder, plain, model_bytes(Causal.from_pretrained(plain)))


def test_each_rank_decodes_its_own_window(folders):
    expected = [model_bytes(Causal.from_pretrained(plain)) for _, plain in folders.values()]
    assert run_ranks(3, sharded_bytes, [folder for folder, _ in folders.values()])[0] == expected


def test_the_guide_writes_a_plain_folder(folders, tmp_path):
    folder, plain = folders["mxfp4"]
    (tmp_path / "gpt-oss").symlink_to(folder)
    run_script(scripts_and_files("docs/guides/quantised.md")[0][0], tmp_path)
    written = Causal.from_pretrained(tmp_path / "plain")
    assert model_bytes(written) == model_bytes(Causal.from_pretrained(plain))


def test_convert_decodes_into_another_dtype(folders, tmp_path):
    folder, plain = folders["mxfp4"]
    assert invoke("convert", folder, tmp_path / "out", "--dtype", "fp32").code == 0
    expected = Causal.from_pretrained(plain, dtype=torch.float32)
    assert model_bytes(Causal.from_pretrained(tmp_path / "out")) == model_bytes(expected)


def test_a_state_dict_that_the_user_has_read_is_decoded(folders):
    folder, plain = folders["int4"]
    state, config = load_file(folder / "model.safetensors"), AutoConfig.from_pretrained(folder)
    load = transformers.DeepseekV3ForCausalLM.from_pretrained
    model = filled(shardinit.defer(load, None, config=config, state_dict=state))
    assert model_bytes(model) == model_bytes(Causal.from_pretrained(plain))


def test_the_quantisation_may_be_stated_in_the_text_config(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "image_size": 32}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=1)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama().config)
    kind = transformers.LlavaForConditionalGeneration
    folder, plain = write_packed(
        kind(config), tmp_path, packed.integers, INT4, r"language.*proj\.weight", "text_config"
    )
    expected = model_bytes(kind.from_pretrained(plain))
    model = filled(shardinit.defer(kind.from_pretrained, folder))
    assert model_bytes(model) == expected
    model.save_pretrained(tmp_path / "own")
    shardinit.save(
        shardinit.load(kind(AutoConfig.from_pretrained(folder)), folder), tmp_path / "saved"
    )
    assert invoke("convert", folder, tmp_path / "converted").code == 0
    for name in ("own", "saved", "converted"):
        assert "quantization_config" not in (tmp_path / name / "config.json").read_text()
        assert model_bytes(kind.from_pretrained(tmp_path / name)) == expected


def test_a_file_is_decoded_by_the_config_that_an_earlier_load_has_cleared(folders, tmp_path):
    folder, plain = folders["float8"]  # only the config tells the size of its blocks
    model = shardinit.load(from_config(folder), folder)
    shardinit.load(model, folder / "model.safetensors").save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    expected = model_bytes(Causal.from_pretrained(plain))
    assert model_bytes(Causal.from_pretrained(tmp_path)) == expected


def test_a_model_that_holds_codes_keeps_its_config(folders):
    folder, plain = folders["float8"]
    model = from_config(folder)
    model.lm_head.weight.data = model.lm_head.weight.to(packed.FLOAT8)
    assert "quantization_config" in shardinit.load(model, plain).config.to_dict()


@pytest.mark.parametrize("name", ["float8", "nvfp4", "int4"])
def test_key_map_moves_and_drops_a_weight_with_its_scales(name, tmp_path):
    folder, plain = write_packed(llama().bfloat16(), tmp_path, *CASES[name][1:3])
    up, gate, down = (f"model.layers.0.mlp.{each}_proj.weight" for each in ("up", "gate", "down"))
    swap, modules = {up: gate, gate: up}, {up[:-7]: gate[:-7], gate[:-7]: up[:-7]}
    start = llama().bfloat16()
    for key_map in (swap, lambda key: swap.get(key, key), modules, {down: None}):
        got, expected = (
            shardinit.load(copy.deepcopy(start), each, key_map=key_map, allow_missing=down)
            for each in (folder, plain)
        )
        assert model_bytes(got) == model_bytes(expected), key_map


def gptq(key, shape):
    words = torch.zeros(shape[1] // 8, shape[0], dtype=torch.int32)
    stem = key.removesuffix("weight")
    return {f"{stem}qweight": words, f"{stem}scales": torch.ones(1, shape[0])}, torch.zeros(shape)


@pytest.mark.parametrize("method", ["gptq", "awq", "unheard-of", None])
def test_any_other_method_is_refused_by_its_name(method, tmp_path):
    settings, name = method and {"quant_method": method}, method or "gptq or awq"
    folder, plain = write_packed(mixtral(), tmp_path, gptq, settings)
    for attempt in (
        lambda: shardinit.defer(Causal.from_pretrained, folder),
        lambda: filled(shardinit.defer(mixtral), checkpoint=folder),
        lambda: shardinit.load(mixtral(), folder, allow_missing="{**}"),
    ):
        with pytest.raises(shardinit.Error, match=f"quantised with {name}") as raised:
            attempt()
        assert "allow_missing" not in str(raised.value)
    if method:
        assert f"quantised with {name}" in invoke("convert", folder, tmp_path / "out").err
    head = shardinit.load(nn.Linear(64, 50, bias=False), folder, key_map={"lm_head": ""})
    assert torch.equal(head.weight, load_file(plain / "model.safetensors")["lm_head.weight"])


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint32])
def test_codes_in_words_of_any_width_are_refused_by_name(dtype, tmp_path):
    def indices(key, shape):
        return {key.replace("weight", "codes"): torch.zeros(4, dtype=dtype)}, torch.zeros(shape)

    folder, _ = write_packed(llama(), tmp_path, indices, {"quant_method": "aqlm"})
    with pytest.raises(CheckpointError, match="quantised with aqlm"):
        shardinit.load(llama(), folder)


def test_codes_beside_a_config_that_leaves_them_out_are_refused(folders, tmp_path):
    folder, plain = folders["int4"]
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=r"quantised with fp8.*weight_packed"):
        shardinit.defer(Causal.from_pretrained, tmp_path)


def test_experts_that_the_packer_has_rearranged_are_not_left_at_random(tmp_path):
    def one_by_one(key, shape):
        stem, _, name = key.rpartition(".")
        keys = [f"{stem}.{number}.{name}.weight" for number in range(shape[0])]
        stored = [packed.integers(each, (shape[2], shape[1]))[0] for each in keys]
        return {key: t for each in stored for key, t in each.items()}, torch.zeros(shape)

    folder, _ = write_packed(gpt_oss(), tmp_path, one_by_one, INT4, r"experts\.down_proj$")
    with pytest.raises(CheckpointError, match=r"experts\.down_proj gets no values"):
        shardinit.defer(Causal.from_pretrained, folder)
    with pytest.raises(CheckpointError, match="has rearranged that module"):
        shardinit.load(gpt_oss(), folder)


def test_a_config_entry_of_the_models_own_is_kept(tmp_path):
    model = llama()
    model.config.compression_config = {"ratio": 4}
    model.save_pretrained(tmp_path / "in")
    shardinit.save(shardinit.defer(Causal.from_pretrained, tmp_path / "in"), tmp_path / "out")
    assert AutoConfig.from_pretrained(tmp_path / "out").compression_config == {"ratio": 4}
