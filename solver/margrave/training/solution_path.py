"""Solve a batch of subproblems along a regularization path, with cross-validation folds if needed."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.errors import InputError
from margrave.parallel.limits import ResourceLimits
from margrave.smo.batch_solver import solve_batch
from margrave.smo.diagnostics import Diagnostics, Method
from margrave.smo.dispatch import choose_plan, create_solver
from margrave.smo.method import SolverPlan
from margrave.smo.problem import DualProblem
from margrave.smo.solver import Solution, Solver, SolverStatus
from margrave.training.calibration import FOLD_TOL, fit_platt
from margrave.training.fit_options import FitOptions
from margrave.training.preprocessing import TrainingData
from margrave.training.subproblems import SubproblemBatch, SubproblemResult, get_solver_error

_LIMIT_STATUSES = SolverStatus.TIME_LIMIT, SolverStatus.ITERATION_LIMIT


class _BatchSolution(NamedTuple):
    """The solution of every subproblem in a batch, for one FitOptions."""

    problem: DualProblem
    beta: Floats  # one per variable
    residuals: Floats
    biases: Floats  # one per subproblem
    kkt_gaps: Floats
    iteration_counts: Indices
    statuses: list[SolverStatus]
    margin_scale: float = 1.0  # divisor that normalizes a nu-SVC's margin to 1

    def compute_margins(self, batch: SubproblemBatch) -> Floats:
        outputs = (self.problem.targets - self.residuals)[: len(batch.rows)]
        return (outputs + self.biases.repeat(np.diff(batch.starts))) / self.margin_scale


# For each path entry: the solution on all rows, followed by one solution per fold.
PathSolutions = Iterator[list[_BatchSolution]]


def _choose_batch_plan(
    data: TrainingData, path: Sequence[FitOptions], limits: ResourceLimits, row_count: int
) -> SolverPlan:
    tolerance = min(fit_options.tol for fit_options in path)
    return choose_plan(
        data.gram, data.solver_thresholds, row_count, batch_tolerance=tolerance, max_steps=limits.max_steps
    )


def get_batchable_mask(data: TrainingData, path: Sequence[FitOptions], limits: ResourceLimits) -> Array:
    """Return a mask of the subproblems that `solve_path` can batch: the small ones of a multiclass C-SVC."""
    if data.subproblem_count == 1 or any(
        fit_options.nu is not None or fit_options.C == np.inf for fit_options in path
    ):
        return np.zeros(data.subproblem_count, bool)
    unique_row_counts, inverse_indices = np.unique(data.row_counts, return_inverse=True)
    plans = [_choose_batch_plan(data, path, limits, row_count) for row_count in unique_row_counts.tolist()]
    return np.array([plan.smo_method is Method.BATCH_SMO for plan in plans])[inverse_indices]


def _solve_path_batched(
    data: TrainingData,
    subproblems: SubproblemBatch,
    path: Sequence[FitOptions],
    holdout_masks: list[Array],
    limits: ResourceLimits,
    diagnostics: Diagnostics,
) -> PathSolutions:
    """Solve in one compiled call, by SMO pair updates only. Unconverged subproblems are marked as stalled."""
    problems = [
        subproblems.build_dual_problem(data, fit_options, holdout_mask)
        for holdout_mask in (None, *holdout_masks)
        for fit_options in path
    ]
    tolerances = [fit_options.tol for fit_options in path]
    tolerances += [max(tolerance, FOLD_TOL) for tolerance in tolerances] * len(holdout_masks)
    sizes = np.diff(subproblems.starts).tolist()
    plan = _choose_batch_plan(data, path, limits, max(sizes))
    output = solve_batch(data.gram, sizes, problems, tolerances, plan, diagnostics)
    converged_mask = np.asarray((output.kkt_gaps.T <= output.tolerances).all(axis=1))
    statuses = [
        SolverStatus.CONVERGED if is_converged else SolverStatus.STALLED
        for is_converged in converged_mask.tolist()
    ]
    solutions = [
        _BatchSolution(
            problem,
            output.beta[index],
            output.residuals[index],
            output.biases[index],
            output.kkt_gaps[index],
            output.step_counts[index],
            statuses,
        )
        for index, problem in enumerate(problems)
    ]
    return (solutions[step :: len(path)] for step in range(len(path)))


def _compute_novelty_bias(data: TrainingData, problem: DualProblem, solution: Solution) -> float:
    """Return a bias that classifies every row below its upper bound as normal, despite rounding error.

    Any bias within the KKT gap is optimal; this one ensures that at most a fraction `nu` of rows is novel.
    """
    kkt_state = solution.kkt_state
    bias = kkt_state.max_up[0] if kkt_state.max_up[0] > -np.inf else kkt_state.biases[0]
    magnitude = abs(bias) if data.gram.is_local else data.gram.kernel_bound * problem.totals[0]
    return float(bias + 1e-13 * data.gram.error_amplification * magnitude)


def _convert_to_batch_solution(
    data: TrainingData, problem: DualProblem, solution: Solution
) -> _BatchSolution:
    group_biases = solution.kkt_state.biases
    bias = (
        _compute_novelty_bias(data, problem, solution)
        if data.task == "novelty"
        else group_biases.sum() / len(group_biases)
    )
    margin_scale = abs(problem.compute_margin(group_biases)) if data.task == "classify" else 1.0
    return _BatchSolution(
        problem,
        solution.beta,
        solution.residuals,
        np.array([bias]),
        np.array([solution.kkt_gap]),
        np.array([solution.step_count]),
        [solution.status],
        margin_scale or 1.0,
    )


def _compute_warm_start(solver: Solver, problem: DualProblem, solution: Solution, C_ratio: float) -> Floats:
    """Return the initial solution for the next C.

    Scaling by `C_ratio` keeps bounded variables at their bounds but perturbs free ones, so it is used only if
    most support vectors are bounded.
    """
    is_mostly_bounded = 2 * np.count_nonzero(problem.get_free_mask(solution.beta)) < np.count_nonzero(
        solution.beta
    )
    if is_mostly_bounded and 0 < C_ratio < np.inf and problem.margin_weights is None:
        return solver.scale_warm_start(solution, C_ratio)
    return solution.beta


def _solve_path_single(
    data: TrainingData,
    batch: SubproblemBatch,
    path: Sequence[FitOptions],
    holdout_masks: list[Array],
    limits: ResourceLimits,
    diagnostics: Diagnostics,
    certify: bool,
) -> PathSolutions:
    """Solve one subproblem with the full solver.

    Each path entry is warm-started from the previous one, and each fold from the entry's own solution.
    """
    with diagnostics.time_phase("setup"):
        problems = [batch.build_dual_problem(data, fit_options) for fit_options in path]
        solver = create_solver(data.gram, problems[0], data.solver_thresholds, limits, diagnostics)
    warm_start = None
    for step, (fit_options, problem) in enumerate(zip(path, problems, strict=True)):
        solution = solver.solve(problem, fit_options.tol, warm_start, certify)
        solutions = [_convert_to_batch_solution(data, problem, solution)]
        has_failed = get_solver_error(data, batch.indices[0], solution.status) is not None
        for holdout_mask in () if has_failed else holdout_masks:
            fold_problem = batch.build_dual_problem(data, fit_options, holdout_mask)
            fold_solution = solver.solve(
                fold_problem, max(fit_options.tol, FOLD_TOL), solution.beta, certify=False
            )
            if fold_solution.status in _LIMIT_STATUSES:
                solutions[0].statuses[0] = fold_solution.status
                break
            solutions.append(
                solutions[0]
                if fold_solution.status == SolverStatus.NO_MARGIN
                else _convert_to_batch_solution(data, fold_problem, fold_solution)
            )
        yield solutions
        warm_start = None
        if step + 1 < len(path) and solution.status == SolverStatus.CONVERGED:
            warm_start = _compute_warm_start(solver, problem, solution, path[step + 1].C / fit_options.C)


def _iter_slices(starts: Indices) -> Iterator[slice]:
    return starmap(slice, pairwise(starts.tolist()))


def _align_fold_bias(
    batch: SubproblemBatch, fold_solution: _BatchSolution, full_solution: _BatchSolution
) -> _BatchSolution:
    """Align a fold's bias with the full fit, for subproblems whose variables are all at their bounds.

    In that case (balanced weights, small C) the optimal C-SVC bias is an interval, whose endpoints each
    predict a single class. Holding rows out unbalances the classes, which moves the bias to an endpoint.
    """
    start_offsets = batch.starts[:-1]
    all_bounded_mask = np.logical_and.reduceat(
        full_solution.beta == full_solution.problem.lower + full_solution.problem.upper, start_offsets
    )
    shifts = np.add.reduceat(
        full_solution.compute_margins(batch) - fold_solution.compute_margins(batch), start_offsets
    )
    return fold_solution._replace(
        biases=fold_solution.biases + all_bounded_mask * shifts / np.diff(batch.starts)
    )


def _extract_results(
    data: TrainingData, batch: SubproblemBatch, solution: _BatchSolution, diagnostics: Diagnostics
) -> list[SubproblemResult]:
    """Split a batch solution into one SubproblemResult per subproblem."""
    problem, beta, margin_scale = solution.problem, solution.beta, solution.margin_scale
    coefficients = problem.sum_by_row(beta)
    nonzero_indices = (coefficients != 0).nonzero()[0]
    support, alphas = batch.rows[nonzero_indices], coefficients[nonzero_indices] / margin_scale
    at_bound = np.abs(coefficients[nonzero_indices]) >= np.maximum(
        problem.upper[nonzero_indices], -problem.lower[nonzero_indices]
    )
    start_offsets, margins = batch.starts[:-1], solution.compute_margins(batch)
    leave_one_out_margins = margins - coefficients / margin_scale * data.gram.diagonal[batch.rows]
    squared_norms = (
        np.add.reduceat(beta * (problem.targets - solution.residuals), start_offsets) / margin_scale**2
    )
    objectives = squared_norms / 2 - np.add.reduceat(beta * problem.targets, start_offsets) / margin_scale**2
    # A zero decision function is an error only for classifiers (see `get_solver_error`).
    statuses = [
        SolverStatus.CONVERGED if status is SolverStatus.NO_MARGIN else status for status in solution.statuses
    ]
    scalar_columns = [
        column.tolist()
        for column in (
            solution.biases / margin_scale,
            squared_norms,
            objectives,
            solution.kkt_gaps,
            solution.iteration_counts,
        )
    ]
    return [
        SubproblemResult(
            support[support_slice],
            alphas[support_slice],
            at_bound[support_slice],
            bias,
            squared_norm,
            objective,
            kkt_gap,
            iteration_count,
            status,
            margins[row_slice],
            leave_one_out_margins[row_slice],
            diagnostics,
        )
        for support_slice, row_slice, bias, squared_norm, objective, kkt_gap, iteration_count, status in zip(
            _iter_slices(nonzero_indices.searchsorted(batch.starts)),
            _iter_slices(batch.starts),
            *scalar_columns,
            statuses,
            strict=True,
        )
    ]


def _calibrate_results(
    data: TrainingData,
    batch: SubproblemBatch,
    results: list[SubproblemResult],
    solutions: list[_BatchSolution],
) -> list[SubproblemResult]:
    """Return `results` with out-of-fold margins and Platt parameters.

    Both cover the rows in `data.calibration_mask`. One that no fold holds out has its margin from the full fit.
    """
    full_solution, weights = solutions[0], data.row_weights[batch.rows]
    margins = full_solution.compute_margins(batch)
    fold_indices = data.calibration_folds.fold_indices[batch.rows]
    for fold_index, fold_solution in enumerate(solutions[1:]):
        validation_mask = fold_indices == fold_index
        margins[validation_mask] = fold_solution.compute_margins(batch)[validation_mask]
    calibration_mask = data.calibration_mask[batch.rows]

    def calibrate(result: SubproblemResult, row_slice: slice) -> SubproblemResult:
        rows = row_slice.start + np.flatnonzero(calibration_mask[row_slice])
        platt = fit_platt(margins[rows], batch.positive_mask[rows], weights[rows])
        return result._replace(out_of_fold_margins=margins[rows], platt=platt)

    return list(map(calibrate, results, _iter_slices(batch.starts), strict=True))


def solve_path(
    data: TrainingData,
    indices: list[int],
    path: Sequence[FitOptions],
    limits: ResourceLimits,
    diagnostics: Diagnostics,
    certify: bool,
    batched: bool,
) -> dict[int, list[SubproblemResult | InputError]]:
    """Return each subproblem's results along `path`, whose entries differ only in C, nu or epsilon.

    If `batched` is false, `indices` has one element. If true, subproblems that need the full solver are
    omitted.
    """
    subproblems, holdout_masks = SubproblemBatch.from_training_data(data, indices), []
    if needs_calibration := data.task == "classify" and path[0].needs_folds:
        folds = data.calibration_folds.select_rows(subproblems.rows)
        holdout_masks = [folds.get_holdout_mask(index) for index in range(folds.fold_count)]
    results: dict[int, list[SubproblemResult | InputError]] = {}
    path_solutions = (
        _solve_path_batched(data, subproblems, path, holdout_masks, limits, diagnostics)
        if batched
        else _solve_path_single(data, subproblems, path, holdout_masks, limits, diagnostics, certify)
    )
    for fit_options, (full_solution, *fold_solutions) in zip(path, path_solutions, strict=True):
        if fit_options.nu is None:
            fold_solutions = [_align_fold_bias(subproblems, fold, full_solution) for fold in fold_solutions]
        step_results = _extract_results(data, subproblems, full_solution, diagnostics)
        if needs_calibration:
            solutions = [full_solution, *fold_solutions]
            step_results = _calibrate_results(data, subproblems, step_results, solutions)
        for index, status, result in zip(indices, full_solution.statuses, step_results, strict=True):
            if status is SolverStatus.CONVERGED:
                results.setdefault(index, []).append(result)
            elif not batched:
                results.setdefault(index, []).append(get_solver_error(data, index, status) or result)
        if batched:  # report the KKT gap, which a batch cannot do while it runs
            limits.should_continue(float(full_solution.kkt_gaps.max()))
    return results
