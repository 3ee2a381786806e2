"""The training script of `examples/` learns, and as one process does."""

import re

import pytest

from tests.docs.blocks import ROOT, run_page, run_script


def run_example(folder, world_size, model_type, config):
    argv = [str(ROOT / "examples/train.py"), model_type, str(config), "--steps", "4"]
    script = f"import runpy, sys\nsys.argv = {argv}\nrunpy.run_path(sys.argv[0], None, '__main__')"
    printed = run_script(script, folder, world_size)
    return printed.splitlines()[0], [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


@pytest.mark.parametrize(("model_type", "name"), [("llama", "dense"), ("mixtral", "moe")])
def test_the_example_trains_on_two_ranks_as_on_one(tmp_path, model_type, name):
    (tmp_path / "empty.yaml").touch()
    weights, losses = run_example(tmp_path, 2, model_type, ROOT / f"examples/{name}.yaml")
    expected_weights, expected = run_example(tmp_path, 1, model_type, tmp_path / "empty.yaml")
    assert weights == expected_weights
    assert losses == pytest.approx(expected, abs=0.01)
    assert losses[3] < losses[0] - 0.1


def test_the_sharding_pages_code_runs(tmp_path):
    assert run_page("docs/sharding.md", tmp_path) == [""]  # the page asserts its own claim
