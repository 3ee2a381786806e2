"""`convert` and `diff`, checked with the libraries' own loaders and plain torch."""

import os
import shutil

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

import shardinit
from tests.cli.commands import invoke
from tests.cli.models import Net
from tests.integrations.test_transformers import llama, mixtral
from tests.saving.test_kills import adapter, diffuser, identity, open_adapter, open_diffuser
from tests.sources.test_verifying import flip_a_bit
from tests.support.bits import same_bits
from tests.support.memory import MiB, peak_growth
from tests.support.needs import needs
from tests.support.ranks import run_alone


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_trainers_state_dict_becomes_the_published_layout(tmp_path):
    model, run, out = mixtral().bfloat16(), tmp_path / "run", tmp_path / "out"
    model.save_pretrained(tmp_path / "expected")
    state = model.state_dict() | {"model.norm.weight": torch.rand(model.config.hidden_size)}
    dcp.save({"app": {"net": state}, "optimizer": {"step": torch.ones(1)}}, checkpoint_id=run)
    transformers.MixtralConfig().save_pretrained(run)
    assert "names no model class" in invoke("convert", run, out).err
    shutil.copy(tmp_path / "expected/config.json", run)
    (run / "tokenizer.json").write_text("{}")

    assert "--prefix" in invoke("convert", run, out).err
    outcome = invoke("convert", run, out, "--prefix", "app.net", "--json")
    assert (outcome.code, outcome.json["left_out"]) == (0, [])
    assert "100% of" in outcome.err
    assert sorted(outcome.json["files"]) == sorted(os.listdir(out))
    assert (out / "tokenizer.json").exists()
    assert same_bits(
        load_file(out / "model.safetensors")["model.norm.weight"], state["model.norm.weight"]
    )
    found = invoke("diff", out, tmp_path / "expected", "--json").json
    assert [each["key"] for each in found["different"]] == ["model.norm.weight"]
    assert found["only_in_a"] == found["only_in_b"] == []
    model.load_state_dict(state)
    opened = AutoModelForCausalLM.from_pretrained(out)
    assert shardinit.fingerprint(opened) == shardinit.fingerprint(model)


def test_a_pickled_model_in_its_own_dtype_and_in_another(tmp_path):
    model = llama()
    model.save_pretrained(old := tmp_path / "old")
    (old / "model.safetensors").unlink()
    torch.save(model.state_dict(), old / "pytorch_model.bin")
    for dtype, options in (torch.float32, ()), (torch.bfloat16, ("--dtype", "bf16", "--force")):
        assert invoke("convert", old, tmp_path / "out", *options).code == 0
        opened = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        assert same_bits(opened.lm_head.weight, model.lm_head.weight.to(dtype))


@pytest.mark.integration
@pytest.mark.parametrize(("build", "open_"), [(adapter, open_adapter), (diffuser, open_diffuser)])
def test_peft_and_diffusers_open_their_converted_pickles(tmp_path, build, open_):
    needs("peft" if build is adapter else "diffusers")
    (model := build(2)).save_pretrained(tmp_path / "old", safe_serialization=False)
    assert invoke("convert", tmp_path / "old", tmp_path / "out").code == 0
    assert identity(open_(tmp_path / "out")) == identity(model)


