"""The steps of a run in one process: what they hold, and what happens to them."""

import base64
import collections
import json
import math
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shardinit
from shardinit import CheckpointError, Checkpoints
from tests.support.bits import model_bytes
from tests.support.models import llama
from tests.support.ranks import run_alone
from tests.training.runs import Box, Noisy, assert_resumes_exactly, batch, job


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


def test_plain_data_comes_back_with_its_types(tmp_path):
    value = {
        1: (None, True, 2**100, -0.0, math.inf, 1j, "é", b"\0"),
        "1": [collections.Counter([3]), collections.OrderedDict(a={4}), collections.deque([1], 3)],
        (2,): [np.float32(0.1), np.arange(3), torch.Size([2]), torch.int8, torch.device("cpu")],
        "tensors": {
            1: torch.tensor([]),
            "1": torch.arange(6).view(2, 3).t(),
            2: torch.tensor(True),
        },
    }
    model, box = nn.Linear(1, 1), Box()
    with Checkpoints(tmp_path, model, {"box": Box(value)}) as run:
        run.save(0)
    with Checkpoints(tmp_path, model, {"box": box}) as run:
        run.resume()
    assert repr(box.value) == repr(value)


@pytest.mark.parametrize("value", [print, np.array([print]), torch.ones(1, dtype=torch.cdouble)])
def test_state_that_could_not_be_resumed_is_refused_by_the_first_save(tmp_path, value):
    with Checkpoints(tmp_path, nn.Linear(1, 1), {"box": Box([value])}) as run:
        with pytest.raises(CheckpointError, match="box/state_dict/value/0 is a"):
            run.save(1)
        assert run.latest is None


def test_a_step_can_be_read_as_its_page_says(tmp_path):
    _, state = job(tmp_path, 1, more={"box": Box(b"abc")})
    step = tmp_path / "step-00000001"
    assert json.loads((step / "training/format.json").read_text()) == {"shardinit_step_format": 1}
    tensors = load_file(step / "training/state.safetensors")
    document = json.loads(tensors["json"].numpy().tobytes())
    stem, key = document["weights"]["copies"]["head.weight"]
    weight = load_file(step / f"{stem}.safetensors")[key]
    assert weight.numpy().tobytes() == state["model"]["head.weight"]
    entry = dict(document["entries"]["optimizer"]["parameters/body.0.bias"]["value"])
    moment = tensors[dict(entry["state"]["value"])["exp_avg"]["value"]]
    assert moment.numpy().tobytes() == state["moments"]["body.0.bias"]["exp_avg"][2]
    ((_, data),) = document["entries"]["box"]["state_dict"]["value"]
    assert (data["type"], base64.b64decode(data["value"])) == ("bytes", b"abc")


def test_a_transformers_step_opens_in_from_pretrained_unless_it_would_mislead(tmp_path):
    def loss(model):
        return model(tokens := batch()[None], labels=tokens).loss

    def with_a_scorer():
        (model := llama()).scorer = nn.Linear(2, 2)
        return model

    state = assert_resumes_exactly(tmp_path, 1, 2, build=llama, loss=loss)
    opened = type(llama()).from_pretrained(tmp_path / "stopped/step-00000002")
    assert model_bytes(opened) == state["model"]
    assert_resumes_exactly(tmp_path / "other", 1, 2, build=with_a_scorer, loss=loss)
    assert names_in(tmp_path / "other/stopped/step-00000002") == ["model.safetensors", "training"]


@pytest.mark.parametrize("blocking", [False, True])
def test_a_step_has_the_values_at_its_call_and_fills_a_live_model(tmp_path, blocking):
    model, box, saved = Noisy(), Box([torch.zeros(2)]), {}
    with Checkpoints(tmp_path, model, {"box": box}) as run:
        for step in (1, 2):
            saved[step] = model_bytes(model), box.value[0].tolist()
            run.save(step, blocking=blocking)
            assert not blocking or run.latest.name == f"step-0000000{step}"
            for tensor in (*model.parameters(), box.value[0]):
                tensor.detach().add_(1)
        for step in (2, 1):
            assert run.resume(step) == step
            assert (model_bytes(model), box.value[0].tolist()) == saved[step]


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("how", ["checkpoint", "rules", "meta"])
def test_the_step_wins_over_the_options_for_the_first_weights(tmp_path, how):
    shardinit.save(Counting(2, 2), tmp_path / "first")
    given = {"checkpoint": tmp_path / "first", "rules": {"bias": "nn.init.zeros_"}}
    options = {how: given[how]} if how in given else {}
    models = []
    for start in (0, 1):
        model = Counting(2, 2, device="meta") if how == "meta" else shardinit.defer(Counting, 2, 2)
        with Checkpoints(tmp_path / "run", model, {}) as run:
            assert run.resume(seed=0, **options) == start
            if not start:
                model.count = 7
                model.bias.detach().add_(1)
                run.save(1)
        models.append((model_bytes(model), model.count))
    assert models[0] == models[1]


def test_keep_deletes_only_our_older_steps(tmp_path):
    for name in ("notes", "step-00000000", ".unfinished-step-1"):
        (tmp_path / name).mkdir()
    job(tmp_path, 1)
    (tmp_path / "step-00000000/mine.txt").touch()
    job(tmp_path, 4, keep=2)
    assert names_in(tmp_path) == ["notes", "step-00000000", "step-00000003", "step-00000004"]


