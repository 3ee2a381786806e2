"""Every path of the C++ kernel, and the reference backend, against the definition."""

import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.timing import threads
from shardinit import Key, init
from shardinit.kernels import native, reference
from shardinit.kernels.library import PATHS, library_file, supported_paths
from shardinit.stream import Bits, Normal, TruncNormal, Uniform
from tests.kernels.cases import DRAWS, LARGE, Case, around_extreme_words, cases, first_difference
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_alone

KEY = Key(0, "weight")


def check_every_path(case):
    expected = case.expected()
    for path in supported_paths():
        found = case.filled(partial(native.fill_, path=path))
        assert first_difference(found, expected) is None, path


@settings(max_examples=400)
@given(cases(), st.integers(1, 4))
def test_every_path_gives_the_definitions_bits(case, count):
    with threads(count):
        check_every_path(case)


@pytest.mark.sweep
@settings(max_examples=1500)
@given(cases(most_elements=600_000), st.integers(1, 4))
def test_every_path_gives_the_definitions_bits_at_length(case, count):
    with threads(count):
        check_every_path(case)


@given(cases(most_elements=30_000))
def test_the_reference_backend_gives_the_definitions_bits(case):
    assert first_difference(case.filled(reference.fill_), case.expected()) is None


def test_every_draw_agrees_at_the_extreme_words():
    for draw in DRAWS:
        check_every_path(around_extreme_words(*draw))


@pytest.mark.parametrize("layout", LARGE)
def test_threads_do_not_change_the_bits(layout):
    case = replace(LARGE[layout], distribution=Bits(), dtype="int32")
    expected = case.expected()
    for count in (1, 2, 3, 16):
        with threads(count):
            assert first_difference(case.filled(native.fill_), expected) is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("distribution", [Normal(0, 0.02), TruncNormal(0, 1, -2, 2)], ids=str)
def test_paths_agree_on_enough_values_to_meet_ties_in_rounding(distribution, dtype):
    case = replace(LARGE["flat"], distribution=distribution, dtype=dtype)
    with threads(3):
        check_every_path(case)


def test_offsets_in_memory_may_pass_2_to_the_32():
    sparse = torch.empty(2**32 + 200, dtype=torch.bfloat16).as_strided((3, 100), (2**31 + 1, 1))
    expected = init.normal_(torch.empty(3, 100, dtype=torch.bfloat16), key=KEY)
    assert torch.equal(init.normal_(sparse, key=KEY), expected)  # touches three pages


@pytest.mark.parametrize("distribution", [Normal(0, 1e-39), Uniform(0, 1e-44)], ids=str)
def test_flushing_denormals_does_not_change_the_bits(distribution):
    case = Case((1000,), (1,), (1,), distribution=distribution)
    expected = case.filled(native.fill_)
    torch.set_flush_denormal(True)
    try:
        found = case.filled(native.fill_)
    finally:
        torch.set_flush_denormal(False)
    assert first_difference(found, expected) is None
    assert np.count_nonzero(found)


def test_a_path_that_the_processor_lacks_is_refused():
    lacking = next(path for path in PATHS if path not in supported_paths())
    with pytest.raises(ValueError, match="path must be one that this processor runs"):
        LARGE["flat"].filled(partial(native.fill_, path=lacking))


def test_the_fastest_path_is_as_wide_as_torchs():
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if capability not in PATHS:
        pytest.skip(f"torch uses {capability}")
    assert capability in supported_paths()


@pytest.mark.skipif(sys.platform != "linux", reason="needs ldd")
def test_the_library_links_to_neither_torch_nor_python():
    listed = subprocess.run(["ldd", library_file()], capture_output=True, text=True, check=True)
    names = " ".join(line.split()[0] for line in listed.stdout.splitlines())
    assert "libc.so" in names
    assert not any(name in names for name in ("torch", "c10", "libpython", "omp"))


def _what_python_sees_during_a_fill():
    """Whether it finds the tensor partly filled, and how many threads the fill adds."""
    torch.set_num_threads(3)
    out = torch.zeros(2**22)
    job, cells = Case(out.shape, (1,), (1,)).job(), out.numpy()[:: 2**12]
    partly, added, before = False, 0, set(os.listdir("/proc/self/task"))
    for _ in range(50):  # on a busy machine, this thread can sleep through a whole fill
        cells[:] = 0
        filler = threading.Thread(target=native.fill_, args=(out, job, "plain"))
        filler.start()
        while filler.is_alive():
            partly |= 0 < np.count_nonzero(cells) < len(cells) // 2
            others = set(os.listdir("/proc/self/task")) - before - {str(filler.native_id)}
            added = max(added, len(others))
        before.add(str(filler.native_id))
        if partly and added >= 2:
            break
    return partly, added


def test_a_fill_releases_the_gil_and_uses_torchs_number_of_threads():
    assert run_alone(_what_python_sees_during_a_fill) == (True, 2)


def _exit_code_of_a_child_that_draws():
    torch.set_num_threads(3)
    expected = init.normal_(torch.empty(10**6), key=KEY).numpy()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(not np.array_equal(init.normal_(torch.empty(10**6), key=KEY).numpy(), expected))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_draws_on_threads_after_its_parent_did():
    assert run_alone(_exit_code_of_a_child_that_draws) == 0


def _growth_of_a_truncated_fill(backend, shape):
    os.environ["SHARDINIT_BACKEND"] = backend
    torch.set_num_threads(2)
    out = torch.empty(shape).fill_(9)
    with peak_growth() as growth:
        init.trunc_normal_(out)
        init.trunc_normal_(out[:, :64].t(), a=5, b=6, key=KEY)
    assert out[:, 64:].amax(1).max() <= 2
    return growth.bytes


@pytest.mark.parametrize(
    ("backend", "shape"), [("native", (2**14, 2**14)), ("reference", (2**9, 2**11))]
)
def test_trunc_normal_adds_at_most_16_mib_even_to_1_gib(backend, shape):
    assert run_alone(_growth_of_a_truncated_fill, backend, shape) <= 16 * MiB
