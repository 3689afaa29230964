"""A call under a parallel mode keeps its plan, but only while a new trace would be the same."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest

import shardsim as ms
from shardsim import nn
from shardsim.api.implicit import plans_of

X = ms.Tensor(np.ones((4, 2), np.float32))
SCALE = 1.0


@pytest.fixture(autouse=True)
def parallel():
    ms.set_auto_parallel_context(device_num=2, parallel_mode="semi_auto_parallel", full_batch=True)
    yield
    ms.reset_auto_parallel_context()


class Scaled(nn.Cell):
    def __init__(self):
        super().__init__()
        self.table, self.config = {"scale": 1.0}, SimpleNamespace(scale=1.0)
        self.array, self.listed = np.ones(2, np.float32), [nn.Identity()]

    def construct(self, x):
        return self.listed[0](x) * self.table["scale"] * self.config.scale * self.array * SCALE


@pytest.mark.parametrize(
    "double",
    [
        lambda net, patch: net.table.update(scale=2.0),
        lambda net, patch: setattr(net.config, "scale", 2.0),
        lambda net, patch: net.array.fill(2),
        lambda net, patch: setattr(net.listed[0], "construct", lambda x: x * 2),
        lambda net, patch: patch.setitem(globals(), "SCALE", 2.0),
    ],
    ids=["dict", "object", "array", "cell in a list", "global"],
)
def test_a_change_to_what_the_trace_read_takes_effect(double, monkeypatch):
    net = Scaled()
    assert float(net(X).sum()) == 8
    first = plans_of(net).latest
    net(X)
    assert plans_of(net).latest is first
    double(net, monkeypatch)
    assert float(net(X).sum()) == 16


def test_a_function_follows_the_variables_that_it_closes_over():
    state = SimpleNamespace(scale=1.0, steps=0)
    gradient = ms.value_and_grad(lambda x: (x * state.scale * scale).sum())
    for scale in (1.0, 3.0):
        assert float(gradient(X)[0]) == 8 * scale
    kept = plans_of(gradient).latest
    state.steps += 1  # which the function does not read
    gradient(X)
    assert plans_of(gradient).latest is kept
    state.scale = 2.0
    assert float(gradient(X)[0]) == 48


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_does_not_run_the_plan_of_its_original(copied):
    net = Scaled()
    net(X)
    other = copied(net)
    other.table = {"scale": 2.0}
    assert (float(other(X).sum()), float(net(X).sum())) == (16, 8)
