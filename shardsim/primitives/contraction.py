"""Matrix products."""

from collections.abc import Sequence
from math import prod

from shardsim.dtypes import Array, promote
from shardsim.errors import ShapeError
from shardsim.graph.factors import Rule
from shardsim.graph.ir import Spec, Value
from shardsim.graph.op import Op
from shardsim.primitives.elementwise import broadcast


class MatMul(Op):
    """Leading dimensions broadcast."""

    transpose_a: bool = False
    transpose_b: bool = False
    is_contraction = True

    def infer(self, a: Spec, b: Spec) -> Spec:
        if min(a.ndim, b.ndim) < 2:
            raise ShapeError("both operands need at least two dimensions; reshape a vector first.")
        rows, inner = a.shape[-2:][:: -1 if self.transpose_a else 1]
        other, columns = b.shape[-2:][:: -1 if self.transpose_b else 1]
        if inner != other:
            raise ShapeError(f"the inner sizes {inner} and {other} must be equal.")
        leading = broadcast(a.shape[:-2], b.shape[:-2])
        return Spec((*leading, rows, columns), promote(a.dtype, b.dtype))

    def factors(self, a: Spec, b: Spec) -> Rule:
        left = "inner row" if self.transpose_a else "row inner"
        right = "column inner" if self.transpose_b else "inner column"
        return Rule(f"... {left}, ... {right} -> ... row column", reduced="inner")

    def kernel(self, a: Array, b: Array) -> Array:
        a, b = (a.mT if self.transpose_a else a), (b.mT if self.transpose_b else b)
        if a.ndim > b.ndim == 2:  # one large product is faster than a stack of small ones
            return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], -1)
        return a @ b

    def vjp(self, grad: Value, out: Value, a: Value, b: Value) -> tuple[Value, Value]:
        ta, tb = self.transpose_a, self.transpose_b
        da = MatMul(tb, True)(b, grad) if ta else MatMul(False, not tb)(grad, b)
        if a.ndim > b.ndim == 2 and not ta:
            return da, SumOfOuter()(grad, a) if tb else SumOfOuter()(a, grad)
        return da, MatMul(True, ta)(grad, a) if tb else MatMul(not ta, False)(a, grad)

    def linear(self, a: Spec, b: Spec) -> Sequence[Sequence[int]]:
        return [[0], [1]]

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> float:
        return 2 * outputs[0].size * inputs[0].shape[-2 if self.transpose_a else -1]


class BatchMatMul(MatMul):
    pass


class SumOfOuter(Op):
    """The gradient of a matrix that a stack of rows was multiplied by, without the stack."""

    is_contraction = True

    def infer(self, a: Spec, b: Spec) -> Spec:
        return Spec((a.shape[-1], b.shape[-1]), promote(a.dtype, b.dtype))

    def factors(self, a: Spec, b: Spec) -> Rule:
        return Rule("... row, ... column -> row column", reduced="...")

    def kernel(self, a: Array, b: Array) -> Array:
        return a.reshape(-1, a.shape[-1]).T @ b.reshape(-1, b.shape[-1])

    def vjp(self, grad: Value, out: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return MatMul(transpose_b=True)(b, grad), MatMul()(a, grad)

    def linear(self, a: Spec, b: Spec) -> Sequence[Sequence[int]]:
        return [[0], [1]]

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> float:
        return 2 * outputs[0].size * prod(inputs[0].shape[:-1])
