"""A plan as a page, and a step as a trace."""

from shardsim.report.page import write_report

__all__ = ["write_report"]
