"""`torch.load` and `load_file` inside `defer`, and the patches behind them."""

import argparse
import subprocess
import sys
import threading

import pytest
import safetensors.torch
import torch
import transformers
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import load as load_pickle
from torch import nn

import shardinit
from shardinit.integrations.loaders.files import SMALL_FILE_BYTES
from tests.support.bits import model_bytes
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_alone
from tests.zoo.one_process import assert_as_in_one_process

WIDTH = 600
assert 4 * WIDTH**2 > SMALL_FILE_BYTES
FORMATS = {
    "weights.safetensors": (save_file, lambda path: load_file(path, device="cpu")),
    "weights.pt": (torch.save, load_pickle),
    "mapped.bin": (torch.save, lambda path: torch.load(str(path), "cpu", mmap=True)),
    "trusted.pt": (torch.save, lambda path: torch.load(f=path, weights_only=False)),
    "old.pth": (
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
        load_pickle,
    ),
}


def layer_from(read, path, width=WIDTH, **options):
    layer = nn.Linear(width, width)
    layer.load_state_dict(read(path), **options)
    return layer


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_a_file_gives_saved_tensors(name, assign, tmp_path):
    write, read = FORMATS[name]
    saved = nn.Linear(WIDTH, WIDTH)
    write(saved.state_dict(), tmp_path / name)
    model = shardinit.defer(layer_from, read, tmp_path / name, assign=assign)
    assert shardinit.materialize(model).loaded == ("weight", "bias")
    assert model_bytes(model) == model_bytes(saved)


def peak_of_defer(folder):
    shardinit.defer(nn.Linear, 2, 2)
    with peak_growth() as growth:
        for name, (_, read) in FORMATS.items():
            shardinit.defer(layer_from, read, folder / name, 3000)
    return growth.bytes


def test_only_headers_are_read(tmp_path):
    state = {"weight": torch.ones(3000, 3000), "bias": torch.ones(3000)}  # 34 MiB
    for name, (write, _) in FORMATS.items():
        write(state, tmp_path / name)
    assert run_alone(peak_of_defer, tmp_path) < 16 * MiB


def test_a_pickle_keeps_its_nesting_ties_types_and_strides(tmp_path):
    table = nn.Parameter(torch.randn(WIDTH, WIDTH))
    contents = {"step": 7, "parts": [table, {"again": table}], "turned": torch.randn(4, 6).t()}
    torch.save(contents, tmp_path / "run.pt")

    def set_up():
        run, model = torch.load(tmp_path / "run.pt"), nn.Module()
        model.first, model.second = run["parts"][0], run["parts"][1]["again"]
        model.register_buffer("flat", run["turned"].t().view(-1) * run["step"])
        model.register_buffer("corner", torch.tensor(model.first[-1, -1].item()))
        return model

    assert_as_in_one_process(set_up)


def test_load_model_follows_ties(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        model[1].weight = model[0].weight
        return model

    def set_up():
        load_model(model := tied(), tmp_path / "tied.safetensors")
        return model

    save_model(tied(), tmp_path / "tied.safetensors")
    assert_as_in_one_process(set_up)


def test_a_small_file_is_read_at_once_and_may_then_be_rewritten(tmp_path):
    saved = nn.Linear(4, 4)
    torch.save(saved.state_dict(), tmp_path / "small.pt")
    model = shardinit.defer(layer_from, torch.load, tmp_path / "small.pt", 4)
    torch.save(nn.Linear(4, 4).state_dict(), tmp_path / "small.pt")
    shardinit.materialize(model)
    assert model_bytes(model) == model_bytes(saved)


def test_a_pickle_that_needs_code_is_left_to_torch(tmp_path):
    saved = nn.Linear(WIDTH, WIDTH)
    torch.save({"state": saved.state_dict(), "args": argparse.Namespace()}, tmp_path / "run.pt")

    def set_up(**options):
        return layer_from(lambda path: torch.load(path, **options)["state"], tmp_path / "run.pt")

    with pytest.raises(Exception, match="Weights only load failed"):
        shardinit.defer(set_up)
    with pytest.warns(UserWarning, match=r"has read all of .*run\.pt"):
        model = shardinit.defer(set_up, weights_only=False)
    shardinit.materialize(model)
    assert model_bytes(model) == model_bytes(saved)
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert shardinit.materialize(shardinit.defer(set_up)).loaded == ("weight", "bias")


@pytest.mark.parametrize("read", [load_file, load_pickle])
def test_a_missing_file_is_the_loaders_own_error(read, tmp_path):
    with pytest.raises(FileNotFoundError):
        shardinit.defer(layer_from, read, tmp_path / "absent")


def test_other_threads_read_as_ever_and_no_patch_outlives_the_recording(tmp_path):
    def patchable():
        functions = load_file, load_pickle, transformers.PreTrainedModel.from_pretrained
        return [each.__code__ for each in functions]

    save_file({"table": torch.ones(WIDTH, WIDTH)}, tmp_path / "table.safetensors")
    before, seen = patchable(), {}

    def set_up():
        thread = threading.Thread(
            target=lambda: seen.update(load_file(tmp_path / "table.safetensors"))
        )
        thread.start()
        thread.join()
        raise KeyError

    with pytest.raises(KeyError):
        shardinit.defer(set_up)
    assert seen["table"].sum() == WIDTH**2
    assert patchable() == before


def test_someone_elses_patch_of_a_loader_is_left_alone(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        safetensors.torch, "load_file", lambda path: calls.append(path) or load_file(path)
    )
    save_file((saved := nn.Linear(4, 4)).state_dict(), tmp_path / "small.safetensors")
    model = shardinit.defer(
        layer_from, safetensors.torch.load_file, tmp_path / "small.safetensors", 4
    )
    shardinit.materialize(model)
    assert len(calls) == 1
    assert model_bytes(model) == model_bytes(saved)


FIRST_IMPORT = """
import sys, torch, shardinit

def set_up():
    assert not {"safetensors.torch", "transformers"} & sys.modules.keys()
    from safetensors.torch import load_file
    from transformers import LlamaModel

    model = LlamaModel.from_pretrained(sys.argv[1])
    model.extra = torch.nn.Parameter(load_file(sys.argv[1] + "/extra")["table"])
    return model

model = shardinit.defer(set_up)
assert set(shardinit.materialize(model).loaded) == set(model.state_dict())
assert not type(model).from_pretrained(sys.argv[1]).norm.weight.is_meta
"""


def test_a_library_may_be_imported_inside_defer(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    transformers.LlamaModel(config).save_pretrained(tmp_path)
    save_file({"table": torch.ones(WIDTH, WIDTH)}, tmp_path / "extra")
    subprocess.run([sys.executable, "-c", FIRST_IMPORT, tmp_path], check=True)
