import copy
import pickle
import re

import pydantic
import pytest
import torch
import yaml

from shardinit import ConfigError, ShardConfig

TEXT = """\
sharding_size: 8  # один узел
sub_modules_to_wrap:
  - model.layers.{*}
param_dtype: bf16
offload_to_cpu: true
"""
EXPECTED = {
    "sharding_size": 8,
    "sub_modules_to_wrap": ("model.layers.{*}",),
    "param_dtype": torch.bfloat16,
    "offload_to_cpu": True,
}
DEFAULTS = {
    "sharding_size": "auto",
    "sub_modules_to_wrap": None,
    "reshard_after_forward": True,
    "param_dtype": None,
    "reduce_dtype": None,
    "output_dtype": None,
    "cast_forward_inputs": True,
    "offload_to_cpu": False,
    "pin_memory": True,
    "num_to_forward_prefetch": 0,
    "num_to_backward_prefetch": 0,
    "ignored_modules": (),
    "recompute_modules": (),
    "use_reentrant": False,
    "align_fsdp_param_groups": False,
    "expert_parallel_size": 1,
    "moe_modules": (),
    "reshard_local_experts": True,
}


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "fsdp2.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return ShardConfig.load(path, **options)

    return load


SPELLINGS = {
    "plain": TEXT,
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "upper case": TEXT.replace("bf16", "BF16").replace("true", "TRUE"),
    "torch's name": TEXT.replace("bf16", "torch.bfloat16"),
    "quoted": TEXT.replace("8", '"8"').replace("true", "'True'"),
    "leading zero": TEXT.replace("8", "008"),
    "yes": TEXT.replace("true", "yes"),
    "one string for a list": TEXT.replace("\n  -", ""),
    "empty item": TEXT.replace("{*}", "{*}\n  - # model.head"),
    "empty keys": TEXT + "recompute_modules:\n\nreduce_dtype: None\npin_memory: ~\nmoe_modules: []",
    "document marks": f"---\n{TEXT}---\n",
    "json": '{"sharding_size": 8, "sub_modules_to_wrap": ["model.layers.{*}"],\n'
    ' "param_dtype": "bfloat16", "offload_to_cpu": true}',
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_files_as_people_save_them(load, name):
    assert dict(load(SPELLINGS[name])) == DEFAULTS | EXPECTED


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "---\n", "{}"])
def test_an_empty_file_gives_the_defaults(load, text):
    assert dict(load(text)) == DEFAULTS


def test_patterns_are_text_whatever_yaml_would_make_of_them(load):
    config = load("ignored_modules: &these [1.10, on, 010]\nrecompute_modules: *these")
    assert config.ignored_modules == config.recompute_modules == ("1.10", "on", "010")


def test_a_null_sharding_size_is_one_and_warns(load):
    with pytest.warns(UserWarning, match=r"fsdp2.yaml:2: sharding_size: null means 1"):
        assert load("\nsharding_size: null").sharding_size == 1
    with pytest.warns(UserWarning, match="null means 1"):
        assert ShardConfig(sharding_size=None).sharding_size == 1


