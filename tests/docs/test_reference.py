"""The docs show the whole API, quote real errors, and their links lead somewhere."""

import ast
import re
import tomllib

import pytest

import shardinit
from tests.docs.blocks import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/reference/api.md").read_text()
    shown = set(re.findall(r"^::: shardinit\.(\w+)", page, re.MULTILINE))
    assert set(shardinit.__all__) - set(shardinit.init.__all__) <= shown


def test_the_errors_page_quotes_the_source():
    strings = [
        node.value
        for path in (ROOT / "src/shardinit").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    quoted = re.findall(r"### `(.*?)`", (ROOT / "docs/reference/errors.md").read_text())
    assert len(quoted) > 10
    assert [words for words in quoted if not any(words in text for text in strings)] == []


def test_the_install_page_gives_each_extra_its_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    rows = re.findall(r"^\| `(\w+)` \| (\S+) (\S+) ", (ROOT / "docs/install.md").read_text(), re.M)
    shown = {extra: f"{library}>={bound}" for extra, library, bound in rows}
    assert shown == {extra: requirements[0] for extra, requirements in extras.items()}
    assert {each for requirements in extras.values() for each in requirements} == {*shown.values()}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
