"""A MindSpeed-MM job file means what its own trainer takes it to mean."""

import copy
import pickle
import re

import pytest
import yaml
from torch.distributed.fsdp import FSDPModule

import shardinit
from shardinit import ConfigError, ShardConfig
from shardinit.integrations.mindspeed import expert_plan
from shardinit.parallel.config import as_config, settings
from shardinit.parallel.selection import select
from tests.parallel.models import Stacked, Toy
from tests.support.ranks import fake_rank

JOB = """\
parallel:
  fully_shard_parallel_size: 4  # один узел
  fsdp_plan:
    apply_modules: &layers
      - layers.{*}
    param_dtype: bf16
    cpu_offload: true
  expert_parallel_size: 2
  ep_plan:
    apply_modules:
      - layers.{*}.experts
data:
  path: &path /data/train.jsonl
  sources:
    - {path: *path, weight: 0.5}
features:
  loss_cfg: {loss_type: default}
  recompute: true
  recompute_plan:
    apply_modules: *layers
training:
  lr: 1.0e-5
"""
FLAT = ShardConfig(
    sharding_size=4,
    sub_modules_to_wrap="layers.{*}",
    param_dtype="bf16",
    offload_to_cpu=True,
    expert_parallel_size=2,
    moe_modules="layers.{*}.experts",
    recompute_modules="layers.{*}",
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "job.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return ShardConfig.load(path, **options)

    return load


def under_parallel(*lines):
    """The job, with more lines from line 2 on."""
    return JOB.replace("parallel:\n", "parallel:\n" + "".join(f"  {line}\n" for line in lines), 1)


SPELLINGS = {
    "plain": JOB,
    "bom": JOB.encode("utf-8-sig"),
    "utf-16": JOB.encode("utf-16"),
    "crlf": JOB.replace("\n", "\r\n"),
    "upper case": JOB.replace("bf16", "BF16").replace("true", "TRUE"),
    "quoted": JOB.replace(": 4", ': "4"').replace("true", "'True'"),
    "one string for a list": JOB.replace("\n      -", ""),
    "empty keys": under_parallel("tp_plan:", "data_parallel_size: null", "pregather: ~"),
    "sizes of one": under_parallel("tensor_parallel_size: 1", "ulysses_parallel_size: 1"),
    "document marks": f"---\n{JOB}...\n",
    "rewritten": yaml.safe_dump(yaml.safe_load(JOB)),
    "flow style": yaml.safe_dump(yaml.safe_load(JOB), default_flow_style=True),
    "merged": "base: &base {param_dtype: fp16, cpu_offload: true}\n"
    + JOB.replace("cpu_offload: true", "<<: *base"),
    "other sections are not checked": JOB + "  lr: 1\n  plugin: !!python/name:os.sep\n",
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("strict", [True, False])
def test_job_files_as_people_save_them(load, name, strict):
    assert load(SPELLINGS[name], strict=strict) == FLAT


def test_a_mapping_serves_as_the_file_does():
    assert as_config(yaml.safe_load(JOB), strict=True) == FLAT


def test_every_key_of_the_plans_reaches_its_flat_key():
    plan = {
        "ignored_modules": ["side"],
        "reduce_dtype": "fp32",
        "output_dtype": "fp16",
        "cast_forward_inputs": False,
        "reshard_after_forward": False,
        "num_to_forward_prefetch": 2,
        "num_to_backward_prefetch": 3,
    }
    job = yaml.safe_load(JOB)
    job["parallel"]["fsdp_plan"] |= plan
    job["parallel"]["expert_fully_shard_parallel_size"] = 1
    job["features"]["recompute_plan"]["use_reentrant"] = True
    expected = dict(FLAT) | plan | {"reshard_local_experts": False, "use_reentrant": True}
    assert as_config(job, strict=True) == ShardConfig(**expected)


@pytest.mark.parametrize("text", ["parallel:", "parallel: {}", "features:\ndata: 1"])
def test_absent_keys_shard_only_the_root_over_all_ranks(load, text):
    assert load(text) == ShardConfig(sub_modules_to_wrap=[])


def test_a_plan_that_is_switched_off_does_nothing(load):
    assert load(JOB.replace("recompute: true", "recompute: false")).recompute_modules == ()
    alone = load(JOB.replace("expert_parallel_size: 2", "expert_parallel_size: 1"))
    assert select(Toy(), alone).experts == {}  # nor need its patterns match


def test_the_number_one_is_true_for_resharding(load):
    text = JOB.replace("cpu_offload: true", "reshard_after_forward: 1")
    assert load(text).reshard_after_forward is True


MISTAKES = [
    (under_parallel("tensor_parallel_size: 2"), ":2: parallel.tensor_parallel_size: shard applies"),
    (under_parallel("ulysses_parallel_size: 2"), ":2: parallel.ulysses_parallel_size: shard can"),
    (under_parallel("ring_attention_size: 2"), ":2: parallel.ring_attention_size: shard cannot"),
    (under_parallel("vocab_parallel_size: 2"), ":2: parallel.vocab_parallel_size: shard cannot"),
    (under_parallel("expert_data_parallel_size: 2"), ":2: parallel.expert_data_parallel_size: a"),
    (
        JOB.replace("  ep_plan:\n", "  ep_plan:\n    apply_efsdp_modules: head\n"),
        ":10: parallel.ep_plan.apply_efsdp_modules: shard applies FSDP2 to the very modules",
    ),
    (
        JOB.replace("  ep_plan:\n", "  ep_plan:\n    dispatcher: all2all\n"),
        "not 'all2all'. Did you mean 'alltoall'?",
    ),
    (JOB.replace("bf16", "bf61"), ":6: parallel.fsdp_plan.param_dtype: expected bf16"),
    (JOB.replace(": 4", ": -1"), ":2: parallel.fully_shard_parallel_size: expected a number"),
    (JOB.replace("{*}.experts", "{*.experts"), ":11: parallel.ep_plan.apply_modules: 'layers.{*."),
    (JOB.replace("{*}.experts", "?.experts"), ":11: parallel.ep_plan.apply_modules: 'layers.?.e"),
    (JOB.replace("{*}.experts", "*.experts"), "has a '*' outside braces"),
    (JOB.replace("cpu_offload", "param_dtype"), ":7: 'param_dtype' is repeated; it is first set"),
    (
        JOB.replace("parallel:\n", "paralel:\n"),
        ":1: unknown key 'paralel'. Did you mean 'parallel'",
    ),
    (JOB.replace("features:", "Feature:"), ":16: unknown key 'Feature'. Did you mean 'features'"),
    (JOB + "recompute: true", ":23: 'recompute' is outside the sections"),
    (JOB + "sharding_size: 2", "Did you mean parallel.fully_shard_parallel_size?"),
    ("fsdp_plan:\n  param_dtype: bf16", "Did you mean parallel.fsdp_plan?"),
    ("parallel: auto", ":1: parallel: expected indented lines of 'key: value', not 'auto'"),
    ("parallel:\n  fsdp_plan:\n  - head", ":2: parallel.fsdp_plan: expected indented lines"),
    (JOB + "  path: &path again", ":23: not valid YAML: this anchor is already set on line 13"),
    ("parallel: &all\n  fsdp_plan: *all", ":2: *all stands inside its own anchor"),
]


@pytest.mark.parametrize(("content", "message"), MISTAKES, ids=[m for _, m in MISTAKES])
@pytest.mark.parametrize("strict", [True, False])
def test_a_mistake_is_named_with_its_place(load, content, message, strict):
    with pytest.raises(ConfigError, match=re.escape(message)) as caught:
        load(content, strict=strict)
    assert "job.yaml:" in str(caught.value)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("fsdp_plans: 1", "'fsdp_plan'"),
        ("reduce_dtype: fp32", "parallel.fsdp_plan.reduce_dtype"),
        ("sharding_size: 2", "parallel.fully_shard_parallel_size"),
    ],
)
def test_an_unknown_key_raises_or_if_not_strict_warns(load, line, hint):
    message = rf"job.yaml:2: unknown key '\w+' under parallel. Did you mean {hint}\?"
    with pytest.raises(ConfigError, match=message):
        load(under_parallel(line))
    with pytest.warns(UserWarning, match=message):
        assert load(under_parallel(line), strict=False) == FLAT


