"""The guide and the example of evicted rows, on two ranks."""

import re

from tests.docs.blocks import ROOT, run_page, run_script


def test_the_guides_model_trains(tmp_path):
    (printed,) = run_page("docs/guides/torchrec.md", tmp_path)
    first, second, third = map(float, re.findall(r"loss (\d+\.\d+)\n", printed)[:3])
    assert first > second > third


def test_evicted_rows_get_their_first_values_again(tmp_path):
    printed = run_script((ROOT / "examples/zch_eviction.py").read_text(), tmp_path)
    counts = re.findall(r"rank (\d): (\d+) of (\d+) evicted", printed)
    assert [rank for rank, _, _ in counts] == list("0011")
    assert all(fresh == evicted for _, fresh, evicted in counts)
