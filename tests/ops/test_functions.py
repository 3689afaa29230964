"""The primitives and functions, as users call them."""

import math

import numpy as np
import pytest

import shardsim as ms
from shardsim import Parameter, Tensor, ops

X = np.random.default_rng(0).normal(size=(3, 4, 6))
ROWS = np.array([[2, 0], [1, 2]])
IDS = np.array([1, -1, 1])
LOWEST = np.finfo(float).min

CALLS = [
    (lambda x: ops.Reshape()(x, (-1, 8)), X.reshape(-1, 8)),
    (lambda x: ops.Transpose()(x, (-1, 0, 1)), X.transpose(2, 0, 1)),
    (lambda x: ops.Squeeze()(ops.ExpandDims()(x, -1)), X),
    (lambda x: ops.BroadcastTo((2, -1, 4, 6))(x[:, :1]), np.broadcast_to(X[:, :1], (2, 3, 4, 6))),
    (lambda x: ops.Tile()(x, (2, 1)), np.tile(X, (2, 1))),
    (lambda x: ops.Concat(-1)((x, x[..., :1])), np.concatenate([X, X[..., :1]], -1)),
    (lambda x: ops.Stack(-1)([x, -x]), np.stack([X, -X], -1)),
    (lambda x: ops.Split(2, 3)(x), np.split(X, 3, 2)),
    (lambda x: ops.Unstack(1)(x), X.swapaxes(0, 1)),
    (lambda x: ops.Slice()(x, (1, 0, 2), (1, 3, -1)), X[1:2, :3, 2:]),
    (lambda x: ops.StridedSlice()(x, (0, 3), (9, -9), (2, -2)), X[::2, ::-2]),
    (lambda x: ops.StridedSlice(1, 0, 2, 4, 8)(x, [1] * 4, [2] * 4, [1] * 4), X[:2, ..., None, 1]),
    (lambda x: ops.Pad(((0, 1), (2, 0), (0, 0)))(x), np.pad(X, ((0, 1), (2, 0), (0, 0)))),
    (lambda x: ops.ReverseV2([-1])(x), X[..., ::-1]),
    (lambda x: ops.Triu(1)(x) + ops.Tril()(x), X),
    (lambda x: ops.Fill()(x.dtype, ops.Shape()(x), x[0, 0, 0]), np.full(X.shape, X[0, 0, 0])),
    (lambda x: ops.Range()(Tensor(1), Tensor(8), Tensor(3)), [1, 4, 7]),
    (lambda x: ops.Cast()(2.5, ms.int32), 2),
    (lambda x: ops.AddN()([x, x, x]), 3 * X),
    (lambda x: ops.ReduceMean(keep_dims=True)(x, (0, -1)), X.mean((0, 2), keepdims=True)),
    (lambda x: ops.ReduceSum()(ops.ReduceSum()(x), -1), X.sum()),
    (lambda x: ops.CumSum(reverse=True)(x, -1), X[..., ::-1].cumsum(-1)[..., ::-1]),
    (lambda x: ops.Argmin(1)(x), X.argmin(1)),
    (lambda x: ops.ArgMaxWithValue(-1)(x), [X.argmax(-1), X.max(-1)]),
    (lambda x: ops.TopK()(x, 2)[0], -np.sort(-X)[..., :2]),
    (lambda x: ops.Sort(0)(x), [np.sort(X, 0), X.argsort(0)]),
    (lambda x: ops.Gather()(x, ROWS, -2), X[:, ROWS]),
    (lambda x: ops.EmbeddingLookup()(x, IDS + 4, 4), [X[1], 0 * X[0], X[1]]),
    (lambda x: ops.OneHot()(IDS, 2, 5.0, 1.0), [[1, 5], [1, 1], [1, 5]]),
    (lambda x: ops.ScatterNd()(ROWS, x[0, 0, :2] * 0 + 1, (3, 3)), [[0] * 3, [0, 0, 1], [1, 0, 0]]),
    (lambda x: ops.UnsortedSegmentSum()(x, IDS, 2), [0 * X[0], X[0] + X[2]]),
    (lambda x: ops.UnsortedSegmentMax()(x[:, 0, 0], IDS, 2), [LOWEST, X[::2, 0, 0].max()]),
    (lambda x: ops.UnsortedSegmentMin()(Tensor(IDS, ms.int8), IDS, 2), [127, 1]),
    (lambda x: ops.Einsum("...i,...j->ij")((x, x)), np.einsum("abi,abj->ij", X, X)),
    (lambda x: ops.einsum("i...i", x[..., :3]), np.einsum("i...i", X[..., :3])),
    (lambda x: ops.einsum("kj,ij", x[0], x[1, :2]), X[1, :2] @ X[0].T),
    (lambda x: ops.matmul(x[:0], x[0].T), np.zeros((0, 4, 4))),
    (lambda x: ops.outer(x[0, 0], x[0, 1]), np.outer(X[0, 0], X[0, 1])),
    (lambda x: ops.div(x * 9, -2, rounding_mode="trunc"), np.trunc(X * 9 / -2)),
    (lambda x: ops.where(x > 0, x, 0), np.maximum(X, 0)),
    (lambda x: ops.masked_fill(x, x[0] > 0, -9), np.where(X[0] > 0, -9, X)),
    (lambda x: ops.sum(x, dim=1, keepdim=True), X.sum(1, keepdims=True)),
    (lambda x: ops.max(x, 1), [X.max(1), X.argmax(1)]),
    (lambda x: ops.min(x), [X.min(), X.argmin()]),
    (lambda x: ops.norm(x), np.linalg.norm(X)),
    (
        lambda x: [ops.norm(x, p, 1) for p in (0, 1, 3, np.inf)],
        [np.linalg.norm(X, p, 1) for p in (0, 1, 3, np.inf)],
    ),
    (lambda x: ops.logsumexp(x + 1000, 1), 1000 + np.log(np.exp(X).sum(1))),
    (lambda x: ops.topk(x, 1, 0, largest=False)[0], X.min(0, keepdims=True)),
    (lambda x: ops.flatten(x), X.reshape(3, -1)),
    (lambda x: ops.split(x, 4, 2)[1], X[..., 4:]),
    (lambda x: ops.chunk(x, 2)[0], X[:2]),
    (lambda x: ops.narrow(x, 1, -3, 2), X[:, 1:3]),
    (lambda x: ops.movedim(x, (0, 1), (2, 0)), np.moveaxis(X, (0, 1), (2, 0))),
    (lambda x: ops.roll(x, (1, -8), (0, 2)), np.roll(X, (1, -8), (0, 2))),
    (lambda x: ops.roll(x, 5), np.roll(X, 5)),
    (lambda x: ops.repeat_interleave(x, 2, 1), X.repeat(2, 1)),
    (lambda x: ops.pad(x, (1, 2), value=7), np.pad(X, [(0, 0), (0, 0), (1, 2)], constant_values=7)),
    (lambda x: ops.pad(x, (1, 2, 3, 0), "reflect"), np.pad(X, [(0, 0), (3, 0), (1, 2)], "reflect")),
    (lambda x: ops.gather_elements(x[0], 1, ROWS), np.take_along_axis(X[0, :2], ROWS, 1)),
    (lambda x: ops.scatter(ops.zeros((2, 3)), 1, ROWS, 1), [[1, 0, 1], [0, 1, 1]]),
    (lambda x: ops.ones((2, 3)).scatter_add(1, ROWS * 0, 1), [[3, 1, 1], [3, 1, 1]]),
    (lambda x: ops.arange(4), range(4)),
    (lambda x: ops.arange(1, -0.1, -0.25), [1, 0.75, 0.5, 0.25, 0]),
    (lambda x: ops.linspace(1, 2, 3), [1, 1.5, 2]),
    (lambda x: ops.eye(2, 3), np.eye(2, 3)),
    (lambda x: ops.full_like(x, 2) - ops.ones_like(x), np.ones_like(X)),
    (lambda x: ops.clip_by_value((x, -x), -1, 0.5), np.clip([X, -X], -1, 0.5)),
    (lambda x: ops.clip_by_global_norm((x, x), 2), np.array([X, X]) * 2 / np.linalg.norm([X, X])),
    (lambda x: ops.clip_by_global_norm((x, x), 99), [X, X]),
]


