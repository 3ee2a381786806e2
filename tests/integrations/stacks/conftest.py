import pytest
import torch

from tests.integrations.stacks.jobs import tiny_llama


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a pretrained model."""
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    tiny_llama().save_pretrained(folder)
    return str(folder)
