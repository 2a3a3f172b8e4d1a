"""The search task: fit a path of candidates that share a kernel on one fold, and score each."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack

from margrave.arrays import Array, Floats
from margrave.errors import InputError
from margrave.evaluation.predictions import expand_class_columns
from margrave.jit.compiler import read_clock
from margrave.kernels.expansion.evaluator import KernelExpansion
from margrave.model import Model, get_decision_rule
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.thread_pool import parallel_map, plan_chunks
from margrave.smo.solver import SolverStatus
from margrave.training.model_assembly import FitResult, assemble_model
from margrave.training.preprocessing import TrainingData
from margrave.training.scheduling import solve_subproblems
from margrave.training.subproblems import SubproblemResult, check_nu_feasible
from margrave.tuning.parameter_grid import Candidate
from margrave.tuning.search_context import FoldKey, PreparedFold, SearchContext

TrialStatus = Literal["ok", "not converged", "infeasible", "overflow", "not scored", "out of time"]


class PathTask(NamedTuple):
    fold: FoldKey
    path: tuple[Candidate, ...]  # each is warm-started from the previous one
    uses_cached_products: bool = False


class Trial(NamedTuple):
    """The result of one candidate on one fold."""

    status: TrialStatus
    reason: str = ""
    score: float = math.nan
    support_vector_count: int = 0
    # set instead of `score` if scoring needs an adjustment from the other folds
    decisions: Floats | None = None


TIMED_OUT_TRIAL = Trial("out of time", "max_time was exceeded")


def format_undefined_metric(context: SearchContext) -> str:
    return f"{context.scoring.metric.name} is undefined for these predictions"


def _assemble_candidate(
    context: SearchContext,
    data: TrainingData,
    candidate: Candidate,
    results: Sequence[SubproblemResult | InputError],
) -> FitResult | Trial:
    """Return the candidate's FitResult, or a Trial that describes its failure."""
    if any(
        isinstance(result, SubproblemResult) and result.status == SolverStatus.TIME_LIMIT
        for result in results
    ):
        return TIMED_OUT_TRIAL
    try:
        fit = assemble_model(data, context.dataset, context.get_fit_options(candidate), results)
    except InputError as error:
        return Trial("infeasible", str(error))
    return Trial("not converged", fit.failure_message) if fit.failure_message else fit


def _fit_path(
    context: SearchContext, data: TrainingData, path: Sequence[Candidate], limits: ResourceLimits
) -> dict[Candidate, FitResult | Trial]:
    fits_or_failures: dict[Candidate, FitResult | Trial] = {}
    feasible_settings = {}
    for candidate in path:
        try:
            check_nu_feasible(data, fit_options := context.get_fit_options(candidate))
            feasible_settings[candidate] = fit_options
        except InputError as error:
            fits_or_failures[candidate] = Trial("infeasible", str(error))
    if not feasible_settings:
        return fits_or_failures
    data = data.replace_kernel(next(iter(feasible_settings.values())))
    try:
        _ = data.gram
    except InputError as error:
        return fits_or_failures | dict.fromkeys(feasible_settings, Trial("overflow", str(error)))
    results = solve_subproblems(
        data, range(data.subproblem_count), list(feasible_settings.values()), limits, certify=False
    )
    results_by_candidate = zip(feasible_settings, zip(*results, strict=True), strict=True)
    return fits_or_failures | {
        candidate: _assemble_candidate(context, data, candidate, subproblem_results)
        for candidate, subproblem_results in results_by_candidate
    }


def _build_joint_expansion(data: TrainingData, fits: Sequence[FitResult]) -> KernelExpansion:
    """Merge all subproblems of `fits` into one expansion, so that each kernel value is computed once."""
    support = np.unique(np.concatenate([fit.support for fit in fits]))
    blocks = []
    for fit in fits:
        alphas, column_indices = fit.model.alphas, np.searchsorted(support, fit.support)
        shape = alphas.shape[0], len(support)
        blocks.append(csr_array((alphas.data, column_indices[alphas.indices], alphas.indptr), shape=shape))
    weights = vstack(blocks, format="csr").sorted_indices()
    support_vectors = data.matrix[np.searchsorted(data.row_indices, support)]
    biases = np.concatenate([fit.model.biases for fit in fits])
    return KernelExpansion(
        fits[0].model.kernel, support_vectors, weights, data.scaler.offset, data.scaler.scale, biases
    )