@pytest.mark.parametrize(("call", "expected"), CALLS)
def test_calls(call, expected):
    result = np.array(call(Tensor(X)))
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(result, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.ReduceSum()(x, 3), "no axis 3"),
        (lambda x: ops.ReduceSum()(x, (0, -3)), "distinct"),
        (lambda x: ops.ReduceMax()(x[:0], 0), "empty dimension"),
        (lambda x: ops.Reshape()(x, (-1, 7)), "do not fill"),
        (lambda x: ops.Cast()(x, "text"), "expected a dtype"),
        (lambda x: ops.Squeeze(0)(x), "not 1"),
        (lambda x: ops.Concat()((x, x[0])), "may differ"),
        (lambda x: ops.Concat()(x), "tuple or list"),
        (lambda x: ops.Split(0, 2)(x), "equal parts"),
        (lambda x: ops.Slice()(x, (0, 0, 5), (1, 1, 2)), "does not fit"),
        (lambda x: ops.Pad(((1, 1),))(x), "two sizes per dimension"),
        (lambda x: ops.Gather()(x, ROWS + 1, 0), "index 3 is outside dimension 0"),
        (lambda x: ops.Gather()(x, x, 0), "must be integers"),
        (lambda x: ops.UnsortedSegmentSum()(x, IDS, 1), "index 1 is outside"),
        (lambda x: ops.TensorScatterAdd()(x, ROWS, x), r"updates of shape \(2, 6\)"),
        (lambda x: ops.TopK()(x, 7), "from 0 to 6"),
        (lambda x: ops.Assign()(x, x), "changes a Parameter"),
        (lambda x: ops.AssignAdd()(Parameter(x[0]), x), "must broadcast"),
        (lambda x: ops.einsum("ij->i", x), "does not fit"),
        (lambda x: ops.einsum("ijk->il", x), "in an operand"),
        (lambda x: ops.norm(x[0], 2), "only 'fro'"),
        (lambda x: ops.HyperMap()(ops.add, (x, x), (x,)), "one length"),
        (lambda x: ms.grad(ops.exp, 1)(x), "grad_position"),
        (lambda x: ms.grad(ops.exp, has_aux=True)(x), "two results"),
    ],
)
def test_errors_name_the_line_and_the_cause(call, message):
    with pytest.raises(ms.ShardsimError, match=rf"test_functions\.py:\d+.*{message}"):
        call(Tensor(X))


