"""Optimizers against their formulas in NumPy."""

import numpy as np
import pytest
from numpy.linalg import norm

import shardsim as ms
from shardsim import Parameter, Tensor, nn
from tests.nn.helpers import assert_close, normal, sharded

W, GRADS = normal(5, 3), normal(3, 5, 3)


def sgd(w, g, t, s, momentum=0.0, dampening=0.0, nesterov=False):
    g = g + 0.2 * w
    s["v"] = momentum * s["v"] + (1 - dampening) * g if "v" in s else g
    return w - 0.1 * (g + momentum * s["v"] if nesterov else s["v"])


def moments(g, s):
    s["m"], s["v"] = 0.8 * s.get("m", 0) + 0.2 * g, 0.9 * s.get("v", 0) + 0.1 * g * g
    return s["m"], s["v"]


def adam(w, g, t, s):
    m, v = moments(g + 0.2 * w, s)
    return w - 0.1 * (1 - 0.9**t) ** 0.5 / (1 - 0.8**t) * m / (v**0.5 + 0.05)


def adam_weight_decay(w, g, t, s):
    m, v = moments(g, s)
    return w - 0.1 * (m / (v**0.5 + 0.05) + 0.2 * w)


def adamw(w, g, t, s):
    m, v = moments(g, s)
    return w - 0.1 * (m / (1 - 0.8**t) / ((v / (1 - 0.9**t)) ** 0.5 + 0.05) + 0.2 * w)


def lamb(w, g, t, s):
    m, v = moments(g, s)
    m, v = m / (1 - 0.8**t), v / (1 - 0.9**t)
    trust = norm(w) / norm(m / (v + 0.05) ** 0.5 + 0.2 * w)
    return w - 0.1 * trust * (m / (v**0.5 + 0.05) + 0.2 * w)


def lars(w, g, t, s):
    return w - 0.1 * 0.5 * norm(w) / (norm(g) + 0.2 * norm(w)) * (g + 0.2 * w)


def adagrad(w, g, t, s):
    g = g + 0.2 * w
    s["n"] = s.get("n", 0.1) + g * g
    return w - 0.1 * g / s["n"] ** 0.5


def rmsprop(w, g, t, s):
    g = g + 0.2 * w
    s["n"], s["g"] = 0.9 * s.get("n", 1) + 0.1 * g * g, 0.9 * s.get("g", 0) + 0.1 * g
    s["v"] = 0.5 * s.get("v", 0) + 0.1 * g / (s["n"] - s["g"] ** 2) ** 0.5
    return w - s["v"]


def ftrl(w, g, t, s):
    g, before = g + 0.2 * w, s.get("n", 0.1)
    s["n"] = before + g * g
    s["z"] = z = s.get("z", 0) + g - (s["n"] ** 0.5 - before**0.5) / 0.1 * w
    return (abs(z) > 1) * (np.sign(z) - z) / (s["n"] ** 0.5 / 0.1 + 2 * 0.3)


ADAM = {"beta1": 0.8, "beta2": 0.9, "eps": 0.05}
OPTIMIZERS = [
    (nn.SGD, {}, sgd),
    (nn.SGD, {"momentum": 0.9, "dampening": 0.3}, lambda *state: sgd(*state, 0.9, 0.3)),
    (nn.Momentum, {"momentum": 0.9}, lambda *state: sgd(*state, 0.9)),
    (nn.Momentum, {"momentum": 0.9, "use_nesterov": True}, lambda *state: sgd(*state, 0.9, 0, 1)),
    (nn.Momentum, {"momentum": 0.0, "loss_scale": 4.0}, lambda w, g, *s: sgd(w, g / 4, *s)),
    (nn.Adam, ADAM, adam),
    (nn.AdamWeightDecay, ADAM, adam_weight_decay),
    (nn.AdamW, ADAM, adamw),
    (nn.Lamb, ADAM, lamb),
    (lambda *p, **keywords: nn.LARS(nn.SGD(*p, **keywords), 0, 0.5), {}, lars),
    (nn.Adagrad, {}, adagrad),
    (nn.RMSProp, {"momentum": 0.5, "centered": True}, rmsprop),
    (nn.FTRL, {"l1": 1.0, "l2": 0.3}, ftrl),
]


class Weighted(nn.Cell):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.w, self.mul = Parameter(Tensor(W)), ms.ops.Mul().shard(((2, 2), (2, 2)))

    def construct(self, x):
        return self.mul(self.w, x).sum()


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize(("kind", "settings", "formula"), OPTIMIZERS)
def test_steps_follow_the_formula_and_skip_an_overflow(kind, settings, formula, devices):
    net, overflowing = Weighted(), GRADS[0].copy()
    overflowing[-1, -1] = 3e38  # finite until it is scaled, and on one device only
    optimizer = kind(net.trainable_params(), learning_rate=0.1, weight_decay=0.2, **settings)
    step = nn.TrainOneStepWithLossScaleCell(net, optimizer, Tensor(8.0))
    plan = ms.plan(step, W, devices=devices)
    run = step if devices == 1 else lambda x: plan.run(x, backend="local")
    expected, state = W, {}
    for t, gradient in enumerate(GRADS, 1):
        assert run(overflowing)[1]
        assert not run(gradient)[1]
        expected = formula(expected, gradient, t, state)
        assert_close(net.w, expected)
    assert optimizer.global_step.asnumpy() == 3


