"""Small GPTs of megatron-core on gloo ranks. Only the ranks import Megatron, which is slow."""

import functools
import warnings

import torch
import torch.distributed as dist

import shardinit
from tests.support.bits import same_bits

SWIGLU = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
DENSE = {"num_query_groups": 4, "tied": True, **SWIGLU}
MOE = {"num_moe_experts": 4, "add_bias_linear": False, "moe_shared_expert_intermediate_size": 16}
MOE |= SWIGLU


def set_up_rank():
    warnings.simplefilter("ignore")
    from megatron.core import parallel_state

    # Megatron makes dozens of groups for each layout, each with its own threads, and ends only
    # those that name a backend. Share the others between layouts.
    shared = functools.cache(dist.new_group)
    parallel_state.create_group = lambda ranks, backend=None, **options: (
        dist.new_group(ranks) if backend else shared(tuple(ranks))
    )
    # Its constructors ask CUDA for the current device, and for streams.
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = lambda *args, **kwargs: None


def enter_layout(tp=1, pp=1, ep=1, vp=None):
    """Make Megatron's groups, and return the layout as options of a config. Collective.

    The ranks that it leaves over are replicas. Experts are split by `tp` too, where they can be.
    """
    from megatron.core import parallel_state

    layout = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": tp if tp * pp * ep <= dist.get_world_size() else 1,
    }
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**layout, create_gloo_process_groups=False)
    return layout


def gpt(layout, *, tied=False, vocab_size=48, vp_stage=None, positions="learned_absolute", **more):
    """Return a function that builds this rank's part."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    sizes = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 8, "ffn_hidden_size": 48}
    config = TransformerConfig(**sizes | layout | more, pipeline_dtype=torch.float32)
    stage = {"ignore_virtual": False, "vp_stage": vp_stage}
    return functools.partial(
        GPTModel,
        config,
        get_gpt_layer_local_spec(config.num_moe_experts, normalization=config.normalization),
        vocab_size=vocab_size,
        max_sequence_length=16,
        position_embedding_type=positions,
        share_embeddings_and_output_weights=tied,
        pre_process=parallel_state.is_pipeline_first_stage(**stage),
        post_process=parallel_state.is_pipeline_last_stage(**stage),
        vp_stage=vp_stage,
    )


def _place_of(part):
    """Return the index of a ShardedTensor in its global tensor."""
    stacked = part.prepend_axis_num
    own = zip(part.global_offset[stacked:], part.local_shape, strict=True)
    return *part.global_offset[:stacked], *(slice(start, start + size) for start, size in own)


def assembled(*stages):
    """Return the global tensors as Megatron's own checkpoint would have them. Collective.

    Layers and experts are leading dims. Every copy of an element must have the same value.
    """
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    state = [stage.sharded_state_dict() for stage in stages]
    apply_factories(state)
    mine = [
        (part.key, part.global_shape, _place_of(part), part.data.detach().float().numpy())
        for part in nested_values(state)
        if isinstance(part, ShardedTensor)
    ]
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    tensors = {}
    for key, shape, index, values in (part for parts in everyone for part in parts):
        place = tensors.setdefault(key, torch.full(shape, torch.nan))[index]
        values = torch.from_numpy(values)
        assert place.isnan().all() or torch.equal(place, values), f"the copies of {key} differ"
        place.copy_(values)
    assert not any(tensor.isnan().any() for tensor in tensors.values())
    return tensors


def built(build, seed=0, **options):
    model = shardinit.defer(build)
    shardinit.materialize(model, seed=seed, **options)
    return model


def fingerprint(model):
    return shardinit.fingerprint(model, process_group=dist.group.WORLD)


def assert_same(got, want):
    assert got.keys() == want.keys()
    assert not [key for key in want if not same_bits(got[key], want[key])]
