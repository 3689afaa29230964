"""Reductions over axes."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar

from shardsim.dtypes import Array, bool_, float32, int32, is_float, promote
from shardsim.errors import ShapeError
from shardsim.graph.factors import Rule
from shardsim.graph.ir import Spec, Value
from shardsim.graph.op import Op, Shard
from shardsim.layout.layout import Reduction, Shape
from shardsim.primitives.reshape import BroadcastTo


class Reduce(Op, abstract=True):
    axes: tuple[int, ...]  # none negative
    keep_dims: bool = False
    reduction: ClassVar[Reduction] = "sum"

    def infer(self, x: Spec) -> Spec:
        if not set(self.axes) <= set(range(x.ndim)) or len(set(self.axes)) < len(self.axes):
            raise ShapeError(f"the axes {self.axes} must be distinct and below {x.ndim}.")
        kept = tuple(size for d, size in enumerate(x.shape) if d not in self.axes)
        return Spec(self.with_ones(x.shape) if self.keep_dims else kept, x.dtype)

    def factors(self, x: Spec) -> Rule:
        dims = [None if d in self.axes else d for d in range(x.ndim)]
        output = dims if self.keep_dims else [d for d in dims if d is not None]
        return Rule(([range(x.ndim)], [output]), reduced=self.axes, reduction=self.reduction)

    def with_ones(self, shape: Shape) -> Shape:
        return tuple(1 if d in self.axes else size for d, size in enumerate(shape))


class ReduceSum(Reduce):
    def infer(self, x: Spec) -> Spec:
        return Spec(super().infer(x).shape, int32 if x.dtype == bool_ else x.dtype)

    def kernel(self, x: Array) -> Array:
        return x.sum(self.axes, keepdims=self.keep_dims)

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        return BroadcastTo(x.shape)(grad.reshape(self.with_ones(x.shape)))

    def linear(self, x: Spec) -> Sequence[Sequence[int]]:
        return [[0]]


class ReduceMean(Reduce):
    def kernel(self, x: Array, *, at: Shard) -> Array:
        # Dividing by the whole count weighs every shard by its true size.
        return x.sum(self.axes, keepdims=self.keep_dims) / self._count(at.inputs[0].whole)

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        # Divided in float32, since the count may exceed a narrow float's range.
        share = (grad.astype(promote(grad.dtype, float32)) / self._count(x.shape)).astype(
            grad.dtype
        )
        return BroadcastTo(x.shape)(share.reshape(self.with_ones(x.shape)))

    def infer(self, x: Spec) -> Spec:
        return Spec(super().infer(x).shape, x.dtype if is_float(x.dtype) else float32)

    def linear(self, x: Spec) -> Sequence[Sequence[int]]:
        return [[0]]

    def _count(self, shape: Shape) -> int:
        return prod(shape[d] for d in self.axes)
