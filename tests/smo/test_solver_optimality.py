"""The reported KKT gap matches an independent computation on every solver code path."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint, minimize
from scipy.sparse import csr_array

from fit_helpers import fit_unscaled, make_noisy_problem
from margrave.smo.diagnostics import Method
from numpy_reference import compute_fit_kkt_gap, compute_kernel_matrix

FORMULATIONS = {
    "C-SVC": ("classify", {"C": 3.0}),
    "nu-SVC": ("classify", {"nu": 0.6}),
    "epsilon-SVR": ("regress", {"C": 3.0}),
    "nu-SVR": ("regress", {"C": 3.0, "nu": 0.4}),
    "one-class": ("novelty", {"nu": 0.2}),
}
formulations = st.sampled_from(list(FORMULATIONS))
seeds = st.integers(0, 10**6)


def check_kkt_gap(rows, targets, task, weights, parameters, **options):
    fit = fit_unscaled(rows, targets, task, weights, **parameters, **options)
    kkt_gap = compute_fit_kkt_gap(fit, rows, targets, weights, **parameters)
    assert fit.model.summary.converged
    assert kkt_gap <= options.get("tol", 1e-3) * (1 + 1e-6)
    if "nu" not in parameters:
        assert fit.model.summary.kkt_gap == pytest.approx(kkt_gap, abs=1e-7)
    return fit


@settings(max_examples=120)
@given(
    formulations,
    st.sampled_from(["rbf", "laplacian", "linear", "poly", "sigmoid"]),
    st.booleans(),
    st.booleans(),
    seeds,
)
def test_kkt_gap_is_within_tolerance(formulation, kernel, weighted, sparse, seed):
    (task, parameters), rng = FORMULATIONS[formulation], np.random.default_rng(seed)
    row_count, column_count = rng.integers(30, 150), rng.choice([2, 7, 60])
    rows, targets = make_noisy_problem(
        seed, row_count, column_count, task, density=0.2 if column_count > 10 else 1.0
    )
    weights = rng.uniform(0.7, 1.4, row_count) if weighted else np.ones(row_count)
    if formulation == "nu-SVC":
        rows[:, 0] += targets  # Ensure a nonzero margin even for the linear kernel.
        parameters = {"nu": 0.8}
    options = {"kernel": kernel, "gamma": 0.3 / column_count, "coef0": 0.5}
    check_kkt_gap(csr_array(rows) if sparse else rows, targets, task, weights, parameters, **options)


@settings(max_examples=25)
@given(formulations, st.sampled_from(["rbf", "laplacian", "linear", "poly"]), seeds)
def test_objective_matches_slsqp(formulation, kernel, seed):
    (task, parameters), row_count = FORMULATIONS[formulation], 14
    rows, targets = make_noisy_problem(seed, row_count, 8, task)
    rows, weights = rows + 1, np.random.default_rng(seed).uniform(0.8, 1.2, row_count)
    model = fit_unscaled(
        rows, targets, task, weights, kernel=kernel, gamma=0.1, coef0=1, tol=1e-9, **parameters
    ).model
    gram, costs = compute_kernel_matrix(model.kernel, rows, rows), parameters.get("C", 1) * weights

    # The standard dual problems, with nonnegative alphas.
    signs, linear = np.ones(row_count), np.zeros(row_count)
    if task == "classify":
        signs, linear = 2.0 * targets - 1, np.full(row_count, -1.0 * ("nu" not in parameters))
    if task == "regress":
        signs, gram, costs = np.repeat([1.0, -1.0], row_count), np.tile(gram, (2, 2)), np.tile(costs, 2)
        linear = 0.1 * ("nu" not in parameters) - signs * np.tile(targets, 2)
    constraints = [] if task == "novelty" else [LinearConstraint(signs, 0, 0)]
    if "nu" in parameters:
        total = parameters["nu"] * costs[:row_count].sum()
        constraints.append(LinearConstraint(np.ones(len(signs)), total, total))
    quadratic = gram * np.outer(signs, signs)
    expected_objective = minimize(
        lambda alpha: (alpha @ quadratic @ alpha / 2 + linear @ alpha, quadratic @ alpha + linear),
        costs / 2,
        jac=True,
        method="SLSQP",
        bounds=[(0, cost) for cost in costs],
        constraints=constraints,
        options={"ftol": 1e-13, "maxiter": 2000},
    ).fun
    # As in LIBSVM, the objective is reported after rescaling to a unit margin.
    if formulation == "nu-SVC":
        expected_objective *= (np.abs(model.alphas.data).sum() / total) ** 2
    assert model.summary.objective == pytest.approx(expected_objective, rel=1e-5)


@pytest.mark.parametrize("formulation", FORMULATIONS)
@pytest.mark.parametrize(
    ("column_count", "density", "options"),
    [
        pytest.param(4, 1.0, {}, id="few columns"),
        pytest.param(6, 1.0, {"gamma": 8.0}, id="large gamma"),
        pytest.param(100, 1.0, {"kernel": "poly", "coef0": 1}, id="cached"),
        pytest.param(400, 3 / np.arange(3, 403), {}, id="sparse"),
        pytest.param(7, 1.0, {"kernel": "laplacian", "gamma": 0.1}, id="laplacian"),
        pytest.param(
            400, 3 / np.arange(3, 403), {"kernel": "laplacian", "gamma": 0.05}, id="sparse laplacian"
        ),
        pytest.param(6, 1.0, {"kernel": "linear"}, id="linear"),
    ],
)
def test_kkt_gap_of_large_problems(formulation, column_count, density, options):
    task, parameters = FORMULATIONS[formulation]
    rows, targets = make_noisy_problem(3, 2300, column_count, task, density)
    rows += task == "novelty" and options.get("kernel") == "linear"
    check_kkt_gap(rows, targets, task, np.ones(len(rows)), parameters, **options)


def test_low_dimensional_sparse_fit_with_large_c_has_bounded_iterations():
    rows, labels = make_noisy_problem(0, 3000, 30, density=0.1)
    fit = check_kkt_gap(30 * rows, labels, "classify", np.ones(3000), {"C": 100.0}, kernel="linear")
    assert fit.iteration_counts[0] < 2 * 10**6


def test_kkt_gap_with_many_columns_and_more_rows():
    rows, labels = make_noisy_problem(0, 2300, 1030)
    check_kkt_gap(rows, labels, "classify", np.ones(2300), {"C": 3.0})


def test_kkt_gap_of_wide_sparse_linear_problem():
    rows, targets = make_noisy_problem(4, 2000, 3000, density=0.01)
    check_kkt_gap(csr_array(rows), targets, "classify", np.ones(2000), {"C": 0.1}, kernel="linear")


@pytest.mark.parametrize("memory", ["0", "20MB"])
def test_kkt_gap_with_disabled_or_small_row_cache(memory):
    rows, targets = make_noisy_problem(5, 3000, 100)
    check_kkt_gap(rows, targets, "classify", np.ones(3000), {"C": 10.0}, memory=memory)


def test_tolerance_below_float32_precision():
    rows, targets = make_noisy_problem(6, 2500, 5)
    fit = fit_unscaled(rows, targets, C=10, tol=1e-10)
    assert compute_fit_kkt_gap(fit, rows, targets, np.ones(2500), C=10) < 1.1e-10


def test_model_is_independent_of_thread_count():
    rows, targets = make_noisy_problem(7, 6000, 5)
    models = [fit_unscaled(rows, targets, C=10, threads=threads).model for threads in (1, 2, 5)]
    assert len({model.version for model in models}) == 1


@pytest.mark.parametrize(
    ("row_count", "task", "options"),
    [
        (300, "classify", {"kernel": "linear", "C": 1e6}),
        (2500, "classify", {"C": 1e6, "gamma": 0.01}),
        (2500, "regress", {"kernel": "poly", "degree": 2, "gamma": 100, "coef0": 1, "C": 100}),
    ],
)
def test_ill_conditioned_problems_converge(row_count, task, options):
    rows, targets = make_noisy_problem(8, row_count, 2, task)
    rows[row_count // 2 :] = rows[: row_count // 2]  # Duplicate rows with conflicting targets.
    fit = fit_unscaled(rows, targets, task, **options)
    assert compute_fit_kkt_gap(fit, rows, targets, np.ones(row_count), C=options["C"]) < 1.05e-3


@pytest.mark.parametrize(
    "options", [{}, {"kernel": "poly", "coef0": 1}, {"kernel": "laplacian", "gamma": 0.002}]
)
def test_kkt_gap_with_more_columns_than_rows(options):
    rows, targets = make_noisy_problem(9, 400, 500)
    check_kkt_gap(rows + 3, targets, "classify", np.ones(400), {"C": 3.0}, **options)


def test_kkt_gap_with_float32_only_row_storage():
    rows, targets = make_noisy_problem(10, 2100, 480)
    check_kkt_gap(rows, targets, "classify", np.ones(2100), {"C": 3.0})


@pytest.mark.parametrize("formulation", ["epsilon-SVR", "nu-SVR"])
@pytest.mark.parametrize(
    ("row_count", "column_count", "density", "options"),
    [
        (1100, 3, 1.0, {}),
        (3300, 3, 1.0, {"kernel": "laplacian"}),  # warm start from a subsample
        (1100, 90, 1.0, {}),  # row cache
        (1100, 900, 0.01, {}),  # sparse columns
        (1100, 8, 1.0, {"gamma": 5.0}),  # narrow kernel
    ],
)
def test_svr_variable_pairs_share_kernel_rows(formulation, row_count, column_count, density, options):
    rows, targets = make_noisy_problem(0, row_count, column_count, "regress", density)
    rows[:, -1] += 1e-3 * np.arange(row_count) / row_count  # Prevent row deduplication.
    fit = check_kkt_gap(rows, targets, "regress", np.ones(row_count), FORMULATIONS[formulation][1], **options)
    assert Method.PAIRED_VARIABLES in fit.diagnostics.methods
