"""A model's predictions for labeled rows, with the scores and standard errors that summaries record."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats
from margrave.metrics import formulas
from margrave.metrics.baseline import compute_classification_baselines, compute_regression_baseline
from margrave.model.parts import Score

_PREDICTION_FORMULAS: dict[str, Callable[[Array, Array, Floats], float]] = {
    "accuracy": formulas.compute_accuracy,
    "balanced_accuracy": formulas.compute_balanced_accuracy,
    "r2": formulas.compute_r2,
    "rmse": formulas.compute_rmse,
}


def _compute_mean_influences(values: Array, weights: Floats) -> Floats:
    normalized_weights = weights / weights.sum()
    return normalized_weights * (values - normalized_weights @ values)


class LabeledPredictions(NamedTuple):
    """Arrays of shape (row_count,). For a classifier, `y_true` and `y_pred` are class indices."""

    y_true: Array
    y_pred: Array
    weights: Floats
    decisions: Floats | None = None  # positive for class 1; required only for "roc_auc"
    class_count: int = 0  # 0 for regression
    positive_index: int | None = None  # required only for "f1"

    def compute_score(self, metric: str) -> float:
        """Return the score for "roc_auc", "f1" or a key of `_PREDICTION_FORMULAS`; NaN if undefined."""
        y_true, y_pred, weights = self.y_true, self.y_pred, self.weights
        with np.errstate(all="ignore"):
            if metric == "roc_auc":
                return float(formulas.compute_roc_auc(y_true == 1, np.asarray(self.decisions), weights))
            if metric == "f1":
                assert self.positive_index is not None
                return formulas.compute_ratio_metric(metric, self.positive_index, y_true, y_pred, weights)
            return float(_PREDICTION_FORMULAS[metric](y_true, y_pred, weights))

    def compute_summary_scores(self, metrics: Sequence[str]) -> dict[str, Score]:
        """Return the score and the baseline for each of `metrics`."""
        if self.class_count:
            class_totals = np.bincount(self.y_true, self.weights, self.class_count)
            baselines = compute_classification_baselines(class_totals, self.class_count, self.positive_index)
        else:
            baselines = {
                metric: compute_regression_baseline(metric, self.y_true, self.weights) for metric in metrics
            }
        return {
            metric: Score(
                *map(formulas.convert_finite_or_none, (self.compute_score(metric), baselines[metric]))
            )
            for metric in dict.fromkeys(metrics)
        }

    def compute_influences(self, metric: str) -> Floats:
        """Return each row's contribution to the sampling error of a default metric.

        The norm of the difference between two models' influences is the standard error of their paired
        score difference.
        """
        y_true, y_pred, weights = self.y_true, self.y_pred, self.weights
        if metric == "roc_auc":
            return self._compute_roc_auc_influences()
        if metric == "r2":
            std = formulas.compute_std(y_true, weights) or 1.0
            return _compute_mean_influences(-np.square((y_pred - y_true) / std), weights)
        if metric == "balanced_accuracy":
            weights = weights / np.bincount(y_true, weights)[y_true]
        return _compute_mean_influences(y_pred == y_true, weights)

    def _compute_roc_auc_influences(self) -> Floats:
        """Use DeLong's placement values: the fraction of the other class that each row ranks correctly."""
        is_positive, ranks = self.y_true == 1, formulas.compute_dense_ranks(np.asarray(self.decisions))
        positives, negatives = formulas.sum_weights_by_rank(is_positive, ranks, self.weights)
        influences = np.empty(len(ranks))
        for class_mask, placement_values in (
            (is_positive, formulas.sum_weights_below(negatives) / negatives.sum()),
            (~is_positive, 1 - formulas.sum_weights_below(positives) / positives.sum()),
        ):
            influences[class_mask] = _compute_mean_influences(
                placement_values[ranks[class_mask]], self.weights[class_mask]
            )
        return influences
