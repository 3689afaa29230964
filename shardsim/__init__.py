"""Plan, check and run sharded training without a cluster."""

from shardsim import context, nn, ops, primitives, train  # noqa: F401
from shardsim.api.plan import Plan, plan
from shardsim.api.verify import verify
from shardsim.common.parameter import Parameter, ParameterTuple
from shardsim.common.tensor import Tensor
from shardsim.dtypes import (
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from shardsim.errors import ShardsimError
from shardsim.graph.random import seed_all as set_seed
from shardsim.layout.grid import Grid as Layout
from shardsim.ops.grad import grad, value_and_grad
from shardsim.train import DynamicLossScaleManager, FixedLossScaleManager, Model, amp

__all__ = [
    "DynamicLossScaleManager",
    "FixedLossScaleManager",
    "Layout",
    "Model",
    "Parameter",
    "ParameterTuple",
    "Plan",
    "ShardsimError",
    "Tensor",
    "amp",
    "bfloat16",
    "bool_",
    "context",
    "float16",
    "float32",
    "float64",
    "grad",
    "int8",
    "int16",
    "int32",
    "int64",
    "nn",
    "ops",
    "plan",
    "set_seed",
    "train",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "value_and_grad",
    "verify",
]
