"""The dual problem that every formulation reduces to.

    minimize    1/2 beta' K beta - targets' beta
    subject to  lower <= beta <= upper,  and beta has a fixed total within each of one or two groups

The residual r = targets - K beta is the negative gradient. At the optimum each group has a bias, the Lagrange
multiplier of its total: r is at most the bias where beta can increase (LIBSVM's I_up), and at least the bias
where it can decrease (I_low). The KKT gap is max(r over I_up) - min(r over I_low), which LIBSVM writes as
m(alpha) - M(alpha).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.jit.compiler import jit
from margrave.jit.simd import add_reassociable, max_no_nan, minimum


class KktState(NamedTuple):
    kkt_gap: float
    max_up: Floats  # per group: the largest residual in I_up
    min_low: Floats  # per group: the smallest residual in I_low
    biases: Floats


@dataclass(frozen=True)
class DualProblem:
    """A dual problem. A regression has two variables per row: all positive parts, then all negative parts."""

    row_indices: Indices  # into the Gram matrix
    targets: Floats
    lower: Floats
    upper: Floats
    groups: Array  # uint8
    totals: Floats
    # For nu formulations, the margin or offset is this linear combination of the biases. The KKT gap must
    # also be within tolerance after rescaling that quantity to 1.
    margin_weights: tuple[float, ...] | None = None

    @property
    def variables_per_row(self) -> int:
        return len(self.targets) // len(self.row_indices)

    @property
    def variable_rows(self) -> Indices:
        return self.expand_to_variables(self.row_indices)

    def sum_by_row(self, beta: Floats) -> Floats:
        return beta if self.variables_per_row == 1 else beta.reshape(self.variables_per_row, -1).sum(axis=0)

    def expand_to_variables(self, values: Array) -> Array:
        return values if self.variables_per_row == 1 else np.tile(values, self.variables_per_row)

    def get_variable_indices(self, row_positions: Indices) -> Indices:
        return np.add.outer(np.arange(self.variables_per_row) * len(self.row_indices), row_positions).ravel()

    def select_variables(self, variable_indices: Indices) -> DualProblem:
        """Return the problem restricted to `variable_indices`, with one row per variable."""
        arrays = {
            name: getattr(self, name)[variable_indices] for name in ("targets", "lower", "upper", "groups")
        }
        return replace(self, row_indices=self.variable_rows[variable_indices], **arrays)

    def compute_violations(self, beta: Floats, residuals: Floats, biases: Floats) -> Floats:
        """Return each variable's KKT violation: negative if satisfied, and inf if it is free."""
        violations = residuals - self.broadcast_groups(biases)
        _convert_to_violations(beta, self.lower, self.upper, violations)
        return violations

    def broadcast_groups(self, values: Floats) -> Floats:
        """Expand one value per group to an array that broadcasts over the variables."""
        return values if len(values) == 1 else np.where(self.groups, values[1], values[0])

    def sum_by_group(self, beta: Floats) -> Floats:
        return np.array([beta.sum()] if len(self.totals) == 1 else np.bincount(self.groups, beta, 2), float)

    def get_free_mask(self, beta: Floats) -> Array:
        return (self.lower < beta) & (beta < self.upper)

    def compute_margin(self, biases: Floats) -> float:
        """Return a nu formulation's margin or offset; 1.0 for the other formulations."""
        return 1.0 if self.margin_weights is None else float(np.dot(self.margin_weights, biases))

    def compute_kkt_state(self, beta: Floats, residuals: Floats) -> KktState:
        max_up, min_low, biases = group_stats = np.empty((3, len(self.totals)))
        kkt_gap = compute_kkt_gap(beta, self.lower, self.upper, self.groups, residuals, group_stats)
        return KktState(kkt_gap, max_up, min_low, biases)

    def compute_objective(self, beta: Floats, residuals: Floats) -> float:
        return float(-0.5 * np.einsum("i,i", beta, self.targets + residuals))

    def make_feasible(self, initial_beta: Floats | None = None) -> Floats:
        """Clip `initial_beta` to the box and restore the totals, changing few variables, free first."""
        beta = (
            np.zeros(len(self.targets))
            if initial_beta is None
            else np.clip(initial_beta, self.lower, self.upper)
        )
        for group, total in enumerate(self.totals.tolist()):
            shortfall = total if initial_beta is None else total - beta[self.groups == group].sum()
            if shortfall == 0:
                continue
            # A regression's two groups fill the same rows, so the initial function is zero.
            variable_indices = self.get_variable_indices(make_low_discrepancy_order(len(self.row_indices)))
            variable_indices = variable_indices[self.groups[variable_indices] == group]
            free_mask = self.get_free_mask(beta)[variable_indices]
            # a rounding-level shortfall moves no variable off its bound
            if abs(shortfall) > 1e-13 * np.abs(beta).sum():
                nonzero_mask = beta[variable_indices] != 0
                variable_indices = np.concatenate(
                    [
                        variable_indices[free_mask],
                        variable_indices[nonzero_mask & ~free_mask],
                        variable_indices[~nonzero_mask & ~free_mask],
                    ]
                )
            else:
                variable_indices = variable_indices[free_mask]
            bounds = (self.upper if shortfall > 0 else self.lower)[variable_indices]
            cumulative_capacity = np.abs(bounds - beta[variable_indices]).cumsum()
            saturated_count = int(
                np.searchsorted(cumulative_capacity, abs(shortfall) * (1 + 1e-13), side="right")
            )
            beta[variable_indices[:saturated_count]] = bounds[:saturated_count]
            remainder = abs(shortfall) - (
                cumulative_capacity[saturated_count - 1] if saturated_count else 0.0
            )
            if saturated_count < len(variable_indices) and remainder > 1e-13 * abs(shortfall):
                beta[variable_indices[saturated_count]] += np.copysign(remainder, shortfall)
        return beta


