"""Folds of wide data use cached inner products, and must score the same as without the cache."""

import weakref

import numpy as np
import pytest
from scipy.sparse import csr_array

import margrave
from fit_helpers import make_noisy_problem
from margrave.kernels.gram.inner_products import InnerProducts
from margrave.model import Kernel
from numpy_reference import compute_kernel_matrix


def make_inner_products(kernel, rows, offset=0.0, scale=1.0):
    ones = np.ones(rows.shape[1])
    return InnerProducts.from_matrix(kernel, rows, offset * ones, scale * ones, 2, lambda: None)


@pytest.mark.parametrize("kernel_name", ["rbf", "poly", "sigmoid"])
@pytest.mark.parametrize("container", [np.asarray, csr_array])
def test_kernel_matches_reference_on_scaled_rows(kernel_name, container):
    rows, kernel = make_noisy_problem(0, 300, 130)[0], Kernel(kernel_name, 0.004, 3, 0.5)
    gram, scaled = make_inner_products(kernel, container(rows), 0.25, 2.0).to_gram(kernel), (rows - 0.25) * 2
    expected = compute_kernel_matrix(kernel, scaled, scaled)
    assert gram.compute_submatrix(np.arange(300)) == pytest.approx(expected, rel=1e-11, abs=1e-13)
    assert gram.diagonal == pytest.approx(expected.diagonal())


@pytest.mark.parametrize(("factor", "gamma"), [(1, 1e6), (1e20, 1e-42), (1e-20, 1e38)])
def test_cache_is_skipped_without_sufficient_range_or_precision(factor, gamma):
    kernel = Kernel("rbf", gamma)
    assert make_inner_products(kernel, factor * make_noisy_problem(0, 20, 130)[0]).to_gram(kernel) is None


@pytest.fixture
def live_matrix_counts(monkeypatch):
    """For each inner-product matrix created, the number of earlier ones not yet garbage-collected."""
    live_counts, weak_references, original_factory = [], [], InnerProducts.from_matrix

    def spy(*arguments):
        live_counts.append(sum(weak_reference() is not None for weak_reference in weak_references))
        products = original_factory(*arguments)
        weak_references.append(weakref.ref(products.float64_values))
        return products

    monkeypatch.setattr(InnerProducts, "from_matrix", spy)
    return live_counts


@pytest.mark.parametrize("class_count", [0, 2, 4])
def test_scores_match_with_and_without_cache(live_matrix_counts, class_count):
    rows, targets = make_noisy_problem(1, 600, 130, "regress")
    targets = targets.argsort().argsort() * class_count // 600 if class_count else targets
    options = {"C": [1, 10], "gamma": [0.001, 0.004, 0.016, 1e6], "folds": 3, "tol": 1e-6, "threads": 3}
    options |= {"scale": "none", "metric": "average_precision" if class_count else "r2"}
    uncached = margrave.tune(rows + 1e6, targets, memory=InnerProducts.estimate_bytes(399), **options)
    assert live_matrix_counts == []
    cached = margrave.tune(rows + 1e6, targets, memory=InnerProducts.estimate_bytes(500), **options)
    assert live_matrix_counts == [0, 0, 0]
    for expected, actual in zip(uncached.cells, cached.cells, strict=True):
        assert expected["fold_scores"] == pytest.approx(actual["fold_scores"], abs=1e-5)
