"""`defer`, and what a module keeps until `materialize`.

- A module is *deferred* while its tensors are on the meta device and have recipes.
- A *kept recipe* lives on the module, not on the tensor, since sharding replaces the tensor.
- A recipe is *lost* when its tensor was changed outside a recording. `materialize` then raises.
- A *placeholder* is a plain meta tensor that takes a sharded tensor's slot during a recording, so
  that the code sees the global shape.
"""

from shardinit.deferred.deferring import defer, is_deferred, prefix
from shardinit.deferred.initialisers import record_init, record_initialiser
from shardinit.deferred.placeholders import Attributes, undone, unwritten_like
from shardinit.deferred.renumbering import earlier_names
from shardinit.deferred.store import EarlierRecordings, forget, recipe_of, recipes_on, was_emptied
from shardinit.deferred.unreachable import check_all_reachable
