"""Initial values, each a function of the global index, so that any slice can be made alone."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardsim import dtypes
from shardsim.common.tensor import Tensor
from shardsim.dtypes import Array, DType
from shardsim.errors import ArgumentError
from shardsim.graph import random
from shardsim.graph.ir import Spec, Value
from shardsim.graph.state import Initial
from shardsim.graph.trace import constant
from shardsim.layout.layout import Region


class Initializer:
    def fill(self, key: Array, region: Region) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class Constant(Initializer):
    value: float

    def fill(self, key: Array, region: Region) -> Array:
        return np.full(region.shape, self.value)


@dataclass(frozen=True)
class Normal(Initializer):
    sigma: float = 0.01
    mean: float = 0.0

    def fill(self, key: Array, region: Region) -> Array:
        return self.mean + self.sigma * random.normal(key, region)


@dataclass(frozen=True)
class _Draw:
    init: Initializer
    key: Array
    dtype: DType

    def __call__(self, region: Region) -> Array:
        return np.asarray(self.init.fill(self.key, region)).astype(self.dtype)


class LazyTensor(Tensor):
    """A tensor that is only made when its elements are needed."""

    def __init__(self, spec: Spec, initial: Initial) -> None:
        self._lazy_spec, self._initial = spec, initial

    @property
    def _spec(self) -> Spec:
        return self._lazy_spec

    @cached_property
    def _value(self) -> Value:  # type: ignore[override]
        return constant(self._initial(Region.all_of(self.shape)))

    def init_data(self) -> Tensor:
        return Tensor(self._value)


_NAMED = {"zeros": Constant(0), "ones": Constant(1), "normal": Normal()}


def initializer(init: Any, shape: Any = None, dtype: DType = dtypes.float32) -> Tensor:
    if isinstance(init, Tensor):
        return init
    if isinstance(init, str):
        if init.lower() not in _NAMED:
            raise ArgumentError(f"No initializer is named {init!r}. Known: {', '.join(_NAMED)}.")
        init = _NAMED[init.lower()]
    elif not isinstance(init, Initializer):
        init = Constant(init)
    spec = Spec((shape,) if isinstance(shape, int) else tuple(shape), np.dtype(dtype))
    return LazyTensor(spec, _Draw(init, random.WEIGHTS.next_key(), spec.dtype))
