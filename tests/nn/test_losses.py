import numpy as np
import pytest

import shardsim as ms
from shardsim import Tensor, nn, ops
from tests.nn.helpers import assert_close, normal

X, T = normal(4, 5), (normal(5, 4).T > 0).astype(np.float32)
LABELS, WEIGHT = np.array([4, 0, 2, 2]), np.arange(1, 6, dtype=np.float32)
LOG_P = X - np.log(np.exp(X).sum(1, keepdims=True))
PICKED, CHANCE, GAP = -LOG_P[range(4), LABELS], 1 / (1 + np.exp(-X)), abs(X - T)
SOME = np.array([4, -100, 2, 2])


@pytest.mark.parametrize(
    ("loss", "x", "labels", "expected"),
    [
        (nn.MSELoss(), X, T, (GAP**2).mean()),
        (nn.RMSELoss(), X, T, (GAP**2).mean() ** 0.5),
        (nn.L1Loss("sum"), X, T, GAP.sum()),
        (nn.SmoothL1Loss(0.5), X, T, np.where(GAP < 0.5, GAP**2, GAP - 0.25)),
        (nn.BCELoss(), CHANCE, T, -np.log(np.where(T, CHANCE, 1 - CHANCE)).mean()),
        (
            nn.BCEWithLogitsLoss("none", Tensor(2.0), Tensor(WEIGHT)),
            X,
            T,
            -2 * np.where(T, WEIGHT * np.log(CHANCE), np.log(1 - CHANCE)),
        ),
        (nn.SoftmaxCrossEntropyWithLogits(), X, T, -(T * LOG_P).sum(1)),
        (nn.SoftmaxCrossEntropyWithLogits(True), X, LABELS, PICKED),
        (nn.SoftmaxCrossEntropyWithLogits(True, "mean"), X, LABELS, PICKED.mean()),
        (nn.NLLLoss(), LOG_P, SOME, PICKED[[0, 2, 3]].mean()),
        (nn.CrossEntropyLoss(), X, SOME, PICKED[[0, 2, 3]].mean()),
        (nn.CrossEntropyLoss(reduction="none"), X.T[None], LABELS[None], PICKED[None]),
        (nn.CrossEntropyLoss(Tensor(WEIGHT)), X, SOME, np.average(PICKED, weights=[5, 0, 3, 3])),
        (
            nn.CrossEntropyLoss(Tensor(WEIGHT), reduction="none", label_smoothing=0.2),
            X,
            LABELS,
            0.8 * PICKED * WEIGHT[LABELS] - 0.2 * (LOG_P * WEIGHT).mean(1),
        ),
        (nn.CrossEntropyLoss(label_smoothing=0.5), X, T, -((T / 2 + 0.1) * LOG_P).sum(1).mean()),
    ],
)
def test_losses_equal_numpy(loss, x, labels, expected):
    assert_close(loss(x, labels), expected)


def test_labels_that_are_all_zero_still_give_a_gradient():
    grad = ms.grad(nn.SoftmaxCrossEntropyWithLogits())(Tensor(X), ops.zeros(X.shape))
    assert_close(grad, np.exp(LOG_P))


def test_a_class_masked_with_minus_infinity_does_no_harm():
    logits = Tensor([[0, -np.inf, 0]])
    for loss in nn.SoftmaxCrossEntropyWithLogits(True), nn.CrossEntropyLoss(reduction="none"):
        value, grad = ms.value_and_grad(loss)(logits, Tensor([2]))
        assert_close(value, [np.log(2)])
        assert_close(grad, [[0.5, 0, -0.5]])


@pytest.mark.parametrize("label", [-1, 5])
@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(Tensor(WEIGHT)),
        nn.SoftmaxCrossEntropyWithLogits(True, "mean"),
    ],
)
def test_a_label_outside_the_classes_is_refused(loss, label):
    with pytest.raises(ms.ShardsimError, match=f"label {label} is not one of 5 classes"):
        loss(X, np.array([0, 1, label, 2]))
