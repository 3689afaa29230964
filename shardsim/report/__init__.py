"""A plan as a page, and its step as a trace."""

from shardsim.report.page import write_report
from shardsim.report.trace import write_trace

__all__ = ["write_report", "write_trace"]
