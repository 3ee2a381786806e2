"""The names of torch that we patch, that only some releases have, or that could go unnoticed.

A private function that `_torch/` only calls has no entry, since the call fails if it is missing.
"""

from shardinit.internals import Table

TABLE = Table("torch", known="2.11 to 2.16")
_FSDP = "distributed.fsdp._fully_shard"

# Patched while recording.
TRUNC_NORMAL = TABLE.add(
    "nn.init:_no_grad_trunc_normal_", "Its loop over rejected values cannot be recorded."
)
FANS = TABLE.add("nn.init:_calculate_fan_in_and_fan_out", "A draw does not say what scaled it.")
ONE_FAN = TABLE.add("nn.init:_calculate_correct_fan", "A draw does not say what scaled it.")
LOAD = TABLE.add("serialization:load", "It would read a whole file on every rank.")
SAVE = TABLE.add("serialization:save", "It reads values unseen by any mode.")
PICKLE = TABLE.add(":Tensor._reduce_ex_internal", "It reads values unseen by any mode.")
IS_ORTHOGONAL = TABLE.add(
    "nn.utils.parametrizations:_is_orthogonal", "It reads values only to check them."
)
TRACE = TABLE.add("jit._trace:trace", "It bakes tensors into a graph.")
TRACE_MODULE = TABLE.add("jit._trace:trace_module", "It bakes tensors into a graph.")
MAKE_WRAPPER = TABLE.add(
    ":Tensor._make_wrapper_subclass", "No function mode sees a wrapper subclass being made."
)
RESET_SHARD = TABLE.add(
    f"{_FSDP}._fsdp_param:FSDPParam.reset_sharded_param", "It would take a placeholder for a shard."
)

# Patched while process groups are made.
GROUP_NAME = TABLE.add(
    "distributed.distributed_c10d:_process_group_name", "Its names differ between pipeline stages."
)
DEFAULT_TIMEOUT = TABLE.add(
    "distributed.distributed_c10d:_get_default_timeout", "A DeviceMesh takes no timeout."
)
SPLIT_SOURCE = TABLE.add(
    "distributed.distributed_c10d:_get_split_source", "A split waits for every rank of the job."
)

# Patched during `fully_shard`, for speed alone.
FSDP_PARAM_INIT = TABLE.add(
    f"{_FSDP}._fsdp_param:FSDPParam.__init__", "A deferred parameter has no values to copy."
)
CHUNKS = TABLE.add(f"{_FSDP}._fsdp_param:_chunk_with_empty", "It makes a tensor for every rank.")
STRIDES = TABLE.add(
    f"{_FSDP}._fsdp_param:make_contiguous_strides_for", "It is slow, and shapes repeat."
)
MESH_AFTER_FORWARD = TABLE.add(
    f"{_FSDP}._fully_shard:_get_post_forward_mesh_info", "It makes new groups for every unit."
)

# Wrapped while a deferred module is alive.
CHECK_NO_META = TABLE.add(
    f"{_FSDP}._fsdp_param_group:FSDPParamGroup._validate_no_meta_params",
    "Its error would advise to_empty for a deferred model.",
)

# Wrapped on each unit.
REDUCTION_STEPS = [
    TABLE.add(
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup.{name}",
        "Without it, we cannot average the gradients of parameters that only some ranks use.",
    )
    for name in ("post_backward", "finalize_backward")
]

# Read.
GATHERED = TABLE.add(
    f"{_FSDP}._fsdp_param:FSDPParam._unsharded_param",
    "It has a parameter's gradient before the reduction.",
    on_instances=True,
)
ACCUMULATE = TABLE.add(
    f"{_FSDP}._fsdp_param:FSDPParam.to_accumulated_grad_if_needed",
    "It moves a gradient that waits for its reduction off the parameter.",
    until="2.14",
)
SPLIT_FACTOR = TABLE.add(
    "distributed.tensor.placement_types:_StridedShard.split_factor",
    "It says how many stripes a shard has.",
)
STRIPES_ARE_ORDER = TABLE.add(
    "distributed.tensor._dtensor_spec:DTensorSpec.use_strided_shard_as_shard_order",
    "It tells real stripes from an order of mesh axes.",
    since="2.12",
)
PARAM_GROUPS = TABLE.add(
    f"{_FSDP}._fsdp_state:FSDPState._fsdp_param_groups",
    "It holds a unit's parameters.",
    since="2.13",
    on_instances=True,
)
SPARSE_TO_CHECK = TABLE.add(
    "_utils:_sparse_tensors_to_validate", "Unpickling notes sparse tensors in it.", until="2.14"
)
GET_SPARSE_TO_CHECK = TABLE.add(
    "_utils:_get_sparse_tensors_to_validate", "Unpickling notes sparse tensors there.", since="2.16"
)

# Assigned to, or recognised by name. Only the test of this table would notice a new name.
TABLE.add("utils._python_dispatch:_is_in_torch_dispatch_mode", "Threads can leave it set.")
TABLE.add(
    "utils._python_dispatch:_is_in_non_infra_torch_dispatch_mode", "Threads can leave it set."
)
TABLE.add(
    "utils._python_dispatch:_is_in_any_mode_without_ignore_compile_internals",
    "Threads can leave it set.",
)
