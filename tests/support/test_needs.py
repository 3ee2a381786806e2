"""A missing library is a named skip, or a failure in CI, and only in the run that selects it."""

import os
import subprocess
import sys

import pytest

from tests.docs.blocks import ROOT
from tests.support.needs import needs

FILE = """
import pytest
from tests.support.needs import needs

pytestmark = pytest.mark.integration
absent = needs("absent_library")
"""


def outcome_of(*args):
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as caught:
        needs(*args)
    return caught.type, str(caught.value)


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
@pytest.mark.parametrize("args", [("absent_library.part",), ("pytest", "999")])
def test_a_missing_or_old_library_is_named(monkeypatch, ci, outcome, args):
    monkeypatch.setenv("CI", ci)
    kind, message = outcome_of(*args)
    assert kind is outcome.Exception
    assert message.startswith(f"needs {args[0]}")


def test_an_installed_library_is_returned():
    assert needs("pytest", "1") is pytest


def test_a_broken_library_is_an_error(monkeypatch, tmp_path):
    (tmp_path / "broken_library.py").write_text("import absent_library")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="absent_library"):
        needs("broken_library")


@pytest.mark.parametrize(
    ("ci", "selected", "summary"),
    [
        ("", "integration", "1 skipped"),
        ("true", "integration", "1 failed"),
        ("true", "not integration", "1 deselected"),
    ],
)
def test_a_whole_file_is_reported_by_the_run_that_selects_it(tmp_path, ci, selected, summary):
    (tmp_path / "test_file.py").write_text(FILE)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = integration")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-qra", "-m", selected, tmp_path],
        cwd=ROOT,
        env=os.environ | {"CI": ci},
        capture_output=True,
        text=True,
    )
    assert run.stdout.splitlines()[-1].startswith(f"{summary} in ")
    assert ("test_file.py needs absent_library" in run.stdout) == (selected == "integration")
