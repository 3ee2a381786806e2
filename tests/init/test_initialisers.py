"""The 14 initialisers on plain tensors and windows, against torch's own."""

import inspect
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import shardinit
from shardinit import Key, Window, init
from tests.init.cases import CALLS, CONSTANT, KEY, RANDOM, blank, fill_, unsharded
from tests.support.bits import same_bits
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_alone


def test_every_initialiser_of_torch_is_covered():
    theirs = {name for name in vars(torch.nn.init) if name.endswith("_") and name[0] != "_"}
    assert theirs == set(CALLS)


@pytest.mark.parametrize("name", CALLS)
def test_the_signature_is_torchs_plus_key_and_window(name):
    def parameters(module):
        return inspect.signature(getattr(module, name)).parameters.values()

    positional = [(p.name, p.default) for p in parameters(init) if p.kind != p.KEYWORD_ONLY]
    assert positional == [(p.name, p.default) for p in parameters(torch.nn.init)]
    assert {"key", "window"} <= {p.name for p in parameters(init) if p.kind == p.KEYWORD_ONLY}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("name", CONSTANT)
def test_constants_equal_torchs(name, dtype):
    shape, arguments = CALLS[name]
    theirs = getattr(torch.nn.init, name)(torch.empty(shape, dtype=dtype), **arguments)
    assert same_bits(fill_(name, torch.full(shape, 7, dtype=dtype)), theirs)


@pytest.mark.parametrize(
    ("shape", "groups"), [((6, 2, 4), 1), ((6, 9, 3, 2), 2), ((8, 1, 3, 4, 5), 8), ((4, 4, 1), 2)]
)
def test_dirac_equals_torchs(shape, groups):
    theirs = torch.nn.init.dirac_(torch.empty(shape), groups)
    assert torch.equal(init.dirac_(torch.ones(shape), groups), theirs)


@pytest.mark.parametrize("name", RANDOM)
def test_draws_have_torchs_distribution(name):
    shape, arguments = CALLS[name]
    shape = (300, 100, *shape[2:])
    theirs = getattr(torch.nn.init, name)(torch.empty(shape), **arguments)
    ours = fill_(name, torch.empty(shape), key=KEY)
    assert stats.ks_2samp(ours.flatten(), theirs.flatten()).pvalue > 1e-3
    assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.025)


@pytest.mark.parametrize("name", ["uniform_", "normal_", "xavier_normal_"])
def test_complex_draws_have_torchs_distribution(name):
    ours, theirs = torch.empty(2, 200, 100, dtype=torch.complex64)
    fill_(name, ours, key=KEY)
    getattr(torch.nn.init, name)(theirs, **CALLS[name][1])
    assert stats.ks_2samp(ours.real.flatten(), theirs.real.flatten()).pvalue > 1e-3
    assert stats.ks_2samp(ours.imag.flatten(), theirs.imag.flatten()).pvalue > 1e-3
    part = torch.empty(5, 7, dtype=torch.complex64)
    assert torch.equal(
        fill_(name, part, key=KEY, window=Window((200, 100), (3, 4))), ours[3:8, 4:11]
    )


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=25)
@given(data=st.data(), dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64]))
def test_a_window_gets_its_box_of_the_whole(name, data, dtype):
    shape = CALLS[name][0]
    spans = [sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2))) for size in shape]
    box = tuple(slice(*span) for span in spans)
    canvas = blank(name, dtype).transpose(0, 1).contiguous().transpose(0, 1)
    fill_(name, canvas[box], key=KEY, window=Window(shape, [start for start, _ in spans]))
    assert same_bits(canvas[box], unsharded(name, dtype)[box])
    assert canvas.isnan().sum() == canvas.numel() - canvas[box].numel()


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_one_key_gives_one_tensor_in_every_dtype(name, dtype):
    expected = unsharded(name).to(dtype)
    if "uniform" in name or (name, dtype) == ("orthogonal_", torch.float64):
        # A uniform value steps inside its bounds, and QR runs in float64 for float64.
        torch.testing.assert_close(unsharded(name, dtype), expected, rtol=2**-7, atol=1e-6)
    else:
        assert same_bits(unsharded(name, dtype), expected)


