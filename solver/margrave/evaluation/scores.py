"""An evaluation's scores and their constant-predictor baselines. An undefined score is None."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import coo_array

from margrave.arrays import Array, Floats
from margrave.evaluation.predictions import Predictions
from margrave.metrics import formulas
from margrave.metrics.baseline import (
    compute_classification_baselines,
    compute_detection_baselines,
    compute_regression_baseline,
)
from margrave.metrics.formulas import RATIO_METRICS, ClassCounts, convert_finite_or_none
from margrave.model.parts import Label

Scores = dict[str, Any]  # JSON-compatible

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "f1_macro": "Macro F1",
    "r2": "R2",
    "rmse": "RMSE",
    "mae": "MAE",
    "flagged_share": "Fraction flagged",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "roc_auc": "ROC AUC",
    "pr_auc": "PR AUC",
    "log_loss": "Log loss",
}
DETECTION_METRICS = ("precision", "recall", "f1")
_UNDEFINED_AUCS: Scores = {"roc_auc": None, "pr_auc": None}


def _divide_or_none(numerator: Any, denominator: Any) -> float | None:
    return float(numerator / denominator) if denominator else None


def _average_defined(values: Sequence[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return _divide_or_none(math.fsum(defined_values), len(defined_values))


def _convert_counts_to_list(values: Array) -> Any:
    """Convert weighted counts to a list, of ints if all are integral."""
    is_integral = (values == np.round(values)).all() and values.max() < 2**53
    return (values.astype(np.int64) if is_integral else values).tolist()


def get_ranking_scores(predictions: Predictions) -> Floats:
    """Return the scores for each class's ROC and PR curves, shape (row_count, class_count)."""
    if predictions.probabilities is None or predictions.decisions.shape[1] == 2:
        return predictions.decisions  # probabilities would add ties where they round to 0 or 1
    return predictions.probabilities


def _compute_aucs(is_positive: Array, y_score: Floats, weights: Floats) -> Scores:
    if is_positive.all() or not is_positive.any():
        return _UNDEFINED_AUCS
    return {
        "roc_auc": convert_finite_or_none(formulas.compute_roc_auc(is_positive, y_score, weights)),
        "pr_auc": convert_finite_or_none(formulas.compute_average_precision(is_positive, y_score, weights)),
    }


def _compute_detection_scores(counts: ClassCounts, class_index: int) -> Scores:
    return {
        name: _divide_or_none(*RATIO_METRICS[name](*(array[class_index] for array in counts)))
        for name in DETECTION_METRICS
    }


def _attach_baseline(scores: Scores, baseline: Scores) -> Scores:
    return scores | {"baseline": {name: baseline[name] for name in baseline if scores.get(name) is not None}}


def compute_classification_scores(
    y_true: Array,
    predictions: Predictions,
    weights: Floats,
    classes: Sequence[Label],
    positive_index: int | None,
) -> Scores:
    """Compute overall and per-class scores. The model's classes, one per decision column, lead `classes`."""
    y_score = get_ranking_scores(predictions)
    model_class_count = y_score.shape[1]
    counts = ClassCounts.from_predictions(y_true, predictions.outcomes, weights, len(classes))
    per_class = [
        {"class": label, "rows": support}
        | _compute_detection_scores(counts, index)
        | (
            _compute_aucs(y_true == index, y_score[:, index], weights)
            if index < model_class_count
            else _UNDEFINED_AUCS
        )
        for index, (label, support) in enumerate(
            zip(classes, _convert_counts_to_list(counts.actual), strict=True)
        )
    ]
    log_loss = None
    if predictions.probabilities is not None and y_true.max() < model_class_count:
        log_loss = convert_finite_or_none(
            formulas.compute_log_loss(y_true, predictions.probabilities, weights)
        )
    scores: Scores = {
        "accuracy": float(formulas.compute_accuracy(y_true, predictions.outcomes, weights)),
        "balanced_accuracy": float(formulas.compute_balanced_accuracy(y_true, predictions.outcomes, weights)),
        "f1_macro": float(
            formulas.compute_ratio_metric("f1", "macro", y_true, predictions.outcomes, weights)
        ),
        **{name: _average_defined([row[name] for row in per_class]) for name in _UNDEFINED_AUCS},
        "log_loss": log_loss,
    }
    if positive_index is not None:
        scores |= {name: per_class[positive_index][name] for name in (*_UNDEFINED_AUCS, *DETECTION_METRICS)}
        scores["positive"] = classes[positive_index]
    confusion = coo_array((weights, (y_true, predictions.outcomes)), shape=(len(classes),) * 2).toarray()
    class_details = {
        "classes": list(classes),
        "confusion_matrix": _convert_counts_to_list(confusion),
        "per_class": per_class,
    }
    baselines = compute_classification_baselines(counts.actual, model_class_count, positive_index)
    return _attach_baseline(scores, baselines) | class_details


def compute_regression_scores(y_true: Floats, y_pred: Floats, weights: Floats) -> Scores:
    with np.errstate(all="ignore"):
        baselines = {
            metric: convert_finite_or_none(compute_regression_baseline(metric, y_true, weights))
            for metric in ("r2", "rmse", "mae")
        }
        has_r2 = baselines["rmse"] and np.ptp(y_true)
        scores = {
            "r2": convert_finite_or_none(formulas.compute_r2(y_true, y_pred, weights)) if has_r2 else None,
            "rmse": convert_finite_or_none(formulas.compute_rmse(y_true, y_pred, weights)),
            "mae": convert_finite_or_none(formulas.compute_mae(y_true, y_pred, weights)),
        }
    return _attach_baseline(scores, baselines)


def compute_novelty_scores(anomaly_mask: Array | None, predictions: Predictions, weights: Floats) -> Scores:
    flagged_mask = predictions.outcomes < 0
    scores: Scores = {"flagged_share": _divide_or_none(weights[flagged_mask].sum(), weights.sum())}
    if anomaly_mask is None:
        return _attach_baseline(scores, {})
    anomaly_mask = anomaly_mask.astype(bool)
    counts = ClassCounts.from_predictions(
        anomaly_mask.astype(np.int64), flagged_mask.astype(np.int64), weights
    )
    scores |= _compute_aucs(anomaly_mask, -predictions.decisions, weights)
    scores |= _compute_detection_scores(counts, 1)
    return _attach_baseline(scores, compute_detection_baselines(float(counts.actual[1] / weights.sum())))
