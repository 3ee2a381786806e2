import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.needs import Module

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tests of threads set their own; spinning ones slow the others down
# On import, which peft causes too, bitsandbytes would fetch a CPU kernel from the hub. This path
# has none, so it uses its own. Ranks and scripts inherit the variable.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk all the libraries that were imported


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        count = marker.args[0] if marker.args else 1
        if torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPU{'s' * (count > 1)}")
