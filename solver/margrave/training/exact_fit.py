"""The exact fit behind `train`, repeated with balanced class weights if a class has near-zero recall."""

from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.dataset import Dataset
from margrave.encoding import EncodedRows
from margrave.formatting import format_list
from margrave.model import Model, get_decision_rule
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.runner import Runner
from margrave.progress import Progress
from margrave.training.fit_options import FitOptions
from margrave.training.fit_time import get_long_fit_warning
from margrave.training.novelty import apply_default_novelty_threshold
from margrave.training.pipeline import fit_dataset
from margrave.training.preprocessing import TrainingData, prepare_training_data
from margrave.training.subproblems import SubproblemBatch, SubproblemResult
from margrave.training.threshold import apply_positive_class

# Above this subproblem count, scoring is slower than fitting, so a row that is misclassified in any
# subproblem counts as an error.
MAX_SCORED_SUBPROBLEMS = 5000
_MIN_CLASS_RECALL = 0.1  # on the training rows


class RowPredictions(NamedTuple):
    y_pred: Array
    decisions: Floats | None  # None unless there is exactly one subproblem


class ExactFit(NamedTuple):
    """A model and its predictions on the training rows of nonzero weight, mostly reused from the solver."""

    model: Model
    fit_options: FitOptions  # with automatic values resolved
    y_true: Array  # indices into model.classes, or regression targets
    weights: Floats
    predictions: RowPredictions
    leave_one_out_predictions: RowPredictions  # pessimistic: each row's own kernel term is subtracted


def apply_default_kernel(fit_options: FitOptions, dataset: Dataset) -> FitOptions:
    """Select the linear kernel for all-text data, where it is as accurate as any other and faster.

    Call this only if the user specified no kernel.
    """
    layout = dataset.encoder.layout
    is_text = len(layout.get_features_of_type("text")) == layout.feature_count and dataset.task != "novelty"
    return replace(fit_options, kernel="linear") if is_text and fit_options.gamma == "scale" else fit_options


def append_notes(model: Model, *notes: str) -> Model:
    return replace(
        model, summary=msgspec.structs.replace(model.summary, notes=(*model.summary.notes, *notes))
    )


def _predict_multiclass_training_rows(
    model: Model, data: TrainingData, results: list[SubproblemResult]
) -> list[RowPredictions]:
    """Return the model's predictions and the leave-one-out predictions.

    A row on the correct side in every subproblem is classified correctly, so only the others are scored.
    """
    batch = SubproblemBatch.from_training_data(data, list(range(data.subproblem_count)))

    def find_uncertain_rows(margins: list[Floats]) -> Indices:
        return np.unique(batch.rows[(np.concatenate(margins) > 0) != batch.positive_mask])

    def mark_misclassified(rows: Indices) -> Array:
        y_pred = data.targets.copy()
        y_pred[rows] = y_pred[rows] == 0  # any incorrect class
        return y_pred

    rows = find_uncertain_rows([result.margins for result in results])
    y_pred = mark_misclassified(rows)
    if len(rows) and len(results) <= MAX_SCORED_SUBPROBLEMS:
        encoded = EncodedRows(data.matrix[rows], {}, {})
        y_pred[rows] = model.score(encoded, threads=data.threads, count_out_of_support=False).outcomes
    leave_one_out_y_pred = mark_misclassified(
        find_uncertain_rows([result.leave_one_out_margins for result in results])
    )
    return [RowPredictions(y_pred, None), RowPredictions(leave_one_out_y_pred, None)]


def _predict_training_rows(
    model: Model, data: TrainingData, results: list[SubproblemResult]
) -> list[RowPredictions]:
    """Return the model's predictions and the leave-one-out predictions."""
    if len(results) > 1:
        return _predict_multiclass_training_rows(model, data, results)
    kernel_sums = np.array([results[0].margins, results[0].leave_one_out_margins]) - results[0].bias
    decisions = kernel_sums * data.target_std + model.biases[0]
    return [
        RowPredictions(get_decision_rule(model).compute_outcomes(values[:, None]), values)
        for values in decisions
    ]


def _find_low_recall_classes(fit: ExactFit, results: list[SubproblemResult]) -> list[int]:
    """Return the minority classes with recall below `_MIN_CLASS_RECALL`, ignoring any threshold."""
    y_pred = fit.predictions.y_pred if len(results) > 1 else results[0].margins > 0
    class_totals = np.bincount(fit.y_true, fit.weights)
    true_positives = np.bincount(fit.y_true, fit.weights * (y_pred == fit.y_true))
    return np.flatnonzero(
        (true_positives < _MIN_CLASS_RECALL * class_totals) & (class_totals < class_totals.mean())
    ).tolist()


def fit_exact(
    dataset: Dataset, fit_options: FitOptions, runner: Runner, limits: ResourceLimits, progress: Progress
) -> ExactFit:
    """Fit an exact model, and refit with balanced class weights if a minority class has near-zero recall.

    Raises `UnconvergedFitError` if the solver does not converge.
    """
    fit_options = (
        apply_default_novelty_threshold(fit_options)
        if dataset.task == "novelty"
        else apply_positive_class(fit_options, dataset)
    )
    data = prepare_training_data(dataset, fit_options)
    if warning := get_long_fit_warning(data, fit_options, limits):
        progress.warn(warning)
    on_progress = progress.create_fit_callback(fit_options.tol)
    model, results = fit_dataset(
        dataset, fit_options, limits, data=data, runner=runner, on_progress=on_progress
    )
    y_true = data.targets if data.classes else data.targets * data.target_std + data.target_mean
    exact_fit = ExactFit(
        model, fit_options, y_true, data.row_weights, *_predict_training_rows(model, data, results)
    )
    can_reweight = data.classes and fit_options.class_weight in (None, "auto")
    if not (can_reweight and (low_recall_classes := _find_low_recall_classes(exact_fit, results))):
        return exact_fit
    class_names = format_list([(data.classes or ())[index] for index in low_recall_classes], 5)
    del data, model, results
    progress.start_stage("Refitting with balanced class weights")
    exact_fit = fit_exact(dataset, replace(fit_options, class_weight="balanced"), runner, limits, progress)
    note = f"Refitted with balanced class weights: without them, {class_names} was almost never predicted."
    return exact_fit._replace(model=append_notes(exact_fit.model, note))
