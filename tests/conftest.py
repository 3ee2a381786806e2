import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.needs import Module

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tests of threads set their own; spinning ones slow the others down


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)
