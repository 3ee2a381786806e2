"""A Megatron GPT has the same bits in every layout. Megatron's own metadata assembles them."""

import functools
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardinit
from tests.integrations.megatron.models import (
    DENSE,
    MOE,
    assembled,
    assert_same,
    built,
    enter_layout,
    fingerprint,
    gpt,
    set_up_rank,
)
from tests.integrations.stacks.machine import with_prompt_frees
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_ranks

# As (tp, pp, ep). With (2, 1, 4) and the like, the experts use the ranks of tp once more.
LAYOUTS = [each for each in itertools.product((1, 2, 4), repeat=3) if 1 < math.prod(each) <= 4]
LAYOUTS += [pytest.param(*each, marks=pytest.mark.sweep) for each in [(2, 2, 2), (2, 1, 4)]]


@functools.cache
def unsplit(kind):
    """The tensors and the fingerprint of a whole model, which each rank builds alone."""
    model = built(gpt(enter_layout(), **{"dense": DENSE, "moe": MOE}[kind]))
    return assembled(model), shardinit.fingerprint(model)


def _has_the_bits_of_one_rank(tp, pp, ep):
    kinds = {"moe": MOE} | ({"dense": DENSE} if ep == 1 else {})
    wanted = {kind: unsplit(kind) for kind in kinds}
    layout = enter_layout(tp, pp, ep)
    for kind, options in kinds.items():
        is_mixed = max(tp, pp, ep) == 2 and tp * pp * ep > 2  # these get the slower checks too
        for on_cpu in (False, True) if is_mixed else (False,):
            model = built(gpt(layout, use_cpu_initialization=on_cpu, **options))
            assert fingerprint(model) == wanted[kind][1]
        if is_mixed:
            assert_same(assembled(model), wanted[kind][0])
            assert not shardinit.audit(model, process_group=dist.group.WORLD)


@pytest.mark.parametrize(("tp", "pp", "ep"), LAYOUTS)
def test_every_layout_has_the_bits_of_one_rank(on_ranks, tp, pp, ep):
    on_ranks(_has_the_bits_of_one_rank, tp, pp, ep)


def _prints_in(layouts):
    set_up_rank()
    sizes = {"num_layers": 3, "hidden_size": 24, "num_attention_heads": 6, "num_query_groups": 3}
    moe = MOE | {"num_moe_experts": 6, "moe_shared_expert_intermediate_size": 12}
    return [
        (kind, fingerprint(built(gpt(layout, **options | sizes), process_group=dist.group.WORLD)))
        for layout in (enter_layout(**each) for each in layouts)
        for kind, options in {"dense": DENSE, "moe": moe}.items()
        if kind == "moe" or layout["expert_model_parallel_size"] == 1
    ]


@pytest.mark.sweep
def test_three_ranks_have_the_fingerprint_of_one():
    (alone,) = run_ranks(1, _prints_in, [{}])
    for prints in run_ranks(3, _prints_in, [{"tp": 3}, {"pp": 3}, {"ep": 3}]):
        assert set(prints) == set(alone)


def _has_megatrons_distributions():
    for kind, options in {"dense": DENSE, "moe": MOE}.items():
        ours, _ = unsplit(kind)
        torch.manual_seed(0)
        theirs = assembled(gpt(enter_layout(), use_cpu_initialization=True, **options)())
        assert ours.keys() == theirs.keys()
        for key, tensor in theirs.items():
            if tensor.std() == 0:
                assert torch.equal(ours[key], tensor), key
            else:
                assert ours[key].std() / tensor.std() == pytest.approx(1, abs=0.15), key
        drawn = [t.flatten(0, -2) for t in ours.values() if t.std() > 0]
        rows = [tuple(row) for tensor in drawn for row in tensor[:, :4].tolist()]
        assert len(set(rows)) == len(rows), "some layers, experts or halves are copies"


def test_the_values_have_megatrons_distributions_and_no_copies(on_ranks):
    on_ranks(_has_megatrons_distributions)


def _same_in_two_layouts(options):
    want = assembled(built(gpt(enter_layout(), **options)))
    build = gpt(enter_layout(tp=2, pp=2), **options)
    assert_same(assembled(built(build, process_group=dist.group.WORLD)), want)


@torch.no_grad()
def _scaled(tensor):
    nn.init.trunc_normal_(tensor).mul_(0.5)


def test_a_scale_from_the_shape_follows_the_global_shape(on_ranks):
    options = {"init_method": nn.init.xavier_uniform_, "embedding_init_method": _scaled}
    on_ranks(_same_in_two_layouts, DENSE | options)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        DENSE | {"output_layer_init_method": nn.init.orthogonal_, "params_dtype": torch.bfloat16},
        MOE | {"moe_layer_freq": [0, 1, 1, 1], "positions": "rope", "qk_layernorm": True},
        MOE | {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"},
        {"num_moe_experts": 2, "add_bias_linear": False, "add_qkv_bias": True},
    ],
    ids=["orthogonal_bf16", "dense_then_moe", "router_buffers", "no_swiglu"],
)
def test_other_configs(on_ranks, options):
    on_ranks(_same_in_two_layouts, options)


