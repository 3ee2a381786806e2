"""Time rivals fairly on a noisy machine."""

import contextlib
import gc
import math
import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

from shardinit.kernels import allocate

T = TypeVar("T")


def best_times(
    rivals: Mapping[T, Callable[[], object]],
    rounds: int = 7,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[T, float]:
    """The least seconds that each call took. They take turns, so noise falls on all alike.

    For work on one thread, `clock=time.thread_time` leaves out the time that other programs took.
    """
    best = dict.fromkeys(rivals, math.inf)
    for _ in range(rounds):
        for name, call in rivals.items():
            start = clock()
            result = call()
            best[name] = min(best[name], clock() - start)
            if result is not None and not isinstance(result, torch.Tensor):
                del result
                gc.collect()  # a model holds cycles, and the next rival needs its memory
    return best


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def warm_free_memory(size: int) -> None:
    """Touch and free `size` bytes.

    A virtual machine may give free memory back to its host, and then the first touch of a page
    costs many times the work that is being measured.
    """
    allocate((size,), torch.uint8, "cpu").zero_()


def in_fresh_process(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)` in a new interpreter, which may start processes of its own."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
