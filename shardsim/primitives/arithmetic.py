"""Element-wise arithmetic."""

from collections.abc import Sequence

from shardsim.dtypes import Array, is_float
from shardsim.graph.ir import Spec, Value
from shardsim.primitives.elementwise import Elementwise, FloatValued


class Add(Elementwise):
    def kernel(self, x: Array, y: Array) -> Array:
        return x + y

    def vjp(self, grad: Value, out: Value, x: Value, y: Value) -> tuple[Value, Value]:
        return grad, grad

    def linear(self, x: Spec, y: Spec) -> Sequence[Sequence[int]]:
        return [[0, 1]]


class Sub(Elementwise):
    def kernel(self, x: Array, y: Array) -> Array:
        return x - y

    def vjp(self, grad: Value, out: Value, x: Value, y: Value) -> tuple[Value, Value]:
        return grad, -grad

    def linear(self, x: Spec, y: Spec) -> Sequence[Sequence[int]]:
        return [[0, 1]]


class Mul(Elementwise):
    def kernel(self, x: Array, y: Array) -> Array:
        return x * y

    def vjp(self, grad: Value, out: Value, x: Value, y: Value) -> tuple[Value, Value]:
        return grad * y, grad * x

    def linear(self, x: Spec, y: Spec) -> Sequence[Sequence[int]]:
        return [[0], [1]]


class Div(FloatValued):
    def kernel(self, x: Array, y: Array) -> Array:
        return x / y

    def vjp(self, grad: Value, out: Value, x: Value, y: Value) -> tuple[Value, Value]:
        dx = grad / y
        return dx, -dx * out

    def linear(self, x: Spec, y: Spec) -> Sequence[Sequence[int]]:
        return [[0]] if is_float(x.dtype) else []


class Neg(Elementwise):
    def kernel(self, x: Array) -> Array:
        return -x

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        return -grad

    def linear(self, x: Spec) -> Sequence[Sequence[int]]:
        return [[0]]
