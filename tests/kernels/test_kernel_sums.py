"""Compare kernel sums with NumPy for each column layout and CPU target."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from fit_helpers import fit_unscaled, make_noisy_problem
from margrave.arrays import slice_rows
from margrave.kernels.column_layout import prepare_rows
from margrave.kernels.expansion.evaluator import KernelExpansion
from margrave.kernels.formula import Kernel
from margrave.kernels.hybrid_rows import allocate_rows, fill_rows, flatten_matrix
from numpy_reference import compute_fit_kkt_gap, compute_kernel_matrix

KERNELS = ["rbf", "laplacian", "linear", "poly", "sigmoid"]


def check_kernel_sums(kernel_name, column_count, center_count, row_count, seed):
    rng = np.random.default_rng(seed)
    density = np.minimum(1, 4 / np.arange(1, column_count + 1))  # dense, then frequent, then rare columns
    default_values = rng.normal(size=column_count) * (rng.random(column_count) < 0.1)
    vectors, rows = (
        default_values + rng.normal(size=(size, column_count)) * (rng.random((size, column_count)) < density)
        for size in (center_count, row_count)
    )
    weights = rng.normal(size=(3, center_count)) * (rng.random((3, center_count)) < 0.7)
    offset = default_values * rng.integers(2)
    scale = rng.uniform(0.5, 2, column_count)
    kernel = Kernel(kernel_name, 0.07, 3, -0.4)
    expansion = KernelExpansion(kernel, vectors, csr_array(weights), offset, scale)

    kernel_values = compute_kernel_matrix(kernel, (vectors - offset) * scale, (rows - offset) * scale)
    values = expansion.evaluate(rows)
    np.testing.assert_allclose(
        values, weights @ kernel_values, rtol=0, atol=1e-13 * center_count * (1 + np.abs(kernel_values).max())
    )
    assert (expansion.evaluate(csr_array(rows)) == values).all()
    assert (expansion.evaluate(rows[-1:], is_small_batch=True) == values[:, -1:]).all()
    if expansion.supports_float32:
        estimates, error_bounds = expansion.float32_evaluator.estimate(rows)
        assert (np.abs(estimates - values) <= error_bounds).all()
        assert np.median(error_bounds) < 0.05 * np.abs(values).max()


@given(
    st.sampled_from(KERNELS),
    st.sampled_from([1, 5, 40, 700]),
    st.sampled_from([1, 7, 97, 600]),
    st.sampled_from([1, 13, 65, 530]),
    st.integers(0, 1000),
)
def test_kernel_sums_match_reference(kernel_name, column_count, center_count, row_count, seed):
    check_kernel_sums(kernel_name, column_count, center_count, row_count, seed)


@pytest.mark.parametrize("kernel_name", KERNELS)
@pytest.mark.parametrize("column_count", [3, 47, 48, 129, 1100])
def test_dense_kernel_sums_match_reference(kernel_name, column_count):
    rng = np.random.default_rng(column_count)
    vectors = rng.normal(size=(701, column_count))
    rows = rng.normal(size=(75, column_count))
    weights = rng.normal(size=(1, 701))
    kernel = Kernel(kernel_name, 1 / column_count, 2, 0.5)
    expansion = KernelExpansion(
        kernel, vectors, csr_array(weights), np.zeros(column_count), np.ones(column_count)
    )
    values = expansion.evaluate(rows)
    np.testing.assert_allclose(
        values, weights @ compute_kernel_matrix(kernel, vectors, rows), rtol=0, atol=1e-10
    )
    assert (expansion.evaluate(rows[-2:], is_small_batch=True) == values[:, -2:]).all()
    for row_count, is_small_batch in (2, True), (75, False):
        estimates, error_bounds = expansion.float32_evaluator.estimate(rows[:row_count], is_small_batch)
        assert (np.abs(estimates - values[:, :row_count]) <= error_bounds).all()


@pytest.mark.parametrize("column_count", [5, 31, 70])
def test_row_norm_is_independent_of_memory_alignment(column_count):
    matrix = np.random.default_rng(0).normal(size=(40, column_count))
    tiling, expected = prepare_rows(Kernel("rbf", 1.0), matrix, np.zeros(column_count), np.ones(column_count))
    buffer, rows = np.empty((2, column_count)), allocate_rows(tiling.layout, 1, 1, np.float64)
    for row, norm in zip(matrix, expected.norms, strict=True):
        buffer[0] = row
        fill_rows(
            tiling.layout,
            flatten_matrix(buffer[:1]),
            0,
            1,
            0,
            np.empty(column_count),
            rows._replace(dense=buffer[1:]),
        )
        assert rows.norms[0] == norm


def test_exponential_is_accurate_to_few_ulps():
    distances = np.arange(0, 24, 1 / 64)[:, None]
    unit_weight = csr_array(np.ones((1, 1)))
    values = KernelExpansion(
        Kernel("rbf", 1.0), np.zeros((1, 1)), unit_weight, np.zeros(1), np.ones(1)
    ).evaluate(distances)[0]
    exponents = distances[:, 0] ** 2
    assert values[0] == 1
    assert (np.abs(values / np.exp(-exponents) - 1) < 4e-16 * (2 + exponents)).all()


def check_current_cpu_target():
    for kernel_name in KERNELS:
        check_kernel_sums(kernel_name, 700, 150, 80, 0)
    for row_count in 100, 2500:
        rows, labels = make_noisy_problem(0, row_count, 5)
        assert (
            compute_fit_kkt_gap(fit_unscaled(rows, labels, C=5), rows, labels, np.ones(row_count), C=5)
            <= 1e-3
        )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 targets")
def test_kernel_sums_on_other_cpu_targets():
    script = (
        "from kernels.test_kernel_sums import check_current_cpu_target; check_current_cpu_target()\n"
        "from margrave.jit.simd import VECTOR_BYTES; print(VECTOR_BYTES)"
    )
    targets = {("haswell", "+avx,+avx2,+fma"): b"64\n", ("generic", ""): b"32\n"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=os.environ
            | {
                "NUMBA_CPU_NAME": cpu_name,
                "NUMBA_CPU_FEATURES": features,
                "PYTHONPATH": os.pathsep.join(sys.path),
            },
            stdout=subprocess.PIPE,
        )
        for cpu_name, features in targets
    ]
    assert [process.communicate(timeout=240)[0] for process in processes] == list(targets.values())


@pytest.mark.parametrize("column_count", [40, 3000])
@pytest.mark.parametrize("kernel_name", ["rbf", "laplacian", "poly", "linear"])
def test_few_dense_centers_use_sparse_row_path(kernel_name, column_count):
    rng, kernel = np.random.default_rng(0), Kernel(kernel_name, 0.5 / column_count, 2, 1.0)
    centers, weights = rng.normal(size=(50, column_count)), rng.normal(size=(3, 50))
    # Row density rises from 0 to 1, so later steps need much larger buffers than the first.
    rows = rng.normal(size=(130, column_count)) * (
        rng.random((130, column_count)) < np.linspace(0, 1, 130)[:, None] ** 4
    )
    expansion = KernelExpansion(
        kernel, csr_array(centers), csr_array(weights), np.zeros(column_count), np.ones(column_count)
    )
    assert expansion.packs_centers
    values = expansion.evaluate(csr_array(rows))
    assert np.allclose(values, weights @ compute_kernel_matrix(kernel, centers, rows), rtol=1e-10, atol=1e-10)
    assert (expansion.evaluate(rows) == values).all()
    assert (expansion.evaluate(slice_rows(csr_array(rows), slice(99, 100))) == values[:, 99:100]).all()
