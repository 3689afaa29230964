"""Small models for the runtime's tests."""

import numpy as np

import shardsim as ms
from shardsim import nn, ops
from shardsim.common.initializer import Normal, initializer


class Block(nn.Cell):
    def __init__(self, hidden, ffn, dp, tp):
        super().__init__()
        self.w1 = ms.Parameter(initializer(Normal(hidden**-0.5), (hidden, ffn)), "w1")
        self.w2 = ms.Parameter(initializer(Normal(ffn**-0.5), (ffn, hidden)), "w2")
        self.up, self.relu, self.down = ops.MatMul(), ops.ReLU(), ops.MatMul()
        if tp > 1:
            self.up.shard(((dp, 1), (1, tp)))
            self.relu.shard(((dp, tp),))
            self.down.shard(((dp, tp), (tp, 1)))

    def construct(self, x):
        return self.down(self.relu(self.up(x, self.w1)), self.w2)


class Blocks(nn.Cell):
    def __init__(self, count=2, hidden=6, ffn=10, dp=1, tp=1):
        super().__init__()
        self.blocks = nn.SequentialCell([Block(hidden, ffn, dp, tp) for _ in range(count)])

    def construct(self, x):
        y = self.blocks(x)
        return (y * y).mean()


def training(**sizes):
    ms.set_seed(0)
    net = Blocks(**sizes)
    return nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 0.05, 0.9))


def batch(step=0, shape=(8, 6)):
    return np.random.default_rng(step).standard_normal(shape, np.float32)


def values(cell):
    return [parameter.asnumpy().tobytes() for parameter in cell.get_parameters()]


class Reshards(nn.Cell):
    """An element-wise op in each of these layouts in turn."""

    def __init__(self, *layouts):
        super().__init__()
        self.steps = [ops.Tanh().shard((layout,)) for layout in layouts]

    def construct(self, x):
        for step in self.steps:
            x = step(x)
        return x.sum(0)


def _convolution():
    ms.set_seed(0)
    net = nn.Conv2d(2, 3, 3)
    net.conv2d.shard(((1, 1, 4, 1), (1, 1, 1, 1)))
    return net


def _case(build, shape, devices, **options):
    def planned():
        net = build()
        return net, ms.plan(net, batch(0, shape), devices=devices, **options), shape

    return planned


_GRID = ms.Layout((2, 2), ("a", "b"))
# Each gives a new net, its plan, and the shape of its input. Few sizes divide evenly.
CASES = {
    "tensor": _case(lambda: training(dp=2, tp=3, hidden=17, ffn=35), (41, 17), 6),
    "zero": _case(lambda: training(hidden=7), (9, 7), 5, parallel={"zero_stage": 3}),
    "pipeline": _case(training, (8, 6), 4, parallel={"dp": 2, "pp": 2, "micro_batch": 1}),
    "bf16": _case(lambda: training(dp=1, tp=4), (8, 6), 4, precision="bf16"),
    "reshards": _case(
        lambda: Reshards((4, 1), (1, 4), _GRID("a", "b"), _GRID("b", "a"), (1, 1)), (36, 20), 4
    ),
    "halo": _case(_convolution, (2, 2, 13, 5), 4),
    "uneven": _case(lambda: Reshards((2, 3), (3, 2), (6, 1), (1, 6)), (31, 5), 6),
}
