"""Intel MKL's fastest normal generator, called directly."""

import ctypes
from collections.abc import Callable
from importlib import metadata

from torch import Tensor

_ARS5, _ICDF, _SEQUENTIAL = 15 << 20, 2, 1  # from mkl_vsl_defines.h and mkl_service.h


def mkl_normal() -> Callable[[Tensor], None] | None:
    """`vsRngGaussian` on one thread, for a contiguous float32 tensor. None without `mkl`."""
    try:
        files = metadata.files("mkl") or []
    except metadata.PackageNotFoundError:
        return None
    path = next((file.locate() for file in files if file.name.startswith("libmkl_rt.")), None)
    if path is None:
        return None
    mkl, stream = ctypes.CDLL(str(path)), ctypes.c_void_p()
    mkl.MKL_Set_Threading_Layer(_SEQUENTIAL)
    _check(mkl.vslNewStream(ctypes.byref(stream), _ARS5, 0))

    def normal_(out: Tensor) -> None:
        address, mean, std = ctypes.c_void_p(out.data_ptr()), ctypes.c_float(0), ctypes.c_float(1)
        _check(mkl.vsRngGaussian(_ICDF, stream, out.numel(), address, mean, std))

    return normal_


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"MKL returned status {status}.")
