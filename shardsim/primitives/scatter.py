"""A table with some of its places changed, and sums over segments."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from shardsim.dtypes import Array, int64
from shardsim.graph.factors import Rule
from shardsim.graph.ir import Spec, Value
from shardsim.graph.op import Shard
from shardsim.layout.layout import Shape
from shardsim.layout.reductions import COMBINE
from shardsim.primitives.arithmetic import Maximum, Minimum
from shardsim.primitives.basic import Fill, Iota
from shardsim.primitives.comparison import Equal, Select
from shardsim.primitives.indexing import (
    AlongAxis,
    ByCoordinates,
    ByElement,
    GatherGrad,
    GatherNdGrad,
    Indexed,
)


class Update(Indexed, abstract=True):
    def infer(self, table: Spec, indices: Spec, updates: Spec) -> Spec:
        self.picked_shape(table.shape, indices, updates)
        return table

    def factors(self, table: Spec, indices: Spec, updates: Spec) -> Rule:
        own, picked, _ = self.address(table.shape, indices.shape)
        dims = range(table.ndim)
        return Rule(([dims, own, picked], [dims]), whole=[f for f in picked if f not in dims])


class Overwrite(Update, abstract=True):
    """Of several updates to one place, the last stays."""

    def kernel(self, table: Array, indices: Array, updates: Array, *, at: Shard) -> Array:
        index, owned = self.locate(indices, at.inputs[0])
        lines = np.broadcast_arrays(*index)
        mask = np.broadcast_to(owned.reshape(owned.shape[: lines[0].ndim]), lines[0].shape)
        result = table.copy()
        result[tuple(line[mask] for line in lines)] = updates[mask]
        return result

    def vjp(
        self, grad: Value, out: Value, table: Value, indices: Value, updates: Value
    ) -> tuple[Value, None, Value]:
        read = self.reader()
        turns = Iota((updates.size,), int64)().reshape(updates.shape)
        stays = Equal()(turns, read(self.writer(table.shape, "max")(turns, indices), indices))
        erased = self(grad, indices, Fill(updates.shape, grad.dtype, 0)())
        return erased, None, Select()(stays, read(grad, indices), 0)

    def linear(self, table: Spec, indices: Spec, updates: Spec) -> Sequence[Sequence[int]]:
        return [[0, 2]] if table.dtype == updates.dtype else []


class Adding(Update, abstract=True):
    subtracts: ClassVar[bool] = False

    def expand(self, table: Value, indices: Value, updates: Value) -> Value:
        total = self.writer(table.shape)(updates, indices)
        return table - total if self.subtracts else table + total


class Raising(Update, abstract=True):
    def expand(self, table: Value, indices: Value, updates: Value) -> Value:
        return Maximum()(table, self.writer(table.shape, "max")(updates, indices))


class Lowering(Update, abstract=True):
    def expand(self, table: Value, indices: Value, updates: Value) -> Value:
        return Minimum()(table, self.writer(table.shape, "min")(updates, indices))


class ScatterUpdate(AlongAxis, Overwrite):
    pass


class ScatterAdd(AlongAxis, Adding):
    pass


class ScatterSub(ScatterAdd):
    subtracts = True


class ScatterMax(AlongAxis, Raising):
    pass


class ScatterMin(AlongAxis, Lowering):
    pass


class TensorScatterUpdate(ByCoordinates, Overwrite):
    pass


class TensorScatterAdd(ByCoordinates, Adding):
    pass


class TensorScatterSub(TensorScatterAdd):
    subtracts = True


class TensorScatterMax(ByCoordinates, Raising):
    pass


class TensorScatterMin(ByCoordinates, Lowering):
    pass


class TensorScatterElements(ByElement, Overwrite):
    pass


class ScatterNd(ByCoordinates):
    """Zeros of `shape`, with the updates added."""

    shape: Shape

    def infer(self, indices: Spec, updates: Spec) -> Spec:
        return GatherNdGrad(self.shape).infer(updates, indices)

    def factors(self, indices: Spec, updates: Spec) -> Rule:
        own, picked, _ = self.address(self.shape, indices.shape)
        return Rule(([own, picked], [range(len(self.shape))]), reduced=own[:-1])

    def expand(self, indices: Value, updates: Value) -> Value:
        return self.writer(self.shape)(updates, indices)


class UnsortedSegmentSum(GatherGrad):
    pass


class UnsortedSegmentMax(GatherGrad):
    empty: float = 0  # the result for a segment without members

    def kernel(self, updates: Array, indices: Array, *, at: Shard) -> Array:
        return COMBINE[self.combine](super().kernel(updates, indices, at=at), self.empty)


class UnsortedSegmentMin(UnsortedSegmentMax):
    pass
