"""What a model holds: names that wrappers do not change, patterns that select them, and tensors.

    for slot in slots(model):  # every parameter, buffer and tensor attribute
        print(slot.name, slot.kind)
    layers = match_modules("layers.{*}", model)

- A *canonical name* is the dotted name that a module or tensor would have with no wrapper around.
- A *global name* takes its place where a framework numbers each rank's layers or experts from 0.
- A *slot* is one place where a module keeps a tensor. A tied tensor is in several.
"""

from shardinit.model.inventory import (
    BUILT_ATTRIBUTE,
    NAMES_ATTRIBUTE,
    OUR_ATTRIBUTES,
    PICKLED_SUFFIX,
    RECIPES_ATTRIBUTE,
    SHARD_DESCRIBERS,
    UNREACHABLE_ATTRIBUTE,
    ModelTensor,
    Slot,
    canonical_state_dict,
    describe_shards,
    global_names,
    has_only_scalars,
    is_extra_state,
    own_slots,
    parameter_slots,
    persistent_tensors,
    registered_slots,
    set_global_name,
    slots,
    state_dict_tensors,
    ties,
)
from shardinit.model.matching import match_modules, match_tensors
from shardinit.model.paths import (
    MODULE_WRAPPERS,
    canonical,
    is_under,
    join,
    named_modules,
    parents,
    remove_wrappers_,
    without_indices,
)
from shardinit.model.patterns import MAX_INDEX, PATH_UNMANGLERS, Pattern
