import os
import subprocess
import sys

import numpy as np

import shardsim as ms
from pytest_shardsim.cluster import lent
from tests.runtime.processes import actors_of


def test_loading_the_plugin_imports_nothing_heavy():
    check = "import sys, pytest_shardsim; sys.exit(bool({'shardsim', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_plans_run_on_actors_that_are_there_already(shardsim_cluster):
    warm = set(actors_of(os.getpid()))
    matmul = ms.ops.MatMul().shard(((2, 2), (2, 1)))
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    plan = shardsim_cluster.plan(matmul, x, x, devices=4)
    np.testing.assert_array_equal(plan.run(x, x).asnumpy(), x @ x)
    assert plan._backend == "ray"
    assert warm and set(actors_of(os.getpid())) == warm
    assert shardsim_cluster.verify(matmul, x, x, devices=4).ok


def test_the_context_is_restored():
    with lent():
        ms.context.set_auto_parallel_context(device_num=4, parallel_mode="auto_parallel")
        assert ms.context.get_context("backend") == "ray"
    assert ms.context.get_context("backend") == "local"
    assert ms.context.get_auto_parallel_context("device_num") == 1
