import numpy as np

import shardsim as ms
from shardsim import nn


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def assert_close(result, expected, tolerance=2e-5):
    assert np.shape(result) == np.shape(expected)
    np.testing.assert_allclose(
        np.asarray(result).astype(float), np.asarray(expected).astype(float), tolerance, tolerance
    )


class Calling(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, *inputs):
        return self.function(*inputs)


def sharded(net, *inputs, devices):
    """What one run on `devices` gives, and the plan's collectives."""
    plan = ms.plan(net if isinstance(net, nn.Cell) else Calling(net), *inputs, devices=devices)
    return plan.run(*inputs, backend="local"), plan.to_dict()["collectives"]
