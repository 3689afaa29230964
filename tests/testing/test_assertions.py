from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsim as ms
from shardsim import nn, ops, testing
from tests.api.faulty import Centre, LocalMean, RowSum

X = np.random.default_rng(0).normal(size=(6, 5)).astype(np.float32)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(testing.shapes(2, 3), testing.device_counts(), st.data())
def test_drawn_strategies_and_layouts_are_accepted(shape, devices, data):
    x, softmax = np.arange(float(prod(shape))).reshape(shape), ops.Softmax()
    softmax.shard(data.draw(testing.op_strategies(softmax, x, devices=devices)))
    neg = ops.Neg().shard((data.draw(testing.layouts(len(shape), devices)),))
    testing.assert_verifies(lambda x: softmax(neg(x)), x, devices=devices)


def test_a_right_op_and_a_right_cell_pass():
    testing.assert_any_strategy(RowSum(), X, examples=10)
    net = nn.SequentialCell([nn.Dense(5, 4), nn.ReLU(), nn.Dense(4, 3)])
    net[0].matmul.shard(((2, 1), (1, 1)))
    testing.assert_any_strategy(net, X, examples=10)
    assert net[0].matmul.in_strategy == ((2, 1), (1, 1)) and net[2].matmul.in_strategy is None


def test_a_wrong_rule_shrinks_to_its_smallest_strategy():
    with pytest.raises(AssertionError, match=r"net.shard\(\(\(1, 2\),\)\)\n.*devices=2"):
        testing.assert_any_strategy(LocalMean(), X)


def test_a_cells_failure_can_be_pasted():
    class Centred(nn.Cell):
        def __init__(self):
            super().__init__()
            self.centre = ops.Primitive(Centre())

        def construct(self, x):
            return self.centre(x)

    net = nn.SequentialCell([nn.ReLU(), Centred()])
    with pytest.raises(AssertionError) as failure:
        testing.assert_any_strategy(net, X)
    printed = []
    script = str(failure.value).partition("again:\n")[2]
    exec(script, {"ms": ms, "net": net, "inputs": [X], "print": printed.append})
    assert "net[1].centre.shard" in script and not printed[0].ok


def test_comparing_nothing_is_a_failure():
    with pytest.raises(AssertionError, match="Nothing was compared"):
        testing.assert_verifies(ops.Neg(), ms.Spec((4,), ms.float32), devices=2)