def test_a_damaged_step_names_the_one_before_and_is_set_aside(tmp_path):
    _, expected = job(original := tmp_path / "original", 2)
    files = [path for path in (original / "step-00000002").rglob("*") if path.is_file()]
    assert len(files) == 4
    for number, file in enumerate(files):
        folder = shutil.copytree(original, tmp_path / str(number))
        data = bytearray(file.read_bytes())
        data[-2] ^= 4
        (folder / file.relative_to(original)).write_bytes(data)
        with pytest.raises(CheckpointError, match=r"resume\(step=1\)"):
            job(folder, 2)
    assert job(folder, 2, resume={"step": 1}) == (1, expected)
    assert names_in(folder / "set-aside-1") == ["step-00000002"]
    shutil.copy(folder / "step-00000001/model.safetensors", folder / "step-00000002")
    with pytest.raises(CheckpointError, match="from another step"):
        job(folder, 2)
    assert job(folder, 2, resume={"verify": False})[1]["moments"] == expected["moments"]


def test_a_finished_step_is_never_overwritten(tmp_path):
    model = nn.Linear(2, 2)
    with Checkpoints(tmp_path, model, {"box": (box := Box(1))}) as run:
        run.save(5)
        torch.rand(1)
        run.save(5)
        with pytest.raises(CheckpointError, match="has step 5"):
            run.save(4)
        box.value = 2
        run.save(5)
        with pytest.raises(CheckpointError, match="other values"):
            run.wait()
        assert (run.resume(), box.value) == (5, 1)
    model.bias.detach().add_(1)
    with pytest.raises(CheckpointError, match="other values"), run:
        run.save(5)
    assert names_in(tmp_path) == ["step-00000005"]


def test_another_model_is_refused_and_can_start_from_the_step(tmp_path):
    with Checkpoints(tmp_path / "a", model := nn.Linear(2, 2), {}) as run:
        run.save(1)
    other = shardinit.defer(nn.Linear, 2, 2, bias=False)
    with pytest.raises(CheckpointError, match="model lacks bias"):
        Checkpoints(tmp_path / "a", other, {}).resume()
    with pytest.raises(CheckpointError, match="nothing of that name"):
        Checkpoints(tmp_path / "a", model, {"box": Box()}).resume()
    with Checkpoints(tmp_path / "b", other, {}) as new:
        assert new.resume(checkpoint=run.latest, key_map={"bias": None}) == 0
    assert torch.equal(other.weight, model.weight)


def _second_job(folder):
    with pytest.raises(CheckpointError, match="Another job"):
        job(folder, 1)


def test_a_second_job_is_kept_out_of_the_folder(tmp_path):
    with Checkpoints(tmp_path, nn.Linear(1, 1), {}) as run:
        run.resume()
        run_alone(_second_job, tmp_path)
    assert names_in(tmp_path) == []


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda f, m: Checkpoints(f, m, {"data": [1]}), TypeError, "no state_dict"),
        (lambda f, m: Checkpoints(f, m, Box()), TypeError, "must map names"),
        (lambda f, m: Checkpoints(f, m, {"a/b": Box()}), ValueError, "no slash"),
        (lambda f, m: Checkpoints(f, m, {}, keep=0), ValueError, "1 or more"),
        (lambda f, m: Checkpoints("s3://a/b", m, {}), ValueError, "mounted"),
        (lambda f, m: Checkpoints(f, m, {}).save(1.0), TypeError, "whole number"),
        (lambda f, m: Checkpoints(f, m, {}).save(1), shardinit.UninitializedError, "no values"),
        (lambda f, m: Checkpoints(f, m, {}).resume(3), CheckpointError, "no step 3"),
        (lambda f, m: Checkpoints(f, m, {}).resume(sed=0), TypeError, "sed"),
        (lambda f, m: Checkpoints(f, m, {}).resume(skip="a"), ValueError, "not in state"),
    ],
)
def test_bad_input_is_refused(tmp_path, call, kind, message):
    model = shardinit.defer(nn.Linear, 1, 1)
    with pytest.raises(kind, match=message):
        call(tmp_path, model)
    assert shardinit.is_deferred(model)
    assert names_in(tmp_path) == []


def test_going_back_in_one_job_undoes_a_thaw(tmp_path):
    model = nn.Linear(2, 2).requires_grad_(False)
    with Checkpoints(tmp_path, model, {}) as run:
        run.save(1)
        model.requires_grad_(True)
        run.resume(1)
    assert not model.weight.requires_grad


def test_a_step_has_the_config_of_its_own_time(tmp_path):
    with Checkpoints(tmp_path, model := llama(), {}) as run:
        run.save(1)
        model.config.eos_token_id = 7
        run.save(2)
    assert json.loads((run.latest / "config.json").read_text())["eos_token_id"] == 7


def test_a_script_that_ends_during_a_write_finishes_it(tmp_path):
    script = (
        "import torch, shardinit\n"
        "shardinit.Checkpoints('.', torch.nn.Linear(2000, 2000), {}).save(1)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert names_in(tmp_path) == ["step-00000001"]
