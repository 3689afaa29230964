import numpy as np
import pytest

import shardsim as ms
from shardsim.common import initializer as init
from shardsim.layout.layout import Region

SHAPE = (60, 20, 3, 3)  # a fan-in of 180 and a fan-out of 540


@pytest.mark.parametrize(
    ("kind", "sigma", "bound"),
    [
        ("normal", 0.01, np.inf),
        (init.Uniform(0.3), 0.3 / 3**0.5, 0.3),
        (init.TruncatedNormal(0.5), 0.5 * 0.8796, 1),
        ("xavier_uniform", (2 / 720) ** 0.5, (6 / 720) ** 0.5),
        (init.XavierNormal(2), 2 * (2 / 720) ** 0.5, np.inf),
        ("he_uniform", (2 / 180) ** 0.5, (6 / 180) ** 0.5),
        (init.HeNormal(mode="fan_out", nonlinearity="tanh"), 5 / 3 / 540**0.5, np.inf),
    ],
)
def test_the_spread_is_right_and_any_box_is_part_of_the_whole(kind, sigma, bound):
    ms.set_seed(0)
    tensor, box = init.initializer(kind, SHAPE), Region((7, 2, 0, 1), (9, 20, 2, 3), SHAPE)
    whole = tensor.asnumpy()
    assert whole.std() == pytest.approx(sigma, rel=0.03)
    assert abs(whole).max() <= bound
    np.testing.assert_array_equal(tensor._initial(box), whole[box.slices])


def test_a_constant_leaves_later_draws_as_they_were():
    ms.set_seed(1)
    first = init.initializer("normal", 4)
    ms.set_seed(1)
    assert init.initializer(0.25, [1]).asnumpy().tolist() == [0.25]
    np.testing.assert_array_equal(init.initializer("normal", 4).asnumpy(), first.asnumpy())


def test_identity():
    np.testing.assert_array_equal(init.initializer("identity", (2, 3)).asnumpy(), np.eye(2, 3))


def test_a_users_initializer_may_fill_the_whole_array():
    class Ramp(init.Initializer):
        def _initialize(self, array):
            array[:] = range(len(array))

    assert init.initializer(Ramp(), 3).asnumpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: init.initializer("fancy", 3), "name must be one of"),
        (lambda: init.initializer(None, 3), "expected an Initializer"),
        (lambda: init.initializer("he_normal", 3), "two dimensions or more"),
        (lambda: init.initializer(1, (2, -1)), "negative size"),
        (lambda: init.TruncatedNormal(a=8, b=9), "under 1%"),
    ],
)
def test_bad_input_is_refused(build, message):
    with pytest.raises(ms.ShardsimError, match=message):
        build()
