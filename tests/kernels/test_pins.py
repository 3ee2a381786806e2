"""Stream version 1. A failure here means that users' models would change: fix the code."""

import hashlib
from functools import partial

import pytest
import torch
from torch import nn

import shardinit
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


class Pinned(nn.Module):
    """Draws and constants alone, so that no version of torch has a say in its values."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.empty(50, 16).normal_(0, 0.02))
        self.head = self.table
        self.qkv = nn.Parameter(torch.empty(48, 16, dtype=torch.bfloat16))
        self.blocks = nn.ParameterList(torch.empty(7, 9).uniform_(-0.25, 0.25) for _ in range(2))
        self.router = nn.Parameter(nn.init.trunc_normal_(torch.empty(16, 4, dtype=torch.float16)))
        self.scale = nn.Parameter(torch.ones(16))
        self.register_buffer("noise", torch.empty(5, 3, dtype=torch.float64))
        with torch.no_grad():
            self.table[3].zero_()
            for k, part in enumerate(self.qkv.split(16), 1):
                part.normal_(0, k / 8)
            self.noise.t().uniform_()


@pytest.mark.usefixtures("backend")
def test_a_whole_model_and_its_fingerprint_are_pinned():
    model = shardinit.defer(Pinned)
    shardinit.materialize(model, seed=1)
    state = model.state_dict()
    assert digest(b"".join(bytes_of(state[name]) for name in sorted(state))) == "3f1b4d42e38f3c36"
    assert shardinit.fingerprint(model) == "v1:665198bc309fe9b1b6219c98db8c7de5"


def test_the_pinned_models_draws_have_the_documented_names():
    model = shardinit.defer(Pinned)
    shardinit.materialize(model, seed=1)
    for k, name in enumerate(["qkv", "qkv#1", "qkv#2"]):
        part = torch.empty(16, 16, dtype=torch.bfloat16)
        init.normal_(part, 0, (k + 1) / 8, key=Key(1, name))
        assert torch.equal(model.qkv.split(16)[k], part)
    assert torch.equal(model.noise.t(), init.uniform_(model.noise.t() * 0, key=Key(1, "noise")))
