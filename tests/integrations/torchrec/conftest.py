"""Four gloo ranks that stay up between tests, since each takes seconds to import TorchRec."""

import logging
import os
import warnings

import pytest

from tests.support.needs import ON_TORCHRECS_TORCH, Module
from tests.support.ranks import StandingRanks


def pytest_pycollect_makemodule(module_path, parent):
    module = Module.from_parent(parent, path=module_path)
    module.libraries = ["torchrec"]
    module.add_marker(pytest.mark.integration)
    module.add_marker(ON_TORCHRECS_TORCH)
    return module


def _set_up():
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)


@pytest.fixture(scope="package")
def on_ranks():
    """Two hosts of two ranks."""
    ranks = StandingRanks(4, _set_up)
    yield ranks
    ranks.stop()
