"""A proximal Newton method, for problems on which SMO converges slowly: large C, large norms, low rank.

Minimize the objective plus |beta - anchor|^2 / (2 sigma), move the anchor there, increase sigma, and repeat.
For a trial point v and biases b, the minimizing beta is clip(anchor + sigma (targets - K v - b)). Each Newton
step on that condition solves one linear system over the unclipped variables, so the conditioning of K does
not slow it, and clipping gives exact zeros.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.linalg import LinAlgError

from margrave.arrays import Array, Floats, Indices, Matrix
from margrave.jit.compiler import jit, jit_internal
from margrave.jit.simd import maximum, minimum
from margrave.kernels.gram.matrix import GramMatrix
from margrave.parallel.blas import limit_blas_threads
from margrave.parallel.limits import ResourceLimits
from margrave.smo.diagnostics import Diagnostics, Method
from margrave.smo.low_rank import compute_low_rank_features
from margrave.smo.method import DescentStatus, SolverPlan
from margrave.smo.newton_systems import FeatureSystem, MatrixSystem
from margrave.smo.problem import DualProblem, KktState

_SIGMA_GROWTH = 6.0
_REFINEMENT_CONDITION_NUMBER, _MAX_CONDITION_NUMBER = 1e6, 1e15
_MAX_PROXIMAL_ITERATIONS, _MAX_NEWTON_STEPS, _MAX_FAILURES = 60, 50, 3
_MIN_SUBSET_SIZE, _MAX_SUBSET_SIZE = 1024, 4096
_EXPECTED_STEPS, _EXPECTED_FACTORIZATIONS = 25, 8
_FREE = 1


@jit_internal
def _compute_slope_term(
    step_length: float, workspace: Floats, lower: Floats, upper: Floats, sigma: float
) -> float:
    """Return the clipped variables' contribution to the merit function's slope at `step_length`."""
    unclipped_beta, descent_direction = workspace[0], workspace[1]
    total = 0.0
    for i in range(len(unclipped_beta)):
        clipped_beta = minimum(maximum(unclipped_beta[i], lower[i]), upper[i])
        stepped_beta = unclipped_beta[i] - step_length * sigma * descent_direction[i]
        total += (clipped_beta - minimum(maximum(stepped_beta, lower[i]), upper[i])) * descent_direction[i]
    return total


@jit
def _search_step_length(
    workspace: Floats, lower: Floats, upper: Floats, sigma: float, initial_slope: float, curvature: float
) -> float:
    """Approximate the root in (0, 1] of the merit function's increasing, piecewise linear slope."""
    low, low_slope, high, high_slope = 0.0, initial_slope, 1.0, np.inf
    step_length, slope_tolerance = 1.0, -0.05 * initial_slope
    for iteration in range(60 if initial_slope < 0 else 0):
        slope = (
            initial_slope
            + curvature * step_length
            + _compute_slope_term(step_length, workspace, lower, upper, sigma)
        )
        if abs(slope) <= slope_tolerance or (slope < 0 and step_length == 1.0):
            break
        if slope < 0:
            low, low_slope = step_length, slope
        else:
            high, high_slope = step_length, slope
        step_length = low + (high - low) * (
            0.5 if iteration % 2 else max(low_slope / (low_slope - high_slope), 0.01)
        )
    return step_length


@jit
def _apply_clipped_step(
    workspace: Floats, step_size: float, anchor: Floats, lower: Floats, upper: Floats, bound_states: Array
) -> int:
    """Move the unclipped beta by `step_size` and clip it. Return how many `bound_states` changed."""
    unclipped_beta, descent_direction, beta_changes = workspace[0], workspace[1], workspace[2]
    changed_count = 0
    for i in range(len(unclipped_beta)):
        unclipped_beta[i] -= step_size * descent_direction[i]
        beta_changes[i] = minimum(maximum(unclipped_beta[i], lower[i]), upper[i]) - anchor[i]
        bound_state = (unclipped_beta[i] > lower[i]) + (unclipped_beta[i] >= upper[i])
        changed_count += bound_state != bound_states[i]
        bound_states[i] = bound_state
    return changed_count


