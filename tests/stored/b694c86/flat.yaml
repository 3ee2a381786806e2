sharding_size: auto
sub_modules_to_wrap:
  - model.layers.{*}
reshard_after_forward: false
param_dtype: bf16
reduce_dtype: fp32
output_dtype: fp32
cast_forward_inputs: false
offload_to_cpu: true
pin_memory: false
num_to_forward_prefetch: 1
num_to_backward_prefetch: 2
ignored_modules: model.norm
recompute_modules:
  - model.layers.{0-3}
use_reentrant: true
align_fsdp_param_groups: true
expert_parallel_size: 2
moe_modules:
  - model.layers.{*}.mlp.experts
reshard_local_experts: false
