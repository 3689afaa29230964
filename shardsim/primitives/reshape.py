"""Ops that rearrange or repeat a tensor's dimensions."""

from collections.abc import Sequence
from math import gcd, prod

import numpy as np

from shardsim.dtypes import Array
from shardsim.errors import ShapeError
from shardsim.graph.factors import Dims, Factors, Name, Rule
from shardsim.graph.ir import Spec, Value
from shardsim.graph.op import Op, Shard
from shardsim.layout.layout import Shape
from shardsim.primitives.elementwise import broadcast


class Rearrangement(Op, abstract=True):
    def linear(self, x: Spec) -> Sequence[Sequence[int]]:
        return [[0]]

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> float:
        return 0


class Reshape(Rearrangement):
    shape: Shape
    follows = True
    is_free = True

    def infer(self, x: Spec) -> Spec:
        if prod(self.shape) != x.size or any(size < 0 for size in self.shape):
            raise ShapeError(f"its {x.size} elements do not fill the shape {self.shape}.")
        return Spec(self.shape, x.dtype)

    def factors(self, x: Spec) -> Rule:
        """Walk both shapes from the left, peeling off the sizes that they have in common."""
        if x.size == 0:
            return Rule(([["_"] * x.ndim], [["_"] * len(self.shape)]))
        left = [list(x.shape), list(self.shape)]
        dims: list[list[list[Name]]] = [[[] for _ in shape] for shape in left]
        sizes: dict[Name, int] = {}
        whole: list[Name] = []

        def peel(size: int, *places: tuple[int, int]) -> None:
            for side, d in places:
                dims[side][d].append(len(sizes))
                left[side][d] //= size
            sizes[len(sizes)] = size

        def front(side: int) -> tuple[int, int]:
            return side, next(d for d, size in enumerate(left[side]) if size > 1)

        if x.shape[:1] == self.shape[:1] == (1,):  # a batch of one is still the batch
            peel(1, (0, 0), (1, 0))
        while prod(left[0]) > 1:
            places = front(0), front(1)
            if (common := gcd(*(left[side][d] for side, d in places))) > 1:
                peel(common, *places)
                continue
            while True:  # no boundary coincides until both shapes reach the same element again
                side, d = front(0 if prod(left[0]) >= prod(left[1]) else 1)
                whole.append(len(sizes))
                peel(left[side][d], (side, d))
                if prod(left[0]) == prod(left[1]):
                    break
        return Rule(([dims[0]], [dims[1]]), sizes=sizes, whole=whole)

    def kernel(self, x: Array, *, at: Shard) -> Array:
        return x.reshape(at.outputs[0].shape)

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        return grad.reshape(x.shape)


class Transpose(Rearrangement):
    order: tuple[int, ...]
    is_free = True

    def infer(self, x: Spec) -> Spec:
        if sorted(self.order) != list(range(x.ndim)):
            raise ShapeError(f"{self.order} must name each of the {x.ndim} dimensions once.")
        return Spec(tuple(x.shape[d] for d in self.order), x.dtype)

    def factors(self, x: Spec) -> Rule:
        return Rule(([range(x.ndim)], [self.order]))

    def kernel(self, x: Array) -> Array:
        return x.transpose(self.order)

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        return Transpose(tuple(map(self.order.index, range(x.ndim))))(grad)


class BroadcastTo(Rearrangement):
    shape: Shape

    def infer(self, x: Spec) -> Spec:
        if broadcast(x.shape, self.shape) != self.shape:
            raise ShapeError(f"it cannot be broadcast to {self.shape}.")
        return Spec(self.shape, x.dtype)

    def factors(self, x: Spec) -> Rule:
        return Rule("... -> ...")

    def kernel(self, x: Array, *, at: Shard) -> Array:
        return np.broadcast_to(x, at.outputs[0].shape)

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        return grad


class ExpandDims(Rearrangement):
    axis: int
    is_free = True

    def infer(self, x: Spec) -> Spec:
        return Spec((*x.shape[: self.axis], 1, *x.shape[self.axis :]), x.dtype)

    def factors(self, x: Spec) -> Rule:
        return Rule(([range(x.ndim)], [[*range(self.axis), None, *range(self.axis, x.ndim)]]))

    def kernel(self, x: Array) -> Array:
        return np.expand_dims(x, self.axis)

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        return Squeeze((self.axis,))(grad)


class Squeeze(Rearrangement):
    axes: tuple[int, ...]
    is_free = True

    def infer(self, x: Spec) -> Spec:
        if any(x.shape[d] != 1 for d in self.axes):
            raise ShapeError(f"only dimensions of size 1 can be dropped, not all of {self.axes}.")
        return Spec(tuple(size for d, size in enumerate(x.shape) if d not in self.axes), x.dtype)

    def factors(self, x: Spec) -> Rule:
        kept = [d for d in range(x.ndim) if d not in self.axes]
        return Rule(([range(x.ndim)], [kept]), reduced=self.axes)

    def kernel(self, x: Array) -> Array:
        return x.squeeze(self.axes)

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        return grad.reshape(x.shape)


class Tile(Rearrangement):
    """There is a multiple per dimension of the result. A strategy describes the result."""

    multiples: tuple[int, ...]

    def infer(self, x: Spec) -> Spec:
        if len(self.multiples) < x.ndim or any(count < 1 for count in self.multiples):
            raise ShapeError(f"{self.multiples} must hold a positive multiple for each dimension.")
        return Spec(tuple(count * size for count, size in self._pairs(x.shape)), x.dtype)

    def factors(self, x: Spec) -> Rule:
        output: list[list[Name]] = []
        own: list[Name] = []
        sizes: dict[Name, int] = {}
        for d, (count, size) in enumerate(self._pairs(x.shape)):
            copies: dict[Name, int] = {("copy", d): count} if count > 1 else {}
            parts = copies if copies and size == 1 else copies | {d: size}
            output.append(list(parts))
            own.append(d if d in parts else None)
            sizes |= parts
        return Rule(([own[len(own) - x.ndim :]], [output]), sizes=sizes, order=list(sizes))

    def kernel(self, x: Array, *, at: Shard) -> Array:
        sizes = zip(at.outputs[0].shape, self._pairs(x.shape), strict=True)
        return np.tile(x, [total // max(size, 1) for total, (_, size) in sizes])

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        apart = grad.reshape(sum(self._pairs(x.shape), ()))
        return apart.sum(tuple(range(0, apart.ndim, 2))).reshape(x.shape)

    def strategy_dims(self, factors: Factors) -> Sequence[Dims]:
        return factors.outputs

    def _pairs(self, shape: Shape) -> list[tuple[int, int]]:
        padded = (1,) * (len(self.multiples) - len(shape)) + shape
        return list(zip(self.multiples, padded, strict=True))
