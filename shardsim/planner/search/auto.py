"""Auto mode: the best few plans by the additive objective, judged by the simulator."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import inf
from statistics import median
from typing import NamedTuple

from shardsim.errors import PlanError, StrategyError
from shardsim.graph.ir import Graph
from shardsim.planner.plan import Certificate, Contender, Planned, make_plan, realise
from shardsim.planner.request import Parallel, Request, keys_of
from shardsim.planner.search.branch import Leaf, Search
from shardsim.planner.search.shortage import shortage
from shardsim.planner.search.space import Model, Space

_FINALISTS = 4
_MARGIN = 0.08  # a finalist's objective lies at most this far above the best
_LEAST_GAIN = 0.005  # for which the plan of semi_auto is given up
_MOST_MISSES = 8  # plans that fit by the additive model and not by the simulator


class _Scored(NamedTuple):
    planned: Planned
    objective: float | None


def auto_plan(request: Request, trace: Callable[[Parallel], Graph]) -> Planned:
    start = time.perf_counter()

    @cache
    def model(recompute: str | None) -> Model:
        return Model(trace(Parallel(pp=request.parallel.pp, recompute=recompute)), request)

    space = Space(request, model)
    if not space.plain.terms.ops or (request.propagates and space.plain.has_strategies):
        return _as_given(space, start)
    limit = inf if request.time_limit is None else request.time_limit
    contest = _Contest(Search(space, start + limit))
    contest.run()
    if not contest.fitting:
        leanest = min((one.planned for one in contest.scored), key=lambda p: p.estimate.peak_bytes)
        raise shortage(leanest, request, lambda n: _least_peak(replace(request, devices=n), model))

    ranked = sorted(contest.fitting, key=lambda one: one.planned.estimate.step_seconds)
    default = next((i for i, one in enumerate(ranked) if one.objective is None), 0)
    fastest, plain = (ranked[i].planned.estimate.step_seconds for i in (0, default))
    ranked = ranked[default:] if fastest > plain * (1 - _LEAST_GAIN) else ranked
    winner = ranked[0].planned
    winner.contenders = [
        Contender(own.parallel, own.estimate.step_seconds, own.estimate.peak_bytes, objective)
        for own, objective in ranked
    ]
    winner.search = Certificate(time.perf_counter() - start, *contest.certified)
    return winner


class _Contest:
    def __init__(self, search: Search) -> None:
        self.search, self.space, self.request = search, search.space, search.space.request
        self.scored: list[_Scored] = []
        self.certified = inf, inf  # the objective and its bound
        self._refusal: PlanError | None = None
        self._ratios: list[float] = []  # of the plans that did not fit: additive over true peak

    @property
    def fitting(self) -> list[_Scored]:
        return [one for one in self.scored if one.planned.fits]

    def run(self) -> None:
        """Finalists come from different branches, as a branch's leaves are much alike."""
        search, wanted, cutoff, misses = self.search, max(_FINALISTS, self.request.top), inf, 0
        branches: list[Parallel] = []
        while len(branches) < wanted and misses < _MOST_MISSES:
            if branches and search.is_hurried:
                break
            if not (leaf := search.next_leaf(cutoff if len(branches) >= self.request.top else inf)):
                break
            if self.certified[0] == inf:
                self.certified = leaf.objective, min(search.lower_bound, leaf.objective)
            if leaf.branch in branches:
                continue
            if self._score(leaf):
                branches.append(leaf.branch)
                cutoff = min(cutoff, leaf.objective * (1 + _MARGIN))
            else:
                misses += 1
        self._add_default()
        for leaf in search.leanest() if not self.fitting else ():
            if self._score(leaf) and self.certified[0] == inf:
                self.certified = leaf.objective, min(search.lower_bound, leaf.objective)
        if not self.scored and self._refusal:
            raise self._refusal

    def _score(self, leaf: Leaf) -> bool:
        """Simulates the leaf, and the model's own hints under its keys. Whether either fits."""
        if self.request.progress:
            self.request.progress(f"simulating plan {len(self.scored) + 1}")
        try:
            own = [_realised(self.space, leaf)]
        except PlanError as error:
            self._refusal = self._refusal or error
            return False
        if leaf.keys.tp and self.space.plain.has_hints:
            own = [*self._by_keys(leaf.keys), *own]
        best = min(own, key=lambda one: (not one.fits, one.estimate.step_seconds))
        self.scored.append(_Scored(best, leaf.objective))
        if not best.fits:
            limit = self.request.memory_limit
            self._ratios.append(min(leaf.nbytes / own[-1].estimate.peak_bytes, 1))
            self.search.retry(leaf, min(limit * self._ratios[-1], leaf.nbytes * 0.99))
            if len(self._ratios) > 1:
                self.search.limit = min(self.search.limit, limit * median(self._ratios))
        return best.fits

    def _add_default(self) -> None:
        """What semi_auto would do, unless its weights alone cannot fit."""
        keys, plain = self.space.keys, self.space.plain
        ways = self.request.devices if keys.zero_stage else (keys.tp or 1) * (keys.pp or 1)
        if self.certified[0] < inf and plain.state_bytes / ways <= self.request.memory_limit:
            for planned in self._by_keys(keys):
                if not any(_is_same(planned, other) for other, _ in self.scored):
                    self.scored.append(_Scored(planned, None))

    def _by_keys(self, keys: Parallel) -> list[Planned]:
        """The plan of semi_auto, if these keys give one."""
        model = self.space.model(keys.recompute)
        try:
            options = self.space.options(keys)
            planned = make_plan(model.graph, replace(options, mode="semi_auto"))
        except StrategyError:
            raise
        except PlanError:
            return []
        shardings, origins = planned.assignment.shardings, planned.assignment.origins
        ours = [node for node in model.terms.ops if origins[node] in ("default", "search")]
        if options.admits and not all(options.admits(node, shardings[node]) for node in ours):
            return []
        origins.update(dict.fromkeys(ours, "search"))
        planned.options = replace(planned.options, mode="auto")
        planned.parallel = keys_of(planned.options, keys)
        return [planned]


def _is_same(ours: Planned, theirs: Planned) -> bool:
    return all(
        getattr(ours.estimate, figure) == getattr(theirs.estimate, figure)
        for figure in ("step_seconds", "peak_bytes")
    )


def _realised(space: Space, leaf: Leaf) -> Planned:
    model, options = space.model(leaf.keys.recompute), space.options(leaf.keys)
    planned = realise(model.graph, options, model.given(options), leaf.cuts)
    planned.parallel = keys_of(options, leaf.keys)
    return planned


def _as_given(space: Space, start: float) -> Planned:
    """Where there is nothing to search."""
    options = space.options(space.keys)
    planned = make_plan(space.plain.graph, options)
    planned.parallel = keys_of(options, space.keys)
    if not space.plain.terms.ops:
        planned.search = Certificate(time.perf_counter() - start, 0.0, 0.0)
    return planned


def _least_peak(request: Request, model: Callable[[str | None], Model]) -> float:
    """Of the plans that `auto_plan` tries last; it stops at one that fits."""
    space, least = Space(request, model), inf
    for leaf in Search(space).leanest():
        least = min(least, _realised(space, leaf).estimate.peak_bytes)
        if least <= request.memory_limit or leaf.nbytes > 1.3 * request.memory_limit:
            break
    return least
