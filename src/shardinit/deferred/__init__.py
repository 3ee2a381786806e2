"""`defer`, and what a module keeps until `materialize`.

    model = defer(Model, config)  # runs the code in a `Recording`, and keeps each tensor's recipe
    recipe = recipe_of(tied_slots)  # still right after casts, edits and sharding
    forget(model.modules())  # once the tensors have values

- A module is *deferred* while its tensors are on the meta device and have recipes.
- A deferred tensor's values are noted on its meta storage (`values.py`). It is *watched*: until
  `materialize` it has a subclass of its own class, which follows edits (`watching.py`, `edits.py`).
- Its values are *lost* after an edit that cannot be followed. `materialize` then raises.
- A module remembers its deferred tensors, since sharding replaces them (`store.py`).
  The new shard may be made of a plain slice (`slices.py`), and may part a tie (`ties.py`).
- A *placeholder* is a plain meta tensor that takes a sharded tensor's slot during a recording, so
  that the code sees the global shape.
"""

from shardinit.deferred.built import Built, built_of, earlier_names
from shardinit.deferred.deferring import defer, is_deferred, prefix
from shardinit.deferred.gradients import weight_links
from shardinit.deferred.initialisers import check_ties_of_init, record_init, record_initialiser
from shardinit.deferred.placeholders import (
    DELETED,
    Attributes,
    describe_own_shards,
    restore_module_state,
    set_attribute_,
    unwritten_like,
)
from shardinit.deferred.store import check_ties, forget, recipe_of, recipes_on, was_emptied
from shardinit.deferred.ties import PartedShards, rejoining
from shardinit.deferred.unreachable import check_all_reachable
