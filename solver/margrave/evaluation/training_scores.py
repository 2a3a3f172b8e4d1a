"""Training-set scores, computed at almost no cost from the predictions that the solver already has."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from margrave.arrays import Array
from margrave.dataset import Dataset
from margrave.dataset.sampling import select_rows
from margrave.dataset.splits import (
    compute_forward_baselines,
    is_constrained,
    is_forward,
    make_sampled_folds,
    select_independent_targets,
)
from margrave.errors import InputError, NotConvergedError
from margrave.metrics.baseline import compute_forward_scores, format_baseline_warning, is_better_than_baseline
from margrave.metrics.predictions import LabeledPredictions
from margrave.metrics.scorers import get_default_metric
from margrave.model import EncodedRows, Model, get_decision_rule
from margrave.model.parts import Score
from margrave.parallel.limits import ResourceLimits
from margrave.training.exact_fit import MAX_SCORED_SUBPROBLEMS, ExactFit, RowPredictions
from margrave.training.pipeline import fit_dataset

_FOLD_COUNT, _MIN_ROWS, _MAX_ROWS = 3, 60, 9000
# Discounts the gain over the baseline. Folds share training rows, so their pooled score varies about 1.4
# times as much as a test score.
_GAIN_DISCOUNT = 0.7
# The leave-one-out test needs at least this fraction of the rows to be alone in their group.
_MIN_UNGROUPED_FRACTION = 0.8


def _label_predictions(fit: ExactFit, predictions: RowPredictions) -> LabeledPredictions:
    class_count = len(fit.model.classes or ())
    return LabeledPredictions(
        fit.y_true,
        predictions.y_pred,
        fit.weights,
        predictions.decisions,
        class_count,
        get_decision_rule(fit.model).positive_index,
    )


def _cross_validate(
    fit: ExactFit, dataset: Dataset, metric: str, limits: ResourceLimits
) -> tuple[Score, Array] | None:
    """Return the out-of-fold score and the independent targets, or None if cross-validation is not possible."""
    fit_options, fold_outputs = replace(fit.fit_options, probability=False, threshold=None), []
    if not (folds := make_sampled_folds(dataset, _FOLD_COUNT, _MAX_ROWS, fit_options.seed)):
        return None
    for training_rows, rows in folds:
        try:
            model = fit_dataset(select_rows(dataset, training_rows), fit_options, limits).model
        except InputError, NotConvergedError:
            return None
        if model.classes != dataset.classes:
            return None
        score_result = model.score(
            EncodedRows(model.encoder.transform(dataset.matrix[rows]), {}, {}), ("predict", "decision")
        )
        fold_outputs.append((rows, score_result.outcomes, score_result.arrays[1]))
    rows, y_pred, decisions = map(np.concatenate, zip(*fold_outputs, strict=True))
    y_true, weights = np.asarray(dataset.targets)[rows], dataset.get_sample_weights()[rows]
    # the other class has one row, which is never held out
    if dataset.classes and not np.ptp(y_true):
        return None
    if baselines := compute_forward_baselines(dataset, folds):
        fold_sizes = [len(fold.validation) for fold in folds]
        return compute_forward_scores(y_true, y_pred, weights, fold_sizes, baselines)[metric], y_true
    out_of_fold = _label_predictions(
        fit._replace(y_true=y_true, weights=weights), RowPredictions(y_pred, decisions)
    )
    return out_of_fold.compute_summary_scores([metric])[metric], select_independent_targets(dataset, rows)


def _passes_leave_one_out_test(fit: ExactFit, dataset: Dataset, metric: str) -> bool:
    """Return whether the leave-one-out predictions beat the baseline, on the rows for which they are valid.

    They are invalid for a row whose group has other rows, and for every row of a time split.
    """
    y_pred, decisions = fit.leave_one_out_predictions
    if is_constrained(dataset.split):
        rows = np.flatnonzero(dataset.get_sample_weights())
        # The lengths differ if a class has zero weight.
        if is_forward(dataset.split) or len(rows) != len(y_pred):
            return False
        groups = np.asarray(dataset.split.groups)[rows]
        mask = np.bincount(groups)[groups] == 1
        if mask.mean() < _MIN_UNGROUPED_FRACTION or not np.ptp(fit.y_true[mask]):
            return False
        fit = fit._replace(y_true=fit.y_true[mask], weights=fit.weights[mask])
        y_pred, decisions = y_pred[mask], None if decisions is None else decisions[mask]
    scores = _label_predictions(fit, RowPredictions(y_pred, decisions)).compute_summary_scores(
        ["balanced_accuracy", "accuracy"] if dataset.classes else ["r2"]
    )
    return is_better_than_baseline(metric, scores, fit.y_true)


def _run_baseline_test(
    fit: ExactFit, dataset: Dataset, scores: dict[str, Score], limits: ResourceLimits
) -> str | None:
    """Return a warning if the model is no better than a constant predictor, else None.

    Training scores may reflect overfitting, so cross-validate if the leave-one-out predictions fail the test.
    """
    task, metric = fit.model.task, next(iter(scores))
    if not is_better_than_baseline(metric, scores, fit.y_true):
        return format_baseline_warning(task, "training")
    if len(fit.y_true) < _MIN_ROWS or len(fit.model.biases) > MAX_SCORED_SUBPROBLEMS:
        return None
    if _passes_leave_one_out_test(fit, dataset, metric):
        return None
    if (result := _cross_validate(fit, dataset, metric, limits)) is None:
        return None
    score, y_true = result
    value, baseline = structs.astuple(score)
    if value is None or baseline is None:
        return None
    discounted_score = Score(baseline + _GAIN_DISCOUNT * (value - baseline), baseline)
    if is_better_than_baseline(metric, {metric: discounted_score}, y_true):
        return None
    detail = f" ({metric} {value:.3f} against {baseline:.3f}): its training scores are due to overfitting"
    return format_baseline_warning(task, "out-of-fold", detail)


def attach_training_scores(fit: ExactFit, dataset: Dataset, limits: ResourceLimits) -> Model:
    """Return `fit.model` with its training scores and any baseline warning in the summary."""
    model, warning = fit.model, None
    if model.task == "novelty":
        scores = {"flagged_share": Score(float(np.average(fit.predictions.y_pred < 0, weights=fit.weights)))}
    else:
        metric_names = ["accuracy", "balanced_accuracy"] if model.classes else ["r2", "rmse"]
        if model.classes:
            metric_names.insert(0, get_default_metric(model.task, np.bincount(fit.y_true, fit.weights)))
            metric_names += ["f1", "roc_auc"] if len(model.classes) == 2 else []
        scores = _label_predictions(fit, fit.predictions).compute_summary_scores(metric_names)
        warning = _run_baseline_test(fit, dataset, scores, limits)
    summary = structs.replace(
        model.summary,
        scores=scores,
        scored_on="training",
        beats_guessing=None if model.task == "novelty" else warning is None,
        warnings=(warning,) if warning else (),
    )
    return replace(model, summary=summary)
