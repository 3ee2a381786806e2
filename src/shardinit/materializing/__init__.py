"""Give a model's tensors their values: `materialize`, `load`, and updates of a table's rows.

A call goes through these steps in order, and changes no meta tensor before the last:

1. `plan.py` chooses a recipe for each tensor, and raises for all that needs no memory to be known.
2. `fill` (`filling.py`) has the ranks agree on the recipes (`agreement.py`), asks its caller for
   the pieces to write (for a model, `allocation.py`), and writes them. Copies of a checkpoint are
   compared (`same_files.py`), replicas read once (`replicas.py`), and the ranks fail together.
3. `committing.py` puts the new memory into the model's own tensor objects.

`fill` knows no modules. Call it for tensors that another library allocates, as TorchRec's are.
"""

from shardinit.materializing.agreement import agree_on_recipes
from shardinit.materializing.allocation import check_device
from shardinit.materializing.filling import fill
from shardinit.materializing.live import live_tensors, reshard
from shardinit.materializing.loading import (
    CONVERTERS,
    QUANTISATION_FINDERS,
    SETTINGS_READERS,
    Conversion,
    KeyMap,
    clash,
    dtype_message,
    plan_loading,
    rearranged_message,
)
from shardinit.materializing.loading.loading import load
from shardinit.materializing.materializing import materialize
from shardinit.materializing.plan import TIES_IN_INIT, Init, Plan, plan_sources
from shardinit.materializing.rank_seeds import Spread
from shardinit.materializing.report import Report, ReportEntry
from shardinit.materializing.rows import before_row_writes, index_put_, init_rows_
from shardinit.materializing.rules import Rules
from shardinit.materializing.same_files import check_same_files
from shardinit.materializing.stand_ins import plan_with_stand_ins
from shardinit.materializing.targets import meta_tensors
from shardinit.materializing.unguarded import no_guard
