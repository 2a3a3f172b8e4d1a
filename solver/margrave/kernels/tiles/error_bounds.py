"""Worst-case error bounds for kernel sums computed in low precision."""

import math
from typing import Any

import numpy as np

from margrave.arrays import Floats
from margrave.jit.compiler import jit, jit_inline
from margrave.jit.simd import maximum, minimum
from margrave.kernels.formula import EXPONENTIAL, SIGMOID, KernelFormula
from margrave.kernels.tiles.tasks import TILE_ROWS

_FLOAT32_ROUNDOFF = 2.0**-24
_SUM_ROUNDING_COUNT = TILE_ROWS / 2 + 10  # a tile's values are added in two accumulators
# For e <= 0.1, 2^e - 1 and its effect on the summed values are below this times e.
_EXP2_SLOPE_BOUND = 0.8


# Rows of `sensitivities`, which has one column per data row: its magnitude, the maximum number of roundings
# in a term of its inner products, and its int16 quantization error.
_MAGNITUDE, _ROUNDING_COUNT, _QUANTIZATION_ERROR = range(3)


def _compute_bound_factor(formula: KernelFormula, magnitudes: Any) -> Any:
    """Return r, where r(x) r(z) bounds a dot-product kernel and its sensitivity to relative error in x.z."""
    floor = 1.0 if formula.kind == SIGMOID else 0.0
    return (formula.gain * magnitudes + abs(formula.offset) + floor) ** (formula.degree / 2)


_compute_bound_factor_jit = jit_inline(_compute_bound_factor)


def compute_error_weights(formula: KernelFormula, magnitudes: Floats, weights: Floats) -> Floats:
    """Return each term's weight in the error bound, excluding a local kernel's own value."""
    return (
        np.abs(weights)
        if formula.kind == EXPONENTIAL
        else np.abs(weights) * _compute_bound_factor(formula, magnitudes)
    )


@jit_inline
def _bound_log2(value: float) -> float:
    """Return an upper bound on log2(value), from the float's bits: a piecewise linear log2."""
    return np.float64(value).view(np.int64) * 2.0**-52 - 1023 + 0.0861


@jit_inline
def _bound_local_error(
    formula: KernelFormula,
    sensitivities: Floats,
    row: int,
    max_magnitude: float,
    total_weight: float,
    weighted_sum: float,
) -> float:
    # By Jensen's inequality, this bounds the term-weighted mean distance (squared, for RBF) from `row` to the
    # summed rows, in exponent units. The factor 1.1 covers the error in `weighted_sum`.
    distance = 2 * _bound_log2(1.1 * total_weight / maximum(weighted_sum, 2.0**-40 * total_weight))
    row_magnitude = formula.gain * sensitivities[_MAGNITUDE, row]
    max_magnitude = formula.gain * max_magnitude
    rounding_count = sensitivities[_ROUNDING_COUNT, row]
    if formula.power == 1:
        exponent_error = (
            _FLOAT32_ROUNDOFF
            * (rounding_count + 6)
            * (row_magnitude + minimum(max_magnitude, row_magnitude + distance))
        )
    else:
        row_magnitude = math.sqrt(row_magnitude)
        other_magnitude = minimum(math.sqrt(max_magnitude), row_magnitude + math.sqrt(distance))
        # Roundings: the product, with its two rows and the gain; half of each norm, three times; the
        # exponent, twice.
        exponent_error = _FLOAT32_ROUNDOFF * (
            (rounding_count + 3) * row_magnitude * other_magnitude
            + 1.5 * (row_magnitude * row_magnitude + other_magnitude * other_magnitude)
            + distance
        )
        exponent_error += math.sqrt(formula.gain * distance) * sensitivities[_QUANTIZATION_ERROR, row]
    error = (
        _EXP2_SLOPE_BOUND * exponent_error + _FLOAT32_ROUNDOFF * _SUM_ROUNDING_COUNT
    ) * weighted_sum + 2.0**-39 * total_weight
    return error if (exponent_error < 0.1) & (error < np.inf) else np.inf


@jit_inline
def _bound_dot_product_error(
    formula: KernelFormula, sensitivities: Floats, row: int, total_weight: float
) -> float:
    bound_factor = _compute_bound_factor_jit(formula, sensitivities[_MAGNITUDE, row])
    relative_error = _FLOAT32_ROUNDOFF * (
        formula.degree * (sensitivities[_ROUNDING_COUNT, row] + 6) + _SUM_ROUNDING_COUNT
    )
    cannot_overflow = bound_factor < 1e12 and sensitivities[_MAGNITUDE, row] < 1e30
    return (relative_error * bound_factor + 1e-30) * total_weight + 1e-30 if cannot_overflow else np.inf


@jit
def bound_errors(
    formula: KernelFormula, sensitivities: Floats, max_magnitude: float, total_weight: float, errors: Floats
) -> None:
    """Write to `errors` the error bound of one kernel sum at each row of `sensitivities`.

    `max_magnitude` bounds the summed rows' magnitudes, and `total_weight` is the sum of their error weights.
    For a local kernel, `errors` must hold the kernel sum of those weights on entry, which tightens the bound.
    """
    if formula.kind == EXPONENTIAL:
        for row in range(len(errors)):
            errors[row] = _bound_local_error(
                formula, sensitivities, row, max_magnitude, total_weight + 1e-200, errors[row]
            )
    else:
        for row in range(len(errors)):
            errors[row] = _bound_dot_product_error(formula, sensitivities, row, total_weight)
