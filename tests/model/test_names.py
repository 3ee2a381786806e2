import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from shardinit.errors import ConfigError
from shardinit.model.matching import match_modules, match_tensors
from shardinit.model.paths import canonical, named_modules
from shardinit.model.patterns import Pattern
from tests.support.ranks import fake_rank


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.norm = nn.LayerNorm(2)
        self.act = nn.ReLU()
        self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(experts))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Module()
        self.model.layers = nn.ModuleList(Block(3 if i else 0) for i in range(12))
        self.head_1 = nn.Linear(2, 2)
        self.head_2 = nn.Linear(2, 2, bias=False)


def layers(*indices, suffix=""):
    return [f"model.layers.{i}{suffix}" for i in indices]


def test_names_are_those_of_torch_when_nothing_is_wrapped():
    model = Model()
    model.again = model.head_1
    assert list(named_modules(model)) == list(model.named_modules(remove_duplicate=False))


def test_wrappers_do_not_change_names():
    model = Model()
    plain = dict(model.named_modules())
    model.model.layers[1] = torch.compile(checkpoint_wrapper(model.model.layers[1]))
    assert {canonical(name) for name, _ in model.named_modules()} == set(plain)
    with fake_rank(0, 2):
        for wrapped in (nn.DataParallel(model), nn.parallel.DistributedDataParallel(model)):
            assert dict(named_modules(torch.compile(wrapped))) == plain
    assert [name for name, _ in named_modules(model)].count("model.layers.1") == 3
    assert match_modules("model.layers.1", model) == {"model.layers.1": plain["model.layers.1"]}


def test_a_child_called_module_and_a_reference_to_a_parent():
    model = nn.ModuleDict({"module": nn.Linear(1, 1)})
    model.module.parent = model
    assert [name for name, _ in named_modules(model)] == ["", "module"]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("head_1", ["head_1"]),
        ("head_{1,2}", ["head_1", "head_2"]),
        ("model.layers.{*}", layers(*range(12))),
        (" model.layers.{0-2, 5,10 - 11} ", layers(0, 1, 2, 5, 10, 11)),
        ("model.layers.{1}", layers(1)),
        ("model.layers.{*}.experts.{2}", layers(*range(1, 12), suffix=".experts.2")),
        ("model.layers.{1-2}.experts.{0}", layers(1, 2, suffix=".experts.0")),
        ("model.layers.1._checkpoint_wrapped_module.norm", layers(1, suffix=".norm")),
        ("Block", layers(*range(12))),
        (f"{__name__}.Block", layers(*range(12))),
        ("torch.nn.LayerNorm", layers(*range(12), suffix=".norm")),
        (["model.layers.{3,1-3}", "Block"], layers(*range(12))),
        ([], []),
    ],
)
def test_patterns_select_modules(patterns, expected):
    assert list(match_modules(patterns, Model())) == expected


@pytest.mark.parametrize("folder", ["Tiny-1.5B", "Tiny_hyphen_1_dot_5B.0a1b2c"])
def test_a_class_path_may_hold_hyphens_and_matches_subclasses(folder):
    base = type("Layer", (nn.Module,), {"__module__": f"transformers_modules.{folder}.modeling"})
    model = nn.Sequential(nn.ReLU(), type("Derived", (base,), {})())
    assert list(match_modules("transformers_modules.Tiny-1.5B.modeling.Layer", model)) == ["1"]


def test_a_shared_module_counts_once():
    assert list(match_modules("{*}", nn.Sequential(*[nn.Linear(1, 1)] * 3))) == ["0"]


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)).map(sorted), min_size=1))
def test_ranges_are_inclusive(ranges):
    pattern = Pattern.parse("x.{" + ",".join(f"{a}-{b}" for a, b in ranges) + "}")
    listed = sorted({i for a, b in ranges for i in range(a, b + 1)})
    assert [i for i in range(20) if pattern.matches_name(f"x.{i}")] == listed
    assert list(pattern.missing([])) == [f"x.{i}" for i in listed]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("model.layer.{*}", "matches no module. Did you mean 'model.layers.{*}'?"),
        ("layers.{0-3}.norm", "Did you mean 'model.layers.{0-3}.norm'?"),
        ("model.layers.12", "Did you mean 'model.layers.{*}'?"),
        ("Blok", "Did you mean 'Block'?"),
        ("elsewhere.Block", "Did you mean 'Block'?"),
        ("model.layers.{10-12}", "does not exist: model.layers.12."),
        ("model.layers.{0-1}.experts.{*}", "does not exist: model.layers.0.experts.{*}."),
        ("model.layers.{0-999999}.experts.{0-999999}", "model.layers.0.experts.2 and more"),
        ("model.layers.{5-2}", "Did you mean 'model.layers.{2-5}'?"),
        ("model.layers.{*", "unbalanced braces. Did you mean 'model.layers.{*}'?"),
        ("model.layers.{{0-3}.norm", "Did you mean 'model.layers.{0-3}.norm'?"),
        ("model.layers.*", "Did you mean 'model.layers.{*}'?"),
        ("model..layers.", "Did you mean 'model.layers'?"),
        ("model.layers.{}", "indices and ranges such as"),
        ("model.layers.{-1}", "indices and ranges such as"),
        ("model.layers.{0-99999999999999}", "above 999999"),
        ("{*}" * 30 + "x", "more than two pairs"),
        ("x" * 5000, "longer than"),
        ("", "empty name"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_pattern_says_how_to_fix_it(pattern, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        match_modules(pattern, Model())


def test_on_miss_takes_the_message_and_keeps_what_exists():
    messages = []
    found = match_modules(["nothing", "model.layers.{11-12}"], Model(), on_miss=messages.append)
    assert list(found) == layers(11)
    assert len(messages) == 2


@pytest.mark.parametrize(
    ("pattern", "regex"),
    [
        ("head_1.bias", r"head_1\.bias"),
        ("head_1", r"head_1\..*"),
        ("model.layers.1", r"model\.layers\.1\..*"),
        ("model.layers.{*}.norm.weight", r".*norm\.weight"),
        ("Linear", r".*(head|experts).*"),
        ("Model", r".*"),
    ],
)
def test_patterns_select_tensors(pattern, regex):
    model = Model()
    names = list(model.state_dict())
    assert match_tensors(pattern, model, names) == {n for n in names if re.fullmatch(regex, n)}


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("head_1.wieght", "Did you mean 'head_1.weight'"), ("ReLU", "hold no tensor")],
)
def test_a_pattern_for_no_tensor_is_an_error_if_strict(pattern, message):
    model = Model()
    with pytest.raises(ConfigError, match=message):
        match_tensors(pattern, model, model.state_dict())
    assert match_tensors(pattern, model, model.state_dict(), strict=False) == set()


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("{**}.c", ["c", "a.c", "a.0.b.c"]),
        ("a.{**}", ["a", "a.c", "a.0.b.c", "a.bc"]),
        ("a.{**}.c", ["a.c", "a.0.b.c"]),
        ("{**}.{0-1}.{**}", ["a.0.b.c"]),
    ],
)
def test_two_stars_stand_for_any_number_of_parts(pattern, matched):
    names = ["c", "a", "a.c", "a.0.b.c", "a.bc", "ac"]
    assert list(filter(Pattern.parse(pattern).matches_name, names)) == matched


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("a{**}", "whole dotted parts"), ("{**}." * 4 + "a", "three"), ("**.a", r"'\{\*\*\}\.a'")],
)
def test_misplaced_stars_are_explained(pattern, message):
    with pytest.raises(ConfigError, match=message):
        Pattern.parse(pattern)
