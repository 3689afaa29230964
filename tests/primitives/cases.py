"""The table of op cases, which drives every check in this folder."""

import math

import numpy as np

from shardsim import float16, float32, float64, int32
from shardsim.primitives import (
    arithmetic,
    basic,
    comparison,
    contraction,
    grouped,
    indexing,
    maths,
    matrix,
    ordering,
    reduction,
    reshape,
    scan,
    scatter,
    slicing,
)
from tests.primitives.case import Case, between, integers
from tests.primitives.cases_nn import CASES as NN_CASES

POSITIVE, INSIDE = between(0.5, 2, 5), between(-0.9, 0.9, 5)
BITS, OTHER_BITS = integers(0, 2, 4, 5) > 0, integers(0, 2, 5) > 0
TIES = integers(-2, 2, 4, 8).astype(float)
ODD = np.array([[1, np.nan, -np.inf, np.nan, 1], [-np.inf] * 5, [0, 2, np.inf, 2, np.inf]])
ZEROS = np.array([[2, 0, 3, 0.5, -1], [0, 2, 0, 1, 3], [1, 2, 3, -2, 0.5]])
ROWS = np.array([[4, 0, 4], [-1, 2, 0]])
POINTS = np.array([[0, 1], [3, 4], [0, 1], [-1, 0], [2, 2]])
SEGMENTS = np.array([3, 0, -1, 3, 0, 4, 3])


def _bessel(order):
    angles = (np.arange(400) + 0.5) * np.pi / 400

    def integral(x):
        x = x[..., None]
        return (np.exp(x * np.cos(angles) - abs(x)) * np.cos(order * angles)).mean(-1)

    return integral


def _at(ufunc, table, index, updates):
    result = np.array(table, float)
    ufunc.at(result, index, updates)
    return result


def _set(table, index, updates):
    result = table.copy()
    result[index] = updates
    return result


def _segments(reduce, empty):
    return lambda x, ids: [reduce(x[ids == i], axis=0, initial=empty) for i in range(5)]


def _ranked(k, axis, sign):
    def reference(x):
        order = (sign * x).argsort(axis, kind="stable").take(range(k), axis)
        return np.take_along_axis(x, order, axis), order

    return reference


