import subprocess
import sys
from importlib import resources

import shardinit

ON_DEMAND = (
    "click fbgemm_gpu huggingface_hub rich safetensors torchrec tqdm transformers triton typer"
)


def test_importing_loads_no_optional_or_command_line_library():
    program = (
        "import sys, torch\n"
        "before = set(sys.modules)\n"
        "import shardinit\n"
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "shardinit.kernels" in loaded
    assert not set(loaded) & set(ON_DEMAND.split())


def test_the_package_says_that_it_has_types():
    assert resources.files(shardinit).joinpath("py.typed").is_file()


def test_every_error_of_ours_is_an_error():
    names = [name for name in shardinit.__all__ if name.endswith("Error")]
    assert len(names) == 6
    assert all(issubclass(getattr(shardinit, name), shardinit.Error) for name in names)
