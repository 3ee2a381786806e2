import io

import pytest
import transformers
from rich.console import Console
from torch.distributed.tensor import DTensor

import shardinit
from shardinit.cli.plan import JobPlan, Row, show
from tests.cli.commands import invoke, run_commands
from tests.cli.models import Net
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_alone, run_ranks

NET = "tests.cli.models:Net"


@pytest.fixture(scope="module")
def outcomes():
    return run_commands(
        json=("plan", NET, "--world-size", 4, "--rank", 3, "--json"),
        bf16=("plan", NET, "--world-size", 1, "--dtype", "bf16", "--json"),
        text=("plan", NET, "--world-size", 4),
        problem=("plan", "tests.cli.models:unwritten", "--world-size", 2, "--json"),
    )


def test_rows_fold_layers_and_give_shape_placement_and_recipe(outcomes):
    result = outcomes["json"].json
    rows = {row["name"]: row for row in result["tensors"]}
    assert result["parameters"] == sum(parameter.numel() for parameter in Net().parameters())
    assert rows["layers.{0-4}.weight"]["count"] == 5
    assert rows["layers.{0-1,3-4}.bias"]["count"] == 4
    assert rows["layers.{0-4}.weight"]["recipe"].startswith("uniform")
    embed = rows["embed.weight"]
    assert (embed["shape"], embed["local_shape"]) == ([13, 6], [1, 6])
    assert (embed["placement"], embed["tied"]) == ("dim 0 over 4", ["head.weight"])
    assert rows["table"]["placement"] == "whole on each rank"


def test_dtype_applies_to_floats(outcomes):
    assert {row["dtype"] for row in outcomes["bf16"].json["tensors"]} == {"bfloat16", "int64"}


def test_names_print_as_text(outcomes):
    assert outcomes["text"].code == 0
    assert "[bold]x[/red]:smile:" in outcomes["text"].out
    assert "the emptiest (rank 3)" in outcomes["text"].out


def test_a_narrow_terminal_keeps_names_whole(outcomes):
    result = outcomes["json"].json
    rows = [Row(**row) for row in result.pop("tensors")]
    console = Console(file=io.StringIO(), width=60, markup=False, emoji=False)
    show(JobPlan(**result, tensors=rows), console)
    lines = console.file.getvalue().splitlines()
    assert lines[:2] == [
        "[bold]x[/red]:smile:",
        "    2 x 3 float32, dim 0 over 4: 0 x 3 on rank 3",
    ]
    assert "layers.{0-1,3-4}.bias (4 tensors)" in lines


def test_a_problem_comes_with_the_rest_of_the_plan(outcomes):
    result = outcomes["problem"].json
    assert outcomes["problem"].code == 1
    assert "UninitializedError" in result["problems"][0]
    assert "bias" in result["problems"][0]
    assert [row["name"] for row in result["tensors"]] == ["weight", "bias"]


SHARDINGS = {
    "dense": "sharding_size: auto",
    "experts": "sharding_size: 2\nexpert_parallel_size: 2\n"
    "moe_modules: ['model.layers.{*}.mlp.experts']",
}


def bytes_really_held(config, paths):
    held = {}
    for name, path in paths.items():
        model = shardinit.shard(shardinit.defer(transformers.MixtralForCausalLM, config), path)
        shardinit.materialize(model, seed=0)
        tensors = [*model.parameters(), *model.buffers()]
        held[name] = sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in tensors)
    return held


def test_bytes_are_those_that_real_ranks_hold(tmp_path):
    sizes = {"hidden_size": 18, "intermediate_size": 7, "num_local_experts": 6, "vocab_size": 33}
    config = transformers.MixtralConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=3, num_key_value_heads=1
    )
    config.architectures = ["MixtralForCausalLM"]
    config.save_pretrained(tmp_path)
    paths = {name: tmp_path / f"{name}.yaml" for name in SHARDINGS}
    for name, path in paths.items():
        path.write_text(SHARDINGS[name])
    ranks = run_ranks(4, bytes_really_held, config, paths)
    command = ("plan", tmp_path, "--world-size", 4, "--rank", 2, "--json", "--config")
    outcomes = run_commands(**{name: (*command, path) for name, path in paths.items()})
    for name in SHARDINGS:
        held, result = [rank[name] for rank in ranks], outcomes[name].json
        assert min(held) < max(held)
        assert (result["min_rank_bytes"], result["max_rank_bytes"]) == (min(held), max(held))
        assert result["rank_bytes"] == held[2]
        assert held[result["emptiest_rank"]] == min(held)


def plan_measured(path):
    with peak_growth() as growth:
        outcome = invoke("plan", path, "--world-size", 2048, "--dtype", "bf16", "--json")
    return outcome.json, growth.bytes


@pytest.mark.parametrize("layers", [6, pytest.param(126, marks=pytest.mark.sweep)])
def test_llama_405b_on_2048_ranks_allocates_nothing(tmp_path, layers):
    sizes = {"vocab_size": 128256, "hidden_size": 16384, "intermediate_size": 53248}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=layers, num_attention_heads=128, num_key_value_heads=8
    )
    config.architectures = ["LlamaForCausalLM"]
    config.to_json_file(tmp_path / "405b.json")
    result, growth = run_alone(plan_measured, tmp_path / "405b.json")
    assert result["parameters"] == 405_853_388_800 - (126 - layers) * 3_187_703_808
    assert 1 < result["max_rank_bytes"] / (2 * result["parameters"] / 2048) < 1.02
    assert len(result["tensors"]) < 20
    assert growth < 300 * MiB