ELEMENTWISE = [
    *(
        Case(getattr(maths, name)(), [operand], reference)
        for operand, functions in [
            (POSITIVE, {
                "Sqrt": np.sqrt, "Rsqrt": lambda x: x**-0.5, "Reciprocal": lambda x: 1 / x,
                "Log": np.log, "Log1p": np.log1p, "Log2": np.log2, "Log10": np.log10,
            }),
            (POSITIVE + 1, {"Acosh": np.arccosh}),
            (INSIDE, {"Asin": np.arcsin, "ACos": np.arccos, "Atanh": np.arctanh, "Tan": np.tan}),
            (INSIDE * 4, {
                "Abs": abs, "Square": np.square, "Sign": np.sign, "Floor": np.floor,
                "Ceil": np.ceil, "Round": np.round, "Trunc": np.trunc, "Exp": np.exp,
                "Expm1": np.expm1, "Sigmoid": lambda x: 1 / (1 + np.exp(-x)), "Sin": np.sin,
                "Cos": np.cos, "Atan": np.arctan, "Sinh": np.sinh, "Cosh": np.cosh,
                "Tanh": np.tanh, "Asinh": np.arcsinh, "Erf": np.vectorize(math.erf),
                "Erfc": np.vectorize(math.erfc),
            }),
            ([-70, -19, -1, 0.3, 8, 21], {"BesselI0e": _bessel(0), "BesselI1e": _bessel(1)}),
        ]
        for name, reference in functions.items()
    ),
    Case(arithmetic.Add(), [(2, 4, 5), (4, 1)], np.add),
    Case(arithmetic.Sub(), [(), (4, 5)], np.subtract),
    Case(arithmetic.Mul(), [(4, 1), (1, 5)], np.multiply),
    Case(arithmetic.Div(), [(4, 5), POSITIVE], np.divide),
    Case(arithmetic.RealDiv(), [(5,), POSITIVE], np.divide),
    Case(arithmetic.DivNoNan(), [(5,), POSITIVE], np.divide),
    Case(arithmetic.DivNoNan(), [[1.0, 0, 6], [0, 0, 2]], lambda x, y: [0, 0, 3]),
    Case(arithmetic.FloorDiv(), [INSIDE * 9, POSITIVE], np.floor_divide),
    Case(arithmetic.FloorMod(), [INSIDE * 9, POSITIVE], np.mod),
    Case(arithmetic.Mod(), [INSIDE * 9, POSITIVE], np.fmod),
    Case(arithmetic.Pow(), [POSITIVE, (4, 1)], np.power),
    Case(arithmetic.Pow(), [[0.0, 0, -2, -2], [0, 2, 3, 0]], np.power),
    Case(arithmetic.Maximum(), [(4, 5), (5,)], np.maximum),
    Case(arithmetic.Minimum(), [(5,), (5,)], np.minimum),
    Case(arithmetic.Atan2(), [(5,), (5,)], np.arctan2),
    Case(arithmetic.SquaredDifference(), [(5,), (5,)], lambda x, y: (x - y) ** 2),
    Case(arithmetic.Neg(), [(5,)], np.negative),
    Case(arithmetic.BitwiseAnd(), [ROWS, ROWS[1]], np.bitwise_and),
    Case(arithmetic.BitwiseOr(), [ROWS[0], ROWS[1]], np.bitwise_or),
    Case(arithmetic.BitwiseXor(), [ROWS[0], ROWS[1]], np.bitwise_xor),
    Case(arithmetic.Assign(), [(4, 5), (5,)], lambda x, y: y + 0 * x),
    Case(arithmetic.AssignAdd(), [(5,), (5,)], np.add),
    Case(arithmetic.AssignSub(), [(5,), ()], np.subtract),
    *(
        Case(op(), [TIES[0], TIES[1]], reference)
        for op, reference in [
            (comparison.Less, np.less), (comparison.LessEqual, np.less_equal),
            (comparison.Greater, np.greater), (comparison.GreaterEqual, np.greater_equal),
            (comparison.Equal, np.equal), (comparison.NotEqual, np.not_equal),
        ]
    ),
    Case(comparison.ApproximateEqual(1.5), [TIES[0], TIES[1]], lambda x, y: abs(x - y) <= 1),
    Case(comparison.IsFinite(), [ODD[0]], np.isfinite),
    Case(comparison.IsNan(), [ODD[0]], np.isnan),
    Case(comparison.IsInf(), [ODD[0]], np.isinf),
    Case(comparison.LogicalNot(), [OTHER_BITS], np.logical_not),
    Case(comparison.LogicalAnd(), [BITS, OTHER_BITS], np.logical_and),
    Case(comparison.LogicalOr(), [BITS[0], OTHER_BITS], np.logical_or),
    Case(comparison.LogicalXor(), [BITS[0], OTHER_BITS], np.logical_xor),
    Case(comparison.Select(), [BITS, (5,), (4, 5)], np.where),
    Case(basic.Identity(), [(5,)], np.array),
    Case(basic.StopGradient(), [(5,)], np.array, differentiable=False),
    Case(basic.Cast(float64), [POSITIVE.astype(float32)], np.float64, differentiable=False),
    Case(basic.Cast(float16), [(5,)], np.float16, differentiable=False),
    Case(basic.AddN(), [(5,), (5,), (5,)], lambda *terms: sum(terms)),
    Case(basic.SumGradients(), [(5,), (5,)], np.add),
    Case(basic.ZerosLike(), [(5,)], np.zeros_like),
    Case(basic.OnesLike(), [(5,)], np.ones_like),
    Case(basic.Fill((4, 5), float64, 2.5), [], lambda: np.full((4, 5), 2.5)),
    Case(basic.Range(5, 1, -0.5, float64), [], lambda: [1, 0.5, 0, -0.5, -1]),
    Case(basic.Iota((4, 5), int32, 1), [], lambda: np.indices((4, 5))[1]),
]  # fmt: skip

PRODUCTS = [
    Case(contraction.MatMul(), [(4, 5), (5, 2)], np.matmul),
    Case(contraction.MatMul(True, False), [(5, 4), (5, 2)], lambda a, b: a.T @ b),
    Case(contraction.MatMul(True, True), [(5, 4), (2, 5)], lambda a, b: a.T @ b.T),
    Case(contraction.MatMul(False, True), [(2, 4, 5), (3, 5)], lambda a, b: a @ b.T),
    Case(contraction.BatchMatMul(), [(4, 2, 5), (1, 5, 3)], np.matmul),
    Case(
        grouped.GroupedMatMul(),
        [(6, 4), (4, 4, 5), np.array([2, 2, 3, 5])],
        lambda x, w, _: np.vstack([x[:2] @ w[0], x[2:3] @ w[2], x[3:5] @ w[3], np.zeros(5)]),
    ),
    Case(
        grouped.GroupedOuter(),
        [(6, 4), (6, 5), np.array([2, 2, 5])],
        lambda a, b, _: [a[:2].T @ b[:2], np.zeros((4, 5)), a[2:5].T @ b[2:5]],
    ),
    Case(contraction.SumOfOuter(), [(5, 2), (5, 4)], lambda a, b: a.T @ b),
    Case(
        contraction.Einsum(("ijs", "jk", "k"), "ki"),
        [(4, 5, 2), (5, 3), (1,)],
        lambda a, b, c: (a.sum(2) @ b * c).T,
    ),
]

