"""Columns, then rows: two products on eight devices with one AllReduce between them."""

import numpy as np

import shardsim as ms


class MLP(ms.nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.up = ms.nn.Dense(64, 256, has_bias=False)
        self.gelu = ms.ops.GeLU().shard(((2, 4),))
        self.down = ms.nn.Dense(256, 64, has_bias=False)
        self.up.matmul.shard(((2, 1), (4, 1)))
        self.down.matmul.shard(((2, 4), (1, 4)))

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        return self.down(self.gelu(self.up(x)))


x = np.random.default_rng(0).normal(size=(32, 64)).astype(np.float32)
print(ms.plan(MLP(), x, devices=8))
print(ms.verify(MLP(), x, devices=8))
