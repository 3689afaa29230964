"""Softmax and its logarithm. Their gradients keep the output alone."""

from collections.abc import Sequence
from typing import Any

from shardsim.graph.factors import Rule
from shardsim.graph.ir import Spec, Value
from shardsim.primitives.fused import Fused, along, check_axes, exp, log, peak, total


class OverAxes(Fused, abstract=True):
    """The result is like the first operand."""

    axes: tuple[int, ...]  # none negative

    def infer(self, *inputs: Any, **_: Any) -> Spec:
        return check_axes(inputs[0], self.axes)

    def factors(self, *inputs: Any, **_: Any) -> Rule:
        return along(self.axes, *inputs)


class Softmax(OverAxes):
    def formula(self, x: Any) -> Any:
        weights = exp(x - peak(x, self.axes))
        return weights / total(weights, self.axes)

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        return SoftmaxGrad(self.axes)(grad, out)


class SoftmaxGrad(OverAxes):
    def formula(self, grad: Any, y: Any) -> Any:
        return y * (grad - total(grad * y, self.axes))

    def linear(self, grad: Spec, y: Spec) -> Sequence[Sequence[int]]:
        return [[0]]


class LogSoftmax(OverAxes):
    def formula(self, x: Any) -> Any:
        shifted = x - peak(x, self.axes)
        return shifted - log(total(exp(shifted), self.axes))

    def vjp(self, grad: Value, out: Value, x: Value) -> Value:
        return LogSoftmaxGrad(self.axes)(grad, out)


class LogSoftmaxGrad(SoftmaxGrad):
    def formula(self, grad: Any, y: Any) -> Any:
        return grad - exp(y) * total(grad, self.axes)