def test_a_flat_file_with_a_stray_section_is_still_flat(load):
    with pytest.warns(UserWarning, match="unknown key 'features'"):
        assert load("sharding_size: 2\nfeatures: {a: 1}", strict=False).sharding_size == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (under_parallel("recompute: true"), ":2: parallel.recompute: this recomputes nothing"),
        (under_parallel("context_parallel_size: 2"), ":2: parallel.context_parallel_size: this"),
        (JOB.replace("true\n  expert", "true\n    pregather: true\n  expert"), ":8: parallel.fsdp"),
        (
            JOB.replace("features:", "features:\n  enable_chunk_loss: true"),
            ":17: features.enable_chunk_loss: shard leaves this out",
        ),
    ],
)
def test_a_key_that_changes_no_result_warns(load, content, message):
    with pytest.warns(UserWarning, match=re.escape(message)):
        assert load(content) == FLAT


def test_experts_are_split_only_if_some_are_listed(load):
    with pytest.warns(UserWarning, match=":2: parallel.expert_parallel_size: no experts are split"):
        assert load("parallel:\n  expert_parallel_size: 8").expert_parallel_size == 1


def test_one_shard_warns_where_mindspeed_would_use_ddp(load):
    text = JOB.replace(": 4", ": 1")
    with pytest.warns(UserWarning, match=":2: parallel.fully_shard_parallel_size: with 1, Mind"):
        assert load(text).sharding_size == 1
    assert load(text + "  init_model_with_meta_device: true").sharding_size == 1


