"""The plans that the report's tests share."""

from functools import cache

import numpy as np

import shardsim as ms
from shardsim import nn, ops
from shardsim.jobs.job import Job
from shardsim.jobs.kinds import build_workload

MARKUP = "</script><b>"


@cache
def job_plan(name, *overrides):
    return build_workload(Job(name, overrides)).plan()


class Awkward(nn.Cell):
    """Its cell's name is markup. On 6 devices it has halos, uneven shards and idle ranks."""

    def __init__(self):
        super().__init__()
        conv = nn.Conv2d(3, 5, 3, stride=2)
        conv.conv2d.shard(((1, 1, 3, 2), (1, 1, 1, 1)))
        setattr(self, MARKUP, conv)
        self.relu = ops.ReLU().shard(((1, 4, 1, 1),))

    def construct(self, x):
        return self.relu(getattr(self, MARKUP)(x))  # <!-- <script>


def awkward_plan():
    return ms.plan(Awkward(), np.zeros((2, 3, 13, 11), np.float32), devices=6)
