"""Assemble a Model from the results of its subproblems."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Indices, Matrix
from margrave.dataset import Dataset
from margrave.errors import InputError
from margrave.jit.compiler import read_clock
from margrave.model import Model, Summary, get_decision_rule
from margrave.parallel.limits import ResourceLimits
from margrave.smo.diagnostics import Diagnostics
from margrave.smo.solver import SolverStatus
from margrave.training.fit_options import FitOptions
from margrave.training.novelty import DEFAULT_NU, compute_novelty_threshold, get_solver_nu
from margrave.training.preprocessing import TrainingData
from margrave.training.scheduling import unwrap_results
from margrave.training.subproblems import SubproblemResult
from margrave.training.threshold import apply_threshold, find_best_f1_threshold

_logger = logging.getLogger("margrave")

_FORMULATIONS = {
    "classify": ("C-SVC", "nu-SVC"),
    "regress": ("epsilon-SVR", "nu-SVR"),
    "novelty": ("one-class",) * 2,
}
_HINTS_BY_STATUS = {
    SolverStatus.TIME_LIMIT: "increase max_time, scale the data, or lower C",
    SolverStatus.ITERATION_LIMIT: "increase max_iter, scale the data, or lower C",
    SolverStatus.STALLED: "float64 precision is exhausted: scale the data, lower C, gamma or the degree, or raise tol",
}


@dataclass(frozen=True)
class FitResult:
    model: Model
    # dataset row indices of the support vectors, sorted by class, then by row
    support: Indices
    support_classes: Indices
    iteration_counts: Indices  # one per subproblem
    failure_message: str | None  # None if converged
    diagnostics: Diagnostics


def create_limits(fit_options: FitOptions) -> ResourceLimits:
    """Return the resource limits of `fit_options`, with a deadline `max_time` seconds from now."""
    return ResourceLimits(
        fit_options.threads, fit_options.memory_bytes, read_clock() + (fit_options.max_time or math.inf)
    )


def _get_formulation_parameters(data: TrainingData, fit_options: FitOptions) -> dict[str, float | None]:
    parameters: dict[str, float | None] = {}
    if data.task == "regress" or (data.task == "classify" and fit_options.nu is None):
        parameters["C"] = fit_options.C if fit_options.C < math.inf else None
    if data.task == "novelty" or fit_options.nu is not None:
        parameters["nu"] = fit_options.nu or DEFAULT_NU
    elif data.task == "regress":
        parameters["epsilon"] = fit_options.epsilon
    return parameters | {"tol": fit_options.tol}


def _extract_support_vectors(data: TrainingData, support: Indices) -> Matrix:
    if data.precomputed:
        # A precomputed kernel is scored as a linear model whose one-hot vectors select the support vectors'
        # columns.
        one_hot_csr = np.ones(len(support)), data.row_indices[support], np.arange(len(support) + 1)
        return csr_array(one_hot_csr, shape=(len(support), data.encoder.width))
    return data.matrix[support]


def _format_convergence_failure(results: Sequence[SubproblemResult], tol: float) -> str:
    failed_results = [result for result in results if result.status != SolverStatus.CONVERGED]
    worst_result = max(failed_results, key=lambda result: (result.kkt_gap < math.inf, result.kkt_gap))
    gap_description = (
        f"at a KKT gap of {worst_result.kkt_gap:.3g}"
        if worst_result.kkt_gap < math.inf
        else "before its KKT gap was known"
    )
    cause, hint = worst_result.status.value, _HINTS_BY_STATUS[worst_result.status]
    return f"not converged: {cause} ended the fit {gap_description} (tol is {tol:g}); {hint}"


def _compute_automatic_threshold(
    data: TrainingData, fit_options: FitOptions, result: SubproblemResult, positive_index: int
) -> float:
    """Return the decision threshold for threshold="auto"."""
    if data.task == "novelty":
        kernel_sums, nu = result.margins - result.bias, fit_options.nu or DEFAULT_NU
        return result.bias + compute_novelty_threshold(data, kernel_sums, result.support, result.alphas, nu)
    mask = data.calibration_mask
    return find_best_f1_threshold(
        np.asarray(result.out_of_fold_margins),
        data.targets[mask] == 1,
        data.row_weights[mask],
        positive_index,
    )


def _generate_notes(data: TrainingData, fit_options: FitOptions) -> Iterator[str]:
    if fit_options.scale == "auto" and data.scaler.method == "none":
        yield "Not scaled: the features are all binary, text, or sparse with a common unit."
    if fit_options.threshold == "auto" and data.task == "novelty":
        yield (
            f"Solved with nu={get_solver_nu(fit_options):g}, which ranks rows better; the bias was then set to flag "
            f"about {100 * (fit_options.nu or DEFAULT_NU):g}% of unseen normal rows."
        )
    elif fit_options.threshold == "auto":
        yield "The bias was moved to the threshold with the best out-of-fold F1."


def _build_summary(
    data: TrainingData,
    dataset: Dataset,
    fit_options: FitOptions,
    results: list[SubproblemResult],
    free_counts: Array,
    bounded_counts: Array,
) -> Summary:
    """Build the Summary. `free_counts` and `bounded_counts` are support vector counts per class."""
    squared_norm = max(result.squared_norm for result in results)
    parameters = _get_formulation_parameters(data, fit_options)
    return Summary(
        formulation=_FORMULATIONS[data.task][fit_options.nu is not None],
        parameters=parameters,
        class_weights=tuple(data.class_weights.tolist()) if (data.class_weights != 1).any() else (),
        rows=len(data.row_indices),
        class_rows=tuple(np.bincount(data.targets).tolist()) if data.classes else None,
        converged=all(result.status is SolverStatus.CONVERGED for result in results),
        kkt_gap=max(result.kkt_gap for result in results),
        objective=results[0].objective if len(results) == 1 else None,
        margin=squared_norm**-0.5 if squared_norm > 0 else None,
        tube=fit_options.epsilon * data.target_std if "epsilon" in parameters else None,
        free_vectors=tuple(free_counts.tolist()),
        bound_vectors=tuple(bounded_counts.tolist()),
        left_out=dict(dataset.left_out),
        notes=(*dataset.notes, *_generate_notes(data, fit_options)),
    )


def assemble_model(
    data: TrainingData,
    dataset: Dataset,
    fit_options: FitOptions,
    results_or_errors: Sequence[SubproblemResult | InputError],
) -> FitResult:
    """Build the model from one result per subproblem. A shared support vector is stored once."""
    results = unwrap_results(results_or_errors)
    all_support_indices = np.concatenate([result.support for result in results])
    is_support, is_bound = np.zeros((2, len(data.row_indices)), bool)
    is_support[all_support_indices] = True
    is_bound[all_support_indices[np.concatenate([result.at_bound for result in results])]] = True
    support = is_support.nonzero()[0]
    if data.classes:
        support = support[data.targets[support].argsort(kind="stable")]
    support_classes = data.targets[support] if data.classes else np.zeros(len(support), np.int64)
    group_count = len(data.classes) if data.classes else 1
    support_counts = np.bincount(support_classes, minlength=group_count)
    bounded_counts = np.bincount(support_classes[is_bound[support]], minlength=group_count)

    column_indices = np.empty(len(data.row_indices), np.int32)
    column_indices[support] = np.arange(len(support))
    coefficients = np.concatenate([result.alphas for result in results]) * data.target_std
    indptr = np.cumsum([0, *(len(result.support) for result in results)], dtype=np.int32)
    model = Model(
        task=data.task,
        kernel=data.kernel,
        encoder=data.encoder,
        scaler=data.scaler,
        support_vectors=_extract_support_vectors(data, support),
        alphas=csr_array(
            (coefficients, column_indices[all_support_indices], indptr), shape=(len(results), len(support))
        ),
        biases=np.array([result.bias for result in results]) * data.target_std + data.target_mean,
        classes=data.classes,
        multiclass=data.multiclass,
        target_name=dataset.target_name,
        platt=np.array([result.platt for result in results]) if fit_options.needs_probabilities else None,
        positive=data.positive,
        threshold=fit_options.threshold if isinstance(fit_options.threshold, float) else None,
        summary=_build_summary(
            data, dataset, fit_options, results, support_counts - bounded_counts, bounded_counts
        ),
    )
    failure_message = (
        None if model.summary.converged else _format_convergence_failure(results, fit_options.tol)
    )
    if fit_options.threshold == "auto" and not failure_message:
        model = apply_threshold(
            model,
            _compute_automatic_threshold(
                data, fit_options, results[0], get_decision_rule(model).positive_index
            ),
        )
    iteration_counts = np.array([result.iteration_count for result in results])
    diagnostics = Diagnostics.merge(result.diagnostics for result in results)
    _logger.debug("Fitted %d rows; %s", len(data.row_indices), diagnostics)
    return FitResult(
        model, data.row_indices[support], support_classes, iteration_counts, failure_message, diagnostics
    )
