"""The step's timeline and memory, made compact: positions are whole ticks of an axis."""

from typing import Any

import numpy as np

from shardsim.cost.simulate import Estimate
from shardsim.dtypes import Array

_TICKS = 10**7
_LEVELS = 10**4
_BUCKETS = 6000  # of all stages' memory curves together
_STAGE_BUCKETS = 600  # about a chart's width


def timeline(estimate: Estimate) -> dict[str, Any]:
    """A task is (kind, micro-batch, start), since those of one section differ in nothing else."""
    tick = estimate.step_seconds / _TICKS or 1
    kinds: dict[tuple[str, int, float, float], int] = {}
    stages = [
        [
            (
                kinds.setdefault((e.work, e.chunk, e.seconds, e.communication), len(kinds)),
                e.micro_batch,
                round(e.start / tick),
            )
            for e in events
        ]
        for events in estimate.timeline
    ]
    return {"seconds": estimate.step_seconds, "tick": tick, "kinds": list(kinds), "stages": stages}


def memory(estimate: Estimate) -> dict[str, Any]:
    """Per stage, its peak, and a curve whose points are a time and then the bytes of each kind."""
    count = estimate.program.stages
    tick, level = estimate.step_seconds / _TICKS or 1, estimate.peak_bytes / _LEVELS or 1
    stages = []
    for stage in range(count):
        times, by_kind = estimate.memory_curve(stage)
        held = np.column_stack(list(by_kind.values()))
        kept = extremes(held.sum(1), min(_STAGE_BUCKETS, max(1, _BUCKETS // count)))
        curve = np.column_stack([times / tick, held / level])[kept].round().astype(int)
        peak = estimate.stage_peak(stage)
        largest = [tensor._asdict() for tensor in peak.largest]
        stages.append(peak._asdict() | {"largest": largest, "curve": curve.tolist()})
    return {"tick": tick, "level": level, "stages": stages}


def extremes(values: Array, buckets: int) -> list[int]:
    """Both ends, and the least and greatest of each bucket, so that thinning loses no peak."""
    kept = {0, len(values) - 1}
    for places in np.array_split(np.arange(len(values)), min(buckets, len(values))):
        kept.update(places[[values[places].argmin(), values[places].argmax()]].tolist())
    return sorted(kept)
