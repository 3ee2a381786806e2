"""Stream version 1. A failure here means that users' models would change: fix the code."""

import hashlib
from functools import partial

import pytest
import torch

from shardinit import Key, Window, init
from shardinit.kernels import native, reference
from shardinit.kernels.library import supported_paths
from shardinit.kernels.probing import differences
from shardinit.stream import STREAM_VERSION
from shardinit.stream.forms import FORMS
from shardinit.stream.formula import formula_of
from shardinit.stream.vectors import DIGESTS
from tests.stream.cases import FLOATS
from tests.support.bits import bytes_of

KEY = Key(1, "pins")
KERNELS = {path: partial(native.fill_, path=path) for path in supported_paths()}
KERNELS["reference"] = reference.fill_


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


@pytest.fixture(params=["native", "reference"])
def backend(request, monkeypatch):
    monkeypatch.setenv("SHARDINIT_BACKEND", request.param)


@pytest.mark.parametrize("name", KERNELS)
def test_every_cpu_kernel_gives_the_pinned_vectors(name):
    assert differences(KERNELS[name], torch.device("cpu")) == []


def test_the_vectors_cover_every_form_and_dtype_and_have_not_been_edited():
    formulas = [formula_of(draw, dtype) for draw in DIGESTS for dtype in DIGESTS[draw]]
    covered = {(type(formula.form), formula.dtype) for formula in formulas}
    assert covered >= {(form, dtype) for form in FORMS[1:] for dtype in FLOATS}
    pins = "".join(pin for by_dtype in DIGESTS.values() for pin in by_dtype.values())
    assert (STREAM_VERSION, digest(pins.encode())) == (1, "e14fb8561dfb24f2")


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    ("draw_", "pin"),
    [
        (lambda x: init.normal_(x, key=KEY), "1fa49f53f92cca3a"),
        (lambda x: init.normal_(x.t(), key=KEY), "02fcff95037cfc68"),
        (lambda x: init.uniform_(x[3:9], -1, 1, key=KEY), "f2d48eab7e2c54fc"),
        (lambda x: init.trunc_normal_(x[1::2, 5:30:3].t(), key=KEY), "7be1caf8b8f09154"),
        (
            lambda x: init.normal_(x, key=KEY, window=Window((2**20, 2**20), (10**6, 7))),
            "a327760b50f39472",
        ),
    ],
    ids=["whole", "transpose", "rows", "stepped transpose", "window"],
)
def test_draws_on_views_are_pinned(draw_, pin):
    tensor = torch.zeros(12, 35)
    draw_(tensor)
    assert digest(bytes_of(tensor)) == pin
