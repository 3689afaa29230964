"""The cells that a job puts around a net. Plans give their lines as the source of these ops."""

from typing import Any

from shardsim import nn, ops


def first_output(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) and result else result


class CrossEntropy(nn.Cell):
    """The mean over all positions, with the classes last."""

    def __init__(self) -> None:
        super().__init__(auto_prefix=False)
        self.cross_entropy = ops.CrossEntropy()

    def construct(self, logits: Any, labels: Any) -> Any:
        return self.cross_entropy(logits, labels).mean()


class WithLoss(nn.Cell):
    """The last input is the criterion's target. Without a criterion, the net gives the loss."""

    def __init__(self, net: nn.Cell, criterion: nn.Cell | None) -> None:
        super().__init__(auto_prefix=False)
        self.net, self.criterion = net, criterion

    def construct(self, *inputs: Any) -> Any:
        if self.criterion is None:
            loss = first_output(self.net(*inputs))
            return loss.mean() if loss.ndim else loss
        return self.criterion(first_output(self.net(*inputs[:-1])), inputs[-1])


class TrainStep(nn.Cell):
    """One optimizer step. It gives the loss, averaged over `replicas` that each have their own."""

    def __init__(self, net: nn.Cell, optimizer: Any, scales_loss: bool, replicas: int) -> None:
        super().__init__(auto_prefix=False)
        self.replicas = replicas
        self.step = nn.TrainOneStepCell(net, optimizer)
        if scales_loss:
            # A low start, so that a short run loses no steps to finding the scale.
            scale = nn.DynamicLossScaleUpdateCell(2**10, scale_factor=2, scale_window=200)
            self.step = nn.TrainOneStepWithLossScaleCell(net, optimizer, scale)

    def construct(self, *inputs: Any) -> Any:
        loss = first_output(self.step(*inputs))
        return ops.AllReduce()(loss) / self.replicas if self.replicas > 1 else loss
