"""Choose each tensor's source, allocate it and fill it; update rows of tables."""

from shardinit.weights.agreement import check_agreement
from shardinit.weights.allocation import check_device
from shardinit.weights.export import export_weights
from shardinit.weights.index_put import before_row_writes, index_put_
from shardinit.weights.late_loading import plan_loading
from shardinit.weights.live import live_tensors
from shardinit.weights.loading import load
from shardinit.weights.materializing import materialize
from shardinit.weights.mismatches import dtype_message
from shardinit.weights.plan import Init, plan_sources
from shardinit.weights.rank_seeds import Spread
from shardinit.weights.report import Report, ReportEntry
from shardinit.weights.rows import init_rows_
from shardinit.weights.rules import Rules
from shardinit.weights.saving import save
from shardinit.weights.targets import meta_tensors
