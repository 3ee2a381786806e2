"""Four gloo ranks that stay up between tests, since each takes seconds to import Megatron."""

import pytest

from tests.integrations.megatron.models import set_up_rank
from tests.support.needs import Module
from tests.support.ranks import StandingRanks


def pytest_pycollect_makemodule(module_path, parent):
    module = Module.from_parent(parent, path=module_path)
    module.libraries = ["megatron"]
    module.add_marker(pytest.mark.integration)
    return module


@pytest.fixture(scope="package")
def on_ranks():
    ranks = StandingRanks(4, set_up_rank)
    yield ranks
    ranks.stop()
