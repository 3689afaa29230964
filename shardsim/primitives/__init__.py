"""Each op once, a file per family. Importing this package registers those that the graph needs."""

from shardsim.primitives import arithmetic, basic, comparison, contraction, reduction, reshape

__all__ = ["arithmetic", "basic", "comparison", "contraction", "reduction", "reshape"]
