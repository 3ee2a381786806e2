"""What all the commands share, and `selftest`."""

from importlib import metadata

import pytest
import torch

from tests.cli.commands import run_commands

NET = "tests.cli.models:Net"
FILES = {
    "cut.json": '{"model_type": "lla',
    "headless.json": '{"model_type": "llama"}',
    "typo.json": '{"model_type": "llama", "architectures": ["LlamaForCasualLM"]}',
    "remote.json": '{"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}',
    "typo.yaml": "shardng_size: 2",
    "three.yaml": "sharding_size: 3",
}
MISTAKES = {
    "plan {}/absent.json --world-size 2": "absent.json does not exist",
    "plan {} --world-size 2": "config.json does not exist",
    "plan {}/cut.json --world-size 2": "Unterminated string starting at: line 1 column 16",
    "plan {}/remote.json --world-size 2": "Cannot read the transformers config",
    "plan {}/headless.json --world-size 2": "names no model class",
    "plan {}/typo.json --world-size 2": "Did you mean 'LlamaForCausalLM'?",
    "plan absent.module:build --world-size 2": "No module named 'absent'",
    "plan tests.cli.models:absent --world-size 2": "has no attribute 'absent'",
    "plan tests.cli.models:broken --world-size 2": "KeyError: 'width' (",
    "plan tests.cli.models:no_module --world-size 2": "returned int",
    "plan torch:pi --world-size 2": "is a float. Name a function",
    "export torch.nn:ReLU {}/out": "no parameter or persistent buffer",
    "plan torch.nn:ModuleList --world-size 2": "has no forward",
    f"plan {NET} --world-size 2 --config {{}}/typo.yaml": "sharding_size",
    f"plan {NET} --world-size 2 --config {{}}/three.yaml": "3 does not divide",
    f"plan {NET} --world-size 2 --config {{}}/absent.yaml": "absent.yaml",
    "verify --config {}/typo.yaml": "sharding_size",
    f"export {NET} {{}}/cut.json": "is a file",
    f"export {NET} {{}}/cut.json/inside": "Cannot write",
}
BAD_OPTIONS = {
    f"plan {NET} --world-size 2 --rank 2": "--rank",
    f"plan {NET} --world-size 0": "--world-size",
    f"plan {NET} --world-size 2 --dtype int3": "--dtype",
    "verify --world-sizes 1,x": "--world-sizes",
    "verify --world-sizes 0": "--world-sizes",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    lines = [*MISTAKES, *BAD_OPTIONS, "selftest", "--version"]
    commands = {line: [word.format(folder) for word in line.split()] for line in lines}
    return run_commands(**commands, json=["plan", folder, "--world-size", 2, "--json"])


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_a_short_message(outcomes, line):
    assert (outcomes[line].code, outcomes[line].out) == (1, "")
    assert MISTAKES[line] in outcomes[line].err
    assert len(outcomes[line].err.splitlines()) <= 6


@pytest.mark.parametrize("line", BAD_OPTIONS)
def test_a_bad_option_is_named(outcomes, line):
    assert outcomes[line].code == 2
    assert BAD_OPTIONS[line] in outcomes[line].err


def test_a_mistake_is_json_too(outcomes):
    assert outcomes["json"].json["ok"] is False
    assert "config.json does not exist" in outcomes["json"].json["error"]


def test_selftest_prints_versions_and_backends(outcomes):
    assert outcomes["selftest"].code == 0
    release = torch.__version__.partition("+")[0]
    assert all(word in outcomes["selftest"].out for word in (f"torch {release}", "native"))


def test_version(outcomes):
    assert outcomes["--version"].out == f"shardinit {metadata.version('shardinit')}\n"
