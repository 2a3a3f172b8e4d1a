"""Each problem runs the methods that its thresholds select, and every method meets the KKT tolerance."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from fit_helpers import make_noisy_problem
from margrave.smo.diagnostics import Method
from margrave.smo.dispatch import SolverThresholds
from smo.test_solver_optimality import FORMULATIONS, check_kkt_gap


def fit_and_get_methods(row_count=400, column_count=4, density=1.0, C=3.0, **options):
    rows, labels = make_noisy_problem(0, row_count, column_count, density=density)
    rows = rows if density == 1 else csr_array(rows)
    return check_kkt_gap(
        rows, labels, "classify", np.ones(row_count), {"C": C}, **options
    ).diagnostics.methods


@pytest.mark.parametrize(
    ("shape", "options", "expected_methods"),
    [
        ((2000, 4), {}, {Method.SMALL_SMO}),
        ((2001, 4), {}, {Method.BLOCK_SMO}),
        ((4500, 4), {}, {Method.BLOCK_SMO, Method.SHRINKING}),
        ((2100, 100), {}, {Method.BLOCK_SMO, Method.ROW_CACHE}),
        ((400, 500), {}, {Method.SMALL_SMO, Method.STORED_GRAM}),
        ((2100, 6), {"kernel": "linear"}, {Method.BLOCK_SMO, Method.PRIMAL_NEWTON}),
    ],
)
def test_default_thresholds_select_exactly_these_methods(shape, options, expected_methods):
    assert fit_and_get_methods(*shape, **options) == expected_methods


@pytest.mark.parametrize(
    ("shape", "options", "expected_methods"),
    [
        ((6100, 4), {}, {Method.SAMPLE_DESCENT}),
        ((2100, 900, 0.02), {"kernel": "linear"}, {Method.COORDINATE_DESCENT}),
        ((2100, 8), {"C": 1e4}, {Method.EARLY_CERTIFICATION}),
        ((2100, 2), {"C": 1e6}, {Method.LOW_RANK_NEWTON}),
        ((2100, 3), {"C": 1e6}, {Method.FLOAT64_BLOCKS}),
        ((400, 3), {"C": 1e6}, {Method.SUBSET_NEWTON}),
        ((1200, 6), {"C": 1e6}, {Method.BORDERED_CHOLESKY}),
    ],
)
def test_default_thresholds_reach_specialized_methods(shape, options, expected_methods):
    assert fit_and_get_methods(*shape, **options) >= expected_methods


@pytest.mark.parametrize(
    ("method", "overrides", "options"),
    [
        (Method.BLOCK_SMO, {"max_small_variables": 399}, {}),
        (Method.BLOCK_SMO, {"max_lazy_packed_bytes": 0}, {}),
        (Method.SAMPLE_DESCENT, {"max_small_variables": 0, "min_sampled_variables": 400}, {}),
        (Method.SHRINKING, {"max_small_variables": 0, "max_unshrunk_rows": 999}, {"row_count": 1000}),
        (Method.PRIMAL_NEWTON, {"min_primal_rows": 400}, {"kernel": "linear"}),
        (Method.COORDINATE_DESCENT, {"min_primal_rows": 400}, {"kernel": "linear", "density": 0.2}),
        (Method.LOW_RANK_NEWTON, {"min_low_rank_rows": 400}, {"kernel": "linear", "C": 1e6}),
    ],
)
def test_threshold_override_selects_method(method, overrides, options):
    assert method not in fit_and_get_methods(**options)
    assert method in fit_and_get_methods(thresholds=SolverThresholds(**overrides), **options)


@pytest.mark.parametrize("formulation", FORMULATIONS)
def test_small_and_block_solvers_reach_same_objective(formulation):
    task, parameters = FORMULATIONS[formulation]
    rows, targets = make_noisy_problem(1, 700, 4, task)
    block_thresholds = SolverThresholds(max_small_variables=0, min_sampled_variables=0, max_unshrunk_rows=0)
    small, block = (
        check_kkt_gap(rows, targets, task, np.ones(700), parameters, tol=1e-6, thresholds=thresholds)
        for thresholds in (SolverThresholds(), block_thresholds)
    )
    assert Method.SMALL_SMO in small.diagnostics.methods and Method.BLOCK_SMO in block.diagnostics.methods
    assert block.model.summary.objective == pytest.approx(small.model.summary.objective, rel=1e-4)