def _find_golden_stride(count: int) -> int:
    return next(
        stride for stride in range(int(count * 0.618) + 1, 2 * count + 2) if np.gcd(stride, count) == 1
    )


def make_low_discrepancy_order(count: int) -> Indices:
    """Return a deterministic permutation of range(count) in which every prefix is evenly distributed."""
    return np.arange(count) * _find_golden_stride(count) % count


@jit
def _convert_to_violations(beta: Floats, lower: Floats, upper: Floats, deviations: Floats) -> None:
    """Convert `deviations` (residual minus bias) in place to signed violations; inf for free variables."""
    for i in range(len(beta)):
        can_increase, can_decrease, deviation = beta[i] < upper[i], beta[i] > lower[i], deviations[i]
        up_violation = np.inf if can_decrease else deviation
        low_violation = -deviation if can_decrease else -np.inf
        deviations[i] = up_violation if can_increase else low_violation


@jit
def compute_kkt_gap(
    beta: Floats, lower: Floats, upper: Floats, groups: Array, residuals: Floats, group_stats: Floats
) -> float:
    """Return the KKT gap, and fill `group_stats`, shape (3, group_count), with max_up, min_low and the bias.

    A group's bias is the mean residual of its free variables.
    """
    kkt_gap = 0.0
    for group in range(group_stats.shape[1]):
        max_up, negated_min_low, free_sum, free_count = -np.inf, -np.inf, 0.0, 0
        for i in range(len(beta)):
            is_included, residual = (groups[i] == group) & ~np.isnan(residuals[i]), residuals[i]
            can_increase, can_decrease = beta[i] < upper[i], beta[i] > lower[i]
            # Clamp with `minimum`: selecting the residual itself would prevent vectorization.
            max_up = max_no_nan(max_up, minimum(residual, np.inf if is_included & can_increase else -np.inf))
            negated_min_low = max_no_nan(
                negated_min_low, minimum(-residual, np.inf if is_included & can_decrease else -np.inf)
            )
            is_free = (groups[i] == group) & can_increase & can_decrease
            free_sum = add_reassociable(free_sum, residual if is_free else 0.0)
            free_count += is_free
        min_low = -negated_min_low
        if free_count:
            bias = free_sum / free_count
        elif max_up > -np.inf and min_low < np.inf:
            bias = (max_up + min_low) / 2
        else:
            bias = max_up if max_up > -np.inf else min_low if min_low < np.inf else 0.0
        group_stats[0, group], group_stats[1, group], group_stats[2, group] = max_up, min_low, bias
        kkt_gap = max(kkt_gap, max_up - min_low)
    return kkt_gap
