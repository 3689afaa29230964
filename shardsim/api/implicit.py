"""Calling a cell under a parallel context."""

from typing import Any

from shardsim import context


def is_parallel() -> bool:
    settings = context.parallel
    return settings.parallel_mode != "stand_alone" and settings.device_num > 1


def call(cell: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    raise NotImplementedError
