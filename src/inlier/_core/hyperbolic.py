"""Vectorized sinh and asinh. NumPy vectorizes them only with AVX-512, and is ten times slower without it."""

import math
from typing import Any

import numpy as np

from inlier._core.compiler import jit_cached, jit_inline
from inlier._core.simd import (
    WIDE_FLOAT64_LANES,
    broadcast_wide,
    fma,
    load_partial,
    load_scalar,
    minimum,
    select_less,
    split_exponent,
    sqrt,
    store_partial,
)
from inlier._utils.typing import FloatArray

# Taylor coefficients in x², highest degree first, of 2 atanh(x) / x for |x| < 0.172 and of sinh(x) / x for
# |x| < 0.9. Both are truncated below the float64 roundoff.
_ATANH_COEFFICIENTS = 2 / np.arange(19.0, 0, -2)
_SINH_COEFFICIENTS = np.array([1 / math.factorial(degree) for degree in range(17, 0, -2)])
MAX_SINH_ARGUMENT = 8.0  # about 2,000 standard deviations of a scaled column
_MAX_ASINH_ARGUMENT = 1e150  # its square is finite


@jit_inline
def _evaluate_odd_polynomial(coefficients: FloatArray, x: Any) -> Any:
    square = x * x
    result = broadcast_wide(coefficients, load_scalar(coefficients, 0))
    for index in range(1, len(coefficients)):
        result = fma(result, square, load_scalar(coefficients, index))
    return result * x


@jit_cached
def _apply_asinh(values: FloatArray, coefficients: FloatArray) -> None:
    for offset in range(0, len(values), WIDE_FLOAT64_LANES):
        x = load_partial(values, offset, len(values) - offset)
        magnitude = minimum(_MAX_ASINH_ARGUMENT, abs(x))
        square = magnitude * magnitude
        # asinh |x| = log(1 + t), and 1 + t is within a factor of sqrt(2) of `power` = 2 ** `exponent`.
        t = magnitude + square / (1 + sqrt(1 + square))
        power, exponent = split_exponent(fma(t, math.sqrt(2), math.sqrt(2)))
        remainder = _evaluate_odd_polynomial(coefficients, (t + (1 - power)) / (t + (1 + power)))
        result = fma(exponent, math.log(2), remainder)
        store_partial(values, offset, len(values) - offset, select_less(x, 0, 0 - result, result))


@jit_cached
def _apply_sinh(values: FloatArray, coefficients: FloatArray) -> None:
    for offset in range(0, len(values), WIDE_FLOAT64_LANES):
        x = load_partial(values, offset, len(values) - offset)
        magnitude = minimum(MAX_SINH_ARGUMENT, abs(x))
        result = _evaluate_odd_polynomial(coefficients, magnitude * (1 / 9))
        for _ in range(2):  # sinh 3x = 3 sinh x + 4 sinh³ x
            result = result * fma(4 * result, result, 3)
        store_partial(values, offset, len(values) - offset, select_less(x, 0, 0 - result, result))


def apply_asinh(values: FloatArray) -> None:
    """Replace the C-contiguous `values` with their asinh, after clipping them to ±1e150."""
    _apply_asinh(values.reshape(-1, copy=False), _ATANH_COEFFICIENTS)


def apply_sinh(values: FloatArray) -> None:
    """Replace the C-contiguous `values` with their sinh, after clipping them to ±`MAX_SINH_ARGUMENT`."""
    _apply_sinh(values.reshape(-1, copy=False), _SINH_COEFFICIENTS)
