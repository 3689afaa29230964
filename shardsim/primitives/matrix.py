"""Diagonals and triangles."""

from typing import ClassVar

import numpy as np

from shardsim.dtypes import Array, int32
from shardsim.errors import ShapeError
from shardsim.graph.factors import Rule
from shardsim.graph.ir import Spec, Value
from shardsim.graph.op import Op, Shard
from shardsim.primitives.basic import Iota
from shardsim.primitives.comparison import Equal, Select
from shardsim.primitives.reshape import Rearrangement


class Tril(Rearrangement):
    diagonal: int = 0
    is_upper: ClassVar[bool] = False

    def infer(self, x: Spec) -> Spec:
        if x.ndim < 2:
            raise ShapeError("a triangle needs at least two dimensions.")
        return x

    def factors(self, x: Spec) -> Rule:
        return Rule("... -> ...")

    def kernel(self, x: Array, *, at: Shard) -> Array:
        row, column = at.inputs[0].start[-2:]
        return (np.triu if self.is_upper else np.tril)(x, self.diagonal + row - column)

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        return self(grad)


class Triu(Tril):
    is_upper = True


class Diag(Op):
    """Of twice the operand's rank, with `x[i, j]` at `[i, j, i, j]`."""

    def infer(self, x: Spec) -> Spec:
        if not x.ndim:
            raise ShapeError("a scalar has no diagonal.")
        return Spec(x.shape * 2, x.dtype)

    def factors(self, x: Spec) -> Rule:
        return Rule(([range(x.ndim)], [range(2 * x.ndim)]))

    def expand(self, x: Value) -> Value:
        result, shape = x.reshape(x.shape + (1,) * x.ndim), x.shape * 2
        for d in range(x.ndim):
            result = on_diagonal(result, shape, d, d + x.ndim)
        return result


def on_diagonal(x: Value, shape: tuple[int, ...], first: int, second: int) -> Value:
    """`x`, broadcast to `shape`, where two of its coordinates agree, and zero elsewhere."""
    agree = Equal()(Iota(shape, int32, first)(), Iota(shape, int32, second)())
    return Select()(agree, x, np.zeros((), x.dtype))
