"""Compile the Triton kernel for a GPU that is not there. Use a process of its own."""

import os
from types import SimpleNamespace

TARGETS = {"sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


def aim_at(name, cache):
    """Give Triton a driver that only names the target, and keep its files in `cache`."""
    import triton
    from triton.backends.compiler import GPUTarget

    os.environ["TRITON_CACHE_DIR"] = cache
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*TARGETS[name]),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)


def compile_for(name, cache, cases):
    """The kernel that Triton's launch path picks for each case."""
    from shardinit.kernels.gpu import launch

    aim_at(name, cache)
    launch.LANES = TARGETS[name][2]
    kernels = []
    for case in cases:
        (_, out), job = case.blank(), case.job()
        arguments = launch.arguments_for(out, job, launch.geometry_for(out, job))
        with launch.compiling_quickly():
            kernels.append(launch.draw.warmup(*arguments, grid=(1,), **launch.OPTIONS))
    return kernels
