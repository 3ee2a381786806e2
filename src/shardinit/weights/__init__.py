"""Choose each tensor's source, allocate it and fill it; update rows of tables."""

from shardinit.weights.filling import materialize
from shardinit.weights.index_put import index_put_
from shardinit.weights.report import Report, ReportEntry
from shardinit.weights.rows import init_rows_

__all__ = ["Report", "ReportEntry", "index_put_", "init_rows_", "materialize"]
