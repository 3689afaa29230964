"""The ranks of a run. One process stands for all of them, and speaks as `global_rank`."""

import os

from shardsim import context
from shardsim.errors import ArgumentError
from shardsim.layout import axes as ax
from shardsim.ops.communication import WORLD, create_group, destroy_group, group_axis

__all__ = ["create_group", "destroy_group", "get_group_size", "get_rank", "init", "release"]

_VARIABLES = {"device_num": "RANK_SIZE", "global_rank": "RANK_ID"}


def init(backend_name: str | None = None) -> None:
    """Where the context gives no device count or rank, take them from RANK_SIZE and RANK_ID."""
    if backend_name not in (None, "hccl", "nccl", "mccl"):
        raise ArgumentError(f"The backend is 'hccl', 'nccl' or 'mccl', not {backend_name!r}.")
    for key, variable in _VARIABLES.items():
        if text := os.environ.get(variable):
            number = int(text) if text.isdecimal() else text
            context.PARALLEL_KEYS[key].check(variable, number)
            context.launched[key] = int(number)
            if key not in context.parallel.given:
                setattr(context.parallel, key, number)


def release() -> None:
    """Forget what `init` found, from the next reset of the context on."""
    context.launched.clear()


def get_rank(group: str = WORLD) -> int:
    rank = context.parallel.global_rank
    return rank if group == WORLD else ax.index((group_axis(group),), rank)


def get_group_size(group: str = WORLD) -> int:
    return context.parallel.device_num if group == WORLD else group_axis(group).size
