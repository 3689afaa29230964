"""A graph as stable text, and a verifier that works out again what tracing and autodiff claim."""

from collections.abc import Iterator, Sequence

from shardsim.graph.ir import Body, Graph, Node, Repeat, Value
from shardsim.graph.op import signature


def listing(graph: Graph) -> str:
    names: dict[Value, str] = {value: state.name for state, value in graph.reads.items()}
    names.update((x, str(x.data)) for x in graph.constants if not x.ndim)
    bodies = list(dict.fromkeys(node.body for node in graph.nodes if isinstance(node, Repeat)))

    def named(values: Sequence[Value]) -> str:
        return ", ".join(names.setdefault(value, f"%{len(names)}") for value in values)

    def typed(values: Sequence[Value]) -> str:
        return ", ".join(f"{named([value])}: {value.spec}" for value in values)

    def lines(title: str, part: Graph | Body, inputs: Sequence[Value]) -> Iterator[str]:
        yield f"{title}({typed(inputs)}):"
        for node in part.nodes:
            callee = node.op if isinstance(node, Node) else f"block{bodies.index(node.body)}"
            call = f"{callee}({named(node.inputs)})"
            yield f"  {typed(node.outputs)} = {call}  # {node.name}, {node.scope.phase}"
        yield f"  return {named(part.outputs)}"

    text = list(lines("graph", graph, graph.arguments))
    text += [f"  {state.name} <- {named([value])}" for state, value in graph.writes.items()]
    for number, body in enumerate(bodies):
        text += lines(f"block{number}", body, body.inputs)
    return "\n".join(text)


def check_graph(graph: Graph) -> None:
    """Asserts single assignment, definition before use, and every node's shapes and types."""
    _check(graph.inputs, graph.nodes, graph.results)
    for body in {node.body for node in graph.nodes if isinstance(node, Repeat)}:
        _check(body.inputs, body.nodes, body.outputs)
    for state, value in graph.writes.items():
        assert value.spec == state.spec == graph.reads[state].spec, state.name


def _check(inputs: Sequence[Value], nodes: Sequence[Node | Repeat], results: list[Value]) -> None:
    defined = set(inputs)
    for node in nodes:
        assert defined.issuperset(node.inputs), f"{node.name} reads a value before it is made"
        assert defined.isdisjoint(node.outputs), f"{node.name} assigns a value again"
        defined.update(node.outputs)
        given = tuple(x.spec for x in node.inputs)
        if isinstance(node, Node):
            expected = signature(node.op, given).outputs
        else:
            assert given == tuple(x.spec for x in node.body.inputs), node.name
            expected = tuple(y.spec for y in node.body.outputs)
        assert tuple(y.spec for y in node.outputs) == expected, f"{node.name} has other shapes"
    assert defined.issuperset(results), "a result is never made"