@pytest.mark.parametrize("index", [2**31, 2**32, 2**34])
def test_the_stream_goes_on_past_32_bit_indices(index):
    def draw(offset, size):
        return init.normal_(torch.empty(size), key=KEY, window=Window((2**40,), (offset,)))

    assert torch.equal(draw(index - 50, 150)[50:], draw(index, 100))
    assert len(torch.cat([draw(0, 100), draw(index, 100)]).unique()) == 200


def test_bits_are_the_words_behind_the_draws():
    words = init.bits_(torch.empty(1000, dtype=torch.int32), key=KEY)
    unit = (words.long() % 2**32).double() / 2**32
    assert (init.uniform_(torch.empty(1000), key=KEY) - unit).abs().max() < 1e-6
    part = init.bits_(torch.empty(5, dtype=torch.int32), key=KEY, window=Window((1000,), (33,)))
    assert torch.equal(part, words[33:38])


def test_uniform_on_bf16_has_no_bias_and_never_reaches_a_bound():
    values = init.uniform_(torch.empty(2**22, dtype=torch.bfloat16), -1, 1, key=KEY).double()
    assert values.abs().max() < 1
    assert values.mean().abs() < 1e-3  # 3.5 standard errors; torch's is -0.002


def test_no_spread_fills_the_constant():
    assert init.normal_(torch.empty(9), 3.0, 0.0).eq(3).all()
    assert init.uniform_(torch.empty(9), 2.0, 2.0).eq(2).all()
    assert init.trunc_normal_(torch.empty(9), a=1.0, b=1.0).eq(1).all()
    assert init.xavier_uniform_(torch.empty(3, 3), gain=0).eq(0).all()


def test_scalars_from_numpy_and_torch_are_numbers():
    expected = init.xavier_normal_(torch.empty(4, 4), 0.5, key=KEY)
    for gain in (np.float32(0.5), torch.tensor(0.5)):
        assert torch.equal(init.xavier_normal_(torch.empty(4, 4), gain, key=KEY), expected)
    assert init.constant_(torch.empty(2), np.float32(0.5)).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("name", CALLS)
def test_a_parameter_is_filled_in_place_and_autograd_notices(name):
    parameter = torch.nn.Parameter(blank(name))
    loss = (parameter * parameter).sum()
    assert fill_(name, parameter, key=KEY) is parameter
    assert same_bits(parameter, unsharded(name))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", CALLS)
def test_empty_meta_and_inference_tensors_are_accepted(name):
    shape = CALLS[name][0]
    assert fill_(name, torch.empty(0, *shape[1:])).numel() == 0
    assert fill_(name, torch.empty(shape[0], 0, *shape[2:])).numel() == 0
    assert fill_(name, torch.empty(3 * 10**6, 10**6, *shape[2:], device="meta")).is_meta
    with torch.inference_mode():
        inferred = unsharded(name)
    assert same_bits(inferred, unsharded(name))


@pytest.mark.parametrize("name", CALLS)
def test_the_default_device_and_dtype_do_not_matter(name):
    tensor = blank(name)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            fill_(name, tensor)
            fill_(name, tensor, key=KEY)
    finally:
        torch.set_default_dtype(torch.float32)
    assert same_bits(tensor, unsharded(name))


@pytest.mark.parametrize("name", [name for name in CALLS if name != "orthogonal_"])
def test_a_keyed_fill_makes_no_sync(name):
    tensor = blank(name)
    with shardinit.forbid_syncs():
        fill_(name, tensor, key=KEY)
    assert same_bits(tensor, unsharded(name))


