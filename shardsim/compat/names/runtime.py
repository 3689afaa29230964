"""`mindspore.runtime`, which has no effect: the cluster gives the memory, and calls wait."""

from typing import Any

__all__ = ["launch_blocking", "set_memory", "synchronize"]


def set_memory(**sizes: Any) -> None:
    pass


def synchronize() -> None:
    pass


launch_blocking = synchronize