REDUCTIONS = [
    Case(reduction.ReduceSum((0, 2)), [(4, 2, 5)], lambda x: x.sum((0, 2))),
    Case(reduction.ReduceSum((1,), True), [BITS], lambda x: x.sum(1, keepdims=True)),
    Case(reduction.ReduceMean((0, 1)), [(4, 5)], np.mean),
    Case(reduction.ReduceMax((1,)), [(4, 5)], lambda x: x.max(1)),
    Case(reduction.ReduceMax((0, 1)), [TIES - 9], np.max, differentiable=False),
    Case(reduction.ReduceMax((1,)), [ODD], lambda x: x.max(1), differentiable=False),
    Case(reduction.ReduceMin((0,), True), [(4, 5)], lambda x: x.min(0, keepdims=True)),
    Case(reduction.ReduceMin((0,)), [ROWS + 5], lambda x: x.min(0)),
    Case(reduction.ReduceProd((1,)), [ZEROS], lambda x: x.prod(1)),
    Case(reduction.ReduceAny((0,)), [BITS[:2]], lambda x: x.any(0)),
    Case(reduction.ReduceAll((0,)), [BITS[:2]], lambda x: x.all(0)),
    Case(scan.CumSum(1), [(4, 8)], lambda x: x.cumsum(1)),
    Case(scan.CumSum(0, True, True), [(5, 2)], lambda x: x.sum(0) - x.cumsum(0)),
    Case(scan.CumProd(1), [ZEROS], lambda x: x.cumprod(1)),
    Case(scan.CumProd(0, True, True), [[2, 0, 3, 0, 5.0]], lambda x: [0, 0, 0, 5, 1]),
    Case(ordering.Argmax(1), [TIES], lambda x: x.argmax(1)),
    Case(ordering.Argmin(1, True), [ODD], lambda x: x.argmin(1, keepdims=True)),
    Case(ordering.ArgMaxWithValue(0), [(5, 4)], lambda x: (x.argmax(0), x.max(0))),
    Case(ordering.ArgMaxWithValue(1), [ODD], lambda x: (x.argmax(1), x.max(1)), False),
    Case(ordering.ArgMinWithValue(1), [TIES], lambda x: (x.argmin(1), x.min(1)), False),
    Case(ordering.Sort(0), [(5, 4)], _ranked(5, 0, 1), gathers=True),
    Case(ordering.Sort(1, True), [TIES], _ranked(8, 1, -1), False, gathers=True),
    Case(ordering.TopK(2, 1), [(2, 23)], _ranked(2, 1, -1)),
    Case(ordering.TopK(3, 0, False), [TIES.T + 5], _ranked(3, 0, 1), False, gathers=True),
    Case(ordering.TopK(3, 1), [ODD], None, False, gathers=True),
    Case(
        ordering.Unique(),
        [SEGMENTS],
        lambda x: ([3, 0, -1, 4, 3, 3, 3], [0, 1, 2, 0, 1, 3, 0]),
        gathers=True,
    ),
]

