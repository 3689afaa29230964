"""Reductions, statistics, scans and rankings."""

from collections.abc import Callable
from math import inf, prod
from typing import Any

from shardsim.common.functions.arguments import axes_of, axis_of, dtype_of, integer
from shardsim.common.functions.shapes import flatten
from shardsim.dtypes import float32, is_float, promote
from shardsim.errors import ArgumentError
from shardsim.graph.ir import Value
from shardsim.graph.source import user_line
from shardsim.primitives import maths, ordering, reduction, scan
from shardsim.primitives.basic import StopGradient
from shardsim.primitives.comparison import Equal, IsFinite, NotEqual, Select


def _reducing(op: type[reduction.Reduce]) -> Callable[..., Value]:
    def function(
        x: Value, axis: Any = None, keep_dims: bool = False, *, dtype: Any = None
    ) -> Value:
        return op(axes_of(axis, x.ndim), keep_dims)(x.astype(dtype_of(dtype, x.dtype)))

    return function


def _locating(op: type[ordering.Argmax]) -> Callable[..., Any]:
    def function(x: Value, axis: int | None = None, keep_dims: bool = False) -> Any:
        if axis is not None:
            return op(axis_of(axis, x.ndim), keep_dims)(x)
        if not keep_dims or not x.ndim:
            return op(0)(flatten(x))
        return op(0, True)(x.reshape((x.size,) + (1,) * (x.ndim - 1)))

    return function


def _scanning(op: type[scan.Cumulative]) -> Callable[..., Value]:
    def function(x: Value, axis: int | None = None, dtype: Any = None) -> Value:
        x = (flatten(x) if axis is None else x).astype(dtype_of(dtype, x.dtype))
        return op(axis_of(axis or 0, x.ndim))(x)

    return function


total, mean = _reducing(reduction.ReduceSum), _reducing(reduction.ReduceMean)
amax, amin = _reducing(reduction.ReduceMax), _reducing(reduction.ReduceMin)
all_of, any_of = _reducing(reduction.ReduceAll), _reducing(reduction.ReduceAny)
product = _reducing(reduction.ReduceProd)
argmax, argmin = _locating(ordering.Argmax), _locating(ordering.Argmin)
index_and_max = _locating(ordering.ArgMaxWithValue)
index_and_min = _locating(ordering.ArgMinWithValue)
cumsum, cumprod = _scanning(scan.CumSum), _scanning(scan.CumProd)


def var(x: Value, axis: Any = None, ddof: int = 0, keep_dims: bool = False) -> Value:
    return _variance(x, axis, ddof, keep_dims).astype(_float_type(x))


def std(x: Value, axis: Any = None, ddof: int = 0, keep_dims: bool = False) -> Value:
    return _root(_variance(x, axis, ddof, keep_dims), 2).astype(_float_type(x))


def norm(x: Value, ord: Any = None, axis: Any = None, keep_dims: bool = False) -> Value:
    """A vector norm, or a matrix's Frobenius norm."""
    axes, wide = axes_of(axis, x.ndim), _widened(x)
    if ord not in (None, "fro") and (len(axes) > 1 or isinstance(ord, str)):
        raise ArgumentError(
            f"{user_line()}: of the matrix norms only 'fro' is supported. For the {ord}-norm of "
            "all the elements, flatten the tensor."
        )
    if ord in (None, "fro", 2):
        result = _root(total(maths.Square()(wide), axes, keep_dims), 2)
    elif ord in (inf, -inf):
        result = (amax if ord > 0 else amin)(maths.Abs()(wide), axes, keep_dims)
    elif ord == 0:
        result = total(NotEqual()(x, 0), axes, keep_dims)
    else:
        result = _root(total(maths.Abs()(wide) ** ord, axes, keep_dims), ord)
    return result.astype(_float_type(x))


def logsumexp(x: Value, axis: Any, keep_dims: bool = False) -> Value:
    wide = _widened(x)
    peak = StopGradient()(amax(wide, axis, True))
    peak = Select()(IsFinite()(peak), peak, 0)
    result = maths.Log()(total(maths.Exp()(wide - peak), axis, keep_dims))
    return (result + peak.reshape(result.shape)).astype(_float_type(x))


def sort(x: Value, axis: int = -1, descending: bool = False) -> tuple[Value, Value]:
    return ordering.Sort(axis_of(axis, x.ndim), descending)(x)


def argsort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    return sort(x, axis, descending)[1]


def topk(
    x: Value, k: int, axis: int | None = None, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    """The result is always sorted, which `sorted=False` allows."""
    return ordering.TopK(integer(k), axis_of(-1 if axis is None else axis, x.ndim), largest)(x)


def _variance(x: Value, axis: Any, ddof: int, keep_dims: bool) -> Value:
    axes, wide = axes_of(axis, x.ndim), _widened(x)
    squares = total(maths.Square()(wide - mean(wide, axes, True)), axes, keep_dims)
    return squares / max(prod(x.shape[d] for d in axes) - ddof, 0)


def _root(x: Value, degree: float) -> Value:
    """With a gradient of zero at zero, where the true slope is infinite."""
    is_zero = Equal()(x, 0)
    return Select()(is_zero, 0, Select()(is_zero, 1, x) ** (1 / degree))


def _widened(x: Value) -> Value:
    return x.astype(promote(x.dtype, float32))


def _float_type(x: Value) -> Any:
    return x.dtype if is_float(x.dtype) else float32
