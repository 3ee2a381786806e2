"""The keys of the `parallel:` and `features:` sections of a MindSpeed-MM job file."""

from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator

from shardinit.parallel.config import (
    Count,
    Dtype,
    Flag,
    Listed,
    PatternText,
    Size,
    SizeOrAuto,
    expected,
    is_given,
    lower_text,
)

_PLAN = "parallel.fsdp_plan"

# Where a job file has each flat key.
PATHS = {
    "sharding_size": "parallel.fully_shard_parallel_size",
    "sub_modules_to_wrap": f"{_PLAN}.apply_modules",
    "ignored_modules": f"{_PLAN}.ignored_modules",
    "param_dtype": f"{_PLAN}.param_dtype",
    "reduce_dtype": f"{_PLAN}.reduce_dtype",
    "output_dtype": f"{_PLAN}.output_dtype",
    "cast_forward_inputs": f"{_PLAN}.cast_forward_inputs",
    "reshard_after_forward": f"{_PLAN}.reshard_after_forward",
    "num_to_forward_prefetch": f"{_PLAN}.num_to_forward_prefetch",
    "num_to_backward_prefetch": f"{_PLAN}.num_to_backward_prefetch",
    "offload_to_cpu": f"{_PLAN}.cpu_offload",
    "expert_parallel_size": "parallel.expert_parallel_size",
    "moe_modules": "parallel.ep_plan.apply_modules",
    "reshard_local_experts": "parallel.expert_fully_shard_parallel_size",
    "recompute_modules": "features.recompute_plan.apply_modules",
    "use_reentrant": "features.recompute_plan.use_reentrant",
}

_DISPATCHERS = ("alltoall", "allgather", "mc2", "mc2_udma", "chunkmoe", "megamoe")


def _dispatcher(value: object) -> str:
    if lower_text(value) not in _DISPATCHERS:
        raise expected(f"one of {', '.join(_DISPATCHERS)}", value, _DISPATCHERS)
    return lower_text(value)


def _without_wildcard(pattern: str) -> str:
    """A '?' would be taken for part of a name, and match nothing in silence."""
    if "?" in pattern:
        raise ValueError(f"{pattern!r} has a '?'. Write the name out, or '{{*}}' for a number.")
    return pattern


_Patterns = Annotated[tuple[Annotated[PatternText, AfterValidator(_without_wildcard)], ...], Listed]
_Unread = Annotated[None, BeforeValidator(lambda _: None)]


class Keys(pydantic.BaseModel):
    """A section. Its unknown keys are reported apart, since they may only warn."""

    model_config = pydantic.ConfigDict(frozen=True, extra="ignore", arbitrary_types_allowed=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _given(cls, values: Any) -> dict[str, Any]:
        if not isinstance(values, Mapping):
            raise expected("indented lines of 'key: value'", values)
        return {key: value for key, value in values.items() if is_given(value)}


class FsdpPlan(Keys):
    apply_modules: _Patterns = ()
    ignored_modules: _Patterns = ()
    hook_modules: _Patterns = ()
    param_dtype: Dtype | None = None
    reduce_dtype: Dtype | None = None
    output_dtype: Dtype | None = None
    cast_forward_inputs: Flag = True
    reshard_after_forward: Flag = True
    num_to_forward_prefetch: Count = 0
    num_to_backward_prefetch: Count = 0
    cpu_offload: Flag = False
    pregather: Flag = False


class ExpertPlan(Keys):
    """What an `ep_forward` gets as `ep_plan=`. All but the modules are for it alone to read."""

    apply_modules: _Patterns = ()
    apply_efsdp_modules: _Patterns = ()
    dispatcher: Annotated[str, BeforeValidator(_dispatcher)] = "alltoall"
    use_npu_fused_ops: Flag = True
    moe_chunk_size: Count = 0
    moe_num_chunks: Count = 0
    chunk_moe_recompute: Flag = False


class RecomputePlan(Keys):
    apply_modules: _Patterns = ()
    use_reentrant: Flag = False
    flatten_inputs: Flag = False
    op_replay_scopes: Annotated[bool, BeforeValidator(bool)] = False


class Parallel(Keys):
    fully_shard_parallel_size: SizeOrAuto = "auto"
    data_parallel_size: Size | None = None
    fsdp_plan: FsdpPlan = FsdpPlan()
    expert_parallel_size: Size = 1
    expert_fully_shard_parallel_size: Size | None = None
    expert_data_parallel_size: Size = 1
    ep_plan: ExpertPlan = ExpertPlan()

    tensor_parallel_size: Size = 1
    ulysses_parallel_size: Size = 1
    ring_attention_size: Size = 1
    kvallgather_parallel_size: Size = 1
    vocab_parallel_size: Size = 1
    tp_plan: _Unread = None
    vocab_plan: _Unread = None
    vocab_data_parallel_size: _Unread = None

    # Real files have these, and MindSpeed-MM does nothing with them here.
    context_parallel_size: Size = 1
    pregather: Flag = False
    recompute: Flag = False
    recompute_plan: _Unread = None

    @property
    def splits_experts(self) -> bool:
        return self.expert_parallel_size > 1 and bool(self.ep_plan.apply_modules)


class Features(Keys):
    recompute: Flag = False
    recompute_plan: RecomputePlan = RecomputePlan()

    enable_activation_offload: Flag = False
    enable_chunk_loss: Flag = False
    enable_dynamic_chunk_loss: Flag = False
    enable_chunk_mbs: Flag = False
    enable_ep_balance: Flag = False
    enable_grad_norm_overlap: Flag = False
    skip_moe_pad_tokens: Flag = False
    vision_pos_embed_chunk: Count = 0
    fa_varlen_chunk_tokens: Count = 0
    activation_offload_plan: _Unread = None
    chunkloss_plan: _Unread = None
    chunkmbs_plan: _Unread = None
    ep_balance_plan: _Unread = None
    swap_plan: _Unread = None

    loss_cfg: _Unread = None  # the training loop's, as the `training:` section is


class Job(Keys):
    parallel: Parallel = Parallel()
    features: Features = Features()
