"""An update that the user wrote by hand moves no more than a built-in optimizer's does."""

import pytest

import shardsim as ms
from shardsim import nn, ops
from tests.planner.helpers import collectives, normal, weight


class Net(nn.Cell):
    def __init__(self, strategy):
        super().__init__()
        self.w1, self.w2, self.matmul = weight(4, 8), weight(8, 4), ops.MatMul().shard(strategy)

    def construct(self, x):
        return (ops.tanh(self.matmul(x, self.w1)) @ self.w2).sum()


def by_hand(net):
    weights = ms.ParameterTuple(net.trainable_params())
    moments = weights.clone("moment", "zeros")

    def step(x):
        loss, gradients = ms.value_and_grad(net, None, weights)(x)
        for w, moment, gradient in zip(weights, moments, gradients, strict=True):
            ops.assign(moment, 0.9 * moment + gradient)
            ops.assign(w, 0.99 * w - 0.1 * moment)
        return loss

    return step


@pytest.mark.parametrize(
    ("strategy", "keys"),
    [(None, {}), (((2, 1), (1, 2)), {}), (None, {"zero_stage": 1}), (None, {"pp": 2})],
)
def test_moments_and_decay_stay_with_their_weight(strategy, keys):
    net, x = Net(strategy), normal(8, 4)
    built_in = nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 0.1, 0.9))

    def moved(step):
        entries = collectives(ms.plan(step, x, devices=4, parallel=keys), "kind", "bytes")
        return sorted(entry for entry in entries if entry[1] > 16)  # more than the learning rate

    assert moved(by_hand(net)) == moved(built_in)
    assert ms.verify(by_hand(net), x, devices=4, parallel=keys).ok
