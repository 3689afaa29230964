"""Every op under every cut: its results and gradients equal those of one device."""

from itertools import combinations

import numpy as np
import pytest

import shardsim as ms
from shardsim import Tensor, nn, ops
from shardsim.dtypes import is_float
from shardsim.graph.factors import Dim
from shardsim.graph.ir import Spec
from shardsim.graph.op import signature
from shardsim.ops.grad import differentiate
from shardsim.program.traffic import collectives
from tests.primitives.cases import CASES
from tests.primitives.test_cases import assert_same, floats, listed, run


def by_factor(op):
    """The same op with one cut count per factor for a strategy, as some show in no input."""

    def strategy_dims(self, factors):
        return [tuple(Dim((factor,)) for factor in range(len(factors.sizes)))]

    return type(op.name, (type(op),), {"strategy_dims": strategy_dims})(**vars(op))


class Probe(nn.Cell):
    """The op's results, then its gradients under seeded cotangents."""

    def __init__(self, case):
        super().__init__()
        arrays, rng = case.arrays(), np.random.default_rng(1)
        self.primitive = ops.Primitive(by_factor(case.op))
        results = run(case.op, arrays)
        self.sens = [
            Tensor(rng.normal(size=y.shape), y.dtype) for y in results if is_float(y.dtype)
        ]
        self.positions = floats(arrays) if case.differentiable and self.sens else []

    def construct(self, *inputs):
        def forward(*inputs):
            results = listed(self.primitive(*inputs))
            return [results[i] for i in floats(results)], results

        if not self.positions:
            return forward(*inputs)[1]
        (_, results), grads, _ = differentiate(
            forward, inputs, self.positions, [], sens=self.sens, has_aux=True
        )
        return *results, *grads


def cuts_of(case):
    """Device counts and cuts: each factor alone, with and without replicas, then each pair."""
    specs = tuple(Spec(x.shape, x.dtype) for x in case.arrays())
    factors = range(len(signature(case.op, specs).factors.sizes))
    chosen = [(devices, {f: ways}) for f in factors for devices, ways in [(6, 3), (7, 7)]]
    chosen += [(6, {first: 2, second: 3}) for first, second in combinations(factors, 2)]
    chosen += [(3, {f: 2}) for f in factors[-1:]]  # one device idles
    return [(devices, tuple(cuts.get(f, 1) for f in factors)) for devices, cuts in chosen]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_cut_equals_one_device(case):
    net, arrays = Probe(case), case.arrays()
    expected = [y.asnumpy() for y in net(*map(Tensor, arrays))]
    for devices, cuts in cuts_of(case):
        net.primitive.shard((cuts,))
        try:
            plan = ms.plan(net, *arrays, devices=devices)
            assert_same([y.asnumpy() for y in plan.run(*arrays, backend="local")], expected, 1e-9)
            if not case.gathers:
                assert not gathered(plan)
        except Exception as error:
            error.add_note(f"{case.op} cut {cuts} on {devices} devices")
            raise


def gathered(plan):
    """The forward collectives that put a cut operand, other than indices, together again."""
    return [
        entry
        for entry in collectives(plan._planned.program)
        if entry.kind == "AllGather"
        and entry.phase == "forward"
        and entry.instruction.inputs[0].role == "input"
        and is_float(entry.instruction.inputs[0].dtype)
    ]
