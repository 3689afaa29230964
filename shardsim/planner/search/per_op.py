"""The per-op search: one variable per op, which also cuts that op's gradient."""

import time
from typing import NamedTuple

from shardsim.graph.ir import Graph, Node
from shardsim.planner.options import Options
from shardsim.planner.search.eliminate import minimise
from shardsim.planner.search.problem import Problem
from shardsim.planner.sharding import Sharding


class Certificate(NamedTuple):
    seconds: float
    objective: float
    lower_bound: float


def search(
    graph: Graph, options: Options, given: dict[Node, Sharding]
) -> tuple[dict[Node, Sharding], Certificate]:
    start = time.perf_counter()
    problem = Problem(graph, options, given)
    solution = minimise([len(own) for own in problem.candidates], problem.tables)
    picks = zip(problem.ops, problem.candidates, solution.choices, strict=True)
    chosen = {node: own[choice] for node, own, choice in picks if node not in given}
    return chosen, Certificate(time.perf_counter() - start, solution.cost, solution.lower_bound)
