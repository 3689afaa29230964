"""Training a workload through its plan, and scoring it."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from time import perf_counter

import numpy as np

from shardsim.api.plan import Plan, plan
from shardsim.jobs.workload import Workload
from shardsim.models.supervised import first_output


@dataclass(frozen=True)
class Result:
    losses: list[float]
    accuracy: float | None
    backend: str
    actors: int
    step_seconds: float  # the median
    restarts: int = 0


def train(
    workload: Workload, backend: str, on_step: Callable[[int, float], None] | None = None
) -> Result:
    """`on_step` is told each step's number, counted from 1, and its loss."""
    job = workload.job
    if job.runtime.checkpoint_dir:
        raise job.error("runtime.checkpoint_dir", "this version cannot write checkpoints.")
    if workload.batches:
        workload.batches.test()  # bad data is refused before anything starts
    losses, seconds = [], []
    with workload.plan() as step_plan:
        actors = _start(step_plan, workload, backend)
        for step in range(job.train.steps):
            batch, began = workload.batch(step), perf_counter()
            losses.append(float(step_plan.run(*batch)))
            seconds.append(perf_counter() - began)
            if on_step:
                on_step(step + 1, losses[-1])
    return Result(losses, accuracy(workload, backend), backend, actors, median(seconds))


def accuracy(workload: Workload, backend: str) -> float | None:
    """The share of test labels that the net predicts, or None if there is nothing to score."""
    if not (workload.is_classifier and workload.batches):
        return None
    inputs, labels = workload.batches.test()
    if not len(labels):
        return None
    # The job's strategies speak of a training step's ops, so scoring simply cuts the batch.
    options = workload.job.plan_options()
    options.update(mode="semi_auto", strategy=None, parallel=None)
    spec, predicted = workload.specs[0], []
    try:
        with plan(workload.net.set_train(False), spec, **options) as scoring:
            _start(scoring, workload, backend)
            for first in range(0, len(labels), spec.shape[0]):
                # A short last batch is filled up from the first rows.
                rows = np.arange(first, first + spec.shape[0]) % len(labels)
                predicted.append(first_output(scoring.run(inputs[rows])).asnumpy().argmax(-1))
    finally:
        workload.net.set_train()
    return float(np.mean(np.concatenate(predicted)[: len(labels)] == labels))


def _start(planned: Plan, workload: Workload, backend: str) -> int:
    runtime = workload.job.runtime
    return planned.start(backend, actors=runtime.actors, address=runtime.address).actors
