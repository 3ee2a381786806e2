"""What a test needs from outside. If it is missing, the test is skipped, or fails when CI=true.

A test of a library in `requirements/integrations/` has the marker `integration`, and calls `needs`.
For a whole file, in this order:

    pytestmark = pytest.mark.integration
    peft = needs("peft")

What a machine cannot install, such as a GPU or a feature of a newer torch, takes a plain `skipif`.
"""

import importlib
import importlib.util
import inspect
import os

import pytest
import torch
from packaging.version import Version

ON_TORCHRECS_TORCH = pytest.mark.skipif(
    not torch.__version__.startswith("2.13.") and not importlib.util.find_spec("torchrec"),
    reason="the pinned TorchRec needs torch 2.13",
)


def library_cases(libraries):
    """A test's parameters, one for each library. Those that this torch cannot have are skipped."""
    return [pytest.param(x, marks=[ON_TORCHRECS_TORCH] * (x == "torchrec")) for x in libraries]


def missing(reason):
    """End the running test for lack of something that CI must have."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"{reason} (CI must not skip this test)", pytrace=False)
    pytest.skip(reason)


def needs_jit():
    """`torch.jit`, unless this torch no longer has TorchScript."""
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit


def needs(library, min_version=None):
    """Import and return `library`. One that is installed but fails to import is always an error."""
    reason = _why_missing(library, min_version)
    if reason is None:
        return importlib.import_module(library)
    caller = inspect.currentframe().f_back
    if caller.f_code.co_name == "<module>":
        raise _MissingOnImport(reason, caller.f_globals.get("pytestmark", []))
    return missing(reason)


class Module(pytest.Module):
    """A test file. If it lacks a library, it is collected as one test with the file's markers.

    So the run that selects the file reports it, and a run that deselects it is not disturbed.
    """

    libraries = ()  # a folder's conftest.py may list what all its files import

    def collect(self):
        try:
            for library in self.libraries:
                if reason := _why_missing(library):
                    raise _MissingOnImport(reason, [])
            return super().collect()
        except _MissingOnImport as error:
            test = _Missing.from_parent(self, name="whole_file")
            test.reason, marks = error.args
            for mark in marks if isinstance(marks, list) else [marks]:
                test.add_marker(mark)
            return [test]


class _MissingOnImport(Exception):
    pass


class _Missing(pytest.Item):
    def runtest(self):
        missing(f"{self.path.name} {self.reason}")

    def reportinfo(self):
        return self.path, 0, self.name


def _why_missing(library, min_version=None):
    if importlib.util.find_spec(library.partition(".")[0]) is None:
        return f"needs {library}, which is not installed"
    if min_version and Version(importlib.import_module(library).__version__) < Version(min_version):
        return f"needs {library} {min_version} or newer"
    return None
