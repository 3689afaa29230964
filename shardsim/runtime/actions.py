"""Each instruction, prepared once for one worker's ranks, as a function from shards to shards."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from shardsim.dtypes import Array
from shardsim.graph.evaluate import call_kernel
from shardsim.graph.op import Shard
from shardsim.layout import axes as ax
from shardsim.layout.layout import Layout
from shardsim.program.ir import Accumulate, Compute, Instruction, Send, Transfer
from shardsim.runtime import routes
from shardsim.runtime.routes import Route, Shards, Stage
from shardsim.runtime.transport import Packing, Transport

Action: TypeAlias = Callable[..., Sequence[Shards]]


class Worker(NamedTuple):
    index: int
    packing: Packing
    transport: Transport | None
    stage_devices: int

    def ranks(self, stage: Stage, layout: Layout) -> range:
        """This worker's ranks among those that hold the layout."""
        ours, held = self.packing.ranks(self.index), stage.ranks(layout)
        return range(max(ours.start, held.start), min(ours.stop, held.stop))


class RankFailure(Exception):
    """Its arguments are the rank, and what its kernel raised."""


def prepare(instruction: Instruction, stage: Stage, worker: Worker) -> Action:
    if isinstance(instruction, Compute):
        return _compute(instruction, stage, worker)
    if isinstance(instruction, Accumulate):
        return _accumulate(instruction)
    (buffer,) = instruction.inputs
    if isinstance(instruction, Send):
        target = stage._replace(first=instruction.to * worker.stage_devices)
        wants, reduction = routes.send_wants(buffer.layout, stage, target), None
    else:
        assert isinstance(instruction, Transfer)
        move = instruction.move
        if move.kind in ("Spread", "AllReduce"):
            return (_spread if move.kind == "Spread" else _all_reduce)(instruction, stage, worker)
        wants = routes.exchange_wants(move, stage, worker.packing)
        reduction = move.source.reduction if move.kind == "ReduceScatter" else None
    route = Route(wants, buffer.dtype, worker.packing, worker.index, reduction)
    return lambda shards: [route(shards, worker.transport)]


def _compute(instruction: Compute, stage: Stage, worker: Worker) -> Action:
    op, buffers = instruction.op, instruction.inputs + instruction.outputs
    dtypes = [buffer.dtype for buffer in instruction.outputs]
    places: dict[Shard, list[int]] = {}
    idle: dict[int, list[Array]] = {}
    for rank in worker.ranks(stage, instruction.outputs[0].layout):
        virtual = stage.virtual(rank)
        sides = instruction.inputs, instruction.outputs
        at = Shard(*(tuple(buffer.layout.region(virtual) for buffer in side) for side in sides))
        results = list(zip(instruction.outputs, at.outputs, strict=True))
        if any(buffer.layout.is_idle(virtual) for buffer in buffers) and all(
            y.layout.pending or not region.size for y, region in results
        ):
            idle[rank] = [
                np.full(region.shape, routes.neutral(y.layout.reduction, y.dtype), y.dtype)
                for y, region in results
            ]
        else:
            places.setdefault(at, []).append(rank)

    def run(*operands: Shards) -> list[Shards]:
        results = dict(idle)
        for at, ranks in places.items():
            # Replicas that hold the very same arrays need not compute the same thing twice.
            known: dict[tuple[int, ...], list[Array]] = {}
            for rank in ranks:
                arrays = [shards[rank] for shards in operands]
                if (key := tuple(map(id, arrays))) not in known:
                    try:
                        known[key] = call_kernel(op, arrays, at, dtypes)
                    except Exception as error:
                        raise RankFailure(rank, error) from error
                results[rank] = known[key]
        return [{rank: own[i] for rank, own in results.items()} for i in range(len(dtypes))]

    return run


def _accumulate(instruction: Accumulate) -> Action:
    reduction, dtype = instruction.inputs[0].layout.reduction, instruction.outputs[0].dtype

    def run(parts: Shards, totals: Shards) -> list[Shards]:
        if not totals:
            return [{rank: part.astype(dtype, copy=False) for rank, part in parts.items()}]
        return [{r: routes.combined([totals[r], parts[r]], reduction, dtype) for r in parts}]

    return run


def _spread(instruction: Transfer, stage: Stage, worker: Worker) -> Action:
    move, dtype = instruction.move, instruction.outputs[0].dtype
    boxes = {
        rank: (
            move.source.region(virtual),
            move.target.region(virtual),
            ax.index(move.group, virtual),
        )
        for rank in worker.ranks(stage, move.target)
        for virtual in [stage.virtual(rank)]
    }

    def run(shards: Shards) -> list[Shards]:
        result = {}
        for rank, (own, wider, replica) in boxes.items():
            result[rank] = np.zeros(wider.shape, dtype)
            if own.size and not replica:
                result[rank][own.within(wider)] = shards[rank]
        return [result]

    return run


def _all_reduce(instruction: Transfer, stage: Stage, worker: Worker) -> Action:
    move, dtype = instruction.move, instruction.inputs[0].dtype
    first, second = routes.all_reduce_wants(move, stage, worker.packing)
    scatter = Route(first, dtype, worker.packing, worker.index, move.source.reduction)
    gather = Route(second, dtype, worker.packing, worker.index)

    def run(shards: Shards) -> list[Shards]:
        flat = {rank: shard.reshape(-1) for rank, shard in shards.items()}
        totals = gather(scatter(flat, worker.transport), worker.transport)
        result = {}
        for ranks, _, _ in gather.assemblies:
            result.update(dict.fromkeys(ranks, totals[ranks[0]].reshape(shards[ranks[0]].shape)))
        return [result]

    return run
