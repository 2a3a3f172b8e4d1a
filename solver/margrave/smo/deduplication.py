"""Solve a problem with its duplicate rows merged and its rows sorted by region.

Equal rows with equal targets have equal residuals, so they are solved as one variable with the summed box.
"""

from dataclasses import replace

import numpy as np

from margrave.arrays import Floats, Indices
from margrave.jit.compiler import jit
from margrave.kernels.gram.matrix import GramMatrix
from margrave.parallel.limits import ResourceLimits
from margrave.smo.diagnostics import Diagnostics
from margrave.smo.method import SolverPlan
from margrave.smo.problem import DualProblem
from margrave.smo.solver import Solution, Solver


def _find_representatives(problem: DualProblem, first_occurrences: Indices) -> Indices:
    """Return, for each row of `problem`, the position of the first row that it can be merged with."""
    pending_positions = np.arange(len(problem.row_indices))
    representatives, keys = pending_positions.copy(), first_occurrences[problem.row_indices]
    for _ in range(2):  # equal rows can be of either class
        first_positions = np.full(len(first_occurrences), len(representatives))
        np.minimum.at(first_positions, keys[pending_positions], pending_positions)
        candidates = first_positions[keys[pending_positions]]
        match_mask = (problem.targets[candidates] == problem.targets[pending_positions]) & (
            problem.groups[candidates] == problem.groups[pending_positions]
        )
        representatives[pending_positions[match_mask]] = candidates[match_mask]
        pending_positions = pending_positions[~match_mask]
    return representatives


@jit
def _distribute_totals(
    totals: Floats, merged_indices: Indices, lower: Floats, upper: Floats, beta: Floats
) -> None:
    """Distribute each total over its variables in order, so that at most one is free. Overwrites `totals`."""
    for i in range(len(merged_indices)):
        beta[i] = max(lower[i], min(upper[i], totals[merged_indices[i]]))
        totals[merged_indices[i]] -= beta[i]


class MergedRows:
    """The mapping between a problem's variables and those of its distinct rows, sorted by region."""

    def __init__(self, gram: GramMatrix, problem: DualProblem) -> None:
        representatives = all_positions = np.arange(len(problem.row_indices))
        if gram.first_occurrences is not None:
            representatives = _find_representatives(problem, gram.first_occurrences)
        unique_positions = np.flatnonzero(representatives == all_positions)
        if gram.regions:
            region_masks = gram.regions.region_masks[problem.row_indices[unique_positions]]
            unique_positions = unique_positions[region_masks.argsort(kind="stable")]
        self._unique_positions, self.row_count = unique_positions, len(unique_positions)
        merged_positions = np.empty(len(representatives), np.int64)
        merged_positions[unique_positions] = np.arange(self.row_count)
        self._merged_indices = np.add.outer(
            np.arange(problem.variables_per_row) * self.row_count, merged_positions[representatives]
        ).ravel()

    def sum_duplicates(self, values: Floats) -> Floats:
        return np.asarray(np.bincount(self._merged_indices, values), float)

    def merge_problem(self, problem: DualProblem) -> DualProblem:
        variable_indices = problem.get_variable_indices(self._unique_positions)
        return replace(
            problem,
            row_indices=problem.row_indices[self._unique_positions],
            targets=problem.targets[variable_indices],
            groups=problem.groups[variable_indices],
            lower=self.sum_duplicates(problem.lower),
            upper=self.sum_duplicates(problem.upper),
        )

    def expand_solution(
        self, solution: Solution, merged_problem: DualProblem, problem: DualProblem
    ) -> Solution:
        """Convert a `solution` of `merged_problem` to one of `problem`."""
        # A variable at its bound gets an infinite total: subtraction would round its last duplicate off it.
        is_finite = merged_problem.get_free_mask(solution.beta) | (solution.beta == 0)
        totals = np.where(is_finite, solution.beta, np.copysign(np.inf, solution.beta))
        beta = np.empty(len(self._merged_indices))
        _distribute_totals(totals, self._merged_indices, problem.lower, problem.upper, beta)
        return replace(solution, beta=beta, residuals=solution.residuals[self._merged_indices])


class DeduplicatingSolver(Solver):
    """A solver that accepts and returns unmerged variables. `plan` is for the merged problem."""

    def __init__(
        self,
        gram: GramMatrix,
        template_problem: DualProblem,
        plan: SolverPlan,
        limits: ResourceLimits,
        diagnostics: Diagnostics,
        merged_rows: MergedRows,
    ) -> None:
        super().__init__(gram, merged_rows.merge_problem(template_problem), plan, limits, diagnostics)
        self._merged_rows = merged_rows

    def solve(
        self, problem: DualProblem, tolerance: float, initial_beta: Floats | None = None, certify: bool = True
    ) -> Solution:
        merged_problem = self._merged_rows.merge_problem(problem)
        if initial_beta is not None:
            initial_beta = self._merged_rows.sum_duplicates(
                np.clip(initial_beta, problem.lower, problem.upper)
            )
        solution = super().solve(merged_problem, tolerance, initial_beta, certify)
        return self._merged_rows.expand_solution(solution, merged_problem, problem)
