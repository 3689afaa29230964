import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import shardsim as ms
from shardsim import Parameter, Tensor

X = np.random.default_rng(0).normal(size=(3, 4, 5))
ROWS = np.array([[2, 0], [-1, 2]])
OPERATORS = "add sub mul truediv floordiv mod pow lt le gt ge eq ne"


def assert_equal(tensor, expected):
    assert tensor.shape == np.shape(expected)
    np.testing.assert_allclose(tensor.asnumpy(), expected, rtol=1e-12, atol=1e-12)


def test_constructor_forms():
    assert Tensor([1.5]).dtype == ms.float32
    assert Tensor(X).dtype == ms.float64
    assert Tensor(Tensor(X), ms.float16).dtype == ms.float16
    assert_equal(Tensor(shape=(2, 3), dtype=ms.int32, init="ones"), np.ones((2, 3)))


@pytest.mark.parametrize(
    "arguments",
    [{}, {"input_data": "text"}, {"shape": (2,)}, {"input_data": 1, "dtype": "text"}],
    ids=str,
)
def test_constructor_refuses(arguments):
    with pytest.raises(ms.ShardsimError):
        Tensor(**arguments)


def test_a_parameter_from_init_is_not_allocated():
    assert Parameter(Tensor(shape=(10**6, 10**6), init="normal")).size == 10**12


@pytest.mark.parametrize("name", OPERATORS.split())
def test_binary_operators(name):
    function, a, b = getattr(operator, name), abs(X), abs(X[0])
    assert_equal(function(Tensor(a), Tensor(b)), function(a, b))
    assert_equal(function(a, Tensor(b)), function(a, b))
    assert_equal(function(2, Tensor(b)), function(2, b))


@pytest.mark.parametrize("bits", [ROWS, ROWS > 0, ROWS.astype(np.uint32)])
def test_bitwise_operators(bits):
    x, y = Tensor(bits), Tensor(bits.T)
    result = (~x & y) ^ (x | y)
    assert result.dtype == bits.dtype
    assert_equal(result, (~bits & bits.T) ^ (bits | bits.T))


def test_numbers_do_not_widen_a_tensor():
    half = Tensor(X, ms.float16)
    results = half * 2.0, np.sqrt(2) * half, half + 1, ms.ops.Div()(half, np.sqrt(2))
    assert {result.dtype for result in results} == {ms.float16}


def test_tensors_hash_by_identity():
    x = Tensor(X)
    assert len({x, x, Tensor(X)}) == 2
    assert operator.eq(x, None) is False
    with pytest.raises(ValueError, match="not one number"):
        bool(x == x)


def test_in_place_operators_change_a_parameter_alone():
    x = before = Tensor([1.0])
    w = same = Parameter([1.0])
    x += 1
    w += 3
    w *= 3
    w -= 2
    w /= 5
    assert (before.item(), x.item(), same.item()) == (1, 2, 2)
    w[0] = 7
    assert same.item() == 7


def test_iteration_and_conversion():
    assert [row.tolist() for row in Tensor(ROWS)] == ROWS.tolist()
    assert (len(Tensor(X)), "abc"[Tensor(1)], f"{Tensor(0.25):.1e}") == (3, "b", "2.5e-01")


def check_subscript(key):
    assert_equal(Tensor(X)[key], X[key])
    x, expected = Tensor(X), X.copy()
    x[key] = expected[key] = np.arange(X[key].size).reshape(X[key].shape)
    assert_equal(x, expected)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(basic_indices(X.shape, allow_newaxis=True))
def test_basic_subscripts(key):
    check_subscript(key)


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([ROWS, [1, 0], -2, None, np.s_[::-2]]), max_size=3), st.integers(0, 5)
)
def test_subscripts_with_arrays(entries, place):
    check_subscript((*entries[:place], ..., *entries[place:]) if place < 4 else tuple(entries))


@pytest.mark.parametrize("key", [X > 0, X[..., 0] > 0, (..., X[0] > 0), (1, X[0, :, 0] > 0), []])
def test_masks(key):
    check_subscript(key)


def test_a_masked_assignment_has_a_gradient():
    def clipped(x):
        x[x < 0] = 0
        return x

    assert_equal(ms.grad(clipped)(Tensor(X)), X >= 0)


@pytest.mark.parametrize("key", [3, (0, 0, 0, 0), (..., ...), np.s_[::0], X[0] > 0, 0.5, [3], X])
def test_bad_subscripts(key):
    with pytest.raises(ms.ShardsimError, match=r"test_tensor\.py"):
        Tensor(X)[key]


@pytest.mark.parametrize(
    "method",
    [
        lambda x: x.sum(),
        lambda x: x.sum((0, -1), keepdims=True),
        lambda x: x.mean(axis=1),
        lambda x: x.prod(0),
        lambda x: x.max(1),
        lambda x: x.min(),
        lambda x: x.var(2, ddof=1),
        lambda x: x.std(),
        lambda x: x.argmax(),
        lambda x: x.argmin(keepdims=True),
        lambda x: x.argsort(1),
        lambda x: x.cumsum(),
        lambda x: x.cumprod(1),
        lambda x: (x > 0).any(0),
        lambda x: (x > 0).all(),
        lambda x: x.clip(-1, 0.5),
        lambda x: x.reshape(-1, 6),
        lambda x: x.reshape((5, 1, 12)).squeeze(),
        lambda x: x.flatten(),
        lambda x: x.transpose(1, 2, 0).T.mT.swapaxes(0, -1),
        lambda x: x.astype("int32"),
        lambda x: x[0, :, 0] @ x @ x[0, 0],
        lambda x: abs(-x),
    ],
)
def test_methods_follow_numpy(method):
    assert_equal(method(Tensor(X)), method(X))
