"""Kinds of fault that other sharding systems have had, each with its right value."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shardsim as ms
from shardsim import nn, ops
from shardsim.layout.moves import total_size
from shardsim.program.ir import Compute


def run(net, *inputs, **keywords):
    """The net's results as arrays, and its plan, which must also pass `verify`."""
    assert ms.verify(net, *inputs, **keywords).ok
    plan = ms.plan(net, *inputs, **keywords)
    return arrays(plan.run(*inputs, backend="local")), plan


def arrays(tree):
    return [arrays(branch) for branch in tree] if isinstance(tree, tuple | list) else tree.asnumpy()


def traffic(plan, phase="forward"):
    entries = plan.to_dict()["collectives"]
    return [(entry["kind"], entry["bytes"]) for entry in entries if entry["phase"] == phase]


def computed(plan, name):
    """The layouts in which the ops of this name leave their first result."""
    steps = (one for _, _, one in plan._planned.program.walk() if isinstance(one, Compute))
    return [one.outputs[0].layout for one in steps if one.op.name == name]


def test_a_mean_weighs_uneven_shards():
    x = np.arange(10.0).reshape(5, 2) ** 2
    (y, dx), _ = run(ms.value_and_grad(ops.ReduceMean().shard(((2, 1),))), x, devices=2)
    assert_allclose(y, 28.5)
    assert_allclose(dx, np.full((5, 2), 0.1))


def test_fewer_rows_than_cuts():
    x, rows = -np.array([[3.0, 1], [2, 5]]), ((4, 1),)

    def net(x):
        peak, slope = ms.value_and_grad(lambda x: ops.ReduceMax().shard(rows)(x, 0))(x)
        total, mean = ops.ReduceSum().shard(rows)(x, 0), ops.ReduceMean().shard(rows)(x, 0)
        return peak, total, mean, slope, ops.Identity().shard(((1, 1),))(x)

    results, _ = run(net, x, devices=4)
    expected = [-2, -1], [-5, -6], [-2.5, -3], [[0, 1], [1, 0]], x
    for result, right in zip(results, expected, strict=True):
        assert_array_equal(result, right)


@pytest.mark.parametrize("has_bias", [True, False])
def test_adding_to_a_partial_sum(has_bias):
    x, w, b = np.array([[1.0, -2, 3, -4], [4, -1, 2, -3]]), np.ones((4, 1)), np.array([1.0])

    def net(x, w, b):
        h = ops.MatMul().shard(((1, 4), (4, 1)))(x, w)
        return ops.ReLU()(ops.BiasAdd().shard(((1, 1), (1,)))(h, b) if has_bias else h + 1.0)

    (y, (dw, db)), plan = run(ms.value_and_grad(net, (1, 2)), x, w, b, devices=4)
    assert_array_equal(y, [[0], [3]])
    assert_array_equal(dw, [[4], [-1], [2], [-3]])
    assert_array_equal(db, [1 if has_bias else 0])
    assert sum("Reduce" in kind for kind, _ in traffic(plan)) == 1


@pytest.mark.parametrize("is_sparse", [False, True])
def test_label_smoothing_with_a_cut_vocabulary(is_sparse):
    z, labels = np.array([[0.0, 1, 2, 3, 4], [2, 0, -1, 1, 0]]), np.array([4, 0])

    def net(z, target):
        if is_sparse:
            return ops.CrossEntropy(label_smoothing=0.1).shard(((1, 2), (1,)))(z, target)
        return ops.SoftmaxCrossEntropyWithLogits().shard(((1, 2), (1, 2)))(z, target)[0]

    target = labels if is_sparse else 0.9 * np.eye(5)[labels] + 0.1 / 5
    (loss, dz), plan = run(ms.value_and_grad(net), z, target, devices=2)
    assert_allclose(loss, [0.651914, 0.683744], atol=1e-6)
    assert_allclose(dz[0], [-0.008344, 0.011685, 0.066129, 0.214122, -0.283591], atol=1e-6)
    assert_allclose(dz[1], [-0.327701, 0.060159, 0.009489, 0.197895, 0.060159], atol=1e-6)
    assert {kind for kind, _ in traffic(plan)} == {"AllReduce"}


