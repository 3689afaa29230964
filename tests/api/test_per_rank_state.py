import numpy as np
import pytest

import shardsim as ms
from shardsim import ops


@pytest.mark.parametrize("backend", ["local", "ray"])
def test_each_rank_keeps_its_own_state_from_one_plan_to_the_next(backend):
    total = ms.Parameter(np.zeros(1, np.float32))

    def add(x):
        ops.assign_add(total, x.sum(0))
        return ops.AllGather()(total)

    def run(*rows):
        x = np.array(rows, np.float32)[:, None]
        with ms.plan(add, x, devices=3, mode="data_parallel") as plan:
            return plan.run(x, backend=backend).tolist()

    assert run(1, 2, 3) == [1, 2, 3]
    assert total.tolist() == [1]
    assert run(10, 10, 20, 20, 30, 30) == [21, 42, 63]
    total.set_data(5)
    assert run(1, 2, 3) == [6, 7, 8]
