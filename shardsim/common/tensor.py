"""The tensor that users hold."""

from typing import Any

import numpy as np

from shardsim import dtypes
from shardsim.dtypes import Array, DType
from shardsim.errors import ArgumentTypeError
from shardsim.graph.ir import Spec, Value
from shardsim.graph.trace import as_value, constant, data_of
from shardsim.layout.layout import Shape


class Tensor:
    """An array outside a plan, and a shape with a history while a plan is traced."""

    __array_ufunc__ = None  # so that `array + tensor` comes to us

    def __init__(self, input_data: Any = None, dtype: DType | None = None) -> None:
        if isinstance(input_data, Tensor | Value):
            value = as_value(input_data)
            self._value = value if dtype is None else value.astype(np.dtype(dtype))
        else:
            self._value = constant(_array(input_data, dtype))

    def __value__(self) -> Value:
        return self._value

    @property
    def _spec(self) -> Spec:
        return self._value.spec

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return self._spec.ndim

    @property
    def size(self) -> int:
        return self._spec.size

    def asnumpy(self) -> Array:
        return np.array(data_of(self.__value__()))

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.asnumpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.asnumpy())

    def __float__(self) -> float:
        return float(self.asnumpy().item())

    def __int__(self) -> int:
        return int(self.asnumpy().item())

    def __str__(self) -> str:
        data = self.__value__().data
        return f"<traced {self._spec}>" if data is None else str(data)

    def __repr__(self) -> str:
        return f"Tensor(shape={list(self.shape)}, dtype={self.dtype}, value={self})"


def wrap(result: Any) -> Any:
    """An op's result, a value or a tuple of them, as tensors."""
    return Tensor(result) if isinstance(result, Value) else tuple(map(Tensor, result))


def _array(data: Any, dtype: DType | None) -> Array:
    try:
        array = np.array(data, dtype)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"A Tensor cannot be made of this data: {error}") from None
    if data is None or not (array.dtype.kind in "biu" or dtypes.is_float(array.dtype)):
        raise ArgumentTypeError(
            f"A Tensor holds numbers, not {type(data).__name__} of {array.dtype}."
        )
    is_python = dtype is None and not isinstance(data, np.ndarray | np.generic)
    return array.astype(dtypes.float32) if is_python and array.dtype.kind == "f" else array
