import pytest

from tools.check_imports import problems


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("from lib.low import name", None),
        ("from lib.high.other import name", None),
        ("from lib.low.inner import name", "inside a package"),
        ("from lib.low import inner", "inside a package"),
        ("import lib.low.inner", "inside a package"),
        ("from torch.utils._pytree import tree_map", "private to torch"),
        ("from torch.nn.init import _no_grad_fill_", "private to torch"),
    ],
)
def test_the_import_check_finds_each_way_in(tmp_path, line, problem):
    files = {"low/__init__": "from lib.low.inner import name", "low/inner": "", "high/this": line}
    for name, text in files.items():
        (path := tmp_path / f"lib/{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    found = list(problems(tmp_path / "lib"))
    assert [problem in text for text in found] == ([True] if problem else [])
