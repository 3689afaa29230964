"""The format of the table of op cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from shardsim.graph.op import Op


@dataclass(frozen=True)
class Case:
    """One op on sample operands, as in `Case(Add(), [(4, 5), (5,)], np.add)`.

    An operand is an array, or a shape, which stands for seeded normal numbers in float64. Small,
    unequal sizes find the most faults.
    """

    op: Op
    operands: Sequence
    reference: Callable | None = None  # the same result in plain NumPy
    differentiable: bool = True  # false if the op has no gradient, or its operands sit on a kink
    gathers: bool = False  # true if some cut is allowed to gather an operand that was cut

    def arrays(self):
        rng = np.random.default_rng(0)
        return [rng.normal(size=x) if type(x) is tuple else np.asarray(x) for x in self.operands]

    def __str__(self):
        return f"{self.op.name}-{'-'.join('x'.join(map(str, x.shape)) for x in self.arrays())}"


def between(low, high, *shape):
    return np.random.default_rng(shape).uniform(low, high, shape)


def integers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape, dtype=np.int32)