@pytest.mark.parametrize(("dtype", "bound"), [(np.float64, 1e-12), (np.float32, 2e-7)])
def test_erf_keeps_its_relative_accuracy(dtype, bound):
    points = np.concatenate([np.linspace(-9, 9, 1001), [1e-30, -1e-6, np.inf, -np.inf, np.nan]])
    points = points.astype(dtype)
    for ours, exact in [(ops.erf, math.erf), (ops.erfc, math.erfc)]:
        np.testing.assert_allclose(ours(points).asnumpy(), list(map(exact, points)), bound)


def test_ties_share_the_gradient_of_a_maximum():
    assert ms.grad(ops.amax)(Tensor([1.0, 3, 3])).tolist() == [0, 0.5, 0.5]
    assert ms.grad(lambda x: ops.max(x)[0])(Tensor([1.0, 3, 3])).tolist() == [0, 1, 0]


def test_a_norm_of_zero_has_a_finite_gradient():
    assert ms.grad(ops.norm)(Tensor([0.0, 0.0])).tolist() == [0, 0]


def test_assignments_change_the_parameter_and_keep_its_dtype():
    w = Parameter(Tensor([1, 2, 3], ms.float16))
    ops.AssignAdd()(w, Tensor([1.0]))
    ops.AssignSub()(w, 4)
    ops.ScatterAdd()(w, Tensor([0, 0]), Tensor([1.0, 2.0]))
    ops.ScatterNdUpdate()(w, Tensor([[2]]), Tensor([9.0]))
    assert (w.tolist(), w.dtype) == ([1, -1, 9], ms.float16)


def test_hyper_map_dispatches_through_nesting():
    scale = ops.MultitypeFuncGraph("scale")
    scale.register("Number", "Tensor")(lambda by, x: (by * x).item())
    scale.register("Number", "Number")(lambda by, x: "number")
    assert ops.HyperMap()(ops.Partial()(scale, 2), (Tensor(1), (Tensor(2), 5))) == (
        2,
        (4, "number"),
    )
    assert ops.Map(len)(((1, 2), (3,))) == (2, 1)
    with pytest.raises(TypeError, match=r"not registered for \(int, str\)"):
        scale(1, "text")


def test_the_forms_of_grad():
    w, x, y = Parameter(5.0), Tensor(2.0), Tensor(3.0)

    def f(x, y):
        return w * x * y, ops.stop_gradient(x) + 1

    assert ms.grad(f)(x, y) == 15
    assert ms.grad(f, (0, 1))(x, y) == (15, 10)
    assert ms.grad(f, 1, [w], has_aux=True)(x, y) == ((10, (6,)), (3,))
    assert ms.value_and_grad(f, None, w)(x, y) == ((30, 3), 6)
    assert ms.grad(ms.grad(lambda x: x**3))(x) == 12
