"""Special functions that NumPy lacks, on whole arrays."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from shardsim.dtypes import Array

_ERFC_END = 26.0  # erfc underflows soon after
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)
]


@cache
def _scaled_erfc(degree: int) -> Array:
    """erfc(x) exp(x²) / t as a polynomial in t - 1/2. In t = 2 / (2 + x) it is very smooth."""

    def exact(offsets: Array) -> Array:
        t = offsets + 0.5
        return np.array([math.erfc(x) * math.exp(x * x) for x in 2 / t - 2]) / t

    fit = Chebyshev.interpolate(exact, degree, domain=[2 / (2 + _ERFC_END) - 0.5, 0.5])
    return fit.convert(kind=Polynomial).coef


def _horner(x: Array, coefficients: Sequence[float] | Array) -> Array:
    """In place, which is several times faster than NumPy's `polyval`."""
    result = np.zeros_like(x)
    for coefficient in coefficients[::-1]:
        result *= x
        result += coefficient
    return result


def erfc(x: Array) -> Array:
    size = np.abs(x, dtype=np.float64)
    t = 2 / (2 + np.minimum(size, _ERFC_END))
    tail = _horner(t - 0.5, _scaled_erfc(24 if x.dtype == np.float64 else 11))
    tail *= t * np.exp(-size * size)
    return np.where(x < 0, 2 - tail, tail)


def erf(x: Array) -> Array:
    result = np.asarray(1 - erfc(x))
    small = np.abs(x) < 0.1  # where the difference would lose digits
    near = x[small].astype(np.float64)
    result[small] = near * _horner(near * near, _ERF_SERIES)
    return result


def sigmoid(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


def scaled_bessel(order: int, x: Array) -> Array:
    """exp(-|x|) I(x), of order 0 or 1: the power series near zero, the asymptotic one far away."""
    size = np.abs(x, dtype=np.float64)
    near, far = np.minimum(size, 20), np.maximum(size, 20)
    series = term = (near / 2) ** order
    for k in range(1, 40):
        term = term * near * near / (4 * k * (k + order))
        series = series + term
    asymptotic = term = 1 / np.sqrt(2 * np.pi * far)
    for k in range(1, 25):
        term = term * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k * far)
        asymptotic = asymptotic + term
    return np.where(size < 20, series * np.exp(-near), asymptotic) * np.sign(x) ** order
