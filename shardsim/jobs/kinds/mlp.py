"""`model.name: mlp`"""

from math import prod

from shardsim.jobs.data import data_files
from shardsim.jobs.job import Job
from shardsim.jobs.workload import Workload, classification
from shardsim.models.mlp import MLP


def workload(job: Job) -> Workload:
    model, files = job.model, data_files(job, classes=job.model.classes)
    features = prod(model.input_shape or (files.shape if files else [64]))
    classes = model.classes or (files.classes if files else 10)
    net = MLP(features, classes, **model.given("layers", "hidden", "ffn", "dropout"))
    return classification(job, net, (features,), classes, files)
