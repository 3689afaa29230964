"""The seconds of a reshard for every pair from two lists of layouts, without planning each.

A pair's bytes are a product over the dimensions, and a dimension has few distinct cuts.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np

from shardsim.cost.model import Costs
from shardsim.dtypes import Array
from shardsim.layout import axes as ax
from shardsim.layout.axes import Axes
from shardsim.layout.layout import Cut, Layout
from shardsim.layout.moves import kept_axes

_T = TypeVar("_T")
_SAMPLED_RANKS = 16


@lru_cache(maxsize=1 << 10)
def reshard_seconds(
    sources: tuple[Layout, ...], targets: tuple[Layout, ...], itemsize: int, costs: Costs
) -> Array:
    """Per micro-batch, with a row per source. Reductions end whole, or scattered on a dimension."""
    (ours, rows), (theirs, columns) = _distinct(sources), _distinct(targets)
    options, owners, reducing = [], [], []
    for i, layout in enumerate(ours):
        group, seconds = ax.in_space(layout.pending), 0.0
        ends = [layout.settled]
        if group:
            latency, per_byte = costs.link(group)
            seconds = latency + layout.shard_size * itemsize * per_byte * (1 - 1 / ax.ways(group))
            cuts = enumerate(layout.cuts)
            ends += [ends[0].with_cut(d, cut._replace(axes=cut.axes + group)) for d, cut in cuts]
        options += ends
        owners += [i] * len(ends)
        reducing += [2 * seconds] + [seconds] * (len(ends) - 1)
    table = _exchange_seconds(options, theirs, itemsize, costs) + np.array(reducing)[:, None]
    best = np.minimum.reduceat(table, np.searchsorted(owners, range(len(ours))))
    return best[np.ix_(rows, columns)]


def _exchange_seconds(
    sources: Sequence[Layout], targets: Sequence[Layout], itemsize: int, costs: Costs
) -> Array:
    ranks = _sample(max(layout.devices for layout in (*sources, *targets)))
    has, needs = (ranks < np.array([[x.devices] for x in side]) for side in (sources, targets))
    needed = needs.astype(float)
    held = has[:, None] * needed
    groups: list[Axes] = [()]
    group_of = np.zeros((len(sources), len(targets)), np.int64)
    for d, size in enumerate(sources[0].shape):
        ours, rows = _distinct([layout.cuts[d] for layout in sources])
        theirs, columns = _distinct([layout.cuts[d] for layout in targets])
        (first, last), (start, stop) = _bounds(ours, size, ranks), _bounds(theirs, size, ranks)
        overlap = np.maximum(np.minimum(last[:, None], stop) - np.maximum(first[:, None], start), 0)
        held = held * overlap[np.ix_(rows, columns)]
        needed = needed * (stop - start)[columns]

        moved, which = _distinct([_moved(size, a, b) for a in ours for b in theirs])
        own = which.reshape(len(ours), len(theirs))[np.ix_(rows, columns)]
        pairs, group_of = np.unique(group_of * len(moved) + own, return_inverse=True)
        groups = [groups[pair // len(moved)] + moved[pair % len(moved)] for pair in pairs.tolist()]
    links = np.array([costs.link(ax.unordered(group)) for group in groups])
    latency, per_byte = links[group_of.reshape(held.shape[:2])].transpose(2, 0, 1)
    busiest = (needed - held).max(axis=2)
    return np.where(busiest > 0, latency + busiest * itemsize * per_byte, 0)


@lru_cache(maxsize=1 << 16)
def _moved(size: int, source: Cut, target: Cut) -> Axes:
    return ax.in_space(ax.without(source.axes, kept_axes(size, source, target)))


def _bounds(cuts: Sequence[Cut], size: int, ranks: Array) -> Array:
    """Starts and stops, by cut and rank."""
    return np.stack([cut.bounds(size, ax.index(cut.axes, ranks)) for cut in cuts], axis=1)


@lru_cache
def _sample(devices: int) -> Array:
    """All ranks, or of many the two ends and a fixed scattering, among which to find the busiest."""
    if devices <= _SAMPLED_RANKS:
        return np.arange(devices)
    inner = np.random.default_rng(0).choice(devices, _SAMPLED_RANKS - 2, replace=False)
    return np.array([0, *inner, devices - 1])


def _distinct(items: Sequence[_T]) -> tuple[list[_T], Array]:
    numbers: dict[_T, int] = {}
    positions = [numbers.setdefault(item, len(numbers)) for item in items]
    return list(numbers), np.array(positions)