def _solve_proximal_point(
    system: MatrixSystem | FeatureSystem,
    problem: DualProblem,
    anchor: Floats,
    residuals: Floats,
    biases: Floats,
    sigma: float,
    limits: ResourceLimits,
) -> Floats | None:
    """Return the unclipped proximal point of `anchor`, or None if Newton's method fails. Updates `biases`."""
    lower, upper, groups = problem.lower, problem.upper, problem.groups
    group_indices = np.arange(len(biases))
    unclipped_beta, descent_direction, beta_changes = workspace = np.zeros((3, len(anchor)))
    unclipped_beta[:] = anchor + sigma * (residuals - problem.broadcast_groups(biases))
    trial, bound_states = np.zeros(system.size), np.zeros(len(anchor), np.int8)
    _apply_clipped_step(workspace, 0.0, anchor, lower, upper, bound_states)
    exact_step_count = 0
    for _ in range(_MAX_NEWTON_STEPS):
        free_indices = np.flatnonzero(bound_states == _FREE)
        # A full step that changes no bound state is exact; a second one is iterative refinement.
        if exact_step_count == 2 or (
            exact_step_count and sigma * system.diagonal[free_indices].sum() <= _REFINEMENT_CONDITION_NUMBER
        ):
            return unclipped_beta
        if not limits.should_continue():
            break
        group_indicators = np.equal.outer(group_indices, groups[free_indices]).astype(float)
        constraint_errors = problem.sum_by_group(beta_changes)
        # A group with no free variable shifts its bias far enough to free one.
        bias_damping = np.zeros(len(biases))
        for group in np.flatnonzero(~group_indicators.any(axis=1)):
            constraint_errors[group] *= abs(constraint_errors[group]) > 1e-13 * np.abs(beta_changes).sum()
            bias_damping[group] = (
                sigma * abs(constraint_errors[group]) / (np.ptp(unclipped_beta) or 1.0) or 1.0
            )
        try:
            step = system.compute_step(
                trial, beta_changes, free_indices, group_indicators, constraint_errors, bias_damping, sigma
            )
        except LinAlgError:  # the kernel is indefinite, or sigma too large for float64
            break
        np.add(step.outputs, problem.broadcast_groups(step.bias_step), out=descent_direction)
        step_length = _search_step_length(workspace, lower, upper, sigma, step.slope, step.curvature)
        trial += step_length * step.direction
        biases += step_length * step.bias_step
        changed_count = _apply_clipped_step(
            workspace, step_length * sigma, anchor, lower, upper, bound_states
        )
        exact_step_count = exact_step_count + 1 if step_length == 1.0 and not changed_count else 0
    return None


@limit_blas_threads()
def minimize_dual(
    system: MatrixSystem | FeatureSystem,
    problem: DualProblem,
    beta: Floats,
    residuals: Floats,
    target_gap: float,
    limits: ResourceLimits,
) -> Floats:
    """Return a feasible point no worse than `beta`, with a KKT gap within `target_gap` if rounding allows."""
    biases = problem.compute_kkt_state(beta, residuals).biases
    mean_diagonal = float(system.diagonal.mean()) or 1.0
    sigma = min(
        float((problem.upper - problem.lower).mean()) / float(np.ptp(residuals) or 1), 1e3 / mean_diagonal
    )
    failure_count, growth = 0, _SIGMA_GROWTH
    for _ in range(_MAX_PROXIMAL_ITERATIONS):
        new_biases = biases.copy()
        new_beta = _solve_proximal_point(system, problem, beta, residuals, new_biases, sigma, limits)
        if new_beta is not None:
            new_beta = problem.make_feasible(new_beta)
            new_residuals = residuals - system.multiply(new_beta - beta)
            objective_decrease = (new_beta - beta) @ (
                (residuals + new_residuals) / 2 - problem.broadcast_groups(new_biases)
            )
        if new_beta is None or not objective_decrease > 0:
            failure_count, sigma, growth = failure_count + 1, sigma / 3, growth**0.75
            if failure_count == _MAX_FAILURES:
                break
            continue
        beta, residuals, biases = new_beta, new_residuals, new_biases
        if problem.compute_kkt_state(beta, residuals).kkt_gap <= target_gap:
            break
        sigma = min(
            sigma * growth,
            _MAX_CONDITION_NUMBER / max(system.diagonal[problem.get_free_mask(beta)].sum(), mean_diagonal),
        )
    return beta


