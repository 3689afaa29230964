"""Lowering: from a graph whose nodes have cuts to one straight line of instructions."""

from dataclasses import dataclass

from shardsim.graph.ir import Graph, Node, Repeat, Value
from shardsim.layout.layout import Layout
from shardsim.planner.assign import Assignment
from shardsim.planner.calls import Calls
from shardsim.planner.line import Line
from shardsim.planner.options import Options
from shardsim.planner.roles import roles
from shardsim.planner.sharding import layouts
from shardsim.planner.versions import Versions
from shardsim.program.ir import Buffer, Instruction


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
    line = Line(graph, assignment, roles(graph), versions)
    calls = Calls(line)
    line.count_uses(graph.nodes, graph.results)
    names = {value: state.name for state, value in graph.reads.items()}
    inputs = {}
    for value in graph.inputs:
        for layout in dict.fromkeys([homes[value], *_further_deliveries(value, line)]):
            name = names.get(value, "input")
            buffer = Buffer(layout, value.dtype, line.roles[value], name, id(value))
            versions.held.setdefault(value, []).append(buffer)
            inputs[buffer] = value

    nodes: dict[Instruction, Node | Repeat] = {}
    for node in graph.nodes:
        start = len(versions.instructions)
        versions.moment = node.scope.phase, node.root if isinstance(node, Node) else node
        if node.scope.micro_batch is not None:
            line.looped.update(node.outputs)
        if isinstance(node, Node):
            line.lower(node)
        elif node not in graph.unused:
            calls.lower(node)
        nodes.update(dict.fromkeys(versions.instructions[start:], node))
    results = [line.settled(y, homes[y], "it is returned") for y in graph.outputs]
    results += [
        line.settled(y, homes[graph.reads[state]], f"{state.name} is stored")
        for state, y in graph.writes.items()
    ]
    return Lowered(versions.instructions, nodes, inputs, results, set(versions.passing))


def _further_deliveries(value: Value, line: Line) -> list[Layout]:
    """An argument that is read both whole, for a count, and per micro-batch arrives twice.

    Each part that a `PipelineCell` takes of it arrives where it is needed too.
    """
    if value not in line.graph.arguments:
        return []
    home, found = line.assignment.homes[value], []
    for node in line.graph.nodes:
        if isinstance(node, Node) and value in node.inputs:
            read = layouts(node, line.assignment.shardings[node]).inputs[node.inputs.index(value)]
            is_part = node.scope.micro_batch is not None and read != read.unwindowed
            if is_part or read.micro_batches != home.micro_batches:
                found.append(read)
    return found
