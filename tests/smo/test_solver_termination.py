"""Fits that cannot converge stop after a bounded number of iterations and report the cause."""

import numpy as np
import pytest

from fit_helpers import fit_unscaled, make_column, make_noisy_problem
from margrave import InputError
from margrave.dataset.loading import load_dataset
from margrave.jit.compiler import read_clock
from margrave.kernels.gram.matrix import GramMatrix
from margrave.model import Kernel
from margrave.parallel.limits import DeadlineExceededError, FitCancelledError, ResourceLimits
from margrave.smo.diagnostics import Diagnostics
from margrave.smo.dispatch import SolverThresholds, create_solver
from margrave.smo.formulations import formulate_nu_svc
from margrave.smo.gradient import Gradient
from margrave.smo.solver import SolverStatus
from margrave.training.fit_options import FitOptions
from margrave.training.pipeline import solve_and_assemble
from margrave.training.preprocessing import prepare_training_data
from numpy_reference import compute_kernel_matrix


@pytest.mark.parametrize(
    ("rows", "degree", "gamma"),
    [(make_column(1, 2, 3, 4, 5), 7, 1000), (make_column(100, 200, 300, 400), 9, 1)],
)
def test_precision_loss_stalls_early(rows, degree, gamma):
    result = fit_unscaled(rows, [0, 1, 0, 1, 1][: len(rows)], kernel="poly", degree=degree, gamma=gamma)
    assert "stall" in result.failure_message
    assert result.iteration_counts[0] < 3e6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(20))
def test_indefinite_kernel_with_hard_margin_raises(seed):
    rows = np.random.default_rng(seed).normal(size=(40, 2))
    with pytest.raises(InputError, match="cannot be separated"):
        fit_unscaled(rows, np.arange(40) % 2, kernel="sigmoid", C=np.inf)


@pytest.mark.parametrize("gamma", [1.0, 1e7], ids=["float32", "float64"])
def test_expired_deadline_skips_kkt_gap_computation(gamma):
    dataset, settings = (
        load_dataset(make_noisy_problem(0, 2500, 3)[0], task="novelty"),
        FitOptions(gamma=gamma),
    )
    result, _ = solve_and_assemble(
        dataset,
        prepare_training_data(dataset, settings),
        settings,
        ResourceLimits(deadline=read_clock() - 10),
    )
    assert "time limit ended the fit before its KKT gap was known" in result.failure_message


def test_cancelled_gradient_update_preserves_previous_values():
    (rows, _), kernel, limits = make_noisy_problem(1, 600, 3), Kernel("rbf", 0.5), ResourceLimits()
    gram, all_mask = GramMatrix.from_matrix(kernel, rows, np.zeros(3), np.ones(3), 1), np.ones(600, bool)
    gradient = Gradient(gram, np.arange(600), 1, limits)
    gradient.compute_exact(rows[:, 0], all_mask)
    limits.cancel_event.set()
    with pytest.raises(FitCancelledError):
        gradient.compute_exact(rows[:, 1], all_mask)
    np.testing.assert_allclose(
        gradient.values, compute_kernel_matrix(kernel, rows, rows) @ rows[:, 0], atol=1e-9
    )
    with pytest.raises(DeadlineExceededError):
        Gradient(gram, np.arange(600), 1, ResourceLimits(deadline=read_clock() - 10)).compute_exact(
            rows[:, 0], all_mask
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_linear_novelty_converges_with_all_zero_rows(seed):
    rows, _ = make_noisy_problem(seed, 200, 150, density=0.02)
    result = fit_unscaled(rows, None, "novelty", kernel="linear", nu=0.01)
    assert result.failure_message is None
    assert (result.model.predict(rows) == -1).mean() <= 0.01


def test_random_labels_fail_early_with_no_margin():
    rng = np.random.default_rng(0)
    rows, labels = rng.normal(size=(2400, 2)), rng.integers(2, size=2400)
    gram = GramMatrix.from_matrix(Kernel("rbf", 0.5 / rows.var()), rows, np.zeros(2), np.ones(2), None)
    problem = formulate_nu_svc(np.arange(2400), labels == 1, np.ones(2400), 0.3)
    solution = create_solver(gram, problem, SolverThresholds(), ResourceLimits(), Diagnostics()).solve(
        problem, 1e-3
    )
    assert solution.status is SolverStatus.NO_MARGIN
    assert solution.step_count < 1e7
