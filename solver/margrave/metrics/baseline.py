"""The scores of a constant predictor, and the test of whether a model's are significantly higher."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from margrave.arrays import Array, Floats
from margrave.metrics import formulas
from margrave.model.parts import Score, Task

_CRITICAL_Z = 1.645  # one-sided test at the 5% significance level
_MIN_R2 = 0.005
_MAX_RELATIVE_ERROR = 0.96  # limit on (1 - balanced accuracy) / (1 - baseline)


def compute_detection_baselines(prevalence: float) -> dict[str, float]:
    """Return the scores of always predicting a class that has this `prevalence`."""
    return {
        "precision": prevalence,
        "recall": 1.0,
        "f1": 2 * prevalence / (1 + prevalence),
        "roc_auc": 0.5,
        "pr_auc": prevalence,
    }


def compute_classification_baselines(
    class_totals: Array, model_class_count: int, positive_index: int | None
) -> dict[str, float]:
    """Return the best constant predictor's scores. The model has the first `model_class_count` classes."""
    prevalences = class_totals / class_totals.sum()
    nonzero_prevalences, max_prevalence = prevalences[prevalences > 0], float(prevalences.max())
    return {
        "accuracy": max_prevalence,
        "balanced_accuracy": 1 / len(nonzero_prevalences),
        "f1_macro": compute_detection_baselines(max_prevalence)["f1"] / len(nonzero_prevalences),
        "roc_auc": 0.5,
        "pr_auc": fmean(list(filter(None, prevalences[:model_class_count])) or [0.0]),
        "log_loss": abs(float(nonzero_prevalences @ np.log(nonzero_prevalences))),
    } | ({} if positive_index is None else compute_detection_baselines(float(prevalences[positive_index])))


def compute_regression_baseline(metric: str, y_true: Floats, sample_weight: Floats) -> float:
    """Return the best constant predictor's "r2" or "rmse" (the mean's), or "mae" (the median's)."""
    if metric == "mae":
        median = np.quantile(y_true, 0.5, weights=sample_weight, method="inverted_cdf")
        return formulas.compute_mae(y_true, median, sample_weight)
    return formulas.compute_std(y_true, sample_weight) if metric == "rmse" else 0.0


def compute_forward_scores(
    y_true: Floats,
    y_pred: Floats,
    weights: Floats,
    fold_sizes: Sequence[int],
    training_means: Sequence[float],
) -> dict[str, Score]:
    """Return "r2", "rmse" and "mae" for the concatenated validation rows of forward folds.

    R² is relative to the variance within the folds, because a trend between them would inflate it. The baseline
    predicts each fold's entry of `training_means`: the mean of later rows is unknown to any model.
    """
    fold_indices = np.repeat(np.arange(len(fold_sizes)), fold_sizes)
    fold_means = np.bincount(fold_indices, weights * y_true) / np.bincount(fold_indices, weights)
    predictions = y_pred, np.asarray(training_means)[fold_indices]
    with np.errstate(all="ignore"):
        rmse = np.array([formulas.compute_rmse(y_true, values, weights) for values in predictions])
        r2 = 1 - (rmse / formulas.compute_rmse(y_true, fold_means[fold_indices], weights)) ** 2
        mae = np.array([formulas.compute_mae(y_true, values, weights) for values in predictions])
    return {
        name: Score(*map(formulas.convert_finite_or_none, values.tolist()))
        for name, values in (("r2", r2), ("rmse", rmse), ("mae", mae))
    }


def _compute_null_standard_error(metric: str, baseline: float, class_counts: Array) -> float:
    """Return the standard error of `metric` for predictions that are independent of the true class."""
    if metric == "roc_auc":
        return math.sqrt((1 / class_counts).sum() / 12)
    variance_factor = (
        (1 / class_counts).mean() / len(class_counts)
        if metric == "balanced_accuracy"
        else 1 / class_counts.sum()
    )
    return math.sqrt(baseline * (1 - baseline) * variance_factor)


def _has_significant_accuracy(scores: Mapping[str, Score], y_true: Array) -> bool:
    """Return whether accuracy alone rules out a constant predictor.

    Classes of one or two rows dominate the standard error of balanced accuracy, but not that of accuracy.
    """
    match scores.get("accuracy"):
        case Score(float(value), float(baseline)) if value >= 1 - _MAX_RELATIVE_ERROR * (1 - baseline):
            standard_error = _compute_null_standard_error("accuracy", baseline, np.bincount(y_true))
            return value > baseline + _CRITICAL_Z * standard_error
    return False


def is_better_than_baseline(metric: str, scores: Mapping[str, Score], y_true: Array | None) -> bool:
    """Return whether `scores[metric]` significantly exceeds its baseline, or True if that is undefined.

    If `scores` has balanced accuracy, a model that ranks well but predicts almost only one class also fails.
    """
    if y_true is None or not np.ptp(y_true.astype(float)):
        return True
    if metric == "balanced_accuracy" and _has_significant_accuracy(scores, y_true):
        return True
    match scores.get("balanced_accuracy"):
        case Score(float(value), float(baseline)) if value < 1 - _MAX_RELATIVE_ERROR * (1 - baseline):
            return False
    match scores.get(metric):
        case Score(float(value), baseline_r2) if metric == "r2":
            return 1 - value < (1 - _MIN_R2) * (1 - (baseline_r2 or 0.0))
        case Score(float(value), float(baseline)):
            class_counts = np.bincount(y_true)
            standard_error = _compute_null_standard_error(metric, baseline, class_counts[class_counts > 0])
            return value > baseline + min(_CRITICAL_Z * standard_error, (1 - baseline) / 2)
    return True


def format_baseline_warning(task: Task, split: str, detail: str = "") -> str:
    """Return the warning for a model that fails `is_better_than_baseline` on the rows of `split`."""
    constant = "the mean" if task == "regress" else "the same class"
    return (
        f"The model is no better than the baseline of always predicting {constant}, on {split} rows{detail}."
    )
