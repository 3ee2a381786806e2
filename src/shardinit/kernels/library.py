"""Load the C++ library. It links to neither Python nor torch, and ctypes releases the GIL."""

import ctypes
import functools
import sys
from pathlib import Path

ABI = 1
PATHS = ("plain", "neon", "avx2", "avx512")
"""The instruction sets, slowest first. The library knows a path by its place here."""


def library_file() -> Path:
    """Return the library's path. An editable install keeps it apart from the sources."""
    folders = sys.modules["shardinit.kernels"].__path__
    files = [Path(folder, "lib", "libshardinit.so") for folder in folders]
    return next(filter(Path.exists, files), files[0])


@functools.cache
def load_library() -> ctypes.CDLL:
    """Load the library. Raise OSError if it is missing, or was built from other sources."""
    advice = (
        "Build it by installing shardinit again where there is g++ or clang++, with pip's options "
        "--force-reinstall --no-deps --no-cache-dir."
    )
    if not library_file().exists():
        raise OSError(f"shardinit was installed without its native kernel for the CPU. {advice}")
    try:
        library = ctypes.CDLL(str(library_file()))
    except OSError as error:
        raise OSError(f"shardinit's native kernel does not load: {error}. {advice}") from None
    if library.shardinit_abi() != ABI:
        raise OSError(f"shardinit's native kernel, {library_file()}, is out of date. {advice}")
    return library


@functools.cache
def supported_paths() -> tuple[str, ...]:
    """Return the instruction sets that this processor runs. The last is the fastest."""
    library = load_library()
    return tuple(path for code, path in enumerate(PATHS) if library.shardinit_supports(code))
