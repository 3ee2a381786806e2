sharding_size: auto
sub_modules_to_wrap:
  - model.layers.{*}
expert_parallel_size: 2  # each rank computes 4 of the 8 experts
reshard_local_experts: true  # with over 2 ranks, it stores only a part of those
moe_modules:
  - model.layers.{*}.mlp.experts
