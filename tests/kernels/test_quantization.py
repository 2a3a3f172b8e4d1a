"""Kernel-sum estimates from rows quantized to int16."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

from margrave.jit.int16 import HAS_INT16_MULTIPLY_ADD
from margrave.kernels.column_layout import prepare_rows
from margrave.kernels.expansion import low_precision
from margrave.kernels.formula import Kernel
from margrave.kernels.tiles.quantization import make_int16_tiling, quantize_int16
from numpy_reference import compute_kernel_matrix

pytestmark = pytest.mark.skipif(not HAS_INT16_MULTIPLY_ADD, reason="this CPU gains nothing from int16")


@settings(max_examples=20)
@given(
    st.sampled_from([100, 257, 640]), st.sampled_from([1e-9, 1.0, 1e9]), st.booleans(), st.integers(0, 999)
)
def test_error_bound_holds(column_count, scale, heavy_tails, seed):
    rng, kernel = np.random.default_rng(seed), Kernel("rbf", 0.5 / column_count / scale**2)
    matrix = rng.standard_t(4 if heavy_tails else 100, (230, column_count)) * scale
    # Constant rows maximize the integer dot products.
    matrix[:2], matrix[200:202] = scale, scale
    matrix[202], matrix[203], matrix[204, 0] = 0, 1e6 * scale, 1e3 * scale
    centers, rows, weights = matrix[:200], matrix[200:], rng.normal(size=(2, 200))
    tiling = make_int16_tiling(
        prepare_rows(kernel, centers, np.zeros(column_count), np.ones(column_count))[0]
    )
    values, error_bounds = low_precision.LowPrecisionEvaluator(
        quantize_int16(tiling, centers),
        low_precision.FunctionGroups.from_weights(csr_array(weights), np.ones(2)),
    ).estimate(rows)
    assert not (
        np.abs(values - 1 - weights @ compute_kernel_matrix(kernel, centers, rows)) > error_bounds
    ).any()
    assert np.median(error_bounds) < 0.1


def test_extra_query_columns_contribute_to_distance():
    rng, kernel = np.random.default_rng(0), Kernel("rbf", 0.004)
    centers = rng.normal(size=(200, 120))
    rows = rng.normal(size=(30, 150))
    weights = rng.normal(size=(1, 200))
    tiling = make_int16_tiling(prepare_rows(kernel, centers, np.zeros(120), np.ones(120))[0])
    values, error_bounds = low_precision.LowPrecisionEvaluator(
        quantize_int16(tiling, centers),
        low_precision.FunctionGroups.from_weights(csr_array(weights), np.zeros(1)),
    ).estimate(csr_array(rows))
    expected = weights @ compute_kernel_matrix(kernel, np.pad(centers, [(0, 0), (0, 30)]), rows)
    assert (np.abs(values - expected) <= error_bounds).all() and error_bounds.max() < 0.1 * np.abs(
        expected
    ).mean()
