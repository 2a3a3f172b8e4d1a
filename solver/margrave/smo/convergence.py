"""The convergence rule, which `Solver` applies from Python and `solve_batch` from compiled code.

Measure the KKT gap from the residuals of every variable. While it exceeds the target, descend to
DESCENT_TARGET_FRACTION of the target and measure again. Then call `finalize_solution`.
"""

import math

import numpy as np

from margrave.arrays import Array, Floats
from margrave.jit.compiler import jit
from margrave.smo.problem import DualProblem, KktState, compute_kkt_gap

DESCENT_TARGET_FRACTION = 0.9  # leaves a margin for the rounding error of a descent's residuals
_MAX_RELATIVE_DRIFT = 1e-12  # rounding error in beta, relative to its L1 norm
_NEGLIGIBLE_RESIDUAL_CHANGE = 1e-3  # as a fraction of the tolerance


def compute_target_gap(problem: DualProblem, kkt_state: KktState, tolerance: float) -> float:
    """Return `tolerance`, or less for a nu formulation whose margin or offset is below 1."""
    if problem.margin_weights is None:
        return tolerance
    margin = abs(problem.compute_margin(kkt_state.biases))
    # A margin smaller than the KKT gap is not yet determined: reduce the gap further and check again.
    return min(tolerance, tolerance * margin if margin > kkt_state.kkt_gap else kkt_state.kkt_gap / 1000)


class StallCounter:
    """Counts consecutive checks that neither halved the KKT gap nor lowered the objective."""

    def __init__(self) -> None:
        self.stall_count, self._best_gap, self._best_objective = 0, math.inf, math.inf

    def has_decreased(self, objective: float, uses_float32: bool) -> bool:
        return objective < self._best_objective - (1e-5 if uses_float32 else 1e-8) * abs(objective)

    def record(self, kkt_gap: float, objective: float, has_decreased: bool) -> None:
        self.stall_count = 0 if has_decreased or kkt_gap < self._best_gap / 2 else self.stall_count + 1
        self._best_gap = min(self._best_gap, kkt_gap)
        self._best_objective = min(self._best_objective, objective)


@jit
def finalize_solution(
    beta: Floats,
    lower: Floats,
    upper: Floats,
    groups: Array,
    residuals: Floats,
    group_stats: Floats,
    kkt_gap: float,
    kernel_bound: float,
    tolerance: float,
) -> float:
    """Move a group's variables to their bounds if only rounding separates them, and return the final KKT gap.

    `kkt_gap` and `group_stats` are the latest results of `compute_kkt_gap`; `group_stats` is updated.

    With no free variable, an interval of biases is optimal, and `compute_kkt_gap` takes its midpoint. A
    variable that is free by a rounding error would force the bias to an endpoint, where a classifier may
    predict one class.
    """
    has_snapped = False
    for group in range(2):
        total = distance = 0.0
        for i in range(len(beta)):
            if groups[i] == group:
                total += abs(beta[i])
                distance += min(beta[i] - lower[i], upper[i] - beta[i])
                # usually exits at the first free variable
                if not distance * kernel_bound <= _NEGLIGIBLE_RESIDUAL_CHANGE * tolerance:
                    distance = np.inf
                    break
        if 0 < distance <= _MAX_RELATIVE_DRIFT * total:
            has_snapped = True
            for i in range(len(beta)):
                if groups[i] == group:
                    beta[i] = lower[i] if beta[i] - lower[i] < upper[i] - beta[i] else upper[i]
    return compute_kkt_gap(beta, lower, upper, groups, residuals, group_stats) if has_snapped else kkt_gap
