import json
import shutil
import struct

import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardinit
from tests.cli.commands import invoke
from tests.cli.models import Net
from tests.integrations.test_transformers import SMALL, llama, llava, mixtral, register_odd_layout
from tests.support.bits import bytes_of, model_bytes
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_alone

NET = "tests.cli.models:Net"


def materialized(build, seed):
    model = shardinit.defer(build)
    shardinit.materialize(model, seed=seed)
    return model


def tied_llama():
    config = transformers.LlamaConfig(**SMALL, tie_word_embeddings=True)
    config.quantization_config = {"quant_method": "fp8"}  # of the publisher's weights
    return transformers.LlamaForCausalLM(config)


def t5():
    sizes = {"d_model": 16, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=9, **sizes))


def check_against_from_pretrained(build, folder, dtype=torch.float32, options=()):
    example = build()
    model_class, config = type(example), example.config
    config.architectures = [model_class.__name__]
    config.to_json_file(folder / "my-config.json")
    outcome = invoke("export", folder / "my-config.json", folder / "out", "--seed", 7, *options)
    assert outcome.code == 0, outcome.err
    opened, info = model_class.from_pretrained(folder / "out", output_loading_info=True)
    assert not any(info.values())
    expected = materialized(lambda: model_class._from_config(config, dtype=dtype), 7)
    assert opened.dtype == dtype
    assert model_bytes(opened) == model_bytes(expected)
    again = shardinit.defer(lambda: model_class._from_config(config, dtype=dtype))
    shardinit.materialize(again, checkpoint=folder / "out")
    assert model_bytes(again) == model_bytes(expected)


@pytest.mark.parametrize("build", [tied_llama, mixtral, llava, t5])
def test_from_pretrained_gets_the_bytes_of_materialize(tmp_path, build):
    check_against_from_pretrained(build, tmp_path)


def test_dtype(tmp_path):
    check_against_from_pretrained(llama, tmp_path, torch.bfloat16, ("--dtype", "bfloat16"))


def check_odd_layout(folder):
    register_odd_layout()
    check_against_from_pretrained(llama, folder)


def test_a_model_whose_own_names_from_pretrained_would_convert(tmp_path):
    run_alone(check_odd_layout, tmp_path)


def test_a_plain_model_has_each_persistent_tensor_once(tmp_path):
    outcome = invoke("export", NET, tmp_path, "--seed", 3, "--json")
    saved = load_file(tmp_path / "model-00001-of-00001.safetensors")
    expected = materialized(Net, 3).state_dict()
    del expected["head.weight"]
    assert {k: bytes_of(v) for k, v in saved.items()} == {
        k: bytes_of(v) for k, v in expected.items()
    }
    assert outcome.json["total_bytes"] == sum(tensor.nbytes for tensor in saved.values())
    assert sorted(outcome.json["files"]) == sorted(path.name for path in tmp_path.iterdir())
    assert "100% of" in outcome.err


def test_the_files_are_those_that_format_1_specifies(tmp_path):
    """Exports outlive releases: this test changes only together with the format's number."""
    assert invoke("export", "tests.cli.models:counting", tmp_path, "--seed", 3).code == 0
    origin = {"shardinit_format": "1", "shardinit_stream": "1", "shardinit_seed": "3"}
    name = "model-00001-of-00001.safetensors"
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    origin["shardinit_save_id"] = index["metadata"]["shardinit_save_id"]
    assert index == {
        "metadata": {"total_size": 16, **origin},
        "weight_map": {"weight": name, "bias": name},
    }
    content = (tmp_path / name).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    assert list(json.loads(header["__metadata__"].pop("shardinit_sums_v1"))) == ["weight", "bias"]
    assert header == {
        "__metadata__": {"format": "pt", **origin},
        "weight": {"dtype": "F32", "shape": [1, 3], "data_offsets": [0, 12]},
        "bias": {"dtype": "F32", "shape": [1], "data_offsets": [12, 16]},
    }
    assert struct.unpack("<4f", content[end:]) == (0, 1, 2, 3)


def test_only_force_overwrites(tmp_path):
    file = tmp_path / "model-00001-of-00001.safetensors"
    invoke("export", NET, tmp_path)
    first = file.read_bytes()
    refused = invoke("export", NET, tmp_path, "--seed", 1)
    assert (refused.code, "--force" in refused.err, file.read_bytes()) == (1, True, first)
    assert invoke("export", NET, tmp_path, "--seed", 1, "--force").code == 0
    assert file.read_bytes() != first


def test_a_model_that_cannot_be_materialised_writes_nothing(tmp_path):
    outcome = invoke("export", "tests.cli.models:unwritten", tmp_path / "out")
    assert (outcome.code, "bias" in outcome.err, list(tmp_path.iterdir())) == (1, True, [])


def export_measured(folder):
    with peak_growth() as growth:
        assert invoke("export", "tests.cli.models:large", folder, "--max-file-mb", 100).code == 0
    return growth.bytes


def test_memory_is_bounded_even_by_one_large_tensor(tmp_path):
    assert run_alone(export_measured, tmp_path / "out") <= 256 * MiB
    homes = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert homes["0.weight"] != homes["1.weight"]
    window, key = shardinit.Window((2**17, 1024), (2**17 - 2, 0)), shardinit.Key(0, "0.weight")
    last_rows = shardinit.init.normal_(torch.empty(2, 1024), key=key, window=window)
    assert torch.equal(load_file(tmp_path / "out" / homes["0.weight"])["0.weight"][-2:], last_rows)
    shutil.rmtree(tmp_path / "out")


def test_a_weights_file_is_refused_as_a_config_without_being_read(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(2**36)  # a hole, which takes no room
    outcome = invoke("export", tmp_path / "model.safetensors", tmp_path / "out")
    assert outcome.code == 1
    assert "Pass the model's folder" in " ".join(outcome.err.split())


def test_random_weights_are_called_so(tmp_path):
    assert "fresh random weights, from seed 0" in invoke("export", NET, tmp_path / "a").out
    constant = invoke("export", "tests.cli.models:counting", tmp_path / "b", "--json")
    assert constant.json["random_tensors"] == 0


def test_the_scratch_limit_is_an_option(tmp_path):
    export = ("export", "tests.cli.models:orthogonal", tmp_path, "--max-scratch-bytes")
    refused = invoke(*export, 100)
    assert (refused.code, "max_scratch_bytes" in refused.err) == (1, True)
    assert invoke(*export, 10_000).code == 0
