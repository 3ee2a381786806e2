"""Choosing a kernel, checking it on first use, and the ways round one that fails."""

import os
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardinit
from shardinit import ConfigError, Key, init, kernels
from shardinit.kernels import backends, native, reference
from shardinit.kernels.backends import checked_or, fill_staged_, kernel_for
from shardinit.kernels.library import supported_paths
from shardinit.stream.forms import Tail
from tests.kernels.cases import Case, cases, first_difference
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_alone

CPU = torch.device("cpu")
KEY = Key(0, "weight")
STAGED = partial(fill_staged_, native.fill_)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("", native.fill_), ("native", native.fill_), ("reference", reference.fill_)],
)
def test_the_variable_forces_a_backend_and_native_is_the_default(name, kernel, monkeypatch):
    monkeypatch.setenv("SHARDINIT_BACKEND", name)
    assert kernel_for(CPU) is kernel


def test_an_unknown_backend_is_an_error(monkeypatch):
    monkeypatch.setenv("SHARDINIT_BACKEND", "fast")
    tensor = torch.ones(4)
    with pytest.raises(ConfigError, match=r"SHARDINIT_BACKEND=fast .* reference, native, triton"):
        init.normal_(tensor, key=KEY)
    assert tensor.eq(1).all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_warmup_finds_that_triton_has_no_device(monkeypatch):
    monkeypatch.setenv("SHARDINIT_BACKEND", "triton")
    with pytest.raises(ConfigError, match="cannot fill a tensor on cpu"):
        shardinit.warmup("cpu")


@pytest.mark.parametrize("name", ["mps", "xpu"])
def test_a_device_with_no_kernel_is_staged_from_the_native_one(name):
    kernel = kernel_for(torch.device(name))
    assert (kernel.func, kernel.args) == (fill_staged_, (native.fill_,))


@given(cases(most_elements=1500), st.sampled_from([64, 1000, backends.STAGING_BYTES]))
def test_staging_gives_the_definitions_bits(case, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "STAGING_BYTES", size)
        assert first_difference(case.filled(STAGED), case.expected()) is None


def _growth_of_staging(shape, strides):
    case = Case(shape, strides, (shape[1], 1))
    (_, out), job = case.blank(), case.job()
    with peak_growth() as growth:
        STAGED(out, job)
    return growth.bytes


@pytest.mark.parametrize(("shape", "strides"), [((2, 2**23), (2**23, 1)), ((4096,) * 2, (1, 4096))])
def test_staging_needs_little_memory(shape, strides):
    assert run_alone(_growth_of_staging, shape, strides) <= 16 * MiB


def wrong_in_one_bit(out, job):
    native.fill_(out, job)
    if isinstance(job.formula.form, Tail) and out.dtype == torch.float16 and job.start:
        out.view(torch.int16)[-1, -1] ^= 1


def failing(out, job):
    raise RuntimeError("no compiler found")


def test_a_kernel_that_passes_its_check_is_used():
    with warnings.catch_warnings(action="error"):
        assert checked_or(STAGED, native.fill_, CPU) is native.fill_


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(wrong_in_one_bit, r"differs .* TruncNormal\(.* in float16"), (failing, "no compiler found")],
)
def test_a_kernel_that_fails_its_check_gives_way_to_staging(kernel, cause):
    with pytest.warns(UserWarning, match=f"{cause}.* fills through a buffer"):
        assert checked_or(STAGED, kernel, CPU) is STAGED


def test_running_out_of_memory_does_not_condemn_a_kernel():
    def starved(out, job):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        checked_or(STAGED, starved, CPU)


def test_the_selftest_passes_every_backend():
    verdicts = kernels.check_backends()
    assert verdicts[:2] == [("reference", True, "NumPy"), ("native", True, supported_paths()[-1])]
    assert all(passed for _, passed, _ in verdicts)


def _without_the_library(backend):
    os.environ["SHARDINIT_BACKEND"] = backend
    kernels.__path__ = [str(Path(__file__).parent)]
    kernels.library.load_library.cache_clear()
    kernels.library.supported_paths.cache_clear()
    if backend == "native":
        with pytest.raises(OSError, match="installing shardinit again"):
            shardinit.warmup("cpu")
        return kernels.check_backends()[1][:2]
    with pytest.warns(UserWarning, match="far slower"):
        return init.normal_(torch.empty(9), key=KEY).tolist()


def test_without_the_library_draws_warn_and_are_the_same():
    assert run_alone(_without_the_library, "") == init.normal_(torch.empty(9), key=KEY).tolist()


def test_without_the_library_the_native_backend_is_refused():
    assert run_alone(_without_the_library, "native") == ("native", False)
