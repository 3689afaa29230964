"""A graph's additive time and memory on one mesh and micro-batch size, as tables over its ops' cuts.

The tables are kept apart by kind, so that ZeRO's stage and the pipeline's schedule only weigh them.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from shardsim.cost.model import Costs
from shardsim.dtypes import Array, DType
from shardsim.graph.factors import Factors
from shardsim.graph.ir import Node, Spec
from shardsim.graph.op import Op
from shardsim.layout import axes as ax
from shardsim.planner.options import Options
from shardsim.planner.search.eliminate import Network
from shardsim.planner.search.pipeline import Pipeline, slowdown
from shardsim.planner.search.reshards import Layouts, Tariff, reshard_seconds
from shardsim.planner.search.terms import Edge, Port, Terms, Weight
from shardsim.planner.sharding import Sharding, inherited, layouts, nominal_layouts, workable
from shardsim.planner.zero import scattered


class _Storage(NamedTuple):
    """What the weights cost. Each has a row for those in repeated blocks, and one for the rest."""

    gathers: Array
    reductions: Array
    upkeep: Array  # seconds of casts, accumulation and the update
    in_passes: Array  # bytes
    in_update: Array
    gathered: Array  # the bytes that ZeRO's stage 3 holds for a moment


class Problem:
    def __init__(self, terms: Terms, options: Options, candidates: list[list[Sharding]]) -> None:
        self.terms, self.options, self.candidates = terms, options, candidates
        self.network = Network(list(map(len, candidates)), terms.pairs)
        self._software = options.costs.software
        self._regathers = options.sequence_parallel and self._software.regathers
        self._storages: dict[int, _Storage] = {}
        self._shardings: dict[Node, list[Sharding]] = {}
        self._ports: dict[Node, list[Layouts]] = {}
        terms.dimensions.micro_batches = options.micro_batches
        for node, variable in terms.variables.items():
            if node.parent:
                own = [inherited(node, one) for one in self._shardings[node.parent]]
            else:
                own = [terms.dimensions.completed(node, one) for one in candidates[variable]]
            self._shardings[node] = own
            sides = (layouts(node, one) for one in own)
            self._ports[node] = list(zip(*[reads + writes for reads, writes in sides], strict=True))

    def chosen(self, choices: Array) -> dict[Node, Sharding]:
        variables = self.terms.variables.items()
        return {node: self.candidates[v][choices[v]] for node, v in variables if not node.parent}

    def seconds(self, options: Options, pipeline: Pipeline) -> Array:
        """The objective: a step's critical path, as a sum."""
        software, storage = self._software, self._storage(options)
        # In units of the forward pass, what transfers may hide behind: one task, or all of them.
        task = 1 / (options.micro_batches * options.interleaving)
        covers = [(task, 2 * task), (task, 2 * task), (task, 2), (2, 1)][options.zero_stage]
        total = (
            self.passes(options.tp_overlap) * pipeline.stretch + pipeline.shares @ storage.upkeep
        )
        for seconds, cover, overlaps in zip(
            (storage.gathers, storage.reductions),
            covers,
            (software.overlaps_gathers, software.overlaps_reductions),
            strict=True,
        ):
            exposed = self._exposed(seconds, cover, pipeline) if overlaps else 1
            total += pipeline.shares * exposed @ seconds
        self.network.table(total, 0)[:] += pipeline.sends
        return total

    def passes(self, tp_overlap: bool) -> Array:
        """The forward and backward passes of all micro-batches through all layers."""
        return self.kernels + self.moves * (1 - tp_overlap * self._software.tp_hidden)

    def memory(self, options: Options, pipeline: Pipeline) -> Array:
        """Reserved bytes, with a row for each moment at which a device may be fullest."""
        software, storage = self._software, self._storage(options)
        saved, working = self._activations
        held = pipeline.shares @ storage.in_passes + storage.gathered.max(0)
        blocks = pipeline.shares[0] * saved[0]
        ends = saved[1] + working[1]
        moments = np.array([
            held + blocks * pipeline.first_holds + working[0],
            held + blocks * pipeline.last_holds + ends,
            pipeline.shares @ storage.in_update,
        ])  # fmt: skip
        moments *= 1 + software.allocator_slack
        moments[:, : self.network.sizes[0]] += software.fixed_bytes
        return moments

    @cached_property
    def kernels(self) -> Array:
        total, costs = self._zeros(), self.options.costs
        for node, count in self.terms.kernels.items():
            if not node.op.is_free:
                types = tuple([value.dtype for value in node.inputs + node.outputs])
                seconds = [
                    _kernel_seconds(node.op, node.factors, workable(node, one), types, costs)
                    for one in self._shardings[node]
                ]
                self.network.table(total, self.terms.variables[node])[:] += np.multiply(
                    seconds, count
                )
        return total * slowdown(self.options)

    @cached_property
    def moves(self) -> Array:
        total = self._zeros()
        for edge, count in self.terms.edges.items():
            a, b = self.terms.variable(edge.source), self.terms.variable(edge.target)
            if (table := self._edge_seconds(edge, a == b)) is not None:
                self.network.add(total, a, b, table * count)
        return total

    def _edge_seconds(self, edge: Edge, is_inside: bool) -> Array | None:
        sources, targets = self._layouts(edge.source), self._layouts(edge.target)
        if (is_inside and sources == targets) or (edge.kind == "again" and not self._regathers):
            return None
        tariff = Tariff(self.options.costs, edge.target.value.dtype.itemsize)
        table = reshard_seconds(sources, self._layouts(edge.target.settled), tariff)
        if edge.kind == "added":
            numbers = {layout: i for i, layout in enumerate(sources + targets)}
            table = table * np.not_equal.outer(
                *([numbers[x] for x in s] for s in (sources, targets))
            )
        elif edge.kind == "again":
            table = table * np.less.outer(_sizes(sources), _sizes(targets))
        is_looped = any(ax.in_time(side[0].cut_axes) for side in (sources, targets))
        return table * self.options.micro_batches if is_looped else table

    def _storage(self, options: Options) -> _Storage:
        if options.zero_stage not in self._storages:
            storage = _Storage(*(np.zeros((2, self.network.length)) for _ in _Storage._fields))
            for weight, count in self.terms.weights.items():
                row = 0 if self.terms.is_in_block(weight.reads[0].node) else 1
                own = _Storage(*(both[row] for both in storage))
                self._add_weight(own, weight, count, options)
            self._storages[options.zero_stage] = storage
        return self._storages[options.zero_stage]

    def _add_weight(self, into: _Storage, weight: Weight, count: int, options: Options) -> None:
        terms, network, software = self.terms, self.network, self._software
        zero, turns = options.zero_stage, options.micro_batches
        variable, narrow = terms.variable(weight.reads[0]), weight.reads[0].value.dtype.itemsize
        wide = max(narrow, 4) if software.fp32_gradients else narrow
        used = tuple([layout.stored for layout in self._layouts(weight.reads[0])])
        stored = tuple([scattered(x, options) for x in used]) if weight.may_scatter else used
        bucket = terms.bucket(weight)

        gathering = Tariff(options.costs, narrow, bucket)
        for port in weight.reads + (weight.rereads if zero == 3 else ()):
            if (wanted := self._layouts(port)) != stored or terms.variable(port) != variable:
                table = reshard_seconds(stored, wanted, gathering) * count
                network.add(
                    into.gathers,
                    variable,
                    terms.variable(port),
                    table * (turns if zero == 3 else 1),
                )
        reducing = Tariff(options.costs, wide, bucket)
        for port in weight.gradients:
            table = reshard_seconds(self._layouts(port), stored, reducing) * count
            network.add(
                into.reductions, terms.variable(port), variable, table * (turns if zero > 1 else 1)
            )

        # The rest is in proportion to the shard as it is used, or as it is stored.
        whole, part = _sizes(used), _sizes(stored)
        is_trained, is_copied = bool(weight.gradients), narrow != weight.itemsize
        summed = is_trained * (part if zero > 1 else whole)
        traffic = part * weight.update_bytes + (turns > 1) * turns * summed * (narrow + 2 * wide)
        rate = options.costs.cluster.memory_bandwidth * software.memory_efficiency
        state = part * weight.state_bytes
        copies = narrow * (part * is_copied + whole * (whole > part) * (zero < 3))
        gradients = summed * wide * (turns > 1)
        finished = is_trained * part * weight.itemsize
        if software.persistent_buffers:
            gradients = np.maximum(is_trained * whole * wide, finished)
            finished = gradients + copies
        is_reduced = whole * options.stage_devices > weight.reads[0].value.size
        spare = whole * wide * software.staging * is_reduced + state * (
            not software.updates_in_place
        )
        passing = (zero == 3) * terms.at_once(weight) * whole * (whole > part) * narrow
        for total, own in (
            (into.upkeep, traffic / rate * count),
            (into.in_passes, (state + copies + gradients) * count),
            (into.in_update, (state + finished + is_trained * spare) * count),
            (into.gathered, passing * (1 + is_trained)),
        ):
            network.table(total, variable)[:] += own

    def _exposed(self, seconds: Array, cover: float, pipeline: Pipeline) -> Array:
        """The share of overlapped transfers that still costs time, judged by each op's first cuts."""
        first = self.network.entries(np.zeros(len(self.candidates), np.int64))
        needed = pipeline.shares @ seconds[:, first].sum(1)
        behind = self.network.floor(self.kernels) / self.options.stages / 3 * cover
        excess = 1 - behind / needed if needed else 0
        # The first block's transfers have nothing to hide behind, nor has one end of the model.
        return np.minimum(
            self._software.interference + np.maximum(excess, [1 / pipeline.layers, 0.5]), 1
        )

    @cached_property
    def _activations(self) -> tuple[Array, Array]:
        """One micro-batch's saved bytes, and its working set: in the blocks, and outside them."""
        saved, working = np.zeros((2, 2, self.network.length))
        for (reader, maker), count in self.terms.saved.items():
            row = 0 if self.terms.is_in_block(reader.node) else 1
            self._hold(saved[row], maker if self._regathers else reader, count)
        for total, ports in zip(working, self.terms.working_sets, strict=True):
            for port in ports:
                self._hold(total, port, 1)
            if ports:
                largest = max(ports, key=lambda port: port.value.spec.nbytes)
                self._hold(
                    total, largest, self._software.workspace / self._software.activation_factor
                )
        return saved * self._software.activation_factor, working * self._software.activation_factor

    def _hold(self, total: Array, port: Port, copies: float) -> None:
        nbytes = _sizes(self._layouts(port)) * port.value.dtype.itemsize * copies
        self.network.table(total, self.terms.variable(port))[:] += nbytes

    def _layouts(self, port: Port) -> Layouts:
        own = self._ports[port.node][port.place]
        return tuple([layout.settled for layout in own]) if port.is_settled else own

    def _zeros(self) -> Array:
        return np.zeros(self.network.length)


def _sizes(own: Layouts) -> Array:
    return np.array([layout.shard_size for layout in own], float)


@lru_cache(maxsize=1 << 16)
def _kernel_seconds(
    op: Op, factors: Factors, sharding: Sharding, types: tuple[DType, ...], costs: Costs
) -> float:
    """Over all micro-batches. An op that expands makes two passes and two small reductions."""
    reads, writes = nominal_layouts(factors, sharding)
    specs = [Spec(x.shard_shape, dtype) for x, dtype in zip(reads + writes, types, strict=True)]
    seconds = costs.kernel_seconds(op, specs[: len(reads)], specs[len(reads) :])
    seconds = max(seconds, costs.software.kernel_launch)
    if group := ax.in_space(ax.unordered(a for f in factors.whole for a in sharding.axes[f])):
        seconds = 2 * (
            seconds + max(2 * costs.link(group).latency, costs.software.collective_launch)
        )
    return seconds * ax.ways(ax.in_time(sharding.all_axes))