BAD_CALLS = [
    ("normal_", {"std": -1.0}, ValueError, "std"),
    ("normal_", {"std": math.inf}, ValueError, "std"),
    ("normal_", {"mean": math.nan}, ValueError, "mean"),
    ("normal_", {"std": "0.1"}, TypeError, "std"),
    ("trunc_normal_", {"std": math.nan}, ValueError, "std"),
    ("trunc_normal_", {"a": 1.0, "b": -1.0}, ValueError, "a must"),
    ("uniform_", {"a": 2.0}, ValueError, "a must"),
    ("uniform_", {"b": math.inf}, ValueError, "b must"),
    ("uniform_", {"window": Window((5, 4), (2, 0))}, ValueError, "window"),
    ("uniform_", {"window": Window((16,), (0,))}, ValueError, "window"),
    ("zeros_", {"window": Window((5, 4), (2, 0))}, ValueError, "window"),
    ("uniform_", {"key": 3}, TypeError, "key"),
    ("uniform_", {"generator": 3}, TypeError, "generator"),
    ("uniform_", {"key": KEY, "generator": torch.Generator()}, ValueError, "key and generator"),
    ("xavier_uniform_", {"gain": -1.0}, ValueError, "gain"),
    ("kaiming_normal_", {"mode": "fan_avg"}, ValueError, "mode"),
    ("kaiming_normal_", {"nonlinearity": "gelu"}, ValueError, "nonlinearity"),
    ("kaiming_normal_", {"a": math.nan}, ValueError, "a must"),
    ("orthogonal_", {"gain": math.inf}, ValueError, "gain"),
    ("orthogonal_", {"max_scratch_bytes": 100}, ValueError, "max_scratch_bytes"),
    ("sparse_", {"sparsity": 1.5}, ValueError, "sparsity"),
    ("sparse_", {"sparsity": 0.5, "std": -1}, ValueError, "std"),
    ("constant_", {"val": "1"}, TypeError, "val"),
    ("dirac_", {}, ValueError, "dims"),
    ("bits_", {"key": KEY}, TypeError, "dtype"),
    ("bits_", {"key": None}, TypeError, "key"),
]


@pytest.mark.parametrize(("name", "arguments", "error", "words"), BAD_CALLS)
def test_a_bad_argument_is_named_and_changes_nothing(name, arguments, error, words):
    tensor, state = torch.full((4, 4), 7.0), torch.get_rng_state()
    with pytest.raises(error, match=words):
        getattr(init, name)(tensor, **arguments)
    assert tensor.eq(7).all()
    assert tensor._version == 0
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", RANDOM)
def test_an_integer_tensor_is_refused(name):
    with pytest.raises(TypeError, match="dtype"):
        fill_(name, torch.zeros(CALLS[name][0], dtype=torch.int64))


@pytest.mark.parametrize("name", [*RANDOM, "eye_", "dirac_"])
def test_overlapping_memory_is_refused(name):
    base = blank(name)[:1]
    with pytest.raises(ValueError, match="overlap"):
        fill_(name, base.expand(CALLS[name][0]))
    assert base.isnan().all()


@pytest.mark.parametrize(
    "name", ["xavier_normal_", "kaiming_uniform_", "orthogonal_", "sparse_", "eye_", "dirac_"]
)
def test_too_few_dims_are_refused(name):
    with pytest.raises(ValueError, match="dims"):
        fill_(name, torch.empty(15))


def test_kaiming_accepts_an_empty_vector_as_torch_does():
    assert init.kaiming_uniform_(torch.empty(0)).shape == (0,)


@pytest.mark.parametrize("name", ["normal_", "zeros_", "legacy_trunc_normal_"])
def test_an_array_is_not_a_tensor(name):
    with pytest.raises(TypeError, match=r"tensor must be a torch\.Tensor"):
        getattr(init, name)(np.zeros(3))


@pytest.mark.parametrize("groups", [0, -3, 4, 1.5])
def test_groups_must_divide_the_rows(groups):
    with pytest.raises(ValueError, match="groups"):
        init.dirac_(torch.empty(6, 2, 3), groups)


def _scratch_of(name, shape, arguments):
    function = getattr(init, name)
    function(torch.empty([min(size, 600) for size in shape]), **arguments, key=KEY)  # loads code
    tensor = torch.ones(shape)
    with peak_growth() as growth:
        function(tensor, **arguments, key=Key(0, "table"))
    return growth.bytes, max(-tensor.min().item(), tensor.max().item())


def test_trunc_normal_on_1_gib_needs_no_scratch_and_has_no_outliers():
    scratch, largest = run_alone(_scratch_of, "trunc_normal_", (2**22, 64), {"std": 0.0125})
    assert scratch <= 16 * MiB
    assert 5 < largest / 0.0125 < 6.5


@pytest.mark.parametrize(
    ("name", "shape"),
    [("sparse_", (2**21, 2)), ("sparse_", (4, 2**18)), ("eye_", (8192, 4096))],
)
def test_structured_fills_need_no_scratch(name, shape):
    assert run_alone(_scratch_of, name, shape, CALLS[name][1])[0] <= 16 * MiB
