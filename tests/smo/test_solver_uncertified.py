"""Uncertified fits, used in searches, rely on float32 only if a sampled check confirms its accuracy."""

import numpy as np
import pytest

from fit_helpers import make_noisy_problem
from margrave.kernels.formula import Kernel
from margrave.kernels.gram.matrix import GramMatrix
from margrave.parallel.limits import ResourceLimits
from margrave.smo.diagnostics import Diagnostics
from margrave.smo.dispatch import SolverThresholds, create_solver
from margrave.smo.formulations import formulate_c_svc
from numpy_reference import compute_kernel_matrix, compute_kkt_gap


@pytest.mark.parametrize(("C", "gamma", "offset"), [(1, 0.2, 0), (10, 5, 0), (300, 0.05, 0), (3, 1, 60)])
def test_uncertified_kkt_gap_is_within_twice_tolerance(C, gamma, offset):
    rows, labels = make_noisy_problem(0, 2500, 5)
    # Far from the median, float32 distances lose most of their significant digits.
    rows[::2, 0] += offset
    kernel = Kernel("rbf", gamma)
    problem = formulate_c_svc(np.arange(2500), labels == 1, np.ones(2500), C)
    gram = GramMatrix.from_matrix(kernel, rows, np.zeros(5), np.ones(5), 1)
    solver = create_solver(gram, problem, SolverThresholds(), ResourceLimits(), Diagnostics())
    beta = solver.solve(problem, 1e-3, certify=False).beta
    residuals = problem.targets - compute_kernel_matrix(kernel, rows, rows) @ beta
    assert compute_kkt_gap(beta, problem.lower, problem.upper, residuals) <= 2e-3
