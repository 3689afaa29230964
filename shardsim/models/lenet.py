"""LeNet-5 (LeCun, Bottou, Bengio and Haffner, 1998), with ReLU and max pooling."""

from typing import Any

from shardsim import nn
from shardsim.errors import ArgumentError

_INIT = "he_uniform"


class LeNet(nn.Cell):
    """`input_shape` is one image's channels, height and width."""

    def __init__(self, classes: int = 10, input_shape: tuple[int, ...] = (1, 28, 28)) -> None:
        super().__init__()
        if len(input_shape) != 3 or min(input_shape[1:]) < 12:
            raise ArgumentError(
                "LeNet takes images of [channels, height, width], at least 12 by 12, not "
                f"{list(input_shape)}."
            )
        channels, *sides = input_shape
        height, width = ((side // 2 - 4) // 2 for side in sides)
        self.conv1 = nn.Conv2d(channels, 6, 5, pad_mode="same", weight_init=_INIT)
        self.conv2 = nn.Conv2d(6, 16, 5, pad_mode="valid", weight_init=_INIT)
        self.fc1 = nn.Dense(16 * height * width, 120, _INIT, "zeros")
        self.fc2 = nn.Dense(120, 84, _INIT, "zeros")
        self.fc3 = nn.Dense(84, classes, _INIT, "zeros")
        # One of each per use, so that each can have a strategy of its own.
        self.relu1, self.relu2, self.relu3, self.relu4 = (nn.ReLU() for _ in range(4))
        self.pool1, self.pool2 = (nn.MaxPool2d(2, 2) for _ in range(2))
        self.flatten = nn.Flatten()

    def construct(self, x: Any) -> Any:
        x = self.pool1(self.relu1(self.conv1(x)))
        x = self.pool2(self.relu2(self.conv2(x)))
        x = self.relu3(self.fc1(self.flatten(x)))
        x = self.relu4(self.fc2(x))
        return self.fc3(x)
