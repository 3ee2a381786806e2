"""Packed checkpoints through every way in, against `from_pretrained` of what they stand for."""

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


def from_config(folder, **options):
    return Causal.from_config(AutoConfig.from_pretrained(folder), **options)


def filled(model, **options):
    shardinit.materialize(model, **options)
    return model


def assert_every_way_in(folder, plain, expected):
    """`plain` has the config of the same model, with no word of quantisation."""
    ways = {
        "from_pretrained": lambda: filled(shardinit.defer(Causal.from_pretrained, folder)),
        "checkpoint=": lambda: filled(shardinit.defer(from_config, plain), checkpoint=folder),
        "load": lambda: shardinit.load(from_config(folder), folder),
    }
    for name, way in ways.items():
        model = way()
        assert model_bytes(model) == expected, name
    shardinit.save(model, saved := folder.with_name("saved"))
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
    "int4": (mixtral, packed.integers, INT4),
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
    load = transformers.MixtralForCausalLM.from_pretrained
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


def test_a_config_entry_of_the_models_own_is_kept(tmp_path):
    model = llama()
    model.config.compression_config = {"ratio": 4}
    model.save_pretrained(tmp_path / "in")
    shardinit.save(shardinit.defer(Causal.from_pretrained, tmp_path / "in"), tmp_path / "out")
    assert AutoConfig.from_pretrained(tmp_path / "out").compression_config == {"ratio": 4}
