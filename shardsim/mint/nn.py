"""`mint.nn`: the layers of `nn`, with PyTorch's signatures and defaults."""

from typing import Any

from shardsim import nn
from shardsim.common.functions.arguments import dtype_of, shape_of
from shardsim.common.initializer import Normal, initializer
from shardsim.common.parameter import Parameter
from shardsim.common.settings import one_of
from shardsim.common.tensor import Tensor
from shardsim.dtypes import float32
from shardsim.mint import functional
from shardsim.nn import (
    BCELoss,
    CrossEntropyLoss,
    Identity,
    L1Loss,
    MSELoss,
    NLLLoss,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Tanh,
)  # fmt: skip

__all__ = [
    "GELU", "BCELoss", "Conv2d", "CrossEntropyLoss", "Dropout", "Embedding", "Identity", "L1Loss",
    "LayerNorm", "Linear", "LogSoftmax", "MSELoss", "NLLLoss", "ReLU", "ReLU6", "SiLU", "Sigmoid",
    "Softmax", "Tanh", "functional",
]  # fmt: skip


class Linear(nn.Dense):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        weight_init: Any = None,
        bias_init: Any = None,
        dtype: Any = None,
    ) -> None:
        dtype = dtype_of(dtype, float32)
        super().__init__(in_features, out_features, weight_init, bias_init, bias, dtype=dtype)


class Conv2d(nn.Conv2d):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        mode, sides = functional.padded(padding)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, mode, sides, dilation, groups, bias
        )


class Embedding(nn.Cell):
    def __init__(self, num_embeddings: int, embedding_dim: int, *, dtype: Any = None) -> None:
        super().__init__()
        shape = num_embeddings, embedding_dim
        self.weight = Parameter(initializer(Normal(1.0), shape, dtype_of(dtype, float32)))

    def construct(self, input: Tensor) -> Tensor:
        return functional.embedding(input, self.weight)


class LayerNorm(nn.Cell):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = shape_of(normalized_shape), eps
        spec = self.normalized_shape, dtype_of(dtype, float32)
        self.weight = Parameter(initializer("ones", *spec)) if elementwise_affine else None
        self.bias = Parameter(initializer("zeros", *spec)) if elementwise_affine and bias else None

    def construct(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class Dropout(nn.Dropout):
    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p=p)


class GELU(nn.GELU):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__(one_of("approximate", approximate, ["none", "tanh"]) == "tanh")


class Softmax(nn.Softmax):
    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim)


class LogSoftmax(nn.LogSoftmax):
    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim)
