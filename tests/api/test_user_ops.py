import numpy as np
import pytest

import shardsim as ms
from shardsim import ops
from tests.api.faulty import Cube, RowSum

X = np.random.default_rng(0).normal(size=(6, 5)).astype(np.float32)


def variant(base, **methods):
    return type(base.__name__, (base,), methods)()


def found(op, *inputs, devices=2):
    report = ms.verify(ops.Primitive(op), *(inputs or [X]), devices=devices)
    return [(finding.kind, finding.severity) for finding in report.findings]


def relu():
    def vjp(self, grad, out, x):
        return grad * (x > 0)

    return variant(Cube, kernel=lambda self, x: np.maximum(x, 0), vjp=vjp)


def root():
    def vjp(self, grad, out, x):
        return grad / (2 * out)

    return variant(Cube, kernel=lambda self, x: np.sqrt(x), vjp=vjp)


@pytest.mark.parametrize(
    ("op", "x"),
    [
        (Cube(), X),
        (Cube(), X.astype(np.float16)),
        (Cube(), X * 1e-9),
        (Cube(), np.zeros_like(X)),
        (RowSum(), X),
        (RowSum(), X + 1e6),
        (relu(), np.round(X)),
        (relu(), np.random.default_rng(0).normal(size=(400, 500))),
        (root(), X),
        (
            variant(Cube, kernel=lambda _, x: np.sin(x), vjp=lambda _, g, y, x: g * ops.cos(x)),
            X * 1e4,
        ),
        (root(), np.abs(np.round(X))),
        (variant(Cube, kernel=lambda self, x: x.astype(np.float32) ** 3), X),
        (variant(Cube, expand=lambda self, x: ops.mul(x, x) * x), X),
        (variant(RowSum, linear=lambda self, x: [[0]]), X),
    ],
)
def test_a_right_op_passes(op, x):
    assert found(op, x) == []


def test_a_kernel_that_sums_in_float32_is_no_alarm():
    op = variant(RowSum, kernel=lambda self, x: x.sum(1, dtype=np.float32))
    assert ms.verify(ops.Primitive(op).shard(((1, 3),)), X, devices=3).ok


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("x", [X, X * 1e-9, X.astype(np.float16), np.tile(X, (100, 100))])
@pytest.mark.parametrize("factor", [2, 1.01, 0, -1, np.nan])
def test_a_wrong_vjp_is_found(x, factor, devices):
    op = variant(Cube, vjp=lambda self, *values: Cube.vjp(self, *values) * factor)
    assert found(op, x, devices=devices) == [("vjp", "error")]


def test_a_vjp_that_misplaces_its_gradient_is_found_under_a_plain_sum():
    op = variant(Cube, vjp=lambda self, grad, *rest: Cube.vjp(self, ops.flip(grad, (0,)), *rest))
    assert not ms.verify(ms.grad(lambda x: ops.Primitive(op)(x).sum()), X, devices=2).ok


def test_a_wrong_vjp_is_found_for_an_operand_of_little_influence():
    def nudge(slope):
        return variant(
            Cube,
            infer=lambda self, x, w: x,
            factors=lambda self, x, w: ms.Rule("..., ... -> ..."),
            kernel=lambda self, x, w: x + 1e-9 * w,
            vjp=lambda self, grad, out, x, w: (grad, grad * slope),
        )

    assert found(nudge(1e-9), X, X) == []
    assert found(nudge(2e-9), X, X) == [("vjp", "error")]


def test_a_wrong_vjp_is_found_for_a_kernel_in_float32():
    def vjp(self, *values):
        return 1.2 * Cube.vjp(self, *values)

    op = variant(Cube, kernel=lambda self, x: x.astype(np.float32) ** 3, vjp=vjp)
    assert found(op) == [("vjp", "error")]


def test_a_vjp_of_the_wrong_shape_is_an_error():
    assert found(variant(Cube, vjp=lambda self, grad, *_: grad.sum((0,)))) == [("vjp", "error")]


def test_an_op_that_refuses_float64_is_told_what_it_misses():
    op = variant(Cube, kernel=lambda self, x: x.astype(np.float32, casting="no") ** 3)
    assert found(op) == [("no-float64", "warning")]


def test_a_missing_gradient_is_a_warning():
    assert found(variant(Cube, vjp=lambda *_: None)) == [("vjp", "warning")]


def test_a_wrong_claim_of_linearity_is_found():
    assert found(variant(Cube, linear=lambda self, x: [[0]])) == [("linear", "error")]


def test_a_wrong_expansion_is_found():
    assert found(variant(Cube, expand=lambda self, x: x * x)) == [("expand", "error")]


def test_a_rule_that_fails_only_in_shards_is_a_mismatch():
    op = variant(Cube, kernel=lambda self, x: (x**3).reshape(6, 5))
    (finding,) = ms.verify(ops.Primitive(op), X, devices=2).findings
    assert (finding.kind, finding.op) == ("mismatch", "cube") and "on rank 0" in finding.message


def rule(*arguments, **keywords):
    return {"factors": lambda self, x: ms.Rule(*arguments, **keywords)}


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"infer": lambda self, x: x.shape}, "infer must give Spec"),
        ({"infer": lambda self, x, y: x}, "number of operands"),
        ({"factors": lambda self, x: "i j -> i j"}, "must give a Rule"),
        (rule("i -> i"), "is given 1 dimension"),
        (rule("i j -> i j", whole="k"), "no factor 'k'"),
        (rule("i j -> i j", reduction="mean"), "reduction is one of"),
        ({"kernel": lambda self, x: None}, "gave 0 result"),
        ({"kernel": lambda self, x: x.T}, "kernel gave shape"),
        ({"kernel": lambda self, x: np.negative(x, out=x)}, "read-only"),
        ({"vjp": lambda self, grad, out, x: grad * np.cos(x)}, "not arrays"),
        ({"vjp": lambda self, grad, x: grad}, "first the gradient and the result"),
        ({"vjp": lambda self, grad, out, x: grad.sum((0,))}, "its vjp gives"),
        ({"__init__": lambda self: None}, "annotated fields"),
    ],
)
def test_the_usual_mistakes_are_explained(methods, words):
    with pytest.raises(ms.ShardsimError, match=words):
        ms.grad(ops.Primitive(variant(Cube, **methods)))(ms.Tensor(X))


def test_mistakes_in_making_an_op_are_explained():
    class Weighted(Cube):
        weights: tuple

    with pytest.raises(ms.ShardsimError, match="hashable"):
        ops.Primitive(Weighted([1, 2]))(X)
    with pytest.raises(ms.ShardsimError, match="instance of an Op"):
        ops.Primitive(Cube)
    with pytest.raises(ms.ShardsimError, match="must define infer and factors"):
        variant(ms.Op, kernel=Cube.kernel)
