"""The ways in which one op may be cut."""

from collections.abc import Iterator
from functools import cache
from itertools import permutations

from shardsim.graph.factors import Factors
from shardsim.graph.ir import Node
from shardsim.layout import axes as ax
from shardsim.planner.options import Options
from shardsim.planner.sharding import Sharding


def candidates(
    node: Node, options: Options, batch: int | None, context: int | None
) -> list[Sharding]:
    """`batch` and `context` are the op's factors that data and context parallelism cut."""
    factors, devices = node.factors, options.stage_devices
    cuttable = tuple(
        f
        for f, size in enumerate(factors.sizes)
        if size > 1 and (f not in factors.whole or node.op.has_expand)
    )
    if options.mesh is None:
        return _tilings(factors, cuttable, devices)
    dp, cp, tp = options.mesh.axes
    base = Sharding.uncut(factors, devices)
    for factor, axes in (batch, dp), (context, cp):
        if factor is not None and not base.axes[factor]:
            base = base.with_axes(factor, axes)
    is_shared = node.op.is_contraction or not options.sequence_parallel
    free = [f for f in cuttable if tp and not (is_shared and f in (batch, context))]
    found = [base.with_axes(f, ax.merged(base.axes[f] + tp)) for f in free]
    return found if found and node.op.is_contraction else [base, *found]


@cache
def _tilings(factors: Factors, cuttable: tuple[int, ...], devices: int) -> list[Sharding]:
    """Each tile shape in each order of its factors on the flat rank; repeats are one more factor."""
    found = []
    for count in range(1, len(cuttable) + 2):
        for sizes in _factorisations(devices, count):
            for order in permutations((*cuttable, None), count):
                sharding = Sharding.uncut(factors, devices)
                for factor, axis in zip(order, ax.grid(sizes), strict=True):
                    if factor is not None:
                        if axis.size > factors.sizes[factor]:
                            break
                        sharding = sharding.with_axes(factor, (axis,))
                else:
                    found.append(sharding)
    return found or [Sharding.uncut(factors, devices)]


def _factorisations(number: int, count: int) -> Iterator[tuple[int, ...]]:
    """Ordered, into `count` numbers above 1."""
    if count == 1:
        yield from [(number,)] * (number > 1)
        return
    for first in range(2, number // 2 + 1):
        if number % first == 0:
            yield from ((first, *rest) for rest in _factorisations(number // first, count - 1))
