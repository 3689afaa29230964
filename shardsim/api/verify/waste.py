"""Reading a plan for work and traffic that its author is unlikely to want."""

from collections.abc import Iterator
from math import prod

from shardsim.api.verify.report import Finding
from shardsim.files.units import size
from shardsim.graph.ir import Node
from shardsim.layout import axes as ax
from shardsim.layout.layout import Layout
from shardsim.planner.dimensions import Dimensions
from shardsim.planner.plan import Planned
from shardsim.planner.sharding import cut_wholes, layouts, workable
from shardsim.program.ir import Buffer, Compute, Transfer

UNBALANCED = 1.05  # the largest shard over the mean


def written_nodes(planned: Planned) -> dict[Node, str]:
    """The forward nodes that run, each with its first full name."""
    found: dict[Node, str] = {}
    for name, node in planned.graph.named_nodes():
        if node.scope.phase == "forward" and not node.parent and node not in planned.graph.unused:
            found.setdefault(node, name)
    return found


def waste(planned: Planned) -> Iterator[Finding]:
    if not planned.fits:
        peak, limit = size(planned.estimate.peak_bytes), size(planned.options.memory_limit)
        message = (
            f"The plan does not fit: the fullest device needs {peak}, and has {limit}. Cut more, "
            "recompute, or use a smaller micro_batch or a higher zero_stage."
        )
        yield Finding("memory", "warning", message)
    if planned.options.is_planned:
        yield from _of_ops(planned)
        yield from _regathered(planned)


def _of_ops(planned: Planned) -> Iterator[Finding]:
    nodes, assignment = written_nodes(planned), planned.assignment
    on_batch = Dimensions(planned.graph, 1).batch
    copies = {node: _copies(planned, node) for node in nodes}
    # Tensor parallelism repeats the cheap ops between its products, and rightly so.
    is_tensor_parallel = any(node.op.is_contraction and copies[node] == 1 for node in nodes)
    for node, name in nodes.items():
        sharding = assignment.shardings[node]
        found = []
        if not node.op.has_expand and (wholes := cut_wholes(node, sharding)):
            what = node.factors.describe(wholes[0])
            text = f"{node.op.name} is resharded around: it needs its {what} whole, so that cut "
            found.append(("resharded-around", text + "saves nothing. Cut another dimension."))
        is_chosen = assignment.origins[node] in ("user", "file")
        is_defaulted = assignment.origins[node] == "default" and not node.op.follows
        if is_chosen or (is_defaulted and node in on_batch):
            found += _uneven(planned, node)
            is_wasteful = node.op.is_contraction or (
                is_chosen
                and not node.op.is_free
                and (not is_tensor_parallel or _gathers(planned, node))
            )
            if copies[node] > 1 and is_wasteful:
                used = sharding.devices // copies[node]
                text = (
                    f"The work is repeated {copies[node]} times: the cuts make {used} part(s) for "
                    f"{sharding.devices} devices. Cut it further to share it."
                )
                found.append(("repeated-work", text))
        yield from (Finding(kind, "warning", text, name, node.source) for kind, text in found)


def _copies(planned: Planned, node: Node) -> int:
    sharding = planned.assignment.shardings[node]
    is_small = prod(node.factors.sizes) < sharding.devices
    return 1 if is_small else sharding.devices // ax.ways(ax.in_space(sharding.all_axes))


def _gathers(planned: Planned, node: Node) -> bool:
    """Whether its main operand was spread more widely before it."""
    reads = layouts(node, planned.assignment.shardings[node]).inputs
    pairs = zip(node.inputs, reads, strict=True)
    x, read = max(pairs, key=lambda pair: pair[0].size, default=(None, None))
    home = planned.assignment.homes.get(x) if x else None
    return bool(home and read and prod(home.tiles) > prod(read.tiles))


def _uneven(planned: Planned, node: Node) -> list[tuple[str, str]]:
    sharding, devices = (
        workable(node, planned.assignment.shardings[node]),
        planned.options.stage_devices,
    )
    reads, writes = layouts(node, sharding)
    busy, worst, example = sharding.devices, 1.0, None
    for layout in reads + writes:
        filled = _filled(layout)
        busy = min(busy, sharding.devices * filled // prod(layout.tiles))
        plain = layout.unwindowed
        ratio = (
            plain.shard_size
            * filled
            * ax.ways(ax.in_time(plain.cut_axes))
            / max(prod(plain.shape), 1)
        )
        if ratio > worst:
            worst, example = ratio, plain
    if busy < devices:
        cause = (
            "the cuts' product does not divide the device count"
            if busy == sharding.devices
            else "a dimension has fewer elements than cuts, which leaves shards empty"
        )
        return [("idle-devices", f"{devices - busy} of {devices} devices are idle: {cause}.")]
    if example and worst > UNBALANCED:
        text = (
            f"The shards are unbalanced: with {example.shape} cut {example.tiles}, the largest, "
            f"{example.shard_shape}, is {worst - 1:.0%} above the mean, and the others wait for it."
        )
        return [("unbalanced", text)]
    return []


def _filled(layout: Layout) -> int:
    """How many of the distinct shards in space hold anything."""
    pairs = zip(layout.cuts, layout.shape, layout.tiles, strict=True)
    return prod(
        min(tiles, max(1, -(-cut.granules(n) * tiles // cut.ways))) for cut, n, tiles in pairs
    )


def _regathered(planned: Planned) -> Iterator[Finding]:
    """A gather whose result, perhaps through ops that leave it as it is, is then sliced."""
    graph = planned.graph
    written = {id(y) for node in written_nodes(planned) for y in node.outputs}
    written.update(id(x) for x in graph.arguments)
    written.update(id(x) for node in graph.distinct_nodes() for x in node.inputs)
    gathered: dict[Buffer, tuple[str, Transfer]] = {}
    reduced, seen = set[Buffer](), set[object]()
    for _, name, one in planned.program.walk():
        if one in seen or one.label.phase != "forward":
            continue
        seen.add(one)
        earlier = next((gathered[x] for x in one.inputs if x in gathered), None)
        if isinstance(one, Compute) and earlier:
            source = earlier[1].inputs[0].layout
            gathered.update(
                (y, earlier)
                for y in one.outputs
                if ax.ways(y.layout.axes) < ax.ways(source.axes)
                and y.layout.shard_size > source.shard_size
            )
        elif isinstance(one, Transfer):
            (x,), (y,), move = one.inputs, one.outputs, one.move
            change = prod(move.target.tiles) - prod(move.source.tiles)
            if move.source.pending:
                reduced.add(y)
            elif change < 0 and x.role != "weight" and x.value in written and x not in reduced:
                gathered[y] = name, one
            elif change > 0 and move.kind == "Slice" and earlier:
                first, gather = earlier
                how = (
                    "whole"
                    if prod(gather.move.target.tiles) == 1
                    else f"to {gather.move.target.tiles}"
                )
                before = gather.move.source
                message = (
                    f"A tensor of shape {before.shape}, cut {before.tiles}, is gathered {how} for "
                    f"this op and cut again, {move.target.tiles}, for {name}. "
                    "Give the ops in between a strategy that keeps it cut."
                )
                yield Finding("gathered-and-cut", "warning", message, first, gather.label.source)
