"""ATen ops in our own, a file per family."""

from shardsim.interop.pytorch.converters import layers, pointwise, tensors, windows  # noqa: F401
from shardsim.interop.pytorch.converters.table import CONVERTERS

__all__ = ["CONVERTERS"]
