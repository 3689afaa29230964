"""Running code that was written for MindSpore."""

from shardsim.compat.dialect import check_rules
from shardsim.compat.run import execute, mindspore

__all__ = ["check_rules", "execute", "mindspore"]