def test_a_config_is_a_frozen_value(load):
    config = load(TEXT)
    others = [
        ShardConfig(**EXPECTED),
        ShardConfig(**config.model_dump()),
        load(yaml.safe_dump(config.model_dump(mode="json"))),
        copy.deepcopy(config),
        pickle.loads(pickle.dumps(config)),
    ]
    assert all(other == config and hash(other) == hash(config) for other in others)
    assert config != ShardConfig()
    assert ShardConfig(reshard_after_forward=1) != ShardConfig(reshard_after_forward=True)
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config.sharding_size = 2


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 30)
)
MISTAKES = [
    ("\nshard_size: 8", ":2: unknown key 'shard_size'. Did you mean 'sharding_size'?"),
    ("PARAM_DTYPE: bf16", ":1: unknown key 'PARAM_DTYPE'. Did you mean 'param_dtype'?"),
    ("pin_memory: no\n\npin_memory: no", ":3: 'pin_memory' is repeated; it is first set on line 1"),
    ("moe_modules:\n- a\n- b.{5-2}", ":3: moe_modules: 'b.{5-2}' has a range that runs backwards"),
    ("sub_modules_to_wrap:\n- a\n- b.{*", ":3: sub_modules_to_wrap: 'b.{*' has unbalanced braces"),
    ("moe_modules: a.{0-99999999999}", ":1: moe_modules: 'a.{0-99999999999}' lists an index above"),
    ("param_dtype: bf61", "not 'bf61'. Did you mean 'bf16'?"),
    ("param_dtype: int8", ":1: param_dtype: expected bf16"),
    ("sharding_size: atuo", "Did you mean 'auto'?"),
    ("sharding_size: -1", "or 'auto' for all, not '-1'"),
    ("sharding_size: 0", "not '0'"),
    ("sharding_size: true", "not 'true'"),
    ("sharding_size: 1.000", "not '1.000'"),
    ("sharding_size: [8]", "not ['8']"),
    ("pin_memory: flase", "Did you mean 'false'?"),
    ("reshard_after_forward: 0", "expected true, false or a number of ranks"),
    ("ignored_modules:\n- {0-3}", "Quote a pattern that starts with a brace"),
    ("ignored_modules: [a.{*}]", "Quote a pattern"),
    ("ignored_modules: &a [*a]", ":1: *a stands inside its own anchor"),
    ("ignored_modules: [[a]]", "not a list"),
    ("ignored_modules: {0-3}", "Quote a pattern that starts with a brace"),
    ("ignored_modules:\n\t- a", "Replace tabs with spaces"),
    ("sharding_size:\xa08\npin_memory: no", "Line 1 has a no-break space"),
    ("param_dtype: !!python/name:torch.half", "not the tag"),
    ("sharding_size:8", ":1: expected lines of 'key: value'"),
    ("pin_memory: no\n---\npin_memory: no", ":3: a second document"),
    (
        "a: 1\n# café".encode("cp1252") + b"\n",
        ":2: invalid continuation byte. Save the file as UTF",
    ),
    (BOMB, "with its aliases written out"),
    ("a: " + "[" * 100_000, "nests too deeply"),
    ("#" * 2**20 + "\n", "over 1 MiB"),
]


@pytest.mark.parametrize(("content", "message"), MISTAKES, ids=[m for _, m in MISTAKES])
def test_a_mistake_is_named_with_its_place(load, content, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as caught:
        load(content)
    assert "fsdp2.yaml:" in str(caught.value)


def test_every_mistake_is_listed(load):
    with pytest.raises(ConfigError) as caught:
        load("colour: red\npin_memory: maybe\nsharding_size: x")
    assert sorted(re.findall(r"yaml:(\d)", str(caught.value))) == ["1", "2", "3"]


def test_a_missing_file_and_wrong_arguments(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: cannot read"):
        ShardConfig.load(tmp_path / "absent.yaml")
    with pytest.raises(ConfigError, match="Did you mean 'sharding_size'"):
        ShardConfig(shard_size=2)
    with pytest.raises(ConfigError, match="param_dtype: expected"):
        ShardConfig(param_dtype=torch.int8)


def test_if_not_strict_an_unknown_key_warns_but_a_wrong_value_raises(load):
    with pytest.warns(UserWarning, match=":6: unknown key 'extra'"):
        assert load(TEXT + "extra: {nested: [1]}", strict=False) == ShardConfig(**EXPECTED)
    with pytest.raises(ConfigError):
        load("pin_memory: maybe", strict=False)


MINDSPEED_STYLE = """\
sharding_size: auto
sub_modules_to_wrap:
  - backbone.blocks.{*}
  - transformers_modules.Some-Model_2-7B.modeling_some.SomeLayer
recompute_modules:

reshard_after_forward: False
param_dtype: "bf16"
reduce_dtype: fp32

# Experts
expert_parallel_size: 4
moe_modules:
  - backbone.blocks.{0-20,25}.experts
num_to_forward_prefetch: 1"""


def test_a_file_means_what_plain_yaml_says(load):
    dtypes = {"bf16": torch.bfloat16, "fp32": torch.float32}
    expected = {
        key: tuple(value) if isinstance(value, list) else dtypes.get(value, value)
        for key, value in yaml.safe_load(MINDSPEED_STYLE).items()
        if value is not None
    }
    assert dict(load(MINDSPEED_STYLE)) == DEFAULTS | expected
