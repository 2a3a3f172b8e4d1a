"""A fit's subproblems: one-vs-one pairs, one-vs-rest classes, or one regression or one-class problem."""

from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.errors import InputError
from margrave.smo import formulations
from margrave.smo.diagnostics import Diagnostics
from margrave.smo.problem import DualProblem
from margrave.smo.solver import SolverStatus
from margrave.training.fit_options import FitOptions
from margrave.training.novelty import get_solver_nu
from margrave.training.preprocessing import TrainingData


class SubproblemResult(NamedTuple):
    """The decision function and solver statistics of one subproblem, in scaled target units."""

    support: Indices  # row indices into TrainingData
    alphas: Floats
    at_bound: Array
    bias: float
    squared_norm: float
    objective: float
    kkt_gap: float
    iteration_count: int
    status: SolverStatus
    margins: Floats  # at the subproblem's rows; only as precise as the solver required
    # margins minus each row's own kernel term: a pessimistic bound on the leave-one-out margins
    leave_one_out_margins: Floats
    diagnostics: Diagnostics  # shared by every result of one `solve_subproblems` call
    out_of_fold_margins: Floats | None = None  # at its rows in `TrainingData.calibration_mask`
    platt: tuple[float, float] = (1.0, 0.0)


class SubproblemBatch(NamedTuple):
    """Concatenated subproblems, so that many small ones are built and unpacked by vectorized operations."""

    indices: list[int]
    starts: Indices  # offsets into `rows`, shape (subproblem_count + 1,)
    rows: Indices  # row indices into TrainingData
    positive_mask: Array  # True for rows of their subproblem's positive class

    @classmethod
    def from_training_data(cls, data: TrainingData, indices: list[int]) -> SubproblemBatch:
        row_counts = data.row_counts[indices]
        if data.subproblem_count == 1 or data.multiclass == "ovr":
            rows = np.tile(np.arange(len(data.row_indices)), len(indices))
        else:
            class_rows = data.class_rows
            rows = np.concatenate(
                [class_rows[class_index or 0] for index in indices for class_index in data.class_pairs[index]]
            )
        positive_mask = np.zeros(0, bool)
        if data.class_pairs:
            positive_mask = data.targets[rows] == np.repeat(
                [data.class_pairs[index][0] for index in indices], row_counts
            )
        return cls(indices, np.concatenate([[0], row_counts.cumsum()]), rows, positive_mask)

    def build_dual_problem(
        self, data: TrainingData, fit_options: FitOptions, holdout_mask: Array | None = None
    ) -> DualProblem:
        """Build the dual problem. Rows in `holdout_mask` get zero weight, but still get margins."""
        rows, positive_mask, C, nu = self.rows, self.positive_mask, fit_options.C, fit_options.nu
        weights = data.weights[rows] if holdout_mask is None else data.weights[rows] * ~holdout_mask
        if data.task == "novelty":
            return formulations.formulate_one_class(rows, weights, get_solver_nu(fit_options))
        if data.task == "regress":
            if nu is None:
                return formulations.formulate_epsilon_svr(rows, data.targets, weights, C, fit_options.epsilon)
            return formulations.formulate_nu_svr(rows, data.targets, weights, C, nu)
        if nu is None:
            return formulations.formulate_c_svc(rows, positive_mask, weights, C)
        max_feasible_nu = float(2 * np.bincount(positive_mask, weights, 2).min() / weights.sum())
        return formulations.formulate_nu_svc(rows, positive_mask, weights, min(nu, max_feasible_nu))


def _format_class_pair(data: TrainingData, index: int) -> str:
    positive, negative = data.class_pairs[index]
    labels = data.classes or ()
    if negative is None:
        return f"the class {labels[positive]!r} and the rest"
    return f"the classes {labels[min(positive, negative)]!r} and {labels[max(positive, negative)]!r}"


def check_nu_feasible(data: TrainingData, fit_options: FitOptions) -> None:
    """Raise InputError if `fit_options.nu` is infeasible, naming the subproblem with the lowest maximum."""
    if data.task != "classify" or fit_options.nu is None:
        return
    class_totals = np.bincount(data.targets, data.weights)
    pairs = [
        (class_totals[a], class_totals.sum() - class_totals[a] if b is None else class_totals[b])
        for a, b in data.class_pairs
    ]
    max_nus = [2 * min(pair) / sum(pair) for pair in pairs]
    if fit_options.nu > min(max_nus) * (1 + 1e-12):
        class_pair = _format_class_pair(data, int(np.argmin(max_nus)))
        raise InputError(
            f"the specified nu is infeasible: nu={fit_options.nu:g}, but {class_pair} allow at most "
            f"{min(max_nus):.6g}; lower nu, or balance them with class weights"
        )


def get_solver_error(data: TrainingData, index: int, status: SolverStatus) -> InputError | None:
    """Return the error for a `status` that yields no decision function, else None."""
    if status == SolverStatus.UNBOUNDED:
        cause = "no function is within epsilon"
        if data.class_pairs:
            cause = f"{_format_class_pair(data, index)} cannot be separated"
        return InputError(f"{cause} with this kernel, so there is no hard margin with C=inf; use a finite C")
    if status == SolverStatus.NO_MARGIN and data.task == "classify":
        return InputError(
            f"there is no margin between {_format_class_pair(data, index)} at this nu; increase nu, or use C instead"
        )
    return None
