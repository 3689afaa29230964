"""Cells, layers, losses and optimizers."""

from shardsim.nn.cell import Cell
from shardsim.nn.containers import CellList, SequentialCell

__all__ = ["Cell", "CellList", "SequentialCell"]