def test_copies_keep_what_no_flat_key_says(load):
    config = load(JOB.replace("  ep_plan:\n", "  ep_plan:\n    dispatcher: mc2\n"))
    assert expert_plan(config).dispatcher == "mc2" != expert_plan(FLAT).dispatcher
    assert settings(config) != settings(load(JOB))
    for other in (
        copy.deepcopy(config),
        pickle.loads(pickle.dumps(config)),
        as_config(config.model_copy(), strict=True),
    ):
        assert settings(other) == settings(config)
    with pytest.warns(UserWarning, match=":10: parallel.ep_plan.dispatcher: mc2 is for an ep_for"):
        select(Toy(Stacked), config)


def blocks(**plan):
    return list(select(Toy(), as_config({"parallel": {"fsdp_plan": plan}}, strict=True)).blocks)


def test_a_pattern_may_match_nothing_so_long_as_one_does():
    assert blocks(apply_modules=["mtp", "layers.{2-9}"]) == ["layers.2"]
    assert blocks(apply_modules="layers.{*}", ignored_modules=["tower", "layers.{0-1}"]) == [
        "layers.2"
    ]
    with pytest.raises(ConfigError, match=r"fsdp_plan.ignored_modules: 'tower' matches no module"):
        blocks(apply_modules="head", ignored_modules="tower")
    with pytest.raises(ConfigError, match=r"fsdp_plan.apply_modules: 'layer.\{\*\}' matches no mo"):
        blocks(apply_modules=["mtp", "layer.{*}"])
    with pytest.raises(ConfigError, match=r"fsdp_plan.hook_modules: 'mtp' matches no module"):
        blocks(apply_modules="head", hook_modules="mtp")


def test_a_star_stands_only_for_a_number():
    assert blocks(apply_modules=["layers.0.{*}", "head"]) == ["head"]
    with pytest.raises(ConfigError, match="stands only for a number"):
        blocks(apply_modules="layers.0.{*}")


def test_units_are_prefetched_in_the_order_of_their_patterns():
    order = blocks(apply_modules=["head", "side.{*}", "layers.{0-1}", "side", "embed"])
    assert order == ["head", "side", "side.0", "side.1", "side.2", "layers.0", "layers.1", "embed"]


def test_a_unit_inside_a_hook_module_is_gathered_with_it():
    listed = ["embed", "layers.{*}.up", "head"]
    expected = ["embed", "layers.0", "layers.1", "layers.2.up", "head"]
    assert blocks(apply_modules=listed, hook_modules="layers.{0-1}") == expected


def test_no_listed_module_wraps_only_the_root():
    with fake_rank(0, 2):
        model = shardinit.shard(shardinit.defer(Toy), {"parallel": {"fsdp_plan": None}})
    assert [module for module in model.modules() if isinstance(module, FSDPModule)] == [model]
