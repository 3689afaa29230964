"""Cells that make a loss, or a training step, of a network."""

from collections.abc import Iterable, Sequence
from typing import Any

from shardsim import context, ops
from shardsim.common.parameter import Parameter
from shardsim.common.settings import count
from shardsim.common.tensor import Tensor
from shardsim.common.tree import leaves_of
from shardsim.dtypes import float32
from shardsim.errors import ArgumentTypeError
from shardsim.graph import trace
from shardsim.graph.source import user_line
from shardsim.nn.cell import Cell
from shardsim.ops.grad import differentiate

__all__ = ["DistributedGradReducer", "TrainOneStepCell", "WithEvalCell", "WithLossCell"]


class WithLossCell(Cell):
    """The last input is the label. The others go to the backbone."""

    def __init__(self, backbone: Cell, loss_fn: Any) -> None:
        super().__init__(auto_prefix=False)
        self._backbone, self._loss_fn = backbone, loss_fn

    @property
    def backbone_network(self) -> Cell:
        return self._backbone

    def construct(self, *inputs: Tensor) -> Any:
        return self._loss_fn(self._backbone(*inputs[:-1]), inputs[-1])


class WithEvalCell(Cell):
    """Gives the loss, the network's output and the label."""

    def __init__(self, network: Cell, loss_fn: Any, add_cast_fp32: bool = False) -> None:
        super().__init__(auto_prefix=False)
        self._network, self._loss_fn, self.add_cast_fp32 = network, loss_fn, add_cast_fp32

    def construct(self, *inputs: Tensor) -> tuple[Any, Any, Tensor]:
        outputs, label = self._network(*inputs[:-1]), inputs[-1]
        if self.add_cast_fp32:
            outputs = outputs.astype(float32)
        return self._loss_fn(outputs, label), outputs, label


class DistributedGradReducer(Cell):
    """Sums each gradient over the ranks, where each rank has a batch of its own.

    It leaves alone that of a `layerwise_parallel` parameter. A mean divides by `degree`. What is
    None comes from the parallel context. In the other modes the gradients are whole already.
    """

    def __init__(
        self, parameters: Iterable[Parameter], mean: bool | None = None, degree: int | None = None
    ) -> None:
        super().__init__(auto_prefix=False)
        self._is_shared = [not parameter.layerwise_parallel for parameter in parameters]
        self.mean, self.degree = mean, None if degree is None else count("degree", degree)

    def construct(self, grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
        settings = context.parallel
        is_per_rank = settings.parallel_mode in ("data_parallel", "hybrid_parallel")
        if not is_per_rank or settings.device_num == 1 or not trace.is_symbolic():
            return tuple(grads)
        is_mean = settings.gradients_mean if self.mean is None else self.mean

        def reduced(grad: Tensor) -> Tensor:
            total = ops.AllReduce()(grad)
            return total / (self.degree or settings.device_num) if is_mean else total

        pairs = zip(grads, self._is_shared, strict=True)
        return tuple(reduced(grad) if is_shared else grad for grad, is_shared in pairs)


class TrainOneStepCell(Cell):
    """Each call takes the gradient of `network`, times `sens`, and applies `optimizer`.

    It gives the loss from before that step, and with `return_grad` the gradients by name too.
    """

    def __init__(
        self, network: Cell, optimizer: Any, sens: float | None = None, return_grad: bool = False
    ) -> None:
        super().__init__(auto_prefix=False)
        if not hasattr(optimizer, "parameters"):
            raise ArgumentTypeError(f"{user_line()}: expected an optimizer, got {optimizer!r}.")
        self.network, self.optimizer, self.weights = network, optimizer, optimizer.parameters
        self.sens, self.return_grad = 1.0 if sens is None else sens, return_grad
        self.grad = ops.GradOperation(get_by_list=True, sens_param=True)  # for subclasses
        self.grad_reducer = DistributedGradReducer(self.weights)

    def construct(self, *inputs: Any) -> Any:
        loss, grads = self._loss_and_gradients(inputs, self.sens)
        self.optimizer(grads)
        if self.return_grad:
            return loss, {p.name: grad for p, grad in zip(self.weights, grads, strict=True)}
        return loss

    def _loss_and_gradients(self, inputs: Sequence[Any], sens: Any) -> tuple[Any, Any]:
        is_plain = not isinstance(sens, Tensor) and sens == 1
        seeds = None if is_plain else lambda loss: [sens] * len(leaves_of(loss))
        loss, _, grads = differentiate(self.network, inputs, (), self.weights, sens=seeds)
        return loss, self.grad_reducer(grads)
