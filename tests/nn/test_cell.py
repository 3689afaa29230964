import numpy as np
import pytest

import shardsim as ms
from shardsim import nn, ops

X = np.arange(12, dtype=np.float32).reshape(4, 3) / 8


class Listed(nn.Cell):
    def __init__(self, container):
        super().__init__()
        self.scales = container(ms.Parameter(np.ones(3, np.float32)) for _ in range(2))

    def construct(self, x):
        return (x * self.scales[0] * self.scales[1]).sum()


@pytest.mark.parametrize("container", [list, tuple, ms.ParameterTuple])
def test_parameters_in_a_list_or_tuple_are_trained_under_names_of_their_own(container):
    net = nn.SequentialCell(Listed(container))
    assert [p.name for p in net.trainable_params()] == ["0.scales.0", "0.scales.1"]
    nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 1.0))(X)
    np.testing.assert_allclose(net[0].scales[1].asnumpy(), 1 - X.sum(0))


def test_a_number_assigned_to_a_parameter_becomes_its_value():
    optimizer = nn.SGD(nn.Dense(1, 1).trainable_params(), 1.0)
    optimizer.learning_rate = 0.5
    assert float(optimizer.get_lr()) == 0.5


class Stateful(nn.Cell):
    def __init__(self):
        super().__init__()
        self.latest, self.total, self.weight = (ms.Parameter(np.ones(3, np.float32)) for _ in "abc")
        self.weights = ms.ParameterTuple([self.weight])

    def construct(self, x):
        self.latest = x[1] * self.latest
        ops.assign_add(self.total, 2.0**-12)  # which float16 would lose
        return ms.grad(lambda x: x * self.weight, None, self.weights)(x)[0]


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize(
    "prepare",
    [
        lambda net: net.to_float(ms.float16),
        lambda net: net.shard((None,), parameter_plan={"weight": (1,), "latest": (1,)}),
    ],
    ids=["to_float", "shard"],
)
def test_a_cast_or_pinned_parameter_can_be_written_and_differentiated(prepare, devices):
    net = prepare(Stateful())
    gradient = net(X) if devices == 1 else ms.plan(net, X, devices=3).run(X, backend="local")
    np.testing.assert_array_equal(gradient.asnumpy(), X.sum(0))
    np.testing.assert_array_equal(net.latest.asnumpy(), X[1])
    np.testing.assert_array_equal(net.total.asnumpy(), [1 + 2.0**-12] * 3)


class StraightThrough(nn.Cell):
    def construct(self, x, weight, scale):
        return ops.round(x * weight * scale), x.argmax(1)

    def bprop(self, x, weight, scale, out, dout):
        return dout[0] * weight * scale, (dout[0] * x).sum(0) + out[0].sum(0), None


@pytest.mark.parametrize("devices", [1, 3])
def test_bprop_replaces_the_derived_gradient(devices):
    weight = np.array([1, 2, 3], np.float32)
    grad = ms.grad(lambda x, w: StraightThrough()(x, w, 2.0)[0] * 5, (0, 1))
    plan = ms.plan(grad, X, weight, devices=devices)
    for dx, dw in (grad(ms.Tensor(X), ms.Tensor(weight)), plan.run(X, weight, backend="local")):
        np.testing.assert_allclose(dx.asnumpy(), np.tile(10 * weight, (4, 1)))
        np.testing.assert_allclose(dw.asnumpy(), (5 * X + np.round(2 * X * weight)).sum(0))
    assert {entry["kind"] for entry in plan.to_dict()["collectives"]} <= {"AllReduce"}


def test_bprop_is_refused_where_it_would_leave_a_weight_without_a_gradient():
    net = nn.Dense(3, 2)
    net.bprop = lambda x, out, dout: (x,)
    with pytest.raises(ms.ShardsimError, match="weight would get none"):
        ms.grad(net)(ms.Tensor(X))


def test_state_in_a_plain_tensor_is_refused_by_a_plan_which_would_freeze_it():
    class Total(nn.Cell):
        def construct(self, x):
            self.latest = x
            self.total = self.total + x
            return self.total

    net = Total()
    net.total = ms.Tensor(X)
    np.testing.assert_array_equal(net(ms.Tensor(X)).asnumpy(), 2 * X)
    with pytest.raises(ms.ShardsimError, match=r"test_cell.py:\d+: .* same total .* Parameter"):
        ms.plan(net, X, devices=2)
