"""Inputs and weights for checking a graph.

Programs that only compile mostly pass ones, under which a misplaced shard would not show.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import sqrt
from typing import Any

import numpy as np

from shardsim.api.layouts import readers
from shardsim.api.verify.compare import on_one_device
from shardsim.dtypes import Array, is_float, widened
from shardsim.errors import RunError, ShardsimError
from shardsim.graph import random
from shardsim.graph.factors import factors_in
from shardsim.graph.ir import Graph, Value
from shardsim.graph.trace import data_of
from shardsim.layout.layout import Region
from shardsim.ops.queue import Column
from shardsim.planner.plan import Planned

# From uniform numbers in [0, 1) and a tensor's longest side. The first that stays finite serves.
DRAWS: dict[str, Callable[[Array, int], Array]] = {
    "signed": lambda u, side: (2 * u - 1) * 2 / sqrt(sqrt(side)),
    "small and positive": lambda u, side: (0.1 + 0.8 * u) / sqrt(side),
    "above one": lambda u, side: 1.1 + u,
    "tiny": lambda u, side: (0.1 + 0.8 * u) / side,
}


class NoFiniteInputs(ShardsimError):
    pass


@contextmanager
def seeded(planned: Planned, tensors: Sequence[Any]) -> Iterator[tuple[list[Array], str]]:
    """The arguments, and their kind. Meanwhile weights and queues give such numbers too."""
    graph, counter = planned.graph, random.OPERATIONS.counter
    contents, feeds = {state: state.content for state in graph.reads}, dict(graph.feeds)
    try:
        values, kind = _finite_values(planned, tensors)
        for state, x in graph.reads.items():
            state.content = values[x]
        graph.feeds.update({x: partial(np.asarray, values[x]) for x in feeds})
        yield [values[x] for x in graph.arguments], kind
    finally:
        for state, content in contents.items():
            state.content = content
        graph.feeds.update(feeds)
        random.OPERATIONS.counter = counter


def _finite_values(planned: Planned, tensors: Sequence[Any]) -> tuple[dict[Value, Array], str]:
    graph, cause = planned.graph, "its results were not finite"
    own = dict(zip(graph.arguments, map(np.asarray, tensors), strict=True))
    own |= {x: data_of(x) for x in graph.constants}
    own |= {x: produce() for x, produce in graph.feeds.items() if not isinstance(produce, Column)}
    for state, x in graph.reads.items():
        own[x] = state.content(Region.all_of(x.shape)) if callable(state.content) else state.read()
    weights = [x for state, x in graph.reads.items() if state.is_trained and is_float(x.dtype)]
    drawn = [*graph.arguments, *weights, *(x for x in graph.feeds if x not in own)]
    bounds = _index_bounds(graph)
    for keeps_integers in (False, True):
        for kind, draw in DRAWS.items():
            generator, values = np.random.default_rng(0), dict(own)
            for x in drawn:
                if is_float(x.dtype):
                    numbers = draw(generator.random(x.shape, np.float32), max((1, *x.shape)))
                    values[x] = np.asarray(numbers, x.dtype)
                elif not (keeps_integers and x in own):
                    bound = 2 if x.dtype == bool else min(bounds.get(x, 100), np.iinfo(x.dtype).max)
                    values[x] = np.asarray(generator.integers(0, bound, x.shape), x.dtype)
            try:
                results = on_one_device(planned, [values[x] for x in graph.inputs])
            except RunError as error:
                cause = str(error)
                break
            if all(np.isfinite(widened(y)).all() for y in results):
                return values, kind + ", with the program's integers" * keeps_integers
    raise NoFiniteInputs(f"No seeded inputs were found that it takes on one device: {cause}")


def _index_bounds(graph: Graph) -> dict[Value, int]:
    """An integer may index any dimension that it lacks and its reader has, even a later reader."""
    bounds: dict[Value, int] = {}
    for x, node, i in reversed(list(readers(graph))):
        if x.dtype.kind in "iu" and node.scope.phase == "forward":
            own = factors_in(node.factors.inputs[i])
            lacking = [size for f, size in enumerate(node.factors.sizes) if f not in own]
            later = [bounds[y] for y in node.outputs if y in bounds]
            if sizes := [n for n in (*lacking, *later, bounds.get(x, 0)) if n > 1]:
                bounds[x] = min(sizes)
    return bounds
