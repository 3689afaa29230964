"""Bounds that need no table: every tensor is taken to be spread as evenly as its mesh allows."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from shardsim.layout import axes as ax
from shardsim.planner.options import Options
from shardsim.planner.search.candidates import Candidates
from shardsim.planner.search.objective import (
    Activations,
    Storage,
    holding,
    itemsizes,
    moments,
    runs,
)
from shardsim.planner.search.pipeline import Pipeline
from shardsim.planner.search.terms import Terms


class Floors:
    def __init__(self, terms: Terms, candidates: Candidates) -> None:
        self.terms, self.candidates = terms, candidates
        self._storages: dict[object, Storage] = {}

    def activations(self, options: Options) -> Activations:
        parts = options.stage_devices * options.micro_batches
        return Activations(*((inner / parts, outer / parts) for inner, outer in self._uncut))

    def nbytes(self, options: Options, is_free: bool) -> float:
        """Whatever the schedule: the first stage holds a micro-batch for every stage."""
        count, software = options.micro_batches, options.costs.software
        storage = self.storage(replace(options, micro_batches=min(count, 2)), is_free)
        share, holds = 1 / options.stages, min(count, options.stages)
        pipeline = Pipeline(
            0, (share, 0), 0, holds if options.schedule != "none" else 1, 0, 0, 0, 0, 0
        )
        first = moments(storage, self.activations(options), pipeline, software)[0]
        return first + software.fixed_bytes

    def storage(self, options: Options, is_free: bool) -> Storage:
        """`is_free` says that any op may have any cuts, as under strategies of the user's own."""
        key = options.mesh, options.stage_devices, options.zero_stage, options.micro_batches
        if key not in self._storages:
            self._storages[key] = self._storage(options, is_free)
        return self._storages[key]

    @cached_property
    def _uncut(self) -> list[list[float]]:
        totals = np.zeros((len(Activations._fields), 2))
        for total, held in zip(totals, self.terms.held(False), strict=True):
            for port, count, is_in_block in held:
                total[int(not is_in_block)] += port.value.spec.nbytes * count
        return totals.tolist()

    def _storage(self, options: Options, is_free: bool) -> Storage:
        terms, mesh, devices = self.terms, None if is_free else options.mesh, options.stage_devices
        totals = [[0.0, 0.0] for _ in Storage._fields]
        copies = mesh.dp * mesh.cp if mesh else 1
        per_byte = (
            options.costs.link(ax.unordered(mesh.axes[0] + mesh.axes[1])).seconds_per_byte
            if mesh and copies > 1
            else 0
        )
        gathers, reductions = runs(options)
        for weight, count in terms.weights.items():
            node, size = weight.reads[0].node, weight.reads[0].value.size
            is_plain = mesh and (mesh.ep == 1 or node not in self.candidates.experts)
            whole = size / (mesh.tp if mesh and is_plain else devices)
            is_scattered = options.zero_stage > 0 and weight.may_scatter
            own = holding(weight, whole, size / devices if is_scattered else whole, options)
            # A product that dp and cp both cut leaves each of their ranks a part of the gradient.
            is_summed = node.op.is_contraction and node in terms.dimensions.batch
            is_summed = is_summed and (
                node in self.candidates.sequence or not (mesh and mesh.cp > 1)
            )
            ring = bool(is_plain and is_summed) * whole * (1 - 1 / copies) * per_byte
            narrow, wide = itemsizes(weight, options.costs.software)
            passes = (1 + bool(weight.rereads) * (options.zero_stage == 3)) * (
                is_scattered and not options.zero_group
            )
            amounts = (
                ring * narrow * gathers * passes * count,
                ring
                * wide
                * reductions
                * (1 if is_scattered else 2)
                * bool(weight.gradients)
                * count,
                *(amount * count for amount in own[:-1]),
                own[-1] * terms.at_once(weight),
            )
            for total, amount in zip(totals, amounts, strict=True):
                total[not terms.is_in_block(node)] += float(amount)
        return Storage(*totals)
