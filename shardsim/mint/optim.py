"""`mint.optim`: the optimizers of `nn`, with PyTorch's signatures."""

from collections.abc import Iterable
from typing import Any

from shardsim import nn

__all__ = ["SGD", "Adam", "AdamW"]


class SGD(nn.SGD):
    def __init__(
        self,
        params: Iterable[Any],
        lr: Any,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)


class AdamW(nn.AdamW):
    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, *betas, eps, weight_decay)


class Adam(AdamW):
    """It has no weight decay."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay=0.0)
