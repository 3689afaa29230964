"""Lowering: each node becomes a kernel on shards, with the transfers that its operands need."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardsim.errors import PlanError
from shardsim.graph.expansion import expansion
from shardsim.graph.factors import factors_in
from shardsim.graph.ir import Graph, Node, Repeat, Value, join
from shardsim.layout import axes as ax
from shardsim.layout.layout import Layout
from shardsim.layout.moves import plan_moves
from shardsim.planner.assign import Assignment
from shardsim.planner.options import Options
from shardsim.planner.pending import carried, on_parts, summed, why_pending
from shardsim.planner.roles import roles
from shardsim.planner.sharding import Sharding, cut_wholes, inherited, is_expanded, layouts
from shardsim.planner.versions import Cause, NeedsAllMicroBatches, Versions
from shardsim.program.ir import Block, Buffer, Call, Compute, Instruction, Label, Role, Transfer


@dataclass
class Lowered:
    """One step as a straight line, before it is divided among stages and micro-batches."""

    instructions: list[Instruction]
    nodes: dict[Instruction, Node | Repeat]  # what each was made for; nothing, for a result
    inputs: dict[Buffer, Value]
    results: list[Buffer]
    passing: set[Buffer]  # copies that are made anew for each micro-batch


def lower(graph: Graph, assignment: Assignment, options: Options) -> Lowered:
    homes, versions = assignment.homes, Versions(options)
    line = _Line(graph, assignment, roles(graph), {}, versions)
    line.count_uses(graph.nodes, graph.results)
    names = {value: state.name for state, value in graph.reads.items()}
    inputs = {}
    for value in graph.inputs:
        for layout in dict.fromkeys([homes[value], *line.further_deliveries(value)]):
            name = names.get(value, "input")
            buffer = Buffer(layout, value.dtype, line.roles[value], name, id(value))
            versions.held.setdefault(value, []).append(buffer)
            inputs[buffer] = value

    nodes: dict[Instruction, Node | Repeat] = {}
    for node in graph.nodes:
        start = len(versions.instructions)
        versions.moment = node.scope.phase, node.root if isinstance(node, Node) else node
        line.lower(node)
        nodes.update(dict.fromkeys(versions.instructions[start:], node))
    results = [line.settled(y, homes[y], "it is returned") for y in graph.outputs]
    results += [
        line.settled(y, homes[graph.reads[state]], f"{state.name} is stored")
        for state, y in graph.writes.items()
    ]
    return Lowered(versions.instructions, nodes, inputs, results, set(versions.passing))


class _LoweredBody(NamedTuple):
    block: Block
    entries: dict[Buffer, tuple[int, int]]  # which of the body's inputs, and which of its versions
    exports: dict[int, list[Buffer]]  # the new versions of the body's inputs, then outputs
    causes: dict[Buffer, Cause]


@dataclass
class _Line:
    """Lowers the nodes of the graph, or of one body."""

    graph: Graph
    assignment: Assignment
    roles: dict[Value, Role]
    bodies: dict[object, _LoweredBody | None]
    versions: Versions
    prefix: str = ""
    repeat: int = 0
    uses: Counter[Value] = field(default_factory=Counter)
    labels: dict[Value, Label] = field(default_factory=dict)
    looped: set[Value] = field(default_factory=set)  # made in a loop of the model's own

    def count_uses(self, nodes: Iterable[Node | Repeat], results: Iterable[Value]) -> None:
        live = (node for node in nodes if node not in self.graph.unused)
        self.uses.update(x for node in live for x in set(node.inputs))
        self.uses.update(results)

    def further_deliveries(self, value: Value) -> list[Layout]:
        """An argument that is read both whole, for a count, and per micro-batch arrives twice."""
        if self.versions.options.micro_batches == 1 or value not in self.graph.arguments:
            return []
        reads = [
            layouts(node, self.assignment.shardings[node]).inputs[node.inputs.index(value)]
            for node in self.graph.nodes
            if isinstance(node, Node) and value in node.inputs
        ]
        return [x for x in reads if x.micro_batches != self.assignment.homes[value].micro_batches]

    def lower(self, node: Node | Repeat) -> None:
        if node in self.graph.unused:
            return
        if node.scope.micro_batch is not None:
            self.looped.update(node.outputs)
        if isinstance(node, Repeat):
            self._repeat(node)
        elif self._is_plain_sum(node):
            self._sum(node)
        else:
            self._node(node, self._sharding(node))

    def _sharding(self, node: Node) -> Sharding:
        sharding = self.assignment.shardings[node]
        if self.assignment.origins.get(node) != "default" or node.strategy:
            return sharding
        if early := on_parts(node, sharding, self.versions, self.uses):
            self.assignment.on_parts.add(node)
        return early or sharding

    def settled(self, value: Value, layout: Layout, reason: str) -> Buffer:
        label = self.labels.get(value) or Label(self.versions.held[value][0].name, "", "forward")
        return self.versions.get(value, layout, Cause(label, reason))

    def _settle_in_space(self, value: Value, reason: str) -> None:
        time = ax.in_time(self.versions.held[value][0].layout.pending)
        home = self.assignment.homes[value]
        if time:
            home = replace(
                home, pending=time, reduction=self.versions.held[value][0].layout.reduction
            )
        self.versions.held[value] = [self.settled(value, home, reason)]

    def _label(self, node: Node) -> Label:
        return Label(join(self.prefix, node.name), node.source, node.scope.phase, self.repeat)

    def _node(self, node: Node, sharding: Sharding) -> None:
        if is_expanded(node, sharding):
            self._expand(node, sharding)
        elif node.inputs and (ends := node.op.communication(node.inputs[0].spec, sharding.devices)):
            self._communicate(node, sharding, *ends)
        else:
            self._compute(node, sharding)
        self.labels.update(dict.fromkeys(node.outputs, self._label(node)))
        if (strategy := self.versions.options.strategy_of(node)) and strategy.outputs:
            for y in filter(self.uses.__getitem__, node.outputs):
                self._settle_in_space(y, "its out_strategy asks for it")

    def _compute(self, node: Node, sharding: Sharding) -> None:
        versions, label = self.versions, self._label(node)
        reads, writes = layouts(node, sharding)
        carriers, axes = carried(node, sharding, versions, self.uses)
        inputs = tuple(
            self._operand(node, sharding, i, layout.with_pending(axes) if i in carriers else layout)
            for i, layout in enumerate(reads)
        )
        for y, layout in zip(node.outputs, writes, strict=True):
            result = layout.with_pending(layout.pending + axes) if axes else layout
            buffer = Buffer(result, y.dtype, self.roles.get(y, "activation"), label.name, id(y))
            versions.held[y] = [buffer]
            earlier = [versions.causes[x] for x in inputs if x in versions.causes] if axes else []
            if ax.in_space(layout.pending) or (layout.pending and not earlier):
                versions.causes[buffer] = Cause(label, why_pending(node, layout, sharding))
            elif earlier:
                versions.causes[buffer] = earlier[0]
        outputs = tuple(versions.held[y][0] for y in node.outputs)
        versions.instructions.append(Compute(inputs, outputs, label, node.op))

    def _operand(self, node: Node, sharding: Sharding, i: int, layout: Layout) -> Buffer:
        first = self.versions.held[node.inputs[i]][0]
        if first.layout == layout:
            return first
        reason = "the backward pass needs another layout"
        if whole := factors_in(node.factors.inputs[i]).intersection(cut_wholes(node, sharding)):
            what = node.factors.describe(min(whole))
            reason = f"{node.op.name} has no cheap way to work on a cut {what}, and needs it whole"
        elif first.role == "weight" and self.versions.options.zero_stage:
            reason = "the weight is stored scattered"
        elif node.scope.phase != "backward":
            reason = "it needs another layout" if node.parent else f"input {i} has another layout"
        return self.versions.get(node.inputs[i], layout, Cause(self._label(node), reason))

    def _is_plain_sum(self, node: Node) -> bool:
        """Of gradients, or of their norms: a sum whose own cuts nobody has asked for."""
        if not node.op.is_sum or node.parent or node.strategy or node.scope.phase == "forward":
            return False
        spec = node.outputs[0].spec
        return bool(node.like) or all(x.spec == spec and self.uses[x] == 1 for x in node.inputs)

    def _sum(self, node: Node) -> None:
        (total,) = node.outputs
        self.labels[total] = label = self.labels.get(node.inputs[0]) or self._label(node)
        cause = Cause(label, "a gradient is laid out like its tensor")
        is_looped = node.scope.micro_batch is None and not self.looped.isdisjoint(node.inputs)
        parts = [self.versions.held[x][0] for x in node.inputs]
        result = summed(node, parts, self.assignment.homes[total], self.versions, cause, is_looped)
        if len(parts) > 1:
            result.value = id(total)
        self.versions.held[total] = [result]

    def _expand(self, node: Node, sharding: Sharding) -> None:
        ways = {n: ax.ways(axes) for n, axes in zip(node.factors.names, sharding.axes, strict=True)}
        wanted = [y for y in node.outputs if self.uses[y] or node.is_pinned]
        nodes, results = expansion(node, ways, wanted)
        self.uses.subtract(set(node.inputs))
        self.count_uses(nodes, ())
        for y, result in results.items():
            self.uses[result] += self.uses[y]
            self.roles.setdefault(result, self.roles.get(y, "activation"))
        for inner in nodes:
            self._node(inner, inherited(inner, sharding))
        for y, result in results.items():
            self.versions.held[y] = self.versions.held[result]
            for buffer in self.versions.held[y] if result not in node.inputs else ():
                buffer.value = id(y)

    def _communicate(self, node: Node, sharding: Sharding, source: Layout, target: Layout) -> None:
        if self.versions.options.is_planned and target.cut_axes:
            raise PlanError(
                f"{node} gives each rank a value of its own, which a planned graph cannot hold. "
                "Remove it and let the planner move the data, or use data_parallel mode."
            )
        label, (y,) = self._label(node), node.outputs
        reads, writes = layouts(node, sharding)
        buffer = self._operand(node, sharding, 0, reads[0])
        for move in plan_moves(source, target):
            result = Buffer(writes[0], y.dtype, buffer.role, label.name, id(y))
            transfer = Transfer((buffer,), (result,), label, move, "the model asks for it")
            self.versions.instructions.append(transfer)
            buffer = result
        self.versions.held[y] = [buffer]

    def _repeat(self, node: Repeat) -> None:
        """Call the body's block for these layouts. Versions cross the call in both directions."""
        body, versions = node.body, self.versions
        source = body.nodes[0].source if body.nodes else ""
        label = Label(node.name, source, node.scope.phase, id(node))
        if versions.options.zero_stage in (1, 2) and not node.parent:
            for x, own in zip(node.inputs, body.inputs, strict=True):
                if self.roles[x] == "weight" and x in versions.held:  # once, for all micro-batches
                    named = label._replace(name=versions.held[x][0].name)
                    cause = Cause(named, "the weight is stored scattered")
                    versions.get(x, self.assignment.wanted[own].stored, cause)
        given = [versions.of(x) if x in versions.held else [] for x in node.inputs]
        key = (body, *(tuple([(b.layout, b.dtype) for b in own]) for own in given))
        if key not in self.bodies:
            self.bodies[key] = self._block(node, given)
        if (lowered := self.bodies[key]) is None:
            self._inline(node, given)
            return

        block = lowered.block
        outer = {inner: given[i][j] for inner, (i, j) in lowered.entries.items()}
        for inner in block.outputs:
            name = join(node.name, inner.name)
            outer[inner] = Buffer(inner.layout, inner.dtype, inner.role, name, inner.value)
            if cause := lowered.causes.get(inner):
                own = cause.label._replace(name=join(node.name, cause.label.name), repeat=id(node))
                versions.causes[outer[inner]] = Cause(own, cause.reason)
        values = node.inputs + node.outputs
        for i, buffers in lowered.exports.items():
            versions.held[values[i]] = [outer[inner] for inner in buffers]
        self.labels.update(dict.fromkeys(node.outputs, label))
        inputs, outputs = (tuple(map(outer.__getitem__, s)) for s in (block.inputs, block.outputs))
        versions.instructions.append(Call(inputs, outputs, label, block))

    def _block(self, node: Repeat, given: list[list[Buffer]]) -> _LoweredBody | None:
        body, versions = node.body, Versions(self.versions.options, in_block=True)
        entries = {}
        for i, (x, buffers) in enumerate(zip(body.inputs, given, strict=True)):
            for j, buffer in enumerate(buffers):
                inner = replace(buffer, name=buffer.role, value=id(x))
                versions.held.setdefault(x, []).append(inner)
                entries[inner] = i, j
        before = dict(versions.held)
        try:
            line = self._inner(node, versions, "")
        except NeedsAllMicroBatches:
            return None
        if not node.parent:
            for y in filter(versions.held.__contains__, body.outputs):
                if ax.in_space(versions.held[y][0].layout.pending):
                    line._settle_in_space(y, "it leaves the block")

        exports = {}
        for i, value in enumerate(body.inputs + body.outputs):
            lasting = [b for b in versions.held.get(value, []) if b not in versions.passing]
            # The backward pass is the last to need its copies of an input.
            if lasting != before.get(value, []) and (i >= len(body.inputs) or not node.parent):
                exports[i] = lasting
        read = {buffer for instruction in versions.instructions for buffer in instruction.inputs}
        made = dict.fromkeys(b for buffers in exports.values() for b in buffers if b not in entries)
        block = Block([b for b in entries if b in read], versions.instructions, list(made))
        return _LoweredBody(block, entries, exports, versions.causes)

    def _inline(self, node: Repeat, given: list[list[Buffer]]) -> None:
        body, held = node.body, self.versions.held
        held.update((x, buffers) for x, buffers in zip(body.inputs, given, strict=True) if buffers)
        self._inner(node, self.versions, node.name)
        pairs = zip(node.outputs, body.outputs, strict=True)
        held.update((outer, held[inner]) for outer, inner in pairs if inner in held)

    def _inner(self, node: Repeat, versions: Versions, prefix: str) -> "_Line":
        line = _Line(self.graph, self.assignment, self.roles, self.bodies, versions, prefix)
        line.repeat = id(node)
        line.count_uses(node.body.nodes, node.body.outputs)
        for inner in node.body.nodes:
            line.lower(inner)
        return line
