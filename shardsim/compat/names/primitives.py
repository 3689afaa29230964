"""Primitives and functions that serve MindSpore's compiler, or are old names of others."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardsim import ops
from shardsim.compat.virtual import _VirtualDataset, _VirtualOutput
from shardsim.errors import ArgumentError, TraceError
from shardsim.graph.source import user_line
from shardsim.ops.array_ops import Bare

# Programs register kernels for these by name. Building one is an error.
UNIMPLEMENTED = [
    "AvgPoolGrad", "BatchNormGrad", "BiasAddGrad", "ConcatOffset", "Conv2DBackpropFilter",
    "FlattenGrad", "MaxPoolGrad", "MaxPoolGradWithArgmax", "MaxPoolWithArgmax", "ReluGrad",
    "ResizeBilinear", "ResizeBilinearGrad",
]  # fmt: skip

__all__ = [
    "ApplyMomentum", "FastGelu", "Gelu", "InvertPermutation", "Load", "ScalarCast", "UpdateState", "_VirtualDataset",
    "_VirtualOutput", "_primexpr", "constexpr", "make_range", "tuple_len",
]  # fmt: skip
__all__ += UNIMPLEMENTED

Gelu, FastGelu = ops.GeLU, ops.FastGeLU
tuple_len = len


def constexpr(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """All Python runs while the graph is traced, so the function stays as it is."""
    return constexpr if fn is None else fn


_primexpr = constexpr


def make_range(*limits: int) -> tuple[int, ...]:
    return tuple(range(*limits))


class ApplyMomentum(Bare):
    def __init__(
        self, use_nesterov: bool = False, use_locking: bool = False, gradient_scale: float = 1.0
    ) -> None:
        self.use_nesterov, self.gradient_scale = use_nesterov, gradient_scale

    def __call__(
        self, variable: Any, velocity: Any, rate: Any, gradient: Any, momentum: Any
    ) -> Any:
        gradient = gradient * self.gradient_scale
        velocity = ops.assign(velocity, velocity * momentum + gradient)
        step = gradient + velocity * momentum if self.use_nesterov else velocity
        return ops.assign_sub(variable, step * rate)


class Load(ops.Depend):
    pass


class UpdateState(ops.Depend):
    pass


class ScalarCast(Bare):
    def __call__(self, number: float, dtype: Any) -> Any:
        return np.asarray(number).astype(dtype).item()


class InvertPermutation(Bare):
    def __call__(self, order: Sequence[int]) -> tuple[int, ...]:
        if sorted(order) != list(range(len(order))):
            raise ArgumentError(f"{user_line()}: {order} is no permutation.")
        return tuple(np.argsort(order).tolist())


class _Unimplemented(Bare):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise TraceError(f"{user_line()}: shardsim does not provide the primitive {self.name}.")


globals().update({name: type(name, (_Unimplemented,), {}) for name in UNIMPLEMENTED})
