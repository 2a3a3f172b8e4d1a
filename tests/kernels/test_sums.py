"""Fitting and scoring work with any implementation of the KernelSums protocol."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from margrave.kernels.expansion.evaluator import KernelExpansion
from margrave.kernels.formula import Kernel
from margrave.kernels.gram.matrix import GramMatrix
from margrave.kernels.tiles.kernel_sums import MIN_SYMMETRIC_ROWS
from numpy_reference import compute_kernel_matrix

KERNEL, OFFSET, SCALE = Kernel("rbf", 0.3), np.zeros(4), np.ones(4)


class NumpyKernelSums:
    """RBF sums over dense rows. It appends the name of each method that is called to `calls`."""

    def __init__(self, calls, tiling, centers, center_indices, weights):
        self.calls, self.gain, self.centers = calls, tiling.formula.gain, centers.dense[center_indices]
        self.weights = weights.to_dense(len(center_indices))

    def compute_sums(self, points):
        return self.weights @ np.exp2(-self.gain / 2 * cdist(self.centers, points, "sqeuclidean"))

    def evaluate(self, rows, row_indices):
        self.calls.append("evaluate")
        return self.compute_sums(rows.dense[row_indices])

    def evaluate_at_centers(self, max_threads, check_cancelled):
        self.calls.append("evaluate_at_centers")
        return self.compute_sums(self.centers)[0]


def test_gram_matrix_sums_agree_between_implementations():
    rng, calls = np.random.default_rng(0), []
    rows = rng.normal(size=(2 * MIN_SYMMETRIC_ROWS, 4))
    sources, targets = np.arange(0, len(rows), 2), np.arange(1, 100, 3)
    weights = rng.normal(size=len(sources)) * (rng.random(len(sources)) < 0.8)
    expected = weights @ compute_kernel_matrix(KERNEL, rows[sources], rows)
    tiled_gram = GramMatrix.from_matrix(KERNEL, rows, OFFSET, SCALE, 1)
    for gram in tiled_gram, replace(tiled_gram, make_sums=partial(NumpyKernelSums, calls)):
        assert gram.compute_sums(targets, sources, weights, 1) == pytest.approx(expected[targets], abs=1e-11)
        assert gram.compute_symmetric_sums(sources, weights, 1) == pytest.approx(expected[sources], abs=1e-11)
    assert calls == ["evaluate", "evaluate_at_centers"]


def test_expansion_uses_the_given_implementation():
    rng, calls = np.random.default_rng(1), []
    centers, rows = rng.normal(size=(2, 100, 4))
    weights = rng.normal(size=(3, 100)) * (rng.random((3, 100)) < 0.5)
    expansion = KernelExpansion(
        KERNEL, centers, csr_array(weights), OFFSET, SCALE, np.ones(3), partial(NumpyKernelSums, calls)
    )
    expected = 1 + weights @ compute_kernel_matrix(KERNEL, centers, rows)
    assert expansion.evaluate(rows) == pytest.approx(expected, abs=1e-11)
    assert calls == ["evaluate"]