REARRANGEMENTS = [
    Case(reshape.Reshape((2, 4, 5)), [(8, 5)], lambda x: x.reshape(2, 4, 5)),
    Case(reshape.Reshape((5, 4)), [(4, 5)], lambda x: x.reshape(5, 4), gathers=True),
    Case(reshape.Transpose((2, 0, 1)), [(2, 4, 5)], lambda x: x.transpose(2, 0, 1)),
    Case(reshape.BroadcastTo((2, 4, 5)), [(4, 1)], lambda x: x + np.zeros((2, 4, 5))),
    Case(reshape.ExpandDims(1), [(4, 5)], lambda x: x[:, None]),
    Case(reshape.Squeeze((1,)), [(4, 1, 5)], np.squeeze),
    Case(reshape.Tile((2, 4, 1)), [(2, 5)], lambda x: np.tile(x, (2, 4, 1))),
    Case(slicing.Slice((1, 0), (7, 4)), [(9, 4)], lambda x: x[1:8]),
    Case(slicing.StridedSlice((2, 1), (4, 1), (3, 1)), [(13, 4)], lambda x: x[2::3, 1:2]),
    Case(slicing.Pad((2, 0), (12, 4)), [(7, 4)], lambda x: np.pad(x, [(2, 3), (0, 0)])),
    Case(slicing.Pad((1,), (9,), (3,), 2), [(3,)], lambda x: _set(np.full(9, 2.0), np.s_[1::3], x)),
    Case(slicing.Concat(1), [(2, 5), (2, 1), (2, 0), (2, 8)], lambda *x: np.hstack(x)),
    Case(slicing.Stack(1), [(4, 5), (4, 5)], lambda *x: np.stack(x, 1)),
    Case(slicing.Split(0, (5, 1, 8)), [(14, 2)], lambda x: (x[:5], x[5:6], x[6:])),
    Case(slicing.ReverseV2((1,)), [(4, 8)], lambda x: x[:, ::-1]),
    Case(matrix.Tril(1), [(2, 4, 5)], lambda x: np.tril(x, 1)),
    Case(matrix.Triu(-1), [(5, 4)], lambda x: np.triu(x, -1)),
    Case(matrix.Diag(), [(5,)], np.diag),
]

INDEXED = [
    Case(indexing.Gather(), [(5, 4), ROWS], lambda x, i: x[i]),
    Case(indexing.Gather(1), [(4, 5), np.array(3)], lambda x, i: x[:, 3]),
    Case(indexing.Gather(2, 1), [(2, 4, 5), ROWS], lambda x, i: [x[b][:, i[b]] for b in (0, 1)]),
    Case(indexing.SparseGatherV2(1), [(2, 5), SEGMENTS], lambda x, i: x[:, i]),
    Case(
        indexing.EmbeddingLookup(ignored="outside", offset=1),
        [(3, 2), SEGMENTS],
        lambda x, i: np.pad(x, [(1, 1), (0, 0)])[i],
    ),
    Case(indexing.GatherNd(), [(4, 5, 2), POINTS], lambda x, i: x[*i.T]),
    Case(indexing.GatherD(1), [(2, 5), ROWS], lambda x, i: np.take_along_axis(x, i, 1)),
    Case(indexing.OneHot(5), [SEGMENTS, (), ()], lambda i, a, b: np.where(np.eye(6)[i, :5], a, b)),
    Case(indexing.OneHot(4, 0), [SEGMENTS, 1, 0], lambda i, a, b: np.eye(6)[:4, i]),
    Case(
        scatter.ScatterNd((4, 5)),
        [POINTS, (5,)],
        lambda i, u: _at(np.add, np.zeros((4, 5)), (*i.T,), u),
    ),
    Case(scatter.ScatterUpdate(), [(5, 2), ROWS, (2, 3, 2)], _set, gathers=True),
    Case(
        scatter.TensorScatterUpdate(),
        [(4, 5), POINTS, (5,)],
        lambda x, i, u: _set(x, (*i.T,), u),
        gathers=True,
    ),
    Case(
        scatter.TensorScatterElements(1),
        [(2, 5), ROWS, (2, 3)],
        lambda x, i, u: _set(x, ([[0], [1]], i), u),
        gathers=True,
    ),
    *(
        case
        for name, ufunc in {
            "Add": np.add,
            "Sub": np.subtract,
            "Max": np.maximum,
            "Min": np.minimum,
        }.items()
        for case in [
            Case(
                getattr(scatter, f"Scatter{name}")(),
                [(5, 2), SEGMENTS, (7, 2)],
                lambda *x, f=ufunc: _at(f, *x),
            ),
            Case(
                getattr(scatter, f"TensorScatter{name}")(),
                [(4, 5), POINTS, (5,)],
                lambda x, i, u, f=ufunc: _at(f, x, (*i.T,), u),
            ),
        ]
    ),
    Case(
        scatter.UnsortedSegmentSum((5, 2), ignored="negative"),
        [(7, 2), SEGMENTS],
        _segments(np.sum, 0),
    ),
    Case(
        scatter.UnsortedSegmentMax((5, 2), "max", ignored="negative", empty=-9),
        [(7, 2), SEGMENTS],
        _segments(np.max, -9),
    ),
    Case(
        scatter.UnsortedSegmentMin((5,), "min", ignored="negative", empty=9),
        [(7,), SEGMENTS],
        _segments(np.min, 9),
    ),
]

CASES = [*ELEMENTWISE, *PRODUCTS, *REDUCTIONS, *REARRANGEMENTS, *INDEXED, *NN_CASES]
