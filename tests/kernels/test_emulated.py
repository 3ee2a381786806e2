"""The kernel as built for another processor, in an emulator. `make neon` runs these."""

import os
import shlex
import struct
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from benchmarks.timing import threads
from shardinit.kernels.native import pack_call, pack_formula
from shardinit.kernels.probing import differences
from tests.kernels.cases import DRAWS, LARGE, around_extreme_words, cases, first_difference
from tests.stream.cases import FLOATS

COMMAND = shlex.split(os.environ.get("EMULATED_COMMAND", ""))  # starts tools/run_draws.cpp
PATHS = os.environ.get("EMULATED_PATHS", "").split()

pytestmark = pytest.mark.skipif(not COMMAND, reason="needs a cross build: run `make neon`")


@pytest.fixture(scope="module", params=PATHS or [None])
def kernel(request):
    def fill_(out, job):
        memory = torch.empty(0, dtype=torch.uint8).set_(out.untyped_storage()).numpy()
        sent = memory.tobytes() + bytes(-len(memory) % 8)
        call = np.frombuffer(pack_call(out, job, request.param), np.uint64).copy()
        call[0] = out.storage_offset() * out.element_size()
        if job.row_starts is not None:
            call[3], sent = len(sent), sent + job.row_starts.numpy().tobytes()
        for part in (pack_formula(job.formula), call.tobytes(), sent):
            emulator.stdin.write(struct.pack("Q", len(part)) + part)
        emulator.stdin.flush()
        memory[:] = np.frombuffer(emulator.stdout.read(len(sent)), np.uint8, len(memory))

    with subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as emulator:
        yield fill_
    assert emulator.returncode == 0


def check(kernel, case):
    assert first_difference(case.filled(kernel), case.expected()) is None


def test_the_pinned_vectors_hold(kernel):
    assert differences(kernel, torch.device("cpu")) == []


@settings(max_examples=1000)
@given(cases())
def test_any_job_gives_the_definitions_bits(kernel, case):
    check(kernel, case)


def test_every_draw_agrees_at_the_extreme_words(kernel):
    for draw in DRAWS:
        check(kernel, around_extreme_words(*draw))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", ["flat", "ragged"])
def test_threads_do_not_change_the_bits(kernel, layout, dtype):
    with threads(3):
        check(kernel, replace(LARGE[layout], dtype=dtype))
