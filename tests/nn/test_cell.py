import numpy as np
import pytest

import shardsim as ms
from shardsim import nn

X = np.arange(12, dtype=np.float32).reshape(4, 3) / 8


class Listed(nn.Cell):
    def __init__(self, container):
        super().__init__()
        self.scales = container(ms.Parameter(np.ones(3, np.float32)) for _ in range(2))

    def construct(self, x):
        return (x * self.scales[0] * self.scales[1]).sum()


@pytest.mark.parametrize("container", [list, tuple, ms.ParameterTuple])
def test_parameters_in_a_list_or_tuple_are_trained_under_names_of_their_own(container):
    net = nn.SequentialCell(Listed(container))
    assert [p.name for p in net.trainable_params()] == ["0.scales.0", "0.scales.1"]
    nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 1.0))(X)
    np.testing.assert_allclose(net[0].scales[1].asnumpy(), 1 - X.sum(0))


def test_a_number_assigned_to_a_parameter_becomes_its_value():
    optimizer = nn.SGD(nn.Dense(1, 1).trainable_params(), 1.0)
    optimizer.learning_rate = 0.5
    assert float(optimizer.get_lr()) == 0.5
