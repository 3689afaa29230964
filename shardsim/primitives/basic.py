"""Ops that make or hand on a tensor without computing much."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from shardsim.dtypes import Array, DType, is_float
from shardsim.graph.factors import Dims, Factors, Rule
from shardsim.graph.ir import Spec, Value
from shardsim.graph.op import Op, Shard
from shardsim.layout.layout import Shape
from shardsim.primitives.elementwise import Elementwise


class Identity(Elementwise):
    follows = True
    is_free = True

    def kernel(self, x: Array) -> Array:
        return x

    def vjp(self, grad: Value, out: Value, x: Value) -> Value | None:
        return grad

    def linear(self, x: Spec) -> Sequence[Sequence[int]]:
        return [[0]]


class StopGradient(Identity):
    def vjp(self, grad: Value, out: Value, x: Value) -> None:
        return None


class Cast(Elementwise):
    dtype: DType
    follows = True

    def result_type(self, *dtypes: DType) -> DType:
        return self.dtype

    def kernel(self, x: Array) -> Array:
        return x.astype(self.dtype, copy=False)

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        return grad

    def linear(self, x: Spec) -> Sequence[Sequence[int]]:
        return [[0]] if is_float(x.dtype) and is_float(self.dtype) else []


class AddN(Elementwise):
    is_sum = True

    def kernel(self, *terms: Array) -> Array:
        return reduce(np.add, terms)

    def vjp(self, grad: Value, out: Value, *terms: Value) -> list[Value]:
        return [grad] * len(terms)

    def linear(self, *terms: Spec) -> Sequence[Sequence[int]]:
        return [range(len(terms))]


class SumGradients(AddN):
    """The gradient of a value, from those of its uses."""

    follows = True


class Fill(Op):
    shape: Shape
    dtype: DType
    number: float
    follows = True

    def infer(self) -> Spec:
        return Spec(self.shape, self.dtype)

    def factors(self) -> Rule:
        return Rule(([], [["..."]]))

    def kernel(self, *, at: Shard) -> Array:
        return np.full(at.outputs[0].shape, self.number, self.dtype)


class ZerosLike(Elementwise):
    def kernel(self, x: Array) -> Array:
        return np.zeros_like(x)

    def vjp(self, grad: Value, out: Value, x: Value) -> None:
        return None


class OnesLike(ZerosLike):
    def kernel(self, x: Array) -> Array:
        return np.ones_like(x)


class Range(Op):
    """`count` numbers from `start` on, `step` apart. A strategy describes the result."""

    count: int
    start: float
    step: float
    dtype: DType
    follows = True

    def infer(self) -> Spec:
        return Spec((self.count,), self.dtype)

    def factors(self) -> Rule:
        return Rule(([], [["..."]]))

    def kernel(self, *, at: Shard) -> Array:
        return self.start + self.step * np.arange(*at.outputs[0].start, *at.outputs[0].stop)

    def strategy_dims(self, factors: Factors) -> Sequence[Dims]:
        return factors.outputs


class Iota(Op):
    """Each element's global index along `axis`."""

    shape: Shape
    dtype: DType
    axis: int = 0
    follows = True

    def infer(self) -> Spec:
        return Spec(self.shape, self.dtype)

    def factors(self) -> Rule:
        return Rule(([], [["..."]]))

    def kernel(self, *, at: Shard) -> Array:
        region = at.outputs[0]
        line = np.arange(region.start[self.axis], region.stop[self.axis]).astype(self.dtype)
        trailing = (1,) * (len(self.shape) - 1 - self.axis)
        return np.broadcast_to(line.reshape(-1, *trailing), region.shape)
