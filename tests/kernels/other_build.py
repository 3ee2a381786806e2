"""A pytest plugin: test the library built under $NATIVE_PREFIX, not the installed one."""

import os
from pathlib import Path

from shardinit import kernels
from shardinit.kernels.library import load_library

_PREFIX = Path(os.environ["NATIVE_PREFIX"]).resolve()

kernels.__path__ = [str(_PREFIX / "shardinit" / "kernels"), *kernels.__path__]
assert Path(load_library()._name).is_relative_to(_PREFIX), f"{_PREFIX} holds no library"
