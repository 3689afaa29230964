"""The bundled models. Each is an ordinary Cell."""

from shardsim.models.lenet import LeNet
from shardsim.models.mlp import MLP

__all__ = ["MLP", "LeNet"]
