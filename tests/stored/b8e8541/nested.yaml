parallel:
  fully_shard_parallel_size: auto
  fsdp_plan:
    apply_modules:
      - model.embed_tokens
      - model.layers.{*}
      - lm_head
    param_dtype: bf16
    reduce_dtype: fp32
  expert_parallel_size: 2
  ep_plan:
    apply_modules:
      - model.layers.{*}.mlp.experts
features:
  recompute: true
  recompute_plan:
    apply_modules:
      - model.layers.{*}
training:
  lr: 1.0e-5
