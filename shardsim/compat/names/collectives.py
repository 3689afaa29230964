"""The communication layer's state, and collectives as functions."""

from typing import Any

from shardsim import communication, jit, ops
from shardsim.common.tensor import Tensor
from shardsim.ops.communication import WORLD

__all__ = [
    "HCCL_WORLD_COMM_GROUP", "NCCL_WORLD_COMM_GROUP", "GlobalComm", "all_gather_into_tensor",
    "all_reduce", "barrier", "broadcast", "get_local_rank", "get_world_size", "init_process_group",
    "reduce_scatter_tensor",
]  # fmt: skip

HCCL_WORLD_COMM_GROUP = NCCL_WORLD_COMM_GROUP = WORLD
get_local_rank, get_world_size = communication.get_rank, communication.get_group_size
init_process_group = communication.init


class GlobalComm:
    """Programs set these flags to do without a cluster, which shardsim always does."""

    WORLD_COMM_GROUP = WORLD
    INITED = False
    CHECK_ENVS = True


@jit
def all_reduce(tensor: Tensor, op: str = "sum", group: str = WORLD) -> tuple[Tensor, None]:
    """Like the next two, it gives the result and, being synchronous, no handle."""
    return ops.AllReduce(op, group)(tensor), None


@jit
def all_gather_into_tensor(tensor: Tensor, group: str = WORLD) -> tuple[Tensor, None]:
    return ops.AllGather(group)(tensor), None


@jit
def reduce_scatter_tensor(tensor: Tensor, op: str = "sum", group: str = WORLD) -> tuple[Any, None]:
    return ops.ReduceScatter(op, group)(tensor), None


@jit
def broadcast(tensor: Tensor, src: int = 0, group: str = WORLD) -> Tensor:
    return ops.Broadcast(src, group)((tensor,))[0]


def barrier(group: str = WORLD) -> None:
    """All ranks have finished a call by the time that it returns."""
