"""An initial solution for the linear kernel through the primal weight vector, in time linear in the rows."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Indices
from margrave.jit.compiler import jit
from margrave.kernels.gram.matrix import GramMatrix
from margrave.parallel.limits import ResourceLimits
from margrave.smo.diagnostics import Method
from margrave.smo.newton import minimize_dual
from margrave.smo.newton_systems import FeatureSystem
from margrave.smo.problem import DualProblem

_MAX_EPOCHS = 300


@jit
def _run_epoch(
    order: Indices,
    indptr: Indices,
    columns: Array,
    values: Floats,
    variable_data: Floats,
    groups: Array,
    beta: Floats,
    primal_weights: Floats,
    biases: Floats,
    constraint_errors: Floats,
    penalty: float,
    slack: float,
) -> tuple[int, float]:
    """Run one epoch of coordinate descent, with a penalty on the group totals' `constraint_errors`.

    Bounded variables that satisfy the KKT conditions by more than `slack` are removed from `order`.
    Return the number that remain, and the largest violation.
    """
    targets, lower, upper, norms = variable_data[0], variable_data[1], variable_data[2], variable_data[3]
    active_count, max_violation = 0, 0.0
    for position in range(len(order)):
        i = order[position]
        row, group = i % (len(indptr) - 1), groups[i]
        start, stop = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
        violation = targets[i] - biases[group] - penalty * constraint_errors[group]
        for entry in range(start, stop):
            violation -= values[entry] * primal_weights[columns[entry]]
        new_beta = min(max(beta[i] + violation / (norms[i] + penalty), lower[i]), upper[i])
        if new_beta != beta[i]:
            change, beta[i], max_violation = new_beta - beta[i], new_beta, max(max_violation, abs(violation))
            constraint_errors[group] += change
            for entry in range(start, stop):
                primal_weights[columns[entry]] += change * values[entry]
        elif abs(violation) > slack:
            continue
        order[active_count] = i
        active_count += 1
    return active_count, max_violation


def _run_coordinate_descent(
    features: csr_array,
    norms: Floats,
    problem: DualProblem,
    beta: Floats,
    tolerance: float,
    should_continue: Callable[[], bool],
) -> Floats:
    """Run dual coordinate descent (Hsieh et al., 2008), enforcing the totals by the method of multipliers."""
    beta, rng = beta.copy(), np.random.default_rng(0)
    primal_weights = problem.sum_by_row(beta) @ features
    biases, constraint_errors = np.zeros((2, len(problem.totals)))
    variable_data = np.stack(
        [problem.targets, problem.lower, problem.upper, problem.expand_to_variables(norms)]
    )
    csr_arrays = np.asarray(features.indptr, np.int64), features.indices.astype(np.uint32), features.data
    penalty, order, slack = 0.1 * float(norms.mean()) or 1.0, np.arange(len(beta)), np.inf
    for _ in range(_MAX_EPOCHS):
        is_full_epoch = len(order) == len(beta)
        rng.shuffle(order)
        active_count, slack = _run_epoch(
            order,
            *csr_arrays,
            variable_data,
            problem.groups,
            beta,
            primal_weights,
            biases,
            constraint_errors,
            penalty,
            slack,
        )
        biases += penalty * constraint_errors
        order = order[:active_count]
        if not should_continue() or (slack < tolerance / 4 and is_full_epoch):
            break
        if slack < tolerance / 4:
            order = np.arange(len(beta))
    return problem.make_feasible(beta)


def compute_primal_solution(
    gram: GramMatrix,
    problem: DualProblem,
    beta: Floats,
    method: Method,
    tolerance: float,
    limits: ResourceLimits,
) -> Floats:
    """Return `beta` improved by `method`: COORDINATE_DESCENT for sparse features, or PRIMAL_NEWTON.

    The kernel must be linear, and the bounds finite.
    """
    features = gram.features
    assert features is not None
    if not np.array_equal(problem.row_indices, np.arange(features.shape[0])):
        features = features[problem.row_indices]
    if method is Method.COORDINATE_DESCENT:
        return _run_coordinate_descent(
            features, gram.diagonal[problem.row_indices], problem, beta, tolerance, limits.should_continue
        )
    system = FeatureSystem(features, problem, gram)
    residuals = problem.targets - system.multiply(beta) if beta.any() else problem.targets
    return minimize_dual(system, problem, beta, residuals, tolerance / 2, limits)
