"""Comparisons, logic and selection."""

from collections.abc import Sequence

import numpy as np

from shardsim.dtypes import Array, DType, promote
from shardsim.graph.ir import Spec, Value
from shardsim.primitives.elementwise import Elementwise, Predicate


class Less(Predicate):
    def kernel(self, x: Array, y: Array) -> Array:
        return x < y


class LessEqual(Predicate):
    def kernel(self, x: Array, y: Array) -> Array:
        return x <= y


class Greater(Predicate):
    def kernel(self, x: Array, y: Array) -> Array:
        return x > y


class GreaterEqual(Predicate):
    def kernel(self, x: Array, y: Array) -> Array:
        return x >= y


class Equal(Predicate):
    def kernel(self, x: Array, y: Array) -> Array:
        return x == y


class NotEqual(Predicate):
    def kernel(self, x: Array, y: Array) -> Array:
        return x != y


class IsFinite(Predicate):
    def kernel(self, x: Array) -> Array:
        return np.isfinite(x)


class IsNan(Predicate):
    def kernel(self, x: Array) -> Array:
        return np.isnan(x)


class IsInf(Predicate):
    def kernel(self, x: Array) -> Array:
        return np.isinf(x)


class ApproximateEqual(Predicate):
    tolerance: float = 1e-5

    def kernel(self, x: Array, y: Array) -> Array:
        return np.abs(x - y) < self.tolerance


class LogicalNot(Predicate):
    def kernel(self, x: Array) -> Array:
        return np.logical_not(x)


class LogicalAnd(Predicate):
    def kernel(self, x: Array, y: Array) -> Array:
        return np.logical_and(x, y)


class LogicalOr(Predicate):
    def kernel(self, x: Array, y: Array) -> Array:
        return np.logical_or(x, y)


class LogicalXor(Predicate):
    def kernel(self, x: Array, y: Array) -> Array:
        return np.logical_xor(x, y)


class Select(Elementwise):
    def result_type(self, *dtypes: DType) -> DType:
        return promote(*dtypes[1:])

    def kernel(self, condition: Array, x: Array, y: Array) -> Array:
        return np.where(condition, x, y)

    def vjp(
        self, grad: Value, out: Value, condition: Value, x: Value, y: Value
    ) -> tuple[None, Value, Value]:
        return None, Select()(condition, grad, 0), Select()(condition, 0, grad)

    def linear(self, condition: Spec, x: Spec, y: Spec) -> Sequence[Sequence[int]]:
        return [[1, 2]]
