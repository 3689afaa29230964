"""Where `mint` differs from `ops` and `nn`, it means what PyTorch means."""

import numpy as np
import pytest

from shardsim import Tensor, mint

A = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f")
X, F = Tensor(A), mint.nn.functional


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: mint.add(X, X, alpha=2), 3 * A),
        (lambda: mint.sub(X, X, alpha=2), -A),
        (lambda: mint.flatten(X), A.ravel()),
        (lambda: mint.transpose(X, 0, 2), A.swapaxes(0, 2)),
        (lambda: mint.max(X), A.max()),
        (lambda: mint.min(X, 1)[1], A.argmin(1)),
        (lambda: mint.sum(X, dim=1, keepdim=True), A.sum(1, keepdims=True)),
        (lambda: mint.std(X, 2), A.std(2, ddof=1)),
        (lambda: mint.gather(X, 2, Tensor(A.argsort(2))), np.sort(A, 2)),
        (lambda: F.leaky_relu(X), np.where(A > 0, A, A / 100)),
        (lambda: F.one_hot(Tensor([2, 0])), [[0, 0, 1], [1, 0, 0]]),
        (lambda: F.avg_pool2d(X[None], 2)[0, :, 0, 1], A[:, :2, 2:].mean((1, 2))),
        (lambda: mint.nn.Softmax(0)(X), np.exp(A) / np.exp(A).sum(0)),
        (lambda: mint.nn.GELU()(Tensor(1.0)), 0.8413447),
        (lambda: mint.nn.LayerNorm((3, 4))(X).std((1, 2)), [1, 1]),
    ],
)
def test_values(compute, expected):
    np.testing.assert_allclose(compute().asnumpy(), expected, rtol=3e-5)


def test_layers_have_pytorchs_defaults():
    conv = mint.nn.Conv2d(2, 5, 3)
    assert (conv(X[None]).shape, conv.bias.shape) == ((1, 5, 1, 2), (5,))
    assert mint.nn.Linear(4, 6, bias=False)(X).shape == (2, 3, 6)
    assert list(mint.nn.Embedding(7, 3).parameters_dict()) == ["weight"]
