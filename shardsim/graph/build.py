"""From a finished trace to a graph that holds only what its results need."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

from shardsim.errors import TraceError
from shardsim.graph.ir import Body, Graph, Node, Repeat, Value
from shardsim.graph.repeat import free_values
from shardsim.graph.trace import Trace


def build_graph(trace: Trace, arguments: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    results = [*outputs, *trace.writes.values()]
    nodes = _pruned(trace.nodes, results)
    made = {value for node in nodes for value in node.outputs}
    used = dict.fromkeys(free_values(nodes) + [value for value in results if value not in made])
    reads = {
        state: value
        for state, value in trace.reads.items()
        if value in used or state in trace.writes
    }
    bound = {*arguments, *reads.values(), *trace.feeds}
    constants = [value for value in used if value not in bound]
    if any(value.data is None for value in constants):
        raise TraceError(
            "The model uses a tensor that it kept from an earlier trace. Pass it as an input, or "
            "keep it in a Parameter."
        )
    return Graph(list(arguments), nodes, list(outputs), reads, trace.writes, trace.feeds, constants)


def _pruned(nodes: list[Node | Repeat], results: Sequence[Value]) -> list[Node | Repeat]:
    """Without dead nodes. A body keeps what any of its iterations needs."""
    needs: dict[Body, set[Value]] = defaultdict(set)
    slices: dict[Body, tuple[list[Node | Repeat], set[Value]]] = {}
    while True:
        before = sum(map(len, needs.values()))
        kept, _ = _live(nodes, set(results), needs, slices)
        if sum(map(len, needs.values())) == before:
            break

    masks = {}
    for body, (body_nodes, live) in slices.items():
        masks[body] = [x in live for x in body.inputs], [y in needs[body] for y in body.outputs]
        body.nodes = [node for node in body_nodes if isinstance(node, Node)]
        body.inputs = list(compress(body.inputs, masks[body][0]))
        body.outputs = list(compress(body.outputs, masks[body][1]))
    for node in kept:
        if isinstance(node, Repeat):
            node.inputs = tuple(compress(node.inputs, masks[node.body][0]))
            node.outputs = tuple(compress(node.outputs, masks[node.body][1]))
    return kept


def _live(
    nodes: Sequence[Node | Repeat],
    live: set[Value],
    needs: dict[Body, set[Value]],
    slices: dict[Body, tuple[list[Node | Repeat], set[Value]]],
) -> tuple[list[Node | Repeat], set[Value]]:
    """One sweep from the end. A node stays while another takes its cuts or layout from it."""
    kept: list[Node | Repeat] = []
    for node in reversed(nodes):
        if live.isdisjoint(node.outputs):
            continue
        kept.append(node)
        if isinstance(node, Node):
            live.update(node.inputs, _anchors(node))
            continue
        body, wanted = node.body, needs[node.body]
        count = len(wanted)
        wanted.update(
            y for y, outer in zip(body.outputs, node.outputs, strict=True) if outer in live
        )
        if body not in slices or len(wanted) > count:
            slices[body] = _live(body.nodes, set(wanted), needs, slices)
        inner = slices[body][1]
        live.update(x for own, x in zip(body.inputs, node.inputs, strict=True) if own in inner)
        if node.parent:
            forward = node.parent
            values = forward.body.inputs + forward.body.outputs
            pairs = zip(values, forward.inputs + forward.outputs, strict=True)
            live.update(outer for own, outer in pairs if own in inner)
    return kept[::-1], live


def _anchors(node: Node) -> list[Value]:
    return [*(node.parent.outputs if node.parent else ()), *([node.like] if node.like else ())]
