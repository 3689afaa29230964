"""What the fixture hands to a test."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import numpy as np

import shardsim as ms
from shardsim.api.verify import Report


class Cluster:
    def __init__(self, cleanups: ExitStack) -> None:
        self._cleanups = cleanups

    def plan(self, net: Callable[..., Any], *inputs: Any, **keywords: Any) -> ms.Plan:
        """As `ms.plan`. The plan runs on the actors, and is closed after the test."""
        return self._cleanups.enter_context(ms.plan(net, *inputs, **keywords))

    def verify(self, net: Callable[..., Any], *inputs: Any, **keywords: Any) -> Report:
        """As `ms.verify`, on the actors."""
        return ms.verify(net, *inputs, backend="ray", **keywords)


@contextmanager
def lent() -> Iterator[Cluster]:
    """Meanwhile the backend is Ray. Afterwards `ms.context` is as it was."""
    with ExitStack() as cleanups:
        for settings in ms.context.general, ms.context.parallel:
            cleanups.callback(vars(settings).update, deepcopy(vars(settings)))
        ms.context.set_context(backend="ray")
        yield Cluster(cleanups)


def warm_up() -> None:
    """Actors outlive the plan that started them, and one per core is the most that plans use."""
    x = np.zeros(os.cpu_count() or 1, np.float32)
    with lent() as cluster:
        ms.context.reset_auto_parallel_context()
        cluster.plan(ms.ops.Neg(), x, devices=len(x)).run(x)
