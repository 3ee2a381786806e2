"""The Triton kernel in Triton's interpreter, against the definition."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

import shardinit
from shardinit import Key, Window, init
from shardinit.kernels import check_backends, gpu
from shardinit.kernels.backends import kernel_for
from shardinit.kernels.gpu.geometry import geometry_of
from shardinit.stream import Bits, Normal
from tests.kernels.cases import DRAWS, Case, around_extreme_words, cases, first_difference
from tests.support.needs import needs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
needs("triton", "3.9")  # older interpreters do not fuse tl.fma

LAYOUTS = {
    "aligned": Case((5000,), (1,), (1,), start=2**34 - 2500),
    "odd start": Case((4099,), (1,), (1,), start=2**32 - 1, margin=1),
    "columns": Case((70, 64), (64, 1), (4096, 1), start=1024),
    "transposed": Case((45, 101), (1, 45), (101, 1)),
    "one column": Case((600, 1), (3, 1), (7, 1), start=2),
    "scalar": Case((), (), (), start=2**62 + 3),
    "five dims": Case((2, 3, 2, 3, 5), (400, 100, 40, 10, 1), (10**9, 10**7, 10**5, 10**3, 1)),
}


@pytest.fixture(scope="module")
def interpreted():
    """Calls a function in a process of its own: Triton reads the variable when it is imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            patch.setenv("SHARDINIT_BACKEND", "triton")
            pool.submit(int).result()  # starts the process
        yield lambda function, *args: pool.submit(function, *args).result()


def check(interpreted, case):
    assert first_difference(interpreted(case.filled, gpu.fill_), case.expected()) is None


def is_quick(case):
    """The interpreter takes about 30 ms for each turn."""
    gathers = case.row_starts is not None
    geometry = geometry_of(case.shape, case.strides, case.steps, gathers, False, 512)
    return geometry.programs * geometry.turns <= 12


@settings(max_examples=20)
@given(cases().filter(is_quick))
def test_any_job_gives_the_definitions_bits(interpreted, case):
    check(interpreted, case)


@pytest.mark.sweep
@settings(max_examples=500)
@given(cases().filter(is_quick))
def test_any_job_gives_the_definitions_bits_at_length(interpreted, case):
    check(interpreted, case)


@pytest.mark.sweep
def test_every_draw_agrees_at_the_extreme_words(interpreted):
    for draw in DRAWS:
        check(interpreted, around_extreme_words(*draw))


def _with_lanes(case, lanes):
    from shardinit.kernels.gpu import launch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "LANES", lanes)
        return case.filled(gpu.fill_)


WARP_LAYOUTS = {
    "across, over the counter's carry": Case((4400,), (1,), (1,), start=2**34 - 2500),
    "down": Case((70, 64), (64, 1), (4096, 1), start=1024, dtype="bfloat16"),
    "down, off the blocks": Case((41, 21), (23, 1), (2**33 + 1, 1), start=3, dtype="float64"),
    "transposed": Case((61, 18), (1, 61), (18, 1), dtype="float16"),
    "gathered": around_extreme_words(Normal(0, 1), "float32"),
}


@pytest.mark.parametrize("lanes", [32, 64])
@pytest.mark.parametrize("layout", WARP_LAYOUTS)
def test_a_program_as_narrow_as_a_real_warp_gives_the_same_bits(interpreted, layout, lanes):
    case = WARP_LAYOUTS[layout]
    assert first_difference(interpreted(_with_lanes, case, lanes), case.expected()) is None


def _launches(case, limits=None):
    from shardinit.kernels.gpu import launch

    grids = []

    class Counting:
        def __getitem__(self, grid, draw=launch.draw):
            grids.append(grid)
            return draw[grid]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "draw", Counting())
        for name, limit in (limits or {}).items():
            patch.setattr(launch, name, limit)
        return case.filled(gpu.fill_), len(grids)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_box_takes_one_launch(interpreted, layout):
    case = replace(LAYOUTS[layout], distribution=Bits(), dtype="int32", key=2**64 - 1)
    found, launches = interpreted(_launches, case)
    assert (first_difference(found, case.expected()), launches) == (None, 1)


@pytest.mark.parametrize(
    ("case", "limits"),
    [
        (Case((2,) * 6, tuple(3**k for k in range(6)), tuple(5**k for k in range(6))), None),
        (LAYOUTS["aligned"], {"_MOST_PROGRAMS": 1}),
        (LAYOUTS["aligned"], {"LONGEST_DIM": 4096}),
    ],
    ids=["too many dims", "too many programs", "too long"],
)
def test_what_one_launch_cannot_hold_is_split(interpreted, case, limits):
    found, launches = interpreted(_launches, case, limits)
    assert (first_difference(found, case.expected()), launches) == (None, 2)


def _public_draw():
    window = Window((2**20, 2**20), (2**19, 5))
    out = torch.empty(7, 9, dtype=torch.bfloat16)
    return init.trunc_normal_(out, key=Key(0, "weight"), window=window).tolist()


def _forced():
    shardinit.warmup("cpu")  # checks the pinned vectors, and raises if they differ
    return kernel_for(torch.device("cpu")) is gpu.fill_, _public_draw()


def test_the_forced_backend_passes_its_first_check_and_changes_no_value(interpreted):
    assert interpreted(_forced) == (True, _public_draw())


@pytest.mark.sweep
def test_the_selftest_includes_the_interpreter(interpreted):
    assert interpreted(check_backends)[-1] == ("triton", True, "interpreter")
