"""Explicit communication, for data_parallel mode, where each rank has values of its own."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from shardsim import context
from shardsim.common.tensor import Tensor
from shardsim.errors import ArgumentError
from shardsim.layout.axes import Axis
from shardsim.layout.layout import Reduction
from shardsim.ops.primitive import Primitive
from shardsim.primitives import communication

__all__ = ["AllGather", "AllReduce", "AlltoAll", "Broadcast", "ReduceOp", "ReduceScatter"]

WORLD = "world_group"
_groups: dict[str, Axis] = {}


class ReduceOp:
    SUM, MAX, MIN, PROD = "sum", "max", "min", "prod"


def create_group(group: str, rank_ids: Sequence[int]) -> None:
    """Name evenly spaced ranks. As all ranks run one program, each gets a group of that pattern."""
    steps = {b - a for a, b in pairwise(rank_ids)} or {1}
    axis, devices = Axis(max(min(steps), 1), len(rank_ids)), context.parallel.device_num
    if (
        steps != {axis.stride}
        or not rank_ids
        or devices % axis.span
        or rank_ids[0] % axis.span >= axis.stride
    ):
        raise ArgumentError(
            f"The group {group!r} must be evenly spaced ranks whose pattern tiles the {devices} "
            f"devices, such as [0, 1] or [0, 4]; {list(rank_ids)} is not."
        )
    _groups[group] = axis


def destroy_group(group: str) -> None:
    group_axis(group)
    _groups.pop(group, None)


def group_axis(group: str) -> Axis:
    settings = context.parallel
    if group != WORLD and group not in _groups:
        raise ArgumentError(f"There is no group {group!r}. Make it with create_group.")
    if settings.device_num == 1:
        return Axis(1, 1)
    return _groups.get(group, Axis(1, settings.device_num // settings.pipeline_stages))


class _Reducing(Primitive):
    def __init__(self, op: str = ReduceOp.SUM, group: str = WORLD) -> None:
        if op not in ("sum", "max", "min", "prod"):
            raise ArgumentError(f"{self.name} reduces by sum, max, min or prod, not {op!r}.")
        self.op: Reduction = op  # type: ignore[assignment]
        self.group = group


class AllReduce(_Reducing):
    def __call__(self, x: Any) -> Any:
        return self._apply(communication.AllReduce(group_axis(self.group), self.op), x)


class ReduceScatter(_Reducing):
    def __call__(self, x: Any) -> Any:
        return self._apply(communication.ReduceScatter(group_axis(self.group), self.op), x)


class AllGather(Primitive):
    def __init__(self, group: str = WORLD) -> None:
        self.group = group

    def __call__(self, x: Any) -> Any:
        return self._apply(communication.AllGather(group_axis(self.group)), x)


class AlltoAll(Primitive):
    def __init__(
        self, split_count: int, split_dim: int, concat_dim: int, group: str = WORLD
    ) -> None:
        self.split_count, self.dims, self.group = split_count, (split_dim, concat_dim), group

    def __call__(self, x: Any) -> Any:
        axis = group_axis(self.group)
        if axis.size not in (1, self.split_count):
            raise ArgumentError(
                f"split_count is {self.split_count}, but the group has {axis.size} ranks."
            )
        split, concat = (dim % x.ndim for dim in self.dims)
        return self._apply(communication.AllToAll(axis, split, concat), x)


class Broadcast(Primitive):
    """Takes and returns a tuple of tensors. It runs as a gather of which one part is kept."""

    def __init__(self, root_rank: int, group: str = WORLD) -> None:
        self.root_rank, self.group = root_rank, group

    def __call__(self, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
        gather = communication.AllGather(group_axis(self.group))
        root = self.root_rank if gather.group.size > 1 else 0
        return tuple(self._apply(gather, x.reshape((1, *x.shape)))[root] for x in tensors)
