"""Running code that was written for MindSpore."""

from shardsim.compat.run import execute, mindspore

__all__ = ["execute", "mindspore"]
