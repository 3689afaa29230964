"""`mint.nn.functional`."""

from typing import Any

from shardsim import ops
from shardsim.common.tensor import Tensor
from shardsim.dtypes import int64
from shardsim.ops import (
    adaptive_avg_pool2d,
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    dropout,
    elu,
    embedding,
    gelu,
    hardsigmoid,
    hardswish,
    l1_loss,
    layer_norm,
    logsigmoid,
    max_pool2d,
    mse_loss,
    nll_loss,
    pad,
    prelu,
    relu,
    relu6,
    sigmoid,
    silu,
    tanh,
)  # fmt: skip

__all__ = [
    "adaptive_avg_pool2d", "avg_pool2d", "binary_cross_entropy", "binary_cross_entropy_with_logits",
    "conv2d", "cross_entropy", "dropout", "elu", "embedding", "gelu", "hardsigmoid", "hardswish",
    "l1_loss", "layer_norm", "leaky_relu", "linear", "log_softmax", "logsigmoid", "max_pool2d",
    "mse_loss", "nll_loss", "one_hot", "pad", "prelu", "relu", "relu6", "sigmoid", "silu",
    "softmax", "tanh",
]  # fmt: skip

linear = ops.dense


def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return ops.leaky_relu(input, negative_slope)


def softmax(input: Tensor, dim: int = -1, dtype: Any = None) -> Tensor:
    return ops.softmax(input, dim, dtype=dtype)


def log_softmax(input: Tensor, dim: int = -1, *, dtype: Any = None) -> Tensor:
    return ops.log_softmax(input if dtype is None else input.astype(dtype), dim)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    depth = int(tensor.amax()) + 1 if num_classes == -1 else num_classes
    return ops.one_hot(tensor, depth, Tensor(1, int64), Tensor(0, int64))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    return ops.conv2d(input, weight, bias, stride, *padded(padding), dilation, groups)


def avg_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *,
    count_include_pad: bool = True,
) -> Tensor:
    stride = kernel_size if stride is None else stride
    return ops.avg_pool2d(input, kernel_size, stride, padding, count_include_pad=count_include_pad)


def padded(padding: Any) -> tuple[str, Any]:
    """PyTorch's one argument as MindSpore's two."""
    return (padding, 0) if isinstance(padding, str) else ("pad", padding)