def estimate_seconds(free_count: int, features: Matrix | None = None) -> float:
    """Estimate the CPU time of a Newton descent with `free_count` free variables, or with `features`."""
    if features is not None:
        return 4 * estimate_seconds(features.shape[1]) + 100 * (
            3e-8 * features.shape[0] + 2e-9 * features.size
        )
    return _EXPECTED_STEPS * (2e-4 + free_count**2 * 3e-9) + _EXPECTED_FACTORIZATIONS * free_count**3 / 1.5e11


class NewtonSolver:
    """Optimizes every variable if the kernel has low rank; otherwise the free variables and top violators."""

    def __init__(
        self,
        gram: GramMatrix,
        problem: DualProblem,
        plan: SolverPlan,
        limits: ResourceLimits,
        diagnostics: Diagnostics,
    ) -> None:
        self._gram, self._row_indices, self._plan = gram, problem.row_indices, plan
        self._limits, self._diagnostics = limits, diagnostics

    @cached_property
    def features(self) -> Matrix | None:
        """Z with K = Z Z', or None if the kernel's rank is not low."""
        if not self._plan.should_try_low_rank:
            return None
        return compute_low_rank_features(self._gram, self._row_indices, self._limits)

    def _select_subset(
        self, problem: DualProblem, beta: Floats, residuals: Floats, kkt_state: KktState
    ) -> Indices:
        violations = problem.compute_violations(beta, residuals, kkt_state.biases)
        free_mask = violations == np.inf
        deviations = np.abs(residuals - problem.broadcast_groups(kkt_state.biases))
        violations[free_mask] = kkt_state.kkt_gap + deviations[free_mask]
        subset_size = min(_MAX_SUBSET_SIZE, int((self._limits.memory / 24) ** 0.5), 2 * int(free_mask.sum()))
        return np.sort(np.argsort(-violations)[: max(subset_size, _MIN_SUBSET_SIZE)])

    def descend(
        self, problem: DualProblem, beta: Floats, residuals: Floats, kkt_state: KktState, target_gap: float
    ) -> DescentStatus:
        """Update `beta` in place. The status is always TARGET_REACHED, so that SMO resumes if necessary."""
        if self.features is not None:
            self._diagnostics.methods.add(Method.LOW_RANK_NEWTON)
            feature_system = FeatureSystem(self.features, problem, self._gram)
            beta[:] = minimize_dual(feature_system, problem, beta, residuals, target_gap, self._limits)
            return DescentStatus.TARGET_REACHED
        self._diagnostics.methods.add(Method.SUBSET_NEWTON)
        subset = self._select_subset(problem, beta, residuals, kkt_state)
        subset_problem = problem.select_variables(subset)
        subset_problem = replace(subset_problem, totals=subset_problem.sum_by_group(beta[subset]))
        system = MatrixSystem(self._gram.compute_submatrix(subset_problem.row_indices))
        beta[subset] = minimize_dual(
            system, subset_problem, beta[subset], residuals[subset], target_gap, self._limits
        )
        if system.has_bordered_factor:
            self._diagnostics.methods.add(Method.BORDERED_CHOLESKY)
        return DescentStatus.TARGET_REACHED