@pytest.mark.parametrize("zero_stage", [0, 1, 2, 3])
def test_a_tied_embedding(zero_stage):
    table = ms.Parameter(np.arange(8.0).reshape(4, 2), "table")

    def loss(ids):
        h = ops.Gather().shard(((1, 1), (4,)))(table, ids, 0)
        return ops.ReduceSum()(ops.MatMul(transpose_b=True).shard(((2, 1), (2, 1)))(h, table))

    trained = nn.TrainOneStepCell(loss, nn.SGD([table], 0.1), return_grad=True)

    def step(ids):
        value, gradients = trained(ids)
        return value, gradients["table"]

    ids, keys = np.array([0, 3, 3, 1]), {"zero_stage": zero_stage}
    (value, gradient), _ = run(step, ids, devices=4, parallel=keys)
    assert value == 456
    assert_array_equal(gradient, [[26, 34], [26, 34], [14, 18], [38, 50]])
    assert_allclose(table.asnumpy(), [[-2.6, -2.4], [-0.6, -0.4], [2.6, 3.2], [2.2, 2]], atol=1e-6)


@pytest.mark.parametrize("cuts", [(4, 1), (1, 4), (2, 2), (2, 1)])
def test_dropout_does_not_depend_on_the_layout(cuts):
    def dropped(devices):
        ms.set_seed(7)
        net = ms.value_and_grad(lambda x: ops.Dropout(keep_prob=0.5).shard((cuts,))(x)[0])
        return run(net, np.ones((4, 64)), devices=devices)[0]  # verify compares the replicas

    y, dx = dropped(4)
    assert_array_equal(y, dropped(1)[0])
    assert_array_equal(dx, y)
    assert_array_equal(np.unique(y), [0, 2])
    assert len(np.unique(y, axis=0)) == 4


def test_a_convolution_cut_along_the_width():
    x, w = np.arange(1.0, 9).reshape(1, 1, 1, 8), np.array([1.0, 2, 3]).reshape(1, 1, 1, 3)
    conv = ops.Conv2D(1, (1, 3), pad_mode="same").shard(((1, 1, 1, 2), (1, 1, 1, 1)))
    (y, (dx, dw)), plan = run(ms.value_and_grad(conv, (0, 1)), x, w, devices=2)
    assert_array_equal(y.ravel(), [8, 14, 20, 26, 32, 38, 44, 23])
    assert_array_equal(dw.ravel(), [28, 36, 35])
    assert_array_equal(dx, [[[[3, 6, 6, 6, 6, 6, 6, 5]]]])
    assert plan._planned.program.outputs[1].buffer.layout.tiles == (1, 1, 1, 2)
    assert traffic(plan) == [("HaloExchange", 2 * x.itemsize)]


@pytest.mark.parametrize("parallel", [{}, {"micro_batch": 1}])
@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [0, 2, 1, 3]])
def test_a_token_mean_with_unequal_counts(parallel, rows):
    x, w = np.arange(1.0, 13).reshape(4, 3), ms.Parameter(np.array([2.0]), "w")
    mask = (np.arange(3) < np.array([[3], [1], [2], [0]])) * 1.0
    total = ops.ReduceSum().shard(((2, 1),))

    def loss(x, mask):
        return total(ops.Mul().shard(((2, 1), (2, 1)))(x * w, mask)) / total(mask)

    net = ms.value_and_grad(loss, None, w)
    (value, dw), plan = run(net, x[rows], mask[rows], devices=2, parallel=parallel)
    assert plan._planned.program.micro_batches == (2 if parallel else 1)
    assert_allclose(value, 8.333333, atol=1e-6)
    assert_allclose(dw, [4.166667], atol=1e-6)


def test_no_full_replication_between_two_layouts():
    x = np.arange(64.0).reshape(4, 4, 4)

    def net(x):
        return ops.ReLU().shard(((1, 4, 1),))(ops.ReLU().shard(((2, 1, 2),))(x))

    y, plan = run(net, x, devices=4)
    assert_array_equal(y, x)
    assert traffic(plan) == [("AllToAll", 48 * x.itemsize)]
    last = computed(plan, "ReLU")[-1]
    assert [last.region(r)[:2] for r in range(4)] == [((0, r, 0), (4, r + 1, 4)) for r in range(4)]
    held = [y.layout for _, _, one in plan._planned.program.walk() for y in one.outputs]
    assert {(layout.shard_size, total_size(layout)) for layout in held} == {(16, 64)}
