"""Every private name of torch that shardinit uses, and every patch that it makes to torch.

Each says why the public interface is not enough, and `tests/_torch` fails when torch changes it.
`make lint` refuses private access outside this package. Import from here, not from its files.

- `internals.py` is the table of what we patch, and of what only some releases have.
- `patching.py` replaces a function for one block of code, in torch or in any other library.
- `interrupts.py` undoes such changes after a Ctrl-C.
"""

from shardinit._torch.autocast import has_autocast_rule, is_autocast_on, may_autocast, run_as_on_cpu
from shardinit._torch.compiler import (
    COMPILER_MODULE,
    is_compiler_imported,
    keeping_inductor_setting,
    uncompiled,
)
from shardinit._torch.distributed import (
    ShardedTensor,
    counted_shards,
    dim_and_stripes,
    group_of,
    install_,
    local_tensor,
    placed_like,
    shard_order,
    swap_shards_,
    with_local_shards,
    with_placements,
)
from shardinit._torch.edit_guard import (
    APPLY_ATTRIBUTE,
    SLOT_DICTS,
    Watched,
    in_forward,
    intercept_apply,
    is_initialiser,
    is_meta,
    no_subclass_functions,
    observe_slots,
    own_class,
    reset_versions,
    unwatch,
    unwatched,
    watch,
    with_subclass_functions,
)
from shardinit._torch.fsdp import FsdpShard, checking_shards_while_alive, fsdp_mesh, fsdp_shards
from shardinit._torch.fsdp_backward import (
    FsdpGroup,
    check_reduction_hooks,
    gradient_hooks,
    without_gradient_hooks,
)
from shardinit._torch.groups import (
    inheriting_timeout,
    init_fake_process_group,
    may_have_context,
    naming_groups,
    without_splitting,
)
from shardinit._torch.internals import LOAD
from shardinit._torch.interrupts import (
    interrupt_safe,
    interrupt_safe_context,
    locked,
    undoing,
    uninterrupted,
)
from shardinit._torch.modes import (
    EagerDispatchMode,
    TorchDispatchMode,
    given_default_device,
    is_mode_active,
    is_only_mode,
    is_unobserved,
    no_autocast,
    no_function_modes,
    no_modes,
    no_modes_again,
    no_python_dispatch,
    reset_mode_flags,
    without_overrides,
)
from shardinit._torch.modules import (
    EXTRA_STATE_KEY,
    WRAPPER_ATTRIBUTES,
    buffer_dict,
    child_dict,
    hear_of_tensors_while_alive,
    hearing_of_children,
    loads_plainly,
    make_contiguous,
    non_persistent_buffers,
    parameter_dict,
    recomputed_attributes,
    refresh_normed_weights_,
    reset_method,
)
from shardinit._torch.operators import (
    INDEX_PUT_IMPL,
    IS_ALL_TRUE,
    TO_COPY,
    Operator,
    OpOverload,
    flatten,
    leaves,
    map_leaves,
    operator,
)
from shardinit._torch.patching import patched, replaced, replaced_on_all_threads, wrap_while_alive
from shardinit._torch.pickles import unpickle_weights_only
from shardinit._torch.recording_patches import (
    SOBOL_FUNCTIONS,
    hearing_of_fans,
    ignoring_loads_in_fsdp,
    replacing_initialisers,
    replacing_trunc_normal,
    traced_constants,
    wrapping_value_readers,
)
from shardinit._torch.subclasses import WrapperSpec, sole_inner, take_apart, wrappers_on_meta
from shardinit._torch.tensors import (
    assert_async,
    base_of,
    can_swap,
    foreach_mul_,
    has_own_data,
    inner_tensors,
    is_default_generator,
    is_strided,
    is_view,
    is_view_without_grad,
    is_wrapper,
    plain_like,
    sparse_parts,
    take_history_,
    unprofiled,
    version,
    viewed_tensor,
)
from shardinit._torch.wrapping import wrapping_quickly
