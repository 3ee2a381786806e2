"""Choose each tensor's recipe, allocate it and fill it."""

from shardinit.materializing.allocation import check_device
from shardinit.materializing.filling import fill
from shardinit.materializing.live import live_tensors
from shardinit.materializing.loading import (
    CONVERTERS,
    Conversion,
    KeyMap,
    clash,
    dtype_message,
    plan_loading,
)
from shardinit.materializing.loading.loading import load
from shardinit.materializing.materializing import materialize
from shardinit.materializing.plan import TIES_IN_INIT, Init, plan_sources
from shardinit.materializing.rank_seeds import Spread
from shardinit.materializing.report import Report, ReportEntry
from shardinit.materializing.rows.index_put import before_row_writes, index_put_
from shardinit.materializing.rows.redrawing import init_rows_
from shardinit.materializing.rules import Rules
from shardinit.materializing.targets import meta_tensors