def _compute_metric_input(
    context: SearchContext, model: Model, class_indices: Array | None, margins: Floats
) -> Array:
    """Convert `margins` to the metric's input, with the dataset's class indices (a fold may lack some).

    For novelty detection, class 0 is normal and class 1 is anomalous.
    """
    response_type = context.scoring.metric.response_type
    if context.scoring.scores_after_adjustment:
        return margins[:, 0]
    if model.task == "novelty":
        return (margins[:, 0] < 0).astype(np.int64) if response_type == "outcomes" else margins * [1, -1]
    if class_indices is None:
        return get_decision_rule(model).compute_outcomes(margins)
    if response_type == "outcomes":
        return class_indices[get_decision_rule(model).compute_outcomes(margins)]
    class_count = len(context.dataset.classes or ())
    if response_type == "probabilities":
        return expand_class_columns(
            get_decision_rule(model).compute_probabilities(margins), class_indices, class_count, 0.0
        )
    return expand_class_columns(
        get_decision_rule(model).compute_decisions(margins), class_indices, class_count
    )


def _score_fits(
    context: SearchContext, fold: PreparedFold, fits: Sequence[FitResult], limits: ResourceLimits
) -> list[Trial]:
    expansion, models = _build_joint_expansion(fold.training, fits), [fit.model for fit in fits]
    metric, class_indices = context.scoring.metric, None
    if context.dataset.classes:
        index_by_label = {label: index for index, label in enumerate(context.dataset.classes)}
        class_indices = np.array([index_by_label[label] for label in fold.training.classes or ()])

    def predict_chunk(row_slice: slice) -> list[Array | None]:
        limits.check_cancelled()
        model_margins = np.split(expansion.evaluate(fold.validation_matrix[row_slice]), len(models))
        return [
            _compute_metric_input(context, model, class_indices, margins.T)
            if np.isfinite(margins).all()
            else None
            for model, margins in zip(models, model_margins, strict=True)
        ]

    def build_trial(model: Model, chunk_responses: Sequence[Array | None]) -> Trial:
        finite_responses = [response for response in chunk_responses if response is not None]
        if len(finite_responses) < len(chunk_responses):
            return Trial("overflow", "a validation row overflows the kernel; scale the data, or lower gamma")
        responses, support_vector_count = np.concatenate(finite_responses), model.alphas.shape[1]
        if context.scoring.scores_after_adjustment:
            return Trial("ok", support_vector_count=support_vector_count, decisions=responses)
        if math.isnan(score := metric.score(fold.y_true, responses, fold.weights)):
            return Trial("not scored", format_undefined_metric(context))
        return Trial("ok", "", score, support_vector_count)

    row_costs = expansion.row_seconds, expansion.row_bytes, expansion.strip_rows
    responses = parallel_map(predict_chunk, *plan_chunks(len(fold.y_true), *row_costs, limits.threads))
    return [
        build_trial(model, chunk_responses)
        for model, chunk_responses in zip(models, zip(*responses, strict=True), strict=True)
    ]


def fit_fold(context: SearchContext, task: PathTask, limits: ResourceLimits) -> Model:
    """Fit the task's only candidate, which must be known to be feasible."""
    fit_options = context.get_fit_options(task.path[0])
    data = context.get_prepared_fold(task.fold, limits).training.replace_kernel(fit_options)
    results = solve_subproblems(data, range(data.subproblem_count), [fit_options], limits, certify=False)
    return assemble_model(data, context.dataset, fit_options, [path[0] for path in results]).model


def run_path_task(context: SearchContext, task: PathTask, limits: ResourceLimits) -> dict[Candidate, Trial]:
    fraction = task.fold.fraction
    trials = {
        candidate: context.failures[fraction, candidate]
        for candidate in task.path
        if (fraction, candidate) in context.failures
    }
    if not (path := [candidate for candidate in task.path if candidate not in trials]):
        return trials
    fold = context.get_prepared_fold(task.fold, limits)
    if read_clock() >= limits.deadline:
        return trials
    fit_path = partial(_fit_path, context, path=path, limits=limits)
    if task.uses_cached_products:
        fits_or_failures = context.products.call_with_products(task.fold, fold.training, limits, fit_path)
    else:
        fits_or_failures = fit_path(fold.training)
    trials |= {candidate: trial for candidate, trial in fits_or_failures.items() if isinstance(trial, Trial)}
    if fits := {candidate: fit for candidate, fit in fits_or_failures.items() if isinstance(fit, FitResult)}:
        trials |= zip(fits, _score_fits(context, fold, list(fits.values()), limits), strict=True)
    for candidate, trial in trials.items():
        if trial.status not in ("ok", "out of time"):
            context.failures[fraction, candidate] = trial
    return trials
