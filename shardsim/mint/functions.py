"""The functions that mean something else in `mint` than in `ops`."""

from typing import Any

from shardsim import ops
from shardsim.common.tensor import Tensor

__all__ = [
    "add", "clone", "equal", "flatten", "gather", "max", "min", "scatter_add", "softmax", "std",
    "sub", "t", "transpose", "var",
]  # fmt: skip

clone, t = ops.identity, Tensor.t
gather, scatter_add, transpose = ops.gather_elements, Tensor.scatter_add, ops.swapaxes


def add(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    return ops.add(input, other if alpha == 1 else other * alpha)


def sub(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    return ops.sub(input, other if alpha == 1 else other * alpha)


def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool(ops.equal(input, other).all())


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return input.flatten(start_dim=start_dim, end_dim=end_dim)


def max(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """The largest element; along `dim` the values and their indices; or the larger of two."""
    if isinstance(dim, Tensor):
        return ops.maximum(input, dim)
    return ops.amax(input) if dim is None else ops.max(input, dim, keepdim)


def min(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return ops.minimum(input, dim)
    return ops.amin(input) if dim is None else ops.min(input, dim, keepdim)


def softmax(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return ops.softmax(input, dim, dtype=dtype)


def var(input: Tensor, dim: Any = None, *, correction: int = 1, keepdim: bool = False) -> Tensor:
    return ops.var(input, dim, correction, keepdim)


def std(input: Tensor, dim: Any = None, *, correction: int = 1, keepdim: bool = False) -> Tensor:
    return ops.std(input, dim, correction, keepdim)
