"""`ms.verify`: comparing a plan with one device, and reading it for waste."""

from shardsim.api.verify.report import Finding, Report
from shardsim.api.verify.run import verify, verify_plan

__all__ = ["Finding", "Report", "verify", "verify_plan"]
