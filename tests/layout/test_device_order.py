"""Ranks hold the slices that MindSpore's rules give them."""

import pytest

from tests.layout.published import check


def case(op, attrs, shapes, strategy, matrix, maps, slices, replicas, group=None):
    """The last of `maps` and of `slices` is the output's."""
    expect = {
        "device_matrix": matrix,
        "input_tensor_maps": maps[:-1],
        "output_tensor_maps": maps[-1:],
        "input_slice_shapes": slices[:-1],
        "output_slice_shapes": slices[-1:],
        "input_replicas": replicas,
        "forward": group and {"collective": "AllReduce", "reduce": "sum", "group_of_rank0": group},
    }
    given = {"op": op, "attrs": attrs, "input_shapes": shapes, "strategy": strategy}
    return {**given, "device_num": 24, "expect": expect}


# fmt: off
CASES = [
    case("MatMul", {"transpose_b": True}, [[5, 6, 9], [8, 9]], [[1, 2, 3], [4, 3]],
         [1, 2, 3, 4], [[3, 2, 1], [0, 1], [3, 2, 0]], [[5, 3, 3], [2, 3], [5, 3, 2]], [4, 2],
         group=[0, 4, 8]),
    case("Add", {}, [[6, 1], [1, 8]], [[3, 1], [1, 4]],
         [3, 4, 2], [[2, -1], [-1, 1], [2, 1]], [[2, 1], [1, 2], [2, 2]], [8, 6]),
    case("ReduceSum", {"axis": 0}, [[6, 4]], [[3, 2]],
         [3, 2, 4], [[2, 1], [1]], [[2, 2], [2]], [4], group=[0, 8, 16]),
    case("Transpose", {"perm": [1, 0]}, [[6, 8]], [[6, 4]],
         [6, 4], [[1, 0], [0, 1]], [[1, 2], [2, 1]], [1]),
    case("OneHot", {"depth": 9}, [[8], [], []], [[4, 3], [], []],
         [2, 4, 3], [[1], [], [], [1, 0]], [[2], [], [], [2, 3]], [6, 24, 24]),
]
# fmt: on


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["op"])
def test_slices_and_groups(case):
    check(case)


def test_another_device_order_is_noticed():
    wrong = {**CASES[3]["expect"], "device_matrix": [4, 6], "input_tensor_maps": [[0, 1]]}
    with pytest.raises(AssertionError, match="rank 1"):
        check({**CASES[3], "expect": wrong})
