"""Holds our layouts against a file of MindSpore's: `python -m tests.layout.published FILE.json`.

A case gives an op, its shapes and strategy, and what to expect: a device matrix, and per tensor the
axis, counted from the right, that cuts each dimension.
"""

import json
import sys
from math import prod
from pathlib import Path

import numpy as np

import shardsim as ms
from shardsim import ops
from shardsim.layout import axes as ax
from shardsim.program.ir import Compute, Transfer


def call_of(case):
    """The primitive with its strategy, and the constants that follow its tensors."""
    attributes = dict(case.get("attrs", {}))
    later = {"ReduceSum": "axis", "Transpose": "perm", "OneHot": "depth"}.get(case["op"])
    constants = [attributes.pop(later)] if later else []
    name = "BatchMatMul" if case["op"] == "MatMul" else case["op"]  # these have four dimensions
    primitive = getattr(ops, name)(**attributes).shard(tuple(map(tuple, case["strategy"])))
    return lambda first, *rest: primitive(first, *constants, *rest)


def check(case):
    expect, devices = case["expect"], case["device_num"]
    specs = [ms.Spec(tuple(shape), ms.float32) for shape in case["input_shapes"]]
    if case["op"] == "OneHot":
        specs[0] = specs[0]._replace(dtype=ms.int32)
    program = ms.plan(call_of(case), *specs, devices=devices)._planned.program
    steps = [step for _, _, step in program.walk()]
    (kernel,) = [step for step in steps if isinstance(step, Compute)]

    matrix = expect["device_matrix"]
    coordinates = np.unravel_index(np.arange(devices), matrix)
    for side, buffers in ("input", kernel.inputs), ("output", kernel.outputs):
        stated = zip(expect[f"{side}_tensor_maps"], expect[f"{side}_slice_shapes"], strict=True)
        for buffer, (axes, shape) in zip(buffers, stated, strict=True):
            for rank in range(devices):
                shards = [coordinates[-1 - axis][rank] if axis >= 0 else 0 for axis in axes]
                region = buffer.layout.region(rank)
                assert region.shape == tuple(shape), f"{side} slice of rank {rank}"
                assert list(region.start) == list(np.multiply(shards, shape)), (
                    f"{side}, rank {rank}"
                )
    replicas = [devices // prod(buffer.layout.tiles) for buffer in kernel.inputs]
    assert replicas == expect["input_replicas"], "replicas"

    moves = [step.move for step in steps if isinstance(step, Transfer) and not step.move.is_local]
    ours = [(move.kind, move.source.reduction, ax.group(move.group, 0)) for move in moves]
    theirs = [expect["forward"]] if expect["forward"] else []
    assert ours == [(x["collective"], x["reduce"], x["group_of_rank0"]) for x in theirs], ours


def main(path):
    cases = [x for x in json.loads(Path(path).read_text())["cases"] if x["expect"] != "rejected"]
    failed = 0
    for case in cases:
        try:
            check(case)
        except (AssertionError, ms.ShardsimError) as error:
            failed += 1
            print(f"{case['id']}: {error}")
    print(f"{len(cases) - failed} of {len(cases)} accepted cases agree.")
    return failed or not cases


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
