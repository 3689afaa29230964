"""A cluster and a stack with round numbers, so that times can be worked out by hand."""

import numpy as np

import shardsim as ms
from shardsim import nn, ops
from shardsim.cost.cluster import Cluster
from shardsim.cost.software import load_software
from shardsim.graph.ir import Spec

FLOPS, MEMORY, INTRA, INTER = 1e9, 1e30, 1e6, 1e5  # memory is so fast that only products count


def cluster(**changes):
    keys = {
        "name": "round",
        "peak_flops": {"fp32": FLOPS},
        "memory_bytes": "1 GiB",
        "memory_bandwidth": MEMORY,
        "devices_per_node": 4,
        "intra_node_bandwidth": INTRA,
        "inter_node_bandwidth": INTER,
        "intra_node_latency": 0,
        "inter_node_latency": 0,
    }
    shares = dict.fromkeys(("matmul_share", "intra_node_share", "inter_node_share"), 1)
    return Cluster(**keys | shares | changes)


def stack(**changes):
    return load_software("ideal").model_copy(update=changes)


class Layer(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.dense = nn.Dense(width, width, has_bias=False)

    def construct(self, x):
        return self.dense(x)


class Loss(nn.Cell):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def construct(self, x):
        return ops.ReduceSum()(self.body(x))


def planned(layers, width, rows, software=None, hardware=None, **parallel):
    """SGD on a chain of square products."""
    net = Loss(nn.SequentialCell([Layer(width) for _ in range(layers)]))
    step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.1))
    return ms.plan(
        step,
        Spec((rows, width), np.dtype("float32")),
        devices=parallel.get("dp", 1) * parallel.get("pp", 1),
        parallel=parallel,
        cluster=hardware or cluster(),
        software=software or stack(),
    )._planned
