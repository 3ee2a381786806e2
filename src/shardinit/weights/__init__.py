"""Choose each tensor's source, allocate it and fill it."""

from shardinit.weights.filling import materialize
from shardinit.weights.report import Report, ReportEntry

__all__ = ["Report", "ReportEntry", "materialize"]
