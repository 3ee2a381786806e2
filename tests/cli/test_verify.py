import json
import os
import subprocess
import sys

import pytest
import torch

import shardinit
from shardinit.cli.demo_model import Transformer
from tests.cli.commands import run_commands

MODELS = "tests.cli.models"


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    hsdp = tmp_path_factory.mktemp("verify") / "hsdp.yaml"
    hsdp.write_text("sharding_size: 2\n")
    two = ("--world-sizes", "1,2")
    return run_commands(
        hsdp=("verify", "--world-sizes", "1, 4", "--config", hsdp, "--seed", 5, "--dtype", "bf16"),
        differs=("verify", f"{MODELS}:by_world_size", *two),
        numpy=("verify", f"{MODELS}:by_numpy", *two),
        nan=("verify", f"{MODELS}:with_nan", *two, "--json"),
        unwritten=("verify", f"{MODELS}:unwritten", "--world-sizes", 2),
        huge=("verify", f"{MODELS}:petabyte", "--world-sizes", 2),
        killed=("verify", f"{MODELS}:killed_on_rank_1", "--world-sizes", 2),
    )


def fingerprint(build, seed):
    model = shardinit.defer(build)
    shardinit.materialize(model, seed=seed)
    return shardinit.fingerprint(model)


def test_the_built_in_model_agrees_at_three_world_sizes_without_transformers(tmp_path):
    (tmp_path / "transformers.py").write_text("raise ImportError('not installed')")
    printed = subprocess.check_output(
        [sys.executable, "-m", "shardinit", "verify", "--json"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
    )
    runs = json.loads(printed)["runs"]
    assert [run["world_size"] for run in runs] == [1, 2, 3]
    assert {run["fingerprint"] for run in runs} == {fingerprint(Transformer, 0)}
    assert all(run["seconds"] > 0 and run["peak_bytes"] > 2**24 for run in runs)


def test_the_built_in_model_is_a_causal_transformer():
    logits = Transformer().eval()(torch.tensor([[1, 2, 3], [1, 2, 4]]))
    torch.testing.assert_close(logits[0, :2], logits[1, :2])
    assert not torch.allclose(logits[0, 2], logits[1, 2])


def test_config_seed_and_dtype_apply(outcomes):
    assert outcomes["hsdp"].code == 0
    assert outcomes["hsdp"].out.count(fingerprint(lambda: Transformer().bfloat16(), 5)) == 2


def test_a_finding_of_the_audit_fails(outcomes):
    result = outcomes["nan"].json
    assert (outcomes["nan"].code, result["ok"], result["agree"]) == (1, False, True)
    assert [(f["name"], f["kind"]) for f in result["runs"][1]["findings"]] == [("bias", "nan")]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("differs", "FAILED: the world sizes give different bits"),
        ("numpy", "ranks disagree on"),
        ("unwritten", "bias"),
        ("huge", "takes 1024.0 TiB at world size 2"),
        ("killed", "Rank 1 of 2 died with code -9"),
    ],
)
def test_failures_exit_with_1_and_say_why(outcomes, name, message):
    assert outcomes[name].code == 1
    assert message in outcomes[name].out + outcomes[name].err
