"""The seconds that one instruction takes on the device that takes longest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil, log2
from typing import NamedTuple

from shardsim.cost.cluster import Cluster
from shardsim.cost.software import Software
from shardsim.graph.ir import Spec
from shardsim.graph.op import Op
from shardsim.layout import axes as ax
from shardsim.layout.axes import Axes
from shardsim.layout.moves import Move
from shardsim.program.ir import Block, Call, Compute, Instruction, Transfer


class Link(NamedTuple):
    """What a group pays for one pass of a collective, and per byte that its busiest rank gets."""

    latency: float
    seconds_per_byte: float


@dataclass(frozen=True, eq=False)
class Costs:
    cluster: Cluster
    software: Software
    precision: str = "fp32"

    def kernel_seconds(self, op: Op, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> float:
        if op.is_free:
            return 0.0
        computing = op.flops(inputs, outputs) / self.cluster.peak_flops.fp32
        return max(computing, op.bytes(inputs, outputs) / self.cluster.memory_bandwidth)

    @cache  # noqa: B019
    def link(self, group: Axes) -> Link:
        cluster, rounds = self.cluster, max(1, ceil(log2(ax.ways(group))))
        if all(cluster.devices_per_node % axis.span == 0 for axis in group):
            return Link(rounds * cluster.intra_node_latency, 1 / cluster.intra_node_bandwidth)
        return Link(rounds * cluster.inter_node_latency, 1 / cluster.inter_node_bandwidth)

    def move_seconds(self, move: Move, itemsize: int) -> float:
        if move.is_local:
            return 0.0
        latency, per_byte = self.link(move.group)
        return latency * (2 if move.kind == "AllReduce" else 1) + move.busiest * itemsize * per_byte

    def seconds(self, instruction: Instruction) -> float:
        if isinstance(instruction, Compute):
            sides = (
                [buffer.shard for buffer in s] for s in (instruction.inputs, instruction.outputs)
            )
            return self.kernel_seconds(instruction.op, *sides)
        if isinstance(instruction, Transfer):
            return self.move_seconds(instruction.move, instruction.inputs[0].dtype.itemsize)
        if isinstance(instruction, Call):
            return self._block_seconds(instruction.block)
        return instruction.outputs[0].shard_bytes / self.cluster.memory_bandwidth

    @cache  # noqa: B019
    def _block_seconds(self, block: Block) -> float:
        return sum(map(self.seconds, block.instructions))
