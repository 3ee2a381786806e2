sharding_size: auto
sub_modules_to_wrap:
  - model.layers.{*}
recompute_modules:
  - model.layers.{*}
param_dtype: bf16
reduce_dtype: fp32
num_to_forward_prefetch: 1
