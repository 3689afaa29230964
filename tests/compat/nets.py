import numpy as np

from shardsim import Parameter, Tensor, context, nn, ops

SEMI, AUTO = "semi_auto_parallel", "auto_parallel"


def on(devices, mode=SEMI, **more):
    context.set_auto_parallel_context(device_num=devices, parallel_mode=mode, **more)


def normal(*shape, seed=0):
    return Tensor(np.random.default_rng([seed, *shape]).normal(size=shape).astype("f"))


def zeros(*shape, dtype="f"):
    return Tensor(np.zeros(shape, dtype))


class Calling(nn.Cell):
    """Any function as a training cell that MindSpore 1.3 would plan."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.set_auto_parallel().set_train()

    def construct(self, *inputs):
        return self.function(*inputs)


class Product(nn.Cell):
    def __init__(self, strategy=None, shape=(32, 64), transpose_b=False):
        super().__init__()
        self.w = Parameter(normal(*shape) / 8, "w")
        self.matmul, self.relu = ops.MatMul(transpose_b=transpose_b).shard(strategy), ops.ReLU()
        self.set_auto_parallel()

    def construct(self, x):
        return self.relu(self.matmul(x, self.w))


def strategies(plan):
    return {op["name"]: op["strategy"] for op in plan.to_dict()["ops"]}


def collectives(plan):
    return [
        (c["kind"], c["op"], c["phase"], c["group_size"]) for c in plan.to_dict()["collectives"]
    ]