class Noted(nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_a_plain_state_dict_keeps_its_extra_state_and_loses_its_wrappers(tmp_path):
    model, file = Noted(2, 2), tmp_path / "last.pt"
    model.note = {"scale": 8}
    torch.save({f"_orig_mod.{key}": value for key, value in model.state_dict().items()}, file)
    assert invoke("convert", file, tmp_path / "out").code == 0
    assert same_bits(load_file(tmp_path / "out/model.safetensors")["bias"], model.bias)
    assert shardinit.load(Noted(2, 2), tmp_path / "out").note == {"scale": 8}
    assert "All 3 tensors are the same" in invoke("diff", file, tmp_path / "out").out
    assert "Its keys start with _orig_mod" in invoke("diff", file, file, "--prefix-a", "net").err


def test_a_model_that_a_function_builds(tmp_path):
    torch.save((model := Net()).state_dict(), file := tmp_path / "last.pt")
    assert invoke("convert", file, tmp_path / "out", "--model", "tests.cli.models:Net").code == 0
    assert "head.weight" not in load_file(tmp_path / "out/model.safetensors")  # it is tied
    assert shardinit.fingerprint(shardinit.load(Net(), tmp_path / "out")) == shardinit.fingerprint(
        model
    )


def test_a_damaged_checkpoint_is_converted_only_on_request(tmp_path):
    shardinit.save(nn.Linear(8, 8), bad := tmp_path / "bad")
    flip_a_bit(bad / "model.safetensors")
    refused = invoke("convert", bad, tmp_path / "out", "--json")
    assert (refused.code, "--no-verify" in refused.json["error"]) == (1, True)
    assert not (tmp_path / "out").exists()
    assert invoke("convert", bad, tmp_path / "out", "--no-verify").code == 0
    shardinit.load(nn.Linear(8, 8), tmp_path / "out")
    assert invoke("diff", bad, tmp_path / "out").code == 0


def test_diff_tells_each_kind_of_difference(tmp_path, monkeypatch):
    monkeypatch.setattr("shardinit.checks.differences._CHUNK_NUMEL", 4)
    x, y, nan = torch.rand(3, 5), torch.rand(3, 5), torch.tensor([torch.nan, 1])
    y[0] = x[0]
    a = {
        "same": nan,
        "values": x,
        "dtype": torch.ones(2),
        "shape": torch.ones(2),
        "a": torch.ones(()),
    }
    b = {"same": nan, "values": y, "dtype": torch.ones(2).half(), "shape": torch.ones(3)}
    a["nan"], b["nan"] = torch.tensor([0.0, 1, 2]), torch.tensor([-0.0, torch.nan, 4])
    a["empty"] = b["empty"] = torch.ones(0, 2)
    save_file(a, tmp_path / "a.safetensors")
    torch.save({"net": b}, tmp_path / "b.pt")
    arguments = "diff", tmp_path / "a.safetensors", tmp_path / "b.pt", "--prefix-b", "net"
    outcome = invoke(*arguments, "--json")
    found = {each.pop("key"): list(each.values()) for each in outcome.json["different"]}
    assert (outcome.code, outcome.json["same"], outcome.json["only_in_a"]) == (1, 2, ["a"])
    figures = pytest.approx(
        [10, 0, float((x - y).abs().max()), float((x - y).norm()) / 15**0.5], rel=1e-5
    )
    assert found.pop("values")[2:] == figures
    assert found.pop("nan")[2:5] == [3, 1, 2]
    assert found == {
        "dtype": [[[2], [2]], ["float32", "float16"], 0, 0, 0, 0],
        "shape": [[[2], [3]], ["float32", "float32"], None, None, None, None],
    }
    assert "2 the same, 4 different, 1 only in A, 0 only in B" in invoke(*arguments).out


def growth_of_both_commands(folder):
    with peak_growth() as growth:
        assert invoke("convert", folder / "large", folder / "out", "--dtype", "bf16").code == 0
        assert invoke("diff", folder / "large", folder / "out").code == 1
    return growth.bytes


@pytest.mark.sweep
def test_memory_is_bounded(tmp_path):
    shardinit.save(shardinit.defer(nn.Linear, 2**13, 2**14), tmp_path / "large", seed=0)
    assert run_alone(growth_of_both_commands, tmp_path) < 256 * MiB


def test_a_url_is_converted_and_compared(tmp_path):
    (model := llama()).generation_config.eos_token_id = [2, 11]
    shardinit.save(model, tmp_path / "local")
    fsspec.filesystem("memory").put(
        str(tmp_path / "local"), url := f"memory://{tmp_path.name}", recursive=True
    )
    assert invoke("convert", url, tmp_path / "out").code == 0
    assert invoke("diff", url, tmp_path / "out").code == 0
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert shardinit.fingerprint(opened) == shardinit.fingerprint(model)
    assert opened.generation_config.eos_token_id == [2, 11]


def test_a_model_is_not_put_beside_an_adapter_that_its_loader_would_apply(tmp_path):
    shardinit.save(llama(), tmp_path / "model")
    (out := tmp_path / "out").mkdir()
    (out / "adapter_config.json").write_text("{}")
    assert "holds adapter_config.json" in invoke("convert", tmp_path / "model", out, "--force").err
    assert os.listdir(out) == ["adapter_config.json"]
