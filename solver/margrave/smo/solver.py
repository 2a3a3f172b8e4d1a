"""The outer loop: descend, check every row, and change method when convergence is slow."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from margrave.arrays import Floats
from margrave.kernels.gram.matrix import GramMatrix
from margrave.parallel.limits import DeadlineExceededError, ResourceLimits
from margrave.smo.block_solver import BlockSolver
from margrave.smo.convergence import (
    DESCENT_TARGET_FRACTION,
    StallCounter,
    compute_target_gap,
    finalize_solution,
)
from margrave.smo.diagnostics import Diagnostics, Method
from margrave.smo.linear import compute_primal_solution
from margrave.smo.method import DescentMethod, DescentStatus, SmoMethod, SolverPlan
from margrave.smo.newton import NewtonSolver
from margrave.smo.problem import DualProblem, KktState
from margrave.smo.small_solver import SmallSolver

_FLOAT64_EPSILON = 2.0**-52
_MIN_MARGIN_TO_NOISE = 1e4  # a margin must exceed the rounding error by this factor
_MAX_RESIDUAL_NOISE = 1e-2  # rounding error in a residual, as a fraction of the targets
_NEAR_ZERO_NORM_FRACTION = 0.1  # of the median row norm
_DEGENERATE_GAP_DIVISOR = 1e5
_NEWTON_TARGET_FRACTION = 0.5  # of the target KKT gap
# Consecutive checks without progress before switching to float64, and before reporting a stall.
_MAX_FLOAT32_STALLS, _MAX_FLOAT64_STALLS = 4, 8


class SolverStatus(Enum):
    """Why the solver stopped."""

    CONVERGED = "converged"
    TIME_LIMIT = "the time limit"
    ITERATION_LIMIT = "the iteration limit"
    STALLED = "a stall"
    UNBOUNDED = "unbounded"  # a hard margin on data that is not separable
    NO_MARGIN = "no margin"  # a nu formulation whose optimum is the zero function


@dataclass(frozen=True)
class Solution:
    status: SolverStatus
    beta: Floats
    residuals: Floats  # exact where beta is nonzero and where the KKT gap is determined
    kkt_state: KktState
    # For nu formulations, also after rescaling to a unit margin. inf if the deadline preceded every check.
    kkt_gap: float
    objective: float
    step_count: int


class _CheckResult(NamedTuple):
    """The result of checking the KKT conditions at every variable."""

    residuals: Floats
    kkt_state: KktState
    is_exact: bool
    limit_status: SolverStatus | None  # set if the time or iteration limit was reached


class Solver:
    """Solves problems with the rows and groups of `template_problem`, reusing kernel values between them."""

    def __init__(
        self,
        gram: GramMatrix,
        template_problem: DualProblem,
        plan: SolverPlan,
        limits: ResourceLimits,
        diagnostics: Diagnostics,
    ) -> None:
        self._gram, self._plan, self._limits, self._diagnostics = gram, plan, limits, diagnostics
        self._smo: SmoMethod = (
            SmallSolver(gram, template_problem, plan, limits)
            if plan.smo_method is Method.SMALL_SMO
            else BlockSolver(gram, template_problem, plan, limits, diagnostics)
        )
        self._newton = NewtonSolver(gram, template_problem, plan, limits, diagnostics)
        diagnostics.methods.add(plan.smo_method)

    def scale_warm_start(self, previous_solution: Solution, factor: float) -> Floats:
        """Return the previous beta times `factor`, and rescale the gradient to avoid recomputing it."""
        self._smo.rescale(factor)
        # Scale by slightly more, so that no bounded variable is rounded off its bound.
        return previous_solution.beta * factor * (1 + 2 * _FLOAT64_EPSILON)

    def solve(
        self, problem: DualProblem, tolerance: float, initial_beta: Floats | None = None, certify: bool = True
    ) -> Solution:
        """Solve `problem` until its KKT gap is at most `tolerance`, or another `SolverStatus` applies.

        Without `certify`, float32 residuals are accepted if a sample of them is accurate to half of
        `tolerance`.
        """
        smo, beta = self._smo, self._compute_initial_beta(problem, initial_beta, tolerance)
        smo.latest_gap, smo.step_count = math.inf, 0
        stalls, descent_status, margin = StallCounter(), DescentStatus.TARGET_REACHED, 1.0
        while True:
            is_slow = descent_status is DescentStatus.SLOW_CONVERGENCE
            is_at_precision_limit = descent_status is DescentStatus.PRECISION_LIMIT
            if is_at_precision_limit:
                self._diagnostics.methods.add(Method.EARLY_CERTIFICATION)
            force_exact = is_slow or is_at_precision_limit or (certify and stalls.stall_count > 0)
            try:
                residuals, kkt_state, is_exact, limit_status = self._check_optimality(
                    problem, beta, tolerance, certify, force_exact
                )
            except DeadlineExceededError:
                kkt_state, kkt_gap = problem.compute_kkt_state(beta, problem.targets), smo.latest_gap / margin
                return Solution(
                    SolverStatus.TIME_LIMIT, beta, problem.targets, kkt_state, kkt_gap, 0.0, smo.step_count
                )
            certify |= is_exact  # after one exact check, sampling no longer suffices
            margin = min(1.0, abs(problem.compute_margin(kkt_state.biases)) or 1.0)
            target_gap = compute_target_gap(problem, kkt_state, tolerance)
            objective = problem.compute_objective(beta, residuals)
            has_decreased = stalls.has_decreased(objective, smo.uses_float32)
            has_decreased = has_decreased and not self._is_noise_dominated(problem, beta, tolerance)
            stalls.record(kkt_state.kkt_gap, objective, has_decreased)

            status = (
                self._detect_degeneracy(problem, beta, residuals, kkt_state, tolerance) if is_exact else None
            )
            status = status or (SolverStatus.CONVERGED if kkt_state.kkt_gap <= target_gap else limit_status)
            status = status or (SolverStatus.STALLED if stalls.stall_count >= _MAX_FLOAT64_STALLS else None)
            if status:
                kkt_state = self._finalize_solution(problem, beta, residuals, kkt_state, tolerance)
                kkt_gap = kkt_state.kkt_gap / (1.0 if status is SolverStatus.NO_MARGIN else margin)
                return Solution(status, beta, residuals, kkt_state, kkt_gap, objective, smo.step_count)

            if smo.uses_float32 and (is_slow or stalls.stall_count >= _MAX_FLOAT32_STALLS):
                smo.use_float64()
                stalls = StallCounter()
            method: DescentMethod = self._newton if is_slow else smo
            target_gap *= _NEWTON_TARGET_FRACTION if is_slow else DESCENT_TARGET_FRACTION
            with self._diagnostics.time_phase("newton" if is_slow else "smo"):
                descent_status = method.descend(problem, beta, residuals, kkt_state, target_gap)
            if is_slow:
                smo.features = self._newton.features

    def _compute_initial_beta(
        self, problem: DualProblem, initial_beta: Floats | None, tolerance: float
    ) -> Floats:
        with self._diagnostics.time_phase("initial_solution"):
            beta, method = problem.make_feasible(initial_beta), self._plan.initial_method
            if method is None or not np.isfinite(problem.upper.max()) or not self._limits.should_continue():
                return beta
            self._diagnostics.methods.add(method)
            return compute_primal_solution(self._gram, problem, beta, method, tolerance, self._limits)

    def _check_optimality(
        self, problem: DualProblem, beta: Floats, tolerance: float, certify: bool, force_exact: bool
    ) -> _CheckResult:
        """Estimate every residual, and certify them if the fit may be about to stop or to change method."""
        smo = self._smo
        with self._diagnostics.time_phase("estimation"):
            residuals = smo.estimate_residuals(problem, beta)
            kkt_state = problem.compute_kkt_state(beta, residuals)
        limit_status, smo.latest_gap = self._get_limit_status(kkt_state.kkt_gap), kkt_state.kkt_gap
        if not smo.uses_float32:
            return _CheckResult(residuals, kkt_state, True, limit_status)
        target_gap = compute_target_gap(problem, kkt_state, tolerance)
        with self._diagnostics.time_phase("certification"):
            if certify:
                needs_exact = kkt_state.kkt_gap <= 10 * target_gap or limit_status is not None
            else:
                needs_exact = kkt_state.kkt_gap <= target_gap and not smo.is_sample_accurate(target_gap / 2)
            if not (needs_exact or force_exact):
                return _CheckResult(residuals, kkt_state, False, limit_status)
            residuals = smo.certify_residuals(problem, beta, residuals)
            return _CheckResult(residuals, problem.compute_kkt_state(beta, residuals), True, limit_status)

    def _finalize_solution(
        self, problem: DualProblem, beta: Floats, residuals: Floats, kkt_state: KktState, tolerance: float
    ) -> KktState:
        group_stats = np.array([kkt_state.max_up, kkt_state.min_low, kkt_state.biases])
        constraints, kernel_bound = (problem.lower, problem.upper, problem.groups), self._gram.kernel_bound
        kkt_gap = finalize_solution(
            beta, *constraints, residuals, group_stats, kkt_state.kkt_gap, kernel_bound, tolerance
        )
        return KktState(kkt_gap, group_stats[0], group_stats[1], group_stats[2])

    def _get_limit_status(self, kkt_gap: float) -> SolverStatus | None:
        if not self._limits.should_continue(kkt_gap):
            return SolverStatus.TIME_LIMIT
        return SolverStatus.ITERATION_LIMIT if self._smo.step_count >= self._limits.max_steps else None

    def _compute_norms(self, problem: DualProblem) -> Floats:
        return np.sqrt(np.abs(self._gram.diagonal[problem.variable_rows]))

    def _is_noise_dominated(self, problem: DualProblem, beta: Floats, tolerance: float) -> bool:
        """Return whether rounding dominates the free residuals, so a lower objective is not progress."""
        noise_bound = _FLOAT64_EPSILON * self._gram.kernel_bound * np.abs(beta).sum()
        if noise_bound <= _MAX_RESIDUAL_NOISE:
            return False
        norms = self._compute_norms(problem)
        noise = (
            _FLOAT64_EPSILON
            * math.hypot(*(beta * norms))
            * float(norms[problem.get_free_mask(beta)].max(initial=0.0))
        )
        return noise > max(
            10 * tolerance, _MAX_RESIDUAL_NOISE * max(1.0, float(np.abs(problem.targets).max()))
        )

    def _detect_degeneracy(
        self, problem: DualProblem, beta: Floats, residuals: Floats, kkt_state: KktState, tolerance: float
    ) -> SolverStatus | None:
        """Return UNBOUNDED or NO_MARGIN if float64 cannot distinguish the margin from zero, else None."""
        if problem.margin_weights is None and (
            kkt_state.kkt_gap <= tolerance or problem.upper.max() < math.inf or not beta.any()
        ):
            return None
        absolute_beta, norms = np.abs(beta), self._compute_norms(problem)
        norm_bound = float(np.einsum("i,i", absolute_beta, norms))
        if (
            problem.margin_weights
            and norm_bound < _NEAR_ZERO_NORM_FRACTION * absolute_beta.sum() * norms.max()
        ):
            # Rows at the origin hold nearly all of beta, and the others' fraction would tend to zero.
            norm_bound = max(
                norm_bound,
                _NEAR_ZERO_NORM_FRACTION * float(absolute_beta.sum() * np.median(norms[norms > 0])),
            )
        noise_floor = _MIN_MARGIN_TO_NOISE * _FLOAT64_EPSILON * norm_bound * norm_bound
        # For any beta, |w| / sum |beta| bounds the margin. An indefinite kernel diverges to NaN.
        squared_norm = float(np.einsum("i,i", beta, problem.targets - residuals))
        if problem.margin_weights is None:
            return None if squared_norm > noise_floor / 10 else SolverStatus.UNBOUNDED
        # Once that bound is below the rounding error, a smaller KKT gap is costly and changes nothing.
        kkt_gap = kkt_state.kkt_gap / (_DEGENERATE_GAP_DIVISOR if abs(squared_norm) <= 3 * noise_floor else 1)
        max_margin = abs(problem.compute_margin(kkt_state.biases)) + kkt_gap
        is_below_noise = max_margin * absolute_beta.sum() <= noise_floor
        return SolverStatus.NO_MARGIN if is_below_noise and kkt_state.kkt_gap <= tolerance else None
