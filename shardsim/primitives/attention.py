"""Attention as one op, whose scores never appear in the graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardsim.dtypes import Array, promote
from shardsim.errors import ShapeError
from shardsim.graph.factors import Rule
from shardsim.graph.ir import Spec, Value
from shardsim.graph.op import Op, Shard
from shardsim.layout.layout import Region
from shardsim.primitives.basic import Fill
from shardsim.primitives.fused import check_float, wide

_ROWS = "batch query head group"
_QUERIES, _KEYS = f"{_ROWS} width", "batch key head width"


class Attention(Op, abstract=True):
    """On q [batch, query, head, group, width], and k and v [batch, key, head, width].

    The queries of a group share a head's keys. A causal query sees the keys up to its own
    position, the last query standing at the last key.
    """

    causal: bool = False
    scale: float | None = None  # by default 1 / sqrt(width)
    is_contraction = True

    def factor(self, q: Array) -> float:
        return q.shape[-1] ** -0.5 if self.scale is None else self.scale

    def scores(self, q: Array, k: Array, held: Region) -> Array:
        """From operands in the order of `_by_head`, as [batch, head, group, query, key]."""
        scores = (q * self.factor(q)) @ k.mT
        if self.causal:
            keys = k.shape[-2]
            last_seen = np.arange(held.start[1], held.stop[1]) + keys - held.whole[1]
            np.copyto(scores, -np.inf, where=np.arange(keys) > last_seen[:, None])
        return scores

    def product_flops(self, q: Spec, k: Spec) -> float:
        return (1 if self.causal else 2) * q.size * k.shape[1]


class FlashAttention(Attention):
    """Gives the result, shaped like q, and each query's log-sum-exp of its scores."""

    def infer(self, q: Spec, k: Spec, v: Spec) -> tuple[Spec, Spec]:
        if (q.ndim, k.ndim) != (5, 4) or v.shape != k.shape or q.shape[::2] != _shared(k):
            raise ShapeError(
                "q must be [batch, queries, kv_heads, group, width], and both k and v "
                "[batch, keys, kv_heads, width]."
            )
        if k.shape[1] < (q.shape[1] if self.causal else 1):
            raise ShapeError("some queries would see no key; give at least as many keys.")
        dtype = promote(*(check_float(x).dtype for x in (q, k, v)))
        return Spec(q.shape, dtype), Spec(q.shape[:-1], wide(dtype))

    def factors(self, q: Spec, k: Spec, v: Spec) -> Rule:
        return Rule(f"{_QUERIES}, {_KEYS}, {_KEYS} -> {_QUERIES}, {_ROWS}", whole="key width")

    def kernel(self, q: Array, k: Array, v: Array, *, at: Shard) -> tuple[Array, Array]:
        q, k, v = _by_head(q), _by_head(k[..., None, :]), _by_head(v[..., None, :])
        scores = self.scores(q, k, at.inputs[0])
        top = scores.max(-1, keepdims=True)
        weights = np.exp(scores - top)
        norm = weights.sum(-1, keepdims=True)
        return _by_position(weights @ v / norm), _by_position(top + np.log(norm))[..., 0]

    def vjp(self, grad: Any, out: Any, q: Value, k: Value, v: Value) -> Any:
        (dy, dnorm), (y, norm) = grad, out
        cotangents = [dy or Fill(y.shape, y.dtype, 0)(), *filter(None, [dnorm])]
        return FlashAttentionGrad(self.causal, self.scale)(q, k, v, y, norm, *cotangents)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> float:
        return 2 * self.product_flops(*inputs[:2])


class FlashAttentionGrad(Attention):
    """Takes the forward op's operands, its results, and the cotangent of one result or both."""

    def infer(self, q: Spec, k: Spec, v: Spec, *_: Spec) -> tuple[Spec, Spec, Spec]:
        return q, k, v

    def factors(self, *inputs: Spec) -> Rule:
        operands = [_QUERIES, _KEYS, _KEYS, _QUERIES, _ROWS, _QUERIES, _ROWS][: len(inputs)]
        notation = f"{', '.join(operands)} -> {_QUERIES}, {_KEYS}, {_KEYS}"
        return Rule(notation, reduced="query group", whole="key width")

    def kernel(self, *arrays: Array, at: Shard) -> tuple[Array, Array, Array]:
        q, k, v, y, norm, dy, *dnorm = arrays
        shift = (dy * y).sum(-1) - sum(dnorm)
        q, k, v, dy, norm, shift = map(
            _by_head, (q, k[..., None, :], v[..., None, :], dy, norm[..., None], shift[..., None])
        )
        weights = np.exp(self.scores(q, k, at.inputs[0]) - norm)
        dscores = weights * (dy @ v.mT - shift) * self.factor(q)
        dk, dv = (_by_position(x).sum(3) for x in (dscores.mT @ q, weights.mT @ dy))
        return _by_position(dscores @ k), dk, dv

    def linear(self, *inputs: Spec) -> Sequence[Sequence[int]]:
        return [range(5, len(inputs))]

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> float:
        return 5 * self.product_flops(*inputs[:2])  # the scores again, and four gradients


def _shared(k: Spec) -> tuple[int, ...]:
    return k.shape[:1] + k.shape[2:]


def _by_head(x: Array) -> Array:
    return x.transpose(0, 2, 3, 1, 4)


def _by_position(x: Array) -> Array:
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2, 4))
