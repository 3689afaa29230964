import numpy as np
import pytest

import shardsim as ms

X = np.ones((4, 2), np.float32)


@pytest.mark.parametrize("devices", [0, -1, True, 2.0])
def test_devices_is_a_positive_integer(devices):
    with pytest.raises(ms.ShardsimError, match="devices must be"):
        ms.plan(ms.nn.ReLU(), X, devices=devices)


def test_devices_may_come_from_numpy():
    assert ms.plan(ms.nn.ReLU(), X, devices=np.int64(2)).to_dict()["devices"] == 2


def test_the_rank_whose_values_are_returned_exists(monkeypatch):
    monkeypatch.setattr(ms.context.parallel, "global_rank", 4)
    with pytest.raises(RuntimeError, match="the ranks are 0 to 3"):
        ms.plan(ms.nn.ReLU(), X, devices=4, mode="data_parallel")
