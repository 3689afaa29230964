"""The bundled models. Each is an ordinary Cell."""

from shardsim.models.lenet import LeNet
from shardsim.models.mlp import MLP
from shardsim.models.transformer import Transformer

__all__ = ["MLP", "LeNet", "Transformer"]
