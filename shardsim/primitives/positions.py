"""Ops that depend on a token's place in the whole sequence, whichever shard holds it."""

from collections.abc import Sequence

import numpy as np

from shardsim.dtypes import Array
from shardsim.errors import ShapeError
from shardsim.graph.factors import Rule
from shardsim.graph.ir import Spec, Value
from shardsim.graph.op import Op, Shard
from shardsim.primitives.fused import check_float
from shardsim.primitives.softmax import Softmax, SoftmaxGrad


class Rotary(Op):
    """Rotary positions (Su et al., 2021) on [batch, position, ..., width].

    Element i turns with element i + width // 2. The last of an odd width stays as it is.
    """

    base: float = 10_000.0
    sign: int = 1
    follows = True

    def infer(self, x: Spec) -> Spec:
        if x.ndim < 3:
            raise ShapeError("it takes [batch, position, ..., width].")
        return check_float(x)

    def factors(self, x: Spec) -> Rule:
        return Rule("... width -> ... width", whole="width")

    def kernel(self, x: Array, *, at: Shard) -> Array:
        half, held = x.shape[-1] // 2, at.inputs[0]
        positions = np.arange(held.start[1], held.stop[1]).reshape(-1, *[1] * (x.ndim - 2))
        angles = self.sign * positions * self.base ** -(np.arange(half) / max(half, 1))
        cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
        first, second, rest = np.split(x, [half, 2 * half], axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        return Rotary(self.base, -self.sign)(grad)

    def linear(self, x: Spec) -> Sequence[Sequence[int]]:
        return [[0]]


class CausalSoftmax(Op):
    """A softmax of [..., query, key] in which each query sees the keys up to its own position."""

    def infer(self, scores: Spec) -> Spec:
        if scores.ndim < 2:
            raise ShapeError("it takes [..., query, key].")
        return check_float(scores)

    def factors(self, scores: Spec) -> Rule:
        return Rule("... query key -> ... query key", whole="key")

    def kernel(self, scores: Array, *, at: Shard) -> Array:
        held = at.inputs[0]
        is_seen = np.arange(scores.shape[-1]) <= np.arange(held.start[-2], held.stop[-2])[:, None]
        return Softmax((scores.ndim - 1,)).kernel(np.where(is_seen, scores, -np.inf))

    def vjp(self, grad: Value, out: Value, scores: Value) -> Value:
        return SoftmaxGrad((scores.ndim - 1,))(grad, out)
