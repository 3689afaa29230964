"""A classifier made of residual feed-forward blocks."""

from typing import Any

from shardsim import nn
from shardsim.common.initializer import Normal


class MLP(nn.Cell):
    def __init__(
        self,
        features: int = 64,
        classes: int = 10,
        layers: int = 4,
        hidden: int = 128,
        ffn: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.embed = _dense(features, hidden)
        self.blocks = nn.SequentialCell(
            [_Block(hidden, ffn or 4 * hidden, dropout, layers) for _ in range(layers)]
        )
        self.head = _dense(hidden, classes)

    def construct(self, x: Any) -> Any:
        return self.head(self.blocks(self.embed(x)))


class _Block(nn.Cell):
    def __init__(self, hidden: int, ffn: int, dropout: float, layers: int) -> None:
        super().__init__()
        self.up = _dense(hidden, ffn)
        self.relu = nn.ReLU()
        # Smaller with depth, so that the sum of the blocks keeps its scale.
        self.down = _dense(ffn, hidden, variance=1 / layers)
        self.dropout = nn.Dropout(p=dropout)

    def construct(self, x: Any) -> Any:
        return x + self.dropout(self.down(self.relu(self.up(x))))


def _dense(inputs: int, outputs: int, variance: float = 1.0) -> nn.Dense:
    return nn.Dense(inputs, outputs, Normal((variance / inputs) ** 0.5), "zeros")
