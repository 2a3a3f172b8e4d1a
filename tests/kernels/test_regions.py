"""Region pruning skips only tiles whose kernel values are negligible."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from margrave.kernels.expansion.evaluator import KernelExpansion
from margrave.kernels.formula import NEGLIGIBLE_KERNEL_VALUE, Kernel
from margrave.kernels.gram.matrix import GramMatrix
from margrave.kernels.hybrid_rows import convert_rows
from margrave.kernels.tiles.regions import assign_regions, merge_masks
from margrave.kernels.tiles.tasks import TILE_ROWS
from margrave.smo.diagnostics import Method
from numpy_reference import compute_kernel_matrix
from smo.test_solver_optimality import FORMULATIONS, check_kkt_gap

KERNELS = [Kernel("rbf", 6.0), Kernel("laplacian", 9.0)]


def make_clustered_rows(row_count, seed=0):
    """Return rows with coordinates and one-hot categories, and targets. Most pairs of rows are far apart."""
    rng = np.random.default_rng(seed)
    coordinates, categories = rng.random((row_count, 2)) * [6, 0.4], rng.zipf(1.3, row_count) % 14
    return np.column_stack([coordinates, 2 * np.eye(14)[categories]]), np.sin(
        5 * coordinates[:, 0]
    ) + rng.normal(0, 0.2, row_count)


@pytest.mark.parametrize("kernel", KERNELS)
def test_skipped_kernel_values_are_negligible(kernel):
    rows, _ = make_clustered_rows(4100)
    regions = GramMatrix.from_matrix(kernel, rows, np.zeros(16), np.ones(16), 1).regions
    skipped_mask = regions.neighbor_masks[:600, None] & regions.region_masks == 0
    assert skipped_mask.mean() > 0.6
    assert (
        compute_kernel_matrix(kernel, rows[:600], rows)[skipped_mask].max() <= 1.01 * NEGLIGIBLE_KERNEL_VALUE
    )


def test_wide_kernel_has_no_regions():
    assert (
        GramMatrix.from_matrix(
            Kernel("rbf", 0.1), make_clustered_rows(4100)[0], np.zeros(16), np.ones(16), 1
        ).regions
        is None
    )


@pytest.mark.parametrize("kernel", KERNELS)
def test_estimates_are_within_error_bounds(kernel):
    (centers, weights), rows = make_clustered_rows(4100), make_clustered_rows(900, seed=1)[0] + 0.01
    rows[0] = 50
    expansion = KernelExpansion(kernel, centers, csr_array(weights[None]), np.zeros(16), np.ones(16))
    values, error_bounds = expansion.make_region_evaluator().estimate(rows)
    assert (np.abs(values - weights @ compute_kernel_matrix(kernel, centers, rows)) <= error_bounds).all()
    assert np.median(error_bounds) < 0.01 * np.median(np.abs(values))
    # A row that is far from every region skips every tile, whereas an evaluated kernel value is never zero.
    far_rows = rows + 50
    assert not expansion.make_region_evaluator().estimate(far_rows)[0].any()
    assert expansion.float32_evaluator.estimate(far_rows)[0].all()


@pytest.mark.parametrize("kernel", KERNELS)
def test_most_tiles_of_new_rows_are_skipped(kernel):
    gram = GramMatrix.from_matrix(kernel, make_clustered_rows(4100)[0], np.zeros(16), np.ones(16), 1)
    rows = convert_rows(gram.tiling.layout, make_clustered_rows(900, seed=1)[0] + 0.01, np.float32)
    row_regions = assign_regions(gram.tiling, gram.regions.boxes, rows)
    strip_masks = merge_masks(row_regions.neighbor_masks[row_regions.region_masks.argsort()], 64)
    tile_masks = merge_masks(np.sort(gram.regions.region_masks), TILE_ROWS)
    assert np.mean(strip_masks[:, None] & tile_masks == 0) > 0.4


@pytest.mark.parametrize("formulation", FORMULATIONS)
def test_reported_kkt_gap_matches_reference(formulation):
    (task, parameters), (rows, values) = FORMULATIONS[formulation], make_clustered_rows(4100)
    targets = {"classify": (values > 0).astype(int), "regress": values, "novelty": None}[task]
    fit = check_kkt_gap(rows, targets, task, np.ones(len(rows)), parameters, gamma=6.0)
    assert Method.REGIONS in fit.diagnostics.methods
