"""The code on the pages about saving runs, and does what they say."""

import re

import pytest
import torch
from safetensors.torch import load_file

from tests.docs.blocks import run_page, run_script, scripts_and_files


def losses(printed):
    return {int(n): float(loss) for n, loss in re.findall(r"step (\d+): loss (\S+)", printed)}


def test_a_job_stopped_on_two_ranks_and_resumed_on_three_is_one_that_never_stopped(tmp_path):
    (script,), _ = scripts_and_files("docs/guides/resuming.md")
    stopped, unbroken = tmp_path / "stopped", tmp_path / "unbroken"
    stopped.mkdir()
    unbroken.mkdir()
    first = losses(run_script(script, stopped))
    (stopped / "checkpoints/00000004").mkdir()  # as a kill leaves it
    second = losses(run_script(script, stopped, 3))
    expected = losses(run_script(script.replace("= 6, 3, 12", "= 6, 6, 12"), unbroken, 1))
    assert (list(first), list(second)) == ([1, 2, 3], [4, 5, 6])
    assert first | second == pytest.approx(expected, abs=1e-4)
    ours, theirs = (load_file(root / "trained/model.safetensors") for root in (stopped, unbroken))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_the_saving_pages_code_runs(tmp_path):
    (printed,) = run_page("docs/saving.md", tmp_path)
    assert printed.count("['config.json', 'generation_config.json', 'model.safetensors']") == 2
