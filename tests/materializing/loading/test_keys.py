import pytest

from shardinit import CheckpointError
from shardinit.materializing.loading.keys import renamed, suggest_key_map
from shardinit.sources import LazyTensor


def names_for(keys, key_map=None, names=()):
    tensors = {key: LazyTensor(key, (), None, None, None) for key in keys.split()}
    return " ".join(renamed(tensors, key_map, names))


@pytest.mark.parametrize(
    ("keys", "key_map", "expected"),
    [
        ("app.model.w app.step", {"app.model.": ""}, "w app.step"),
        ("model.w model_ema.w", {"model": ""}, "w model_ema.w"),
        ("model.model.w", {"model.": ""}, "model.w"),
        ("w b", {"": "backbone."}, "backbone.w backbone.b"),
        ("m.w m.head.w", {"m.": "", "m.head.": "out."}, "w out.w"),
        ("a.w b.w", {"a": "b", "b": "a"}, "b.w a.w"),
        ("w head.w head.b", {"head.w": None}, "w head.b"),
        ("l.1.w l.10.w", {"l.1": "first"}, "first.w l.10.w"),
        ("W B", lambda key: key.lower() if key == "W" else None, "w"),
        ("model._orig_mod.a._checkpoint_wrapped_module.w", {"model.a": "b"}, "b.w"),
    ],
)
def test_key_map(keys, key_map, expected):
    assert names_for(keys, key_map) == expected


def test_the_model_decides_whether_module_is_a_wrapper():
    assert names_for("module.w a.module.w", names={"w", "a.w"}) == "w a.w"
    assert names_for("module.w", names={"module.w", "w"}) == "module.w"
    assert names_for("module.module.w", names={"module.w"}) == "module.w"
    assert names_for("module.legacy.gamma", names={"w"}) == "legacy.gamma"


@pytest.mark.parametrize(
    ("key_map", "error", "message"),
    [
        ({"a": "b"}, CheckpointError, "'a.w' and 'b.w' both stand for 'b.w'"),
        ({r"^a\.": ""}, CheckpointError, "not a regular expression"),
        ("a.", TypeError, "map prefixes to prefixes"),
        ({"a": 1}, TypeError, "map prefixes to prefixes"),
        (lambda key: True, TypeError, "string or None"),
    ],
)
def test_bad_key_maps(key_map, error, message):
    with pytest.raises(error, match=message):
        names_for("a.w b.w", key_map)


def test_suggestions():
    assert suggest_key_map(["a.w", "a.b"], ["app.m.a.w", "app.m.a.b", "step"]) == {"app.m.": ""}
    assert suggest_key_map(["net.a.w", "net.a.b"], ["a.w", "a.b"]) == {"": "net."}
    assert suggest_key_map(["head.w"], ["pooler.w"]) is None
