"""The code in docs/initialisers.md."""

from tests.docs.blocks import ROOT, run_page

PAGE = "docs/initialisers.md"


def test_the_pages_code_runs_and_prints_what_it_says(tmp_path):
    (printed,) = run_page(PAGE, tmp_path)
    assert f"print(init_fn)  # {printed}" in (ROOT / PAGE).read_text()
