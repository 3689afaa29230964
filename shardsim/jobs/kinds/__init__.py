"""One module per kind of model. Each has `workload(job)`, and its keys in `schema.MODEL_KEYS`."""

from importlib import import_module

from shardsim import context
from shardsim.graph.random import seed_all
from shardsim.jobs.job import Job
from shardsim.jobs.workload import Workload


def build_workload(job: Job) -> Workload:
    seed_all(job.train.seed)
    # With averaged gradients, data_parallel takes the same step as the other modes.
    context.set_auto_parallel_context(gradients_mean=job.parallel.mode == "data_parallel")
    return import_module(f"{__name__}.{job.model.kind}").workload(job)
