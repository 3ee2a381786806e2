"""`legacy_trunc_normal_` against what `torch.nn.init.trunc_normal_` gave in torch 2.11.0."""

import functools
import hashlib
import pickle
import warnings

import pytest
import torch

import shardinit
from shardinit import RecordingError, Window, create_init_fn, init
from shardinit.init.strings import is_legacy
from tests.init.cases import KEY
from tests.support.bits import bytes_of, same_bits
from tests.support.ranks import run_alone

pytestmark = pytest.mark.filterwarnings("ignore:legacy_trunc_normal_")

TABLE = "nn.init.trunc_normal_,mean=0.0,std=0.0125"
NARROW = (0.5, 0.3, 0.0, 1.0)


def digest_of(tensor):
    return hashlib.sha256(bytes_of(tensor)).hexdigest()[:16]


@pytest.mark.parametrize(
    ("dtype", "arguments", "digest"),
    [
        (torch.bfloat16, (0.0, 0.0125), "9696cabd913e4bb4"),
        (torch.bfloat16, NARROW, "807daf784dc7ee86"),
        (torch.float16, (0.0, 0.0125), "1e6d23a0ebba08e5"),
        (torch.float16, NARROW, "a4eb2313b73fb339"),
    ],
)
def test_half_precision_has_the_old_bits(dtype, arguments, digest):
    values = init.legacy_trunc_normal_(torch.empty(1000, 67, dtype=dtype), *arguments)
    assert digest_of(values) == digest


@pytest.mark.parametrize(
    ("dtype", "erfinv", "digests"),
    [
        (torch.float32, "44d3aa247879b4fc", ("95bbb78b6acfa596", "af14392b6452987a")),
        (torch.float64, "013fcb94a36b2a05", ("44d08ba4e3a9858e", "2be5bd4875b15fff")),
    ],
)
def test_full_precision_has_the_old_bits(dtype, erfinv, digests):
    if digest_of(torch.arange(-(2**15), 2**15, dtype=dtype).div(2**15).erfinv_()) != erfinv:
        pytest.skip("erfinv has other last bits than on the processor that made the digests")
    for arguments, digest in zip([(0.0, 0.0125), NARROW], digests, strict=True):
        torch.manual_seed(0)
        values = init.legacy_trunc_normal_(torch.empty(1000, 67, dtype=dtype), *arguments)
        assert digest_of(values) == digest


def test_it_leaves_the_generator_where_the_old_sampler_did():
    init.legacy_trunc_normal_(torch.empty(1000, 67), std=0.0125)
    assert torch.rand(1).item() == 0.3855668902397156


def test_full_precision_has_the_old_values_on_any_processor():
    single = init.legacy_trunc_normal_(torch.empty(4), *NARROW)
    assert single.tolist() == pytest.approx([0.49745402, 0.69540060, 0.15896013, 0.21041480], 1e-6)
    torch.manual_seed(0)
    double = init.legacy_trunc_normal_(torch.empty(2, dtype=torch.float64), *NARROW)
    assert double.tolist() == pytest.approx([0.9321245337576961, 0.6470197097123055], 1e-14)


def test_the_old_outlier_is_in_its_old_place():
    torch.manual_seed(3)
    values = init.legacy_trunc_normal_(torch.empty(2**21), std=0.0125)
    assert values.abs().gt(0.1).nonzero().tolist() == [[1532311]]
    assert values[1532311] == -2


def test_a_uniform_value_still_rounds_up_to_its_bound():
    values = init.legacy_trunc_normal_(torch.empty(10_000), a=4.0, b=4.5)
    assert values.eq(values.max()).sum() == 6


@pytest.mark.skipif(torch.__version__ >= "2.12", reason="needs the old sampler itself")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("arguments", [(0.0, 0.0125), (), NARROW, (0.0, 1.0, 1.9, 2.0)])
def test_it_equals_the_installed_old_sampler(dtype, arguments):
    def sample(function):
        torch.manual_seed(1)
        return function(torch.empty(300, 67, dtype=dtype).T, *arguments), torch.rand(1)

    ours, theirs = sample(init.legacy_trunc_normal_), sample(torch.nn.init.trunc_normal_)
    assert all(map(same_bits, ours, theirs))


def test_the_switch_turns_the_string_into_the_old_sampler(monkeypatch):
    monkeypatch.setenv("USE_INPLACE_TRUNC_NORMAL", "0")
    new = create_init_fn(TABLE)
    monkeypatch.setenv("USE_INPLACE_TRUNC_NORMAL", "1")
    old = create_init_fn(TABLE)
    assert not is_legacy(new)
    assert not is_legacy(create_init_fn("normal_"))
    assert is_legacy(old)
    assert is_legacy(functools.partial(init.legacy_trunc_normal_, std=0.1))
    assert old != new
    assert "legacy_trunc_normal_" in repr(old)
    assert pickle.loads(pickle.dumps(old)) == old

    values = old(torch.nn.Parameter(torch.empty(100)))
    generator = torch.Generator().manual_seed(0)
    assert same_bits(
        values, init.legacy_trunc_normal_(torch.empty(100), 0, 0.0125, -2, 2, generator)
    )


def _warnings_of_two_calls():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        init.legacy_trunc_normal_(torch.empty(3))
        init.legacy_trunc_normal_(torch.empty(3))
    return [str(warning.message) for warning in caught]


def test_it_warns_once_about_outliers():
    (message,) = run_alone(_warnings_of_two_calls)
    assert "outliers" in message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"key": KEY}, "no key"),
        ({"window": Window((9,), (0,))}, "no window"),
        ({"std": 0}, "std"),
        ({"a": 3}, "a must"),
    ],
)
def test_it_refuses_before_writing(options, words):
    tensor = torch.zeros(3)
    with pytest.raises(ValueError, match=words):
        init.legacy_trunc_normal_(tensor, **options)
    assert not tensor.any()


def test_it_cannot_be_recorded():
    def build():
        layer = torch.nn.Linear(2, 2)
        init.legacy_trunc_normal_(layer.weight)
        return layer

    with pytest.raises(RecordingError, match="depend on the layout"):
        shardinit.defer(build)
