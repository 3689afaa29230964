"""Minimising a sum of tables over discrete variables, by variable elimination."""

from collections import defaultdict
from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from math import prod
from typing import NamedTuple

import numpy as np

from shardsim.dtypes import Array

TABLE_GUARD = 1 << 24


class Table(NamedTuple):
    variables: tuple[int, ...]  # ascending, one per axis
    costs: Array


class Solution(NamedTuple):
    choices: list[int]
    cost: float
    lower_bound: float  # equal to `cost` unless a table would have passed the guard


def minimise(sizes: Sequence[int], tables: Sequence[Table], guard: int = TABLE_GUARD) -> Solution:
    """Eliminates the variable with the smallest table first; ties go to the first candidate.

    Past the guard a variable's tables are minimised in separate groups (Dechter's mini-buckets),
    which gives a lower bound in place of the optimum.
    """
    holding: dict[int, dict[int, Table]] = defaultdict(dict)

    def add(table: Table) -> None:
        for variable in table.variables:
            holding[variable][id(table)] = table

    def width(variable: int) -> int:
        return prod(sizes[v] for v in _scope(list(holding[variable].values())))

    for table in tables:
        add(Table(*table))
    queue = [(width(variable), variable) for variable in range(len(sizes))]
    heapify(queue)
    buckets: dict[int, list[Table]] = {}
    bound = sum(float(table.costs) for table in tables if not table.variables)
    while queue:
        expected, variable = heappop(queue)
        if variable in buckets or expected != width(variable):
            continue
        bucket = buckets[variable] = list(holding.pop(variable).values())
        for table in bucket:
            for other in set(table.variables) - {variable}:
                del holding[other][id(table)]
        for group in _groups(bucket, sizes, guard):
            scope = _scope(group)
            total = sum(_spread(table, scope, sizes) for table in group)
            least = np.min(total, axis=scope.index(variable))
            add(Table(tuple(v for v in scope if v != variable), least))
            bound += float(least) if len(scope) == 1 else 0.0
        for other in set(_scope(bucket)) - {variable}:
            heappush(queue, (width(other), other))

    choices = [0] * len(sizes)
    for variable, bucket in reversed(buckets.items()):
        costs = np.zeros(sizes[variable])
        for table in bucket:
            costs += table.costs[
                tuple(slice(None) if v == variable else choices[v] for v in table.variables)
            ]
        choices[variable] = int(costs.argmin())
    cost = sum(float(t.costs[tuple(choices[v] for v in t.variables)]) for t in tables)
    return Solution(choices, cost, cost if np.isclose(bound, cost, rtol=1e-9, atol=0) else bound)


def _scope(tables: Sequence[Table]) -> list[int]:
    return sorted({variable for table in tables for variable in table.variables})


def _spread(table: Table, scope: list[int], sizes: Sequence[int]) -> Array:
    return table.costs.reshape([sizes[v] if v in table.variables else 1 for v in scope])


def _groups(bucket: list[Table], sizes: Sequence[int], guard: int) -> list[list[Table]]:
    groups: list[list[Table]] = []
    for table in sorted(bucket, key=lambda table: -table.costs.size):
        for group in groups:
            joint = prod(sizes[v] for v in _scope([*group, table]))
            if joint <= max(guard, group[0].costs.size):
                group.append(table)
                break
        else:
            groups.append([table])
    return groups
