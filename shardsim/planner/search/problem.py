"""A graph's additive cost, as tables over the ops' candidates.

An op costs its kernels, forward and backward, and an edge the reshard along it. A repeated block
has one set of variables, whose costs count once per iteration.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardsim.cost.model import Costs
from shardsim.dtypes import Array
from shardsim.graph.ir import Body, Graph, Node, Repeat, Spec, Value
from shardsim.layout import axes as ax
from shardsim.layout.layout import Layout
from shardsim.planner.assign import is_forward
from shardsim.planner.dimensions import Dimensions
from shardsim.planner.options import Options
from shardsim.planner.search.candidates import candidates
from shardsim.planner.search.eliminate import Table
from shardsim.planner.search.reshards import reshard_seconds
from shardsim.planner.sharding import Sharding, cut_wholes, inherited, layouts
from shardsim.planner.zero import scattered


@dataclass(eq=False)
class _End:
    """One end of an edge: a value's layout under each candidate of one variable."""

    variable: int
    layouts: tuple[Layout, ...]

    @cached_property
    def settled(self) -> "_End":
        return _End(self.variable, tuple(layout.settled for layout in self.layouts))


class _Use(NamedTuple):
    value: Value
    end: _End
    share: float  # of one reshard


class Problem:
    def __init__(self, graph: Graph, options: Options, given: dict[Node, Sharding]) -> None:
        self.graph, self.options = graph, options
        dimensions = Dimensions(graph, options.micro_batches)
        context = dimensions.along(1) if options.mesh else {}
        self.ops = [node for node in graph.distinct_nodes() if is_forward(node)]
        self.candidates = [
            [given[node]]
            if node in given
            else candidates(node, options, dimensions.batch.get(node), context.get(node))
            for node in self.ops
        ]
        if options.admits:
            self.candidates = [
                own
                if node in given
                else [one for one in own if options.admits(node, one)]
                or [Sharding.uncut(node.factors, options.stage_devices)]
                for node, own in zip(self.ops, self.candidates, strict=True)
            ]
        self._variables = {node: i for i, node in enumerate(self.ops)}
        self._shardings = {
            node: [dimensions.completed(node, one) for one in own]
            for node, own in zip(self.ops, self.candidates, strict=True)
        }
        self._weights = {value: state for state, value in graph.reads.items()}
        self._homes: dict[Value, _End] = {}
        self._first_reads: dict[Value, _End] = {}
        self._stored: dict[_End, _End] = {}
        self._seen: set[tuple[Value, int, tuple[Layout, ...]]] = set()
        self._edges: dict[tuple[_End, _End, int], float] = defaultdict(float)
        self._updates: dict[_End, float] = defaultdict(float)
        self._costs: dict[tuple[int, ...], Array] = {}
        self._walk()
        for (source, target, itemsize), count in self._edges.items():
            self._add_edge(source, target, itemsize, count)
        for end, seconds in self._updates.items():
            self._add((end.variable,), seconds * np.array([x.shard_size for x in end.layouts]))
        self.tables = [Table(variables, costs) for variables, costs in self._costs.items()]

    def _walk(self) -> None:
        counts = Counter(node.body for node in self.graph.nodes if isinstance(node, Repeat))
        entering: dict[Body, list[tuple[int, _Use]]] = {}
        twins = _twins(self.graph.nodes)
        for node in self.graph.nodes:
            if isinstance(node, Node):
                for use in self._visit(node, 1, twins):
                    self._connect(*use)
                continue
            body = node.body
            if body not in entering:
                entering[body] = list(self._visit_body(body, counts[body]))
            for position, (_, end, share) in entering[body]:
                self._connect(node.inputs[position], end, share)
            pairs = zip(node.outputs, body.outputs, strict=True)
            self._homes.update((y, self._homes[own]) for y, own in pairs if own in self._homes)
        for value in filter(self._homes.__contains__, self.graph.outputs):
            self._connect(value, self._homes[value].settled, 1)

    def _visit_body(self, body: Body, count: int) -> Iterator[tuple[int, _Use]]:
        """Connects what is inside, and yields the uses of the body's inputs."""
        positions, twins = {x: i for i, x in enumerate(body.inputs)}, _twins(body.nodes)
        for node in body.nodes:
            for use in self._visit(node, count, twins):
                if use.value in positions:
                    yield positions[use.value], use
                else:
                    self._connect(use.value, use.end, use.share * count)

    def _visit(
        self, node: Node, count: int, twins: Counter[tuple[Value, object]]
    ) -> Iterator[_Use]:
        """Prices the node's kernel, and yields what it reads."""
        if node.like:
            if node.inputs and (
                home := self._homes.get(node.like) or self._first_reads.get(node.like)
            ):
                self._homes[node.outputs[0]] = home.settled
                # Like terms are added first, and travel once.
                kinds = [self._kind_of(x) for x in node.inputs]
                for x, kind in zip(node.inputs, kinds, strict=True):
                    yield _Use(x, home.settled, 1 / kinds.count(kind))
            return
        if node.root not in self._variables:
            self._visit_update(node)
            return
        if node.parent:
            self._shardings[node] = [inherited(node, one) for one in self._shardings[node.parent]]
        variable, shardings = self._variables[node.root], self._shardings[node]
        reads, writes = zip(*(layouts(node, one) for one in shardings), strict=True)
        for y, own in zip(node.outputs, zip(*writes, strict=True), strict=True):
            self._homes[y] = _End(variable, own)
        if node in self.graph.unused:
            return
        seconds = [_seconds(node, one, self.options.costs) for one in shardings]
        self._add((variable,), count * np.array(seconds))
        for x, own in zip(node.inputs, zip(*reads, strict=True), strict=True):
            if (x, variable, own) not in self._seen:  # the backward pass reuses the forward's copy
                self._seen.add((x, variable, own))
                end = _End(variable, own)
                self._first_reads.setdefault(x, end)
                yield _Use(x, end, 1 / twins[x, node.op])

    def _kind_of(self, value: Value) -> object:
        return self.ops[self._homes[value].variable].op if value in self._homes else None

    def _visit_update(self, node: Node) -> None:
        """It works where its first operand lies, and costs in proportion to that one's shard."""
        x = next((x for x in node.inputs if x.size > 1 and x in self._homes), None)
        if x is not None:
            specs = ([value.spec for value in side] for side in (node.inputs, node.outputs))
            self._updates[self._homes[x]] += (
                self.options.costs.kernel_seconds(node.op, *specs) / x.size
            )
            self._homes.update((y, self._homes[x]) for y in node.outputs if y.shape == x.shape)

    def _connect(self, value: Value, end: _End, share: float) -> None:
        if value.data is not None:
            return
        if value not in self._homes:  # an input rests where it is first read
            self._homes[value] = self._resting(value, end)
        self._edges[self._homes[value], end, value.dtype.itemsize] += share

    def _resting(self, value: Value, end: _End) -> _End:
        if value not in self._weights:
            plain = (x if not any(cut.window for cut in x.cuts) else x.stored for x in end.layouts)
            return _End(end.variable, tuple(plain))
        if end not in self._stored:
            stored = (scattered(layout.stored, self.options) for layout in end.layouts)
            self._stored[end] = _End(end.variable, tuple(stored))
        return self._stored[end]

    def _add_edge(self, source: _End, target: _End, itemsize: int, count: float) -> None:
        if source.layouts == target.layouts and source.variable == target.variable:
            return
        if any(ax.in_time(end.layouts[0].cut_axes) for end in (source, target)):
            count *= self.options.micro_batches
        table = count * reshard_seconds(
            source.layouts, target.layouts, itemsize, self.options.costs
        )
        a, b = source.variable, target.variable
        self._add(
            *(
                ((a,), table.diagonal())
                if a == b
                else ((a, b), table)
                if a < b
                else ((b, a), table.T)
            )
        )

    def _add(self, variables: tuple[int, ...], costs: Array) -> None:
        self._costs[variables] = self._costs.get(variables, 0) + costs


def _twins(nodes: Sequence[Node | Repeat]) -> Counter[tuple[Value, object]]:
    """Equal ops on one value, as the three projections of attention, share its reshard."""
    return Counter(
        (x, node.op) for node in nodes if isinstance(node, Node) for x in set(node.inputs)
    )


def _seconds(node: Node, sharding: Sharding, costs: Costs) -> float:
    """A cut that makes the op expand adds two small reductions, priced by their latency."""
    reads, writes = layouts(node, sharding)
    inputs, outputs = (
        [Spec(layout.shard_shape, value.dtype) for value, layout in zip(*side, strict=True)]
        for side in ((node.inputs, reads), (node.outputs, writes))
    )
    seconds = costs.kernel_seconds(node.op, inputs, outputs)
    if node.op.has_expand and (wholes := cut_wholes(node, sharding)):
        group = ax.unordered(axis for factor in wholes for axis in sharding.axes[factor])
        seconds = 2 * seconds + 4 * costs.link(ax.in_space(group)).latency
    return seconds * ax.ways(ax.in_time(sharding.all_axes))
