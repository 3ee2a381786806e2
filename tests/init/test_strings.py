import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardinit import ConfigError, Window, create_init_fn, init
from tests.init.cases import CALLS, KEY, blank, unsharded
from tests.support.ranks import run_alone

TABLE = "nn.init.trunc_normal_,mean=0.0,std=0.0125"


@pytest.mark.parametrize("prefix", ["", "nn.init.", "torch.nn.init."])
@pytest.mark.parametrize("form", ["{},{}", "{}({})"])
@pytest.mark.parametrize("name", CALLS)
def test_a_string_is_the_initialiser_that_it_names(name, form, prefix):
    arguments = ",".join(f"{argument}={value!r}" for argument, value in CALLS[name][1].items())
    init_fn = create_init_fn(form.format(prefix + name, arguments).rstrip(","))
    assert torch.equal(init_fn(blank(name), key=KEY), unsharded(name))


def test_the_result_takes_a_tensor_alone_or_a_key_and_window():
    init_fn, tensor = create_init_fn(TABLE), torch.empty(100, 8)
    assert init_fn(tensor) is tensor
    assert tensor.std().item() == pytest.approx(0.0125, rel=0.1)
    part = init_fn(torch.empty(10, 8), key=KEY, window=Window((100, 8), (90, 0)))
    assert torch.equal(part, init.trunc_normal_(tensor, std=0.0125, key=KEY)[90:])


@pytest.mark.parametrize(
    "text",
    [
        " torch.nn.init.trunc_normal_ , std = 0.0125 , mean = 0 ,\n",
        "trunc_normal_(0, 0.0125)",
        "trunc_normal_,0,1/80,-2,+2",
        "trunc_normal_(std=0.0125, mean=-0.0)",
        "trunc_normal_ (std=(0.025 * 2**-1), b=5 // 2)",
    ],
)
def test_spellings_of_one_meaning_are_twins(text):
    one, other = create_init_fn(TABLE), create_init_fn(text)
    assert (one, hash(one), repr(one)) == (other, hash(other), repr(other))


def test_other_meanings_differ():
    texts = [TABLE, "trunc_normal_,std=0.0126", "normal_,mean=0.0,std=0.0125"]
    assert len({create_init_fn(text) for text in texts}) == 3
    assert len({repr(create_init_fn(text)) for text in texts}) == 3


def test_the_result_pickles_and_its_repr_is_stable():
    init_fn = create_init_fn(TABLE)
    assert pickle.loads(pickle.dumps(init_fn)) == init_fn
    expected = "shardinit.init.trunc_normal_(mean=0.0, std=0.0125, a=-2.0, b=2.0)"
    assert repr(init_fn) == run_alone(repr, init_fn) == expected


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("normal_,std=0.02/2**0.5", f"normal_,std={0.02 / 2**0.5}"),
        ("xavier_uniform_,gain=nn.init.calculate_gain('relu')", f"xavier_uniform_,{2**0.5}"),
        ("xavier_normal_(2 * calculate_gain('leaky_relu', param=1))", "xavier_normal_,2"),
        ("constant_,2**62+1", f"constant_,{2**62 + 1}"),
    ],
)
def test_arithmetic_is_pythons(text, same):
    assert create_init_fn(text) == create_init_fn(same)


def test_the_scratch_limit_is_an_option_of_the_call():
    init_fn = create_init_fn("orthogonal_")
    assert repr(init_fn) == "shardinit.init.orthogonal_(gain=1.0)"
    with pytest.raises(ValueError, match="max_scratch_bytes is 10"):
        init_fn(torch.empty(4, 4), max_scratch_bytes=10)


def test_a_large_integer_stays_exact():
    filled = create_init_fn("constant_,2**62+1")(torch.empty(1, dtype=torch.int64))
    assert filled.item() == 2**62 + 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "write an initialiser"),
        ("nn.init.trunc_norml_", "Use trunc_normal_"),
        ("import os", "syntax"),
        ("__import__('os')", "not an initialiser"),
        ("nn.init.normal_.__globals__", "not an initialiser"),
        ("os.normal_", "not an initialiser"),
        ("nn.init.calculate_gain('relu')", "not an initialiser"),
        ("normal_,std=().__class__", "not allowed"),
        ("normal_,std=abs(1)", "not allowed"),
        ("normal_,std=x", "not allowed"),
        ("normal_,std=[1][0]", "not allowed"),
        ("normal_,std=1<<10", "not allowed"),
        ("normal_,std=f'{1}'", "not allowed"),
        ("normal_(*(0, 1))", "not allowed"),
        ("normal_(**{'std': 1})", "not allowed"),
        ("normal_(std=1)(2)", "not an initialiser"),
        ("normal_,std=1)(2", "not an initialiser"),
        ("normal_(std=1),mean=2", "syntax"),
        ("normal_(std=1) + 1", "write an initialiser"),
        ("normal_,std=1) #,mean=2", "comment"),
        ("normal_,stdev=1", "normal_ takes mean, std"),
        ("normal_,key=1", "normal_ takes mean, std"),
        ("normal_,0,1,None", "too many"),
        ("normal_,std=1,std=2", "twice"),
        ("normal_,0,mean=1", "multiple values"),
        ("sparse_", "sparsity"),
        ("normal_,std=-1", "std must"),
        ("normal_,std='1'", "std must"),
        ("normal_,std=1e999", "std must"),
        ("uniform_,1,0", "a must"),
        ("kaiming_normal_,mode='fan'", "mode must"),
        ("dirac_,groups=0", "groups must"),
        ("xavier_normal_,gain=calculate_gain('gelu')", "gelu"),
        ("normal_,std=9**9**9", "not a finite"),
        ("normal_,std=(-1)**0.5", "not a finite"),
        ("normal_,std=1/0", "division"),
        ("constant_,'a'*10**9", "not a number"),
        ("constant_," + "9" * 900, "too large"),
        ("normal_,std=" + "-" * 980 + "1", "nested"),
        ("normal_,std=" + "(" * 400 + "1" + ")" * 400, "nested"),
        ("normal_,std=1" + " " * 988, "1,001 characters"),
        ("normal_\0", "null"),
        (None, "must be a str"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_anything_else_is_refused_at_once(text, words):
    with pytest.raises(ConfigError, match=words):
        create_init_fn(text)


def test_nothing_is_run(tmp_path):
    with pytest.raises(ConfigError):
        create_init_fn(f"normal_,std=open({str(tmp_path / 'made')!r}, 'w').write('1')")
    assert not list(tmp_path.iterdir())


TOKENS = ["1", "9", "0.5", "-", "**", "*", "/", "%", "(", ")", ",", "std=", "'relu'", "None", "."]


@given(st.sampled_from(list(CALLS)), st.lists(st.sampled_from([*TOKENS, "calculate_gain("])))
def test_any_text_gives_an_initialiser_or_a_config_error(name, tokens):
    try:
        init_fn = create_init_fn(f"{name},{''.join(tokens)}")
    except ConfigError:
        return
    assert pickle.loads(pickle.dumps(init_fn)) == init_fn