def test_the_overflow_check_is_one_small_reduction():
    net = nn.SequentialCell([nn.Dense(4, 4, has_bias=False) for _ in range(3)])
    for layer in net:
        layer.matmul.shard(((1, 1), (4, 1)))
    step = nn.TrainOneStepWithLossScaleCell(net, nn.Adam(net.trainable_params()), Tensor(8.0))
    _, collectives = sharded(step, normal(4, 4), devices=4)
    assert [(c["kind"], c["bytes"]) for c in collectives if c["phase"] == "update"] == [
        ("AllReduce", 2 * 3 * 4)
    ]


def test_a_dynamic_scale_falls_on_overflow_and_rises_after_its_window():
    net = Weighted()
    update = nn.DynamicLossScaleUpdateCell(4, 2, scale_window=2)
    step = nn.TrainOneStepWithLossScaleCell(net, nn.SGD(net.trainable_params()), update)
    inputs = [1, 1, 1, np.inf, 1, 1, np.nan, np.nan, np.nan, np.nan, 1]
    assert [float(step(W * x)[2]) for x in inputs] == [4, 4, 8, 8, 4, 4, 8, 4, 2, 1, 1]


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        ([0.5, 0.25], [0.5, 0.25, 0.25]),
        (Tensor([0.5, 0.25, 1]), [0.5, 0.25, 1]),
        (Tensor(0.5), [0.5] * 3),
        (nn.WarmUpLR(1.0, 2), [0, 0.5, 1, 1]),
        (nn.CosineDecayLR(0.1, 0.5, 2), [0.5, 0.3, 0.1, 0.1]),
        (nn.ExponentialDecayLR(1.0, 0.25, 2), [1, 0.5, 0.25]),
        (nn.ExponentialDecayLR(1.0, 0.25, 2, is_stair=True), [1, 1, 0.25]),
        (nn.NaturalExpDecayLR(1.0, 0.5, 2, is_stair=True), [1, 1, np.exp(-1)]),
        (nn.InverseDecayLR(1.0, 2.0, 2), [1, 1 / 2, 1 / 3]),
        (nn.PolynomialDecayLR(1.0, 0.2, 2, 2.0), [1, 0.4, 0.2, 0.2]),
        (nn.PolynomialDecayLR(1.0, 0.2, 2, 1.0, True), [1, 0.6, 0.2, 0.4]),
        (nn.piecewise_constant_lr([1, 3], [0.5, 0.1]), [0.5, 0.1, 0.1]),
        (nn.exponential_decay_lr(1.0, 0.5, 4, 2, 1), [1, 1, 0.5, 0.5]),
        (nn.cosine_decay_lr(0.1, 0.5, 4, 2, 2), [0.5, 0.5, 0.3, 0.3]),
        (nn.polynomial_decay_lr(1.0, 0.2, 3, 1, 2, 2.0), [1, 0.4, 0.2]),
        (nn.warmup_lr(1.0, 3, 1, 2), [0, 0.5, 1]),
    ],
)
def test_learning_rates_advance_with_the_steps(rate, expected):
    net = Weighted()
    step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), rate))
    plan = ms.plan(step, W, devices=4)
    for total in np.cumsum(expected):
        plan.run(np.ones_like(W), backend="local")
        assert_close(net.w, W - total)


def test_groups_have_their_own_rate_decay_and_order():
    a, b = Parameter(Tensor(1.0), "a"), Parameter(Tensor(1.0), "gamma")
    groups = [{"params": [a], "lr": [0.5]}, {"params": [b], "weight_decay": 2.0}]
    nn.Momentum([*groups, {"order_params": [b, a]}], 0.1, 0.0)((Tensor(3.0), Tensor(1.0)))
    assert_close([float(a), float(b)], [1 - 0.5 * 1, 1 - 0.1 * (3 + 2)])


@pytest.mark.parametrize(("kind", "expected"), [(nn.Momentum, 1), (nn.SGD, 0.9)])
def test_norm_weights_decay_as_in_mindspore(kind, expected):
    gamma = Parameter(Tensor(1.0), "norm.gamma")
    kind([gamma], 0.1, 0.0, weight_decay=1.0)((Tensor(0.0),))
    assert_close(gamma, expected)


def test_a_users_own_optimizer_gets_rates_decay_and_skipping():
    class Signs(nn.Optimizer):
        def construct(self, gradients):
            for p, g in zip(self.parameters, self.decay_weight(gradients), strict=True):
                p -= self.get_lr() * g.sign()

    net = Weighted()
    step = nn.TrainOneStepWithLossScaleCell(net, Signs([1, 2], [net.w], 0.5), Tensor(4.0))
    step(W * np.inf)
    step(GRADS[0])
    assert_close(net.w, W - np.sign(GRADS[0] + 0.5 * W))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: nn.SGD([]), "no parameters"),
        (lambda p: nn.SGD([p, p]), "listed twice"),
        (lambda p: nn.SGD([p], -1), "none negative"),
        (lambda p: nn.SGD([p], "fast"), "a learning rate is a number"),
        (lambda p: nn.SGD([{"params": [p], "rate": 1}]), "group's key must be one of"),
        (lambda p: nn.SGD([p], nesterov=True), "needs a momentum"),
        (lambda p: nn.Adam([p], beta1=1), "beta1 must lie in"),
        (lambda p: nn.SGD([p])((p, p)), r"given 2 gradient\(s\)"),
        (lambda p: nn.SGD([p])((p.T,)), "its parameter's shape"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ms.ShardsimError, match=message):
        build(Parameter(Tensor(W), "w"))
