"""What element-wise ops share: broadcasting, and a factor per output dimension."""

from typing import Any

import numpy as np

from shardsim.dtypes import DType, promote
from shardsim.errors import ShapeError
from shardsim.graph.factors import Rule
from shardsim.graph.ir import Spec
from shardsim.graph.op import Op
from shardsim.layout.layout import Shape


def broadcast(*shapes: Shape) -> Shape:
    """Like NumPy's, but also for shapes too large to allocate."""
    result = []
    for back in range(-max(map(len, shapes)), 0):
        sizes = {shape[back] for shape in shapes if len(shape) >= -back} - {1}
        if len(sizes) > 1:
            listed = " and ".join(map(str, shapes))
            raise ShapeError(
                f"{listed} do not broadcast: from the right, sizes must be equal or 1."
            )
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


class Elementwise(Op, abstract=True):
    def result_type(self, *dtypes: DType) -> DType:
        return promote(*dtypes)

    def infer(self, *inputs: Any, **_: Any) -> Spec:
        shape = broadcast(*(x.shape for x in inputs))
        return Spec(shape, self.result_type(*(x.dtype for x in inputs)))

    def factors(self, *inputs: Any, **_: Any) -> Rule:
        return Rule(", ".join(["..."] * len(inputs)) + " -> ...")


class FloatValued(Elementwise, abstract=True):
    """Gives float32 for integers."""

    def result_type(self, *dtypes: DType) -> DType:
        dtype = promote(*dtypes)
        return np.dtype("float32") if dtype.kind in "biu" else dtype


class Predicate(Elementwise, abstract=True):
    def result_type(self, *dtypes: DType) -> DType:
        return np.dtype("bool")
