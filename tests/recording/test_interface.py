"""A `Recording` may be asked from recorded code, with every mode still on."""

import torch

import shardinit
from shardinit.recipe import evaluate
from shardinit.recording import Recording


def test_views_and_tensors_go_back_and_forth():
    with Recording().active() as recording, torch.autocast("cpu"):
        table = torch.arange(6.0).view(2, 3)
        before = recording.view(table.t())
        recording.assign(table[0], recording.view(table[1] * 2))
        copy = recording.tensor(before)
        assert copy.is_contiguous()
        copy += 1
    assert evaluate(recording.view(table)).tolist() == [[6, 8, 10], [3, 4, 5]]
    assert evaluate(recording.view(copy)).tolist() == [[1, 4], [2, 5], [3, 6]]


def test_a_new_recording_knows_the_tensors_of_an_earlier_one():
    norm = shardinit.defer(torch.nn.LayerNorm, 2)
    with Recording().active() as recording:
        assert recording.compute(norm.weight + 1, "a test").tolist() == [2, 2]
