"""Best-first branch and bound over the outer choices, which yields leaves by rising objective.

The bounds rest on one property of the costs: work done in more pieces is never cheaper. So a
replica that takes the whole batch at once, with no weights to move and no bubble, bounds its
family; and so does any branch with larger micro-batches whose tables are known.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple

from shardsim.graph.ir import Node
from shardsim.planner.options import Mesh, Options
from shardsim.planner.request import Parallel
from shardsim.planner.search.limit import leanest, minimise_within
from shardsim.planner.search.pipeline import slowdown
from shardsim.planner.search.problem import Problem
from shardsim.planner.search.space import Family, Space
from shardsim.planner.sharding import Sharding

_MOST_BRANCHES = 400  # whose tables are built; then the search ends as at a time limit
_LAST_BRANCHES = 12  # after that, to find any plan at all
_LEAN_BRANCHES = 3


class Leaf(NamedTuple):
    keys: Parallel
    branch: Parallel
    problem: Problem
    cuts: dict[Node, Sharding]
    objective: float
    nbytes: float


class _Entry(NamedTuple):
    bound: float
    number: int
    depth: int
    step: "Callable[[float], None] | Leaf"  # given the bound, it queues what lies below


class Search:
    def __init__(self, space: Space, deadline: float = inf) -> None:
        self.space, self.deadline = space, deadline
        self.limit = float(space.request.memory_limit)
        self.branches = 0
        self._queue: list[_Entry] = []
        self._numbers = count()
        self._solved = inf  # the least bound of any leaf that was solved
        self._last = inf  # the number of branches at which a hurried search gives up
        # By family and sequence parallelism: (rows at once, recomputation, seconds per row).
        self._known: dict[object, list[tuple[float, str | None, float]]] = defaultdict(list)
        for family in space.families:
            self._push(
                space.plain.layers.total / space.request.devices, 0, self._open_family, family
            )

    @property
    def lower_bound(self) -> float:
        return min([self._solved, *(entry.bound for entry in self._queue[:1])])

    @property
    def is_hurried(self) -> bool:
        return self.branches >= _MOST_BRANCHES or time.perf_counter() >= self.deadline

    def next_leaf(self, cutoff: float = inf) -> Leaf | None:
        """The best that is left, if it is below `cutoff`. In a hurry, the one that is nearest."""
        while self._queue and self._queue[0].bound < cutoff and self.branches < self._last:
            if self.is_hurried:
                self._last = min(self._last, self.branches + _LAST_BRANCHES)
                entry = min(self._queue, key=lambda entry: (-entry.depth, entry.bound))
                self._queue.remove(entry)
                heapify(self._queue)
            else:
                entry = heappop(self._queue)
            if not isinstance(entry.step, Leaf):
                entry.step(entry.bound)
            elif entry.step.nbytes <= self.limit:
                return entry.step
            else:
                self.retry(entry.step, self.limit)
        return None

    def retry(self, leaf: Leaf, limit: float) -> None:
        """Queue a leaf again, with less memory."""
        self._push(leaf.objective, 3, self._solve, leaf.keys, leaf.branch, leaf.problem, limit)

    def leanest(self) -> list[Leaf]:
        """The smallest leaf of each of the branches that promise the least memory, smallest first."""
        space, found = self.space, []
        ranked = [
            (self._least_bytes(space.options(keys), keys), family is not None, keys)
            for family in space.families
            for keys in space.branches(family)
        ]
        ranked.sort(key=lambda entry: entry[0])
        meshed, free = ([keys for _, own, keys in ranked if own == wish] for wish in (True, False))
        for branch in meshed[:_LEAN_BRANCHES] + free[:1]:
            model = space.model(branch.recompute)
            problem, leaves = model.problem(space.options(branch)), []
            for keys in space.leaves(branch):
                options = space.options(keys)
                pipeline = model.layers.pipeline(options)
                seconds, memory = (
                    problem.seconds(options, pipeline),
                    problem.memory(options, pipeline),
                )
                leaves.append((problem.network.floor(memory).max(), keys, seconds, memory))
            _, keys, seconds, memory = min(leaves, key=lambda leaf: leaf[0])
            fullest = memory[problem.network.floor(memory).argmax()]
            choices = leanest(problem.network, seconds, fullest).choices
            paid = problem.network.entries(choices)
            cost, nbytes = float(seconds[paid].sum()), float(memory[:, paid].sum(1).max())
            found.append(Leaf(keys, branch, problem, problem.chosen(choices), cost, nbytes))
        return sorted(found, key=lambda leaf: leaf.nbytes)

    def _push(self, bound: float, depth: int, step: Callable[..., None], *about: object) -> None:
        heappush(self._queue, _Entry(bound, next(self._numbers), depth, partial(step, *about)))

    def _open_family(self, family: Family | None, bound: float) -> None:
        space, plain = self.space, self.space.plain
        if family and not plain.has_strategies:
            mesh = Mesh(dp=family.ep, cp=family.cp, tp=family.tp, ep=family.ep)
            request, devices = space.request, family.ep * family.cp * family.tp
            options = Options(devices, "auto", request.costs, 0, mesh, admits=request.admits)
            problem = Problem(
                plain.terms, options, plain.candidates.of(options, {}, is_relaxed=True)
            )
            least = problem.network.minimise(problem.passes(space.may_overlap)).lower_bound
            bound = max(bound, least * devices / request.devices)
        self._push(bound, 1, self._list_branches, family)

    def _list_branches(self, family: Family | None, bound: float) -> None:
        space = self.space
        for keys in space.branches(family):
            options, layers = space.options(keys), space.model(keys.recompute).layers
            if self._least_bytes(options, keys) <= self.limit:
                again = (
                    (layers.total - space.plain.layers.total) / options.devices * slowdown(options)
                )
                self._push(bound + max(again, 0), 1, self._stretch, family, keys)

    def _stretch(self, family: Family | None, keys: Parallel, bound: float) -> None:
        """Adds the least bubble and imbalance of any schedule."""
        space = self.space
        options, layers = space.options(keys), space.model(keys.recompute).layers
        schedules = space.schedules(keys, options.micro_batches)
        pipelines = [layers.pipeline(space.options(replace(keys, **own))) for own in schedules]
        stretch = min(pipeline.stretch for pipeline in pipelines)
        self._push(bound * stretch * options.stages, 2, self._open_branch, family, keys, stretch)

    def _open_branch(
        self, family: Family | None, keys: Parallel, stretch: float, bound: float
    ) -> None:
        space, options = self.space, self.space.options(keys)
        model, batch = space.model(keys.recompute), space.batch or 1
        replicas = options.mesh.dp if options.mesh else options.stage_devices
        rows = batch / replicas / options.micro_batches
        known = self._known[family, keys.sequence_parallel]
        rates = (s for n, own, s in known if n % rows == 0 and own in (None, keys.recompute))
        if (better := max(rates, default=0) * batch / replicas * stretch) > bound * (1 + 1e-9):
            self._push(better, 2, self._open_branch, family, keys, stretch)
            return

        self.branches += 1
        problem = model.problem(options)
        passes = problem.network.minimise(problem.passes(options.tp_overlap)).lower_bound
        if rows.is_integer() and not model.has_strategies:
            known.append((rows, keys.recompute, passes * replicas / batch))
        for leaf in space.leaves(keys):
            pipeline = model.layers.pipeline(space.options(leaf))
            least = passes * pipeline.stretch + pipeline.sends
            self._push(least, 3, self._solve, leaf, keys, problem, inf)
        if report := space.request.progress:
            report(f"{self.branches} branches priced; no plan takes less than {bound:.3g} s")

    def _solve(
        self, keys: Parallel, branch: Parallel, problem: Problem, limit: float, bound: float
    ) -> None:
        options, network, limit = self.space.options(keys), problem.network, min(limit, self.limit)
        pipeline = self.space.model(keys.recompute).layers.pipeline(options)
        memory = problem.memory(options, pipeline)
        if network.floor(memory).max() > limit:
            return
        seconds = problem.seconds(options, pipeline)
        choices, cost, least = minimise_within(network, seconds, memory, limit)
        self._solved = min(self._solved, least)
        if cost < inf:
            nbytes = float(memory[:, network.entries(choices)].sum(1).max())
            leaf = Leaf(keys, branch, problem, problem.chosen(choices), cost, nbytes)
            heappush(self._queue, _Entry(cost, next(self._numbers), 4, leaf))

    def _least_bytes(self, options: Options, keys: Parallel) -> float:
        """With everything spread evenly over all devices."""
        model, count = self.space.model(keys.recompute), options.micro_batches
        saved, working = model.activation_bytes
        held = 1 if keys.schedule == "none" else min(count, options.stages)
        passing = (saved * held + working * options.stages) / count
        software = options.costs.software
        live = (model.state_bytes + passing * software.activation_factor) / options.devices
        return live * (1 + software.allocator_slack) + software.fixed_bytes