def _uneven_and_virtual_stages():
    want, print_ = unsplit("dense")
    uneven = gpt(enter_layout(tp=2, pp=2), num_layers_in_first_pipeline_stage=1, **DENSE)
    assert fingerprint(built(uneven)) == print_
    layout = enter_layout(tp=2, pp=2, vp=2)
    builds = [gpt(layout, vp_stage=stage, **DENSE) for stage in range(2)]
    assert_same(assembled(*map(built, builds)), want)
    together = built(lambda: nn.ModuleList(build() for build in builds))
    assert_same(assembled(*together), want)
    assert fingerprint(together) == print_


def test_uneven_and_virtual_stages(on_ranks):
    on_ranks(_uneven_and_virtual_stages)


def _ignores_the_trackers_seeds():
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    class Forking(nn.Module):
        """It draws its own shard under the tracker, as Transformer Engine's layers do."""

        def __init__(self, size):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(8 // size, 4))
            with get_cuda_rng_tracker().fork():
                nn.init.normal_(self.weight)

        def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
            from megatron.core.utils import make_tp_sharded_tensor_for_checkpoint as split

            key = f"{prefix}weight"
            return {key: split(self.weight, key, prepend_offsets=sharded_offsets)}

    def build(tp):
        model = gpt(layout, **DENSE)()
        for layer in model.decoder.layers:
            layer.extra = Forking(tp)
        return model

    state = torch.Generator().manual_seed(dist.get_rank()).get_state()
    get_cuda_rng_tracker().set_states({"model-parallel-rng": state})
    found = []
    for tp, pp in [(1, 1), (2, 2)]:
        layout = enter_layout(tp, pp)
        found.append(assembled(built(functools.partial(build, tp))))
    assert_same(*found)
    assert found[0]["decoder.layers.extra.weight"].unique().numel() == 4 * 8 * 4
    assert get_cuda_rng_tracker().get_states()["model-parallel-rng"] is state


def test_the_trackers_seeds_differ_by_rank_and_the_shards_are_one_draw(on_ranks):
    on_ranks(_ignores_the_trackers_seeds)


def _edits_and_rules_use_global_tensors():
    def add_adapters(model):
        for layer in model.decoder.layers:
            layer.self_attention.adapter = nn.Linear(4, 4)
            layer.mlp.linear_fc1.weight.data[:5] = 0

    found = []
    uneven = {"num_layers_in_first_pipeline_stage": 1}  # so local and global numbers overlap
    for layout, options in [({}, DENSE), ({"tp": 2, "pp": 2}, DENSE | uneven)]:
        model = shardinit.defer(gpt(enter_layout(**layout), **options))
        shardinit.defer(add_adapters, model)
        rules = {
            "decoder.layers.{*}.mlp.linear_fc2.weight": nn.init.kaiming_uniform_,
            "decoder.layers.{*}.self_attention.linear_qkv": nn.init.normal_,
            "RowParallelLinear": nn.init.uniform_,
        }
        shardinit.materialize(model, seed=0, rules=rules)
        found.append(assembled(model))
    assert_same(*found)
    assert found[1]["decoder.layers.mlp.linear_fc1.weight"].eq(0).sum() == 4 * 5 * 32


def test_edits_and_rules_use_global_tensors(on_ranks):
    on_ranks(_edits_and_rules_use_global_tensors)


def _parts_keep_their_place():
    want, _ = unsplit("dense")
    model = shardinit.defer(gpt(enter_layout(tp=2, pp=2), **DENSE))
    shardinit.materialize(model.decoder.layers[0].mlp.linear_fc1, seed=0)
    shardinit.materialize(model.decoder.layers[1], seed=0)
    shardinit.materialize(model, seed=0)
    assert_same(assembled(model), want)
    build = gpt(enter_layout(pp=4), **DENSE)
    pair = built(lambda: nn.ModuleDict({"student": build(), "teacher": build()}))
    student, teacher = (
        assembled(each)["decoder.layers.mlp.linear_fc1.weight"] for each in pair.values()
    )
    assert (student != teacher).all()


def test_parts_keep_their_place_and_two_models_differ(on_ranks):
    on_ranks(_parts_keep_their_place)


def _peak(folder, on_cpu):
    with_prompt_frees()
    sizes = {"hidden_size": 1024, "ffn_hidden_size": 4096, "vocab_size": 32768, "num_layers": 2}
    layout = enter_layout(tp=4)
    built(gpt(layout, **DENSE))  # imports
    build = gpt(layout, use_cpu_initialization=on_cpu, **DENSE | sizes)
    with peak_growth() as drawing:
        model = built(build)
    shard = sum(parameter.nbytes for parameter in model.parameters())
    assert 50 * MiB < shard <= drawing.bytes + 8 * MiB <= shard + 64 * MiB
    if not on_cpu:
        with peak_growth() as saving:
            shardinit.save(model, folder)
        with peak_growth() as loading:
            built(build, checkpoint=folder)
        assert saving.bytes <= 64 * MiB
        assert loading.bytes <= shard + 64 * MiB


@pytest.mark.parametrize("on_cpu", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_a_ranks_peak_is_its_shard(on_ranks, tmp_path, on_cpu):
    """The whole embedding alone takes 128 MiB, which Megatron's CPU initialisation allocates."""
    on_ranks(_peak, tmp_path, on_cpu)
