"""`model.name: lenet`"""

from shardsim.errors import ArgumentError
from shardsim.jobs.data import MNIST_CLASSES, MNIST_SHAPE, data_files
from shardsim.jobs.job import Job
from shardsim.jobs.workload import Workload, classification
from shardsim.models.lenet import LeNet


def workload(job: Job) -> Workload:
    shape = tuple(job.model.input_shape or MNIST_SHAPE)
    classes = job.model.classes or MNIST_CLASSES
    try:
        net = LeNet(classes, shape)
    except ArgumentError as error:
        raise job.error("model.input_shape", str(error)) from None
    return classification(job, net, shape, classes, data_files(job, classes=classes))
