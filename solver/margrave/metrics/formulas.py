"""Weighted metric formulas. An undefined score is NaN.

They match scikit-learn's, whose input validation is slower than a small fit and whose import is slower than
a small search.
"""

import math
from collections.abc import Callable
from itertools import permutations
from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Indices

_MIN_PROBABILITY = np.finfo(np.float64).eps


def convert_finite_or_none(score: float) -> float | None:
    return float(score) if math.isfinite(score) else None


class ClassCounts(NamedTuple):
    """Per-class sums of sample weights."""

    true_positives: Array
    actual: Array
    predicted: Array

    @classmethod
    def from_predictions(
        cls, y_true: Indices, y_pred: Indices, sample_weight: Floats, min_class_count: int = 2
    ) -> ClassCounts:
        class_count = max(int(y_true.max()) + 1, int(y_pred.max()) + 1, min_class_count)
        true_positives = np.bincount(y_true, sample_weight * (y_true == y_pred), class_count)
        return cls(
            true_positives,
            np.bincount(y_true, sample_weight, class_count),
            np.bincount(y_pred, sample_weight, class_count),
        )


# Each maps ClassCounts to (numerator, denominator).
RATIO_METRICS: dict[str, Callable[[Floats, Floats, Floats], tuple[Floats, Floats]]] = {
    "precision": lambda tp, actual, predicted: (tp, predicted),
    "recall": lambda tp, actual, predicted: (tp, actual),
    "f1": lambda tp, actual, predicted: (2 * tp, actual + predicted),
    "jaccard": lambda tp, actual, predicted: (tp, actual + predicted - tp),
}


def compute_ratio_metric(
    name: str, average: str | int, y_true: Indices, y_pred: Indices, sample_weight: Floats
) -> float:
    """Return the metric `name` of `RATIO_METRICS`, with 0/0 taken as 0.

    `average` is a class index, or "micro", "macro" or "weighted" over the classes that occur.
    """
    counts = ClassCounts.from_predictions(y_true, y_pred, sample_weight)
    numerators, denominators = RATIO_METRICS[name](*counts)
    if average == "micro":
        return numerators.sum() / denominators.sum()
    ratios = np.divide(numerators, denominators, out=np.zeros(len(numerators)), where=denominators > 0)
    if isinstance(average, int):
        return ratios[average]
    present_mask = counts.actual + counts.predicted > 0
    return np.average(ratios, weights=counts.actual if average == "weighted" else present_mask)


def compute_accuracy(y_true: Indices, y_pred: Indices, sample_weight: Floats) -> float:
    return np.average(y_true == y_pred, weights=sample_weight)


def compute_balanced_accuracy(y_true: Indices, y_pred: Indices, sample_weight: Floats) -> float:
    true_positives, actual, _ = ClassCounts.from_predictions(y_true, y_pred, sample_weight)
    return float(np.mean(true_positives[actual > 0] / actual[actual > 0]))


def compute_likelihood_ratio(
    positive_index: int, predicted_index: int, y_true: Indices, y_pred: Indices, sample_weight: Floats
) -> float:
    """Return P(`predicted_index` | positive) / P(`predicted_index` | negative), or 1 if undefined."""
    predicted_weights = np.bincount(y_true, sample_weight * (y_pred == predicted_index), 2)
    rates = predicted_weights / np.bincount(y_true, sample_weight, 2)
    ratio = rates[positive_index] / rates[1 - positive_index]
    return ratio if math.isfinite(ratio) else 1.0


def compute_dense_ranks(y_score: Floats) -> Indices:
    return np.unique(y_score, return_inverse=True)[1]


def sum_weights_by_rank(is_positive: Array, ranks: Indices, sample_weight: Floats) -> tuple[Array, Array]:
    """Return the total weights of the positive and of the negative rows at each rank."""
    return np.bincount(ranks, sample_weight * is_positive), np.bincount(ranks, sample_weight * ~is_positive)


def sum_weights_below(rank_weights: Array) -> Array:
    """Return the total weight below each rank, plus half of the weight at that rank."""
    return rank_weights.cumsum() - rank_weights / 2


def compute_roc_auc(is_positive: Array, y_score: Floats, sample_weight: Floats) -> float:
    """Return the probability that a positive row outscores a negative one. Ties count half."""
    positives, negatives = sum_weights_by_rank(is_positive, compute_dense_ranks(y_score), sample_weight)
    return (positives * sum_weights_below(negatives)).sum() / (positives.sum() * negatives.sum())


def compute_average_precision(is_positive: Array, y_score: Floats, sample_weight: Floats) -> float:
    positives, negatives = sum_weights_by_rank(is_positive, compute_dense_ranks(-y_score), sample_weight)
    return (positives * positives.cumsum() / (positives + negatives).cumsum()).sum() / positives.sum()


def compute_multiclass_roc_auc(
    pairwise: bool, weighted: bool, y_true: Indices, y_score: Floats, sample_weight: Floats
) -> float:
    """Return the mean ROC AUC over the classes in `y_true`: one-vs-one if `pairwise`, else one-vs-rest."""
    present_classes = np.unique(y_true)
    if len(present_classes) < 2:
        return math.nan
    aucs, pair_weights = [], []
    pairs = permutations(present_classes, 2) if pairwise else [(index, index) for index in present_classes]
    for positive_class, other_class in pairs:
        pair_mask = (y_true == positive_class) | (y_true == other_class)
        rows = pair_mask if pairwise else slice(None)
        aucs.append(
            compute_roc_auc(
                y_true[rows] == positive_class, y_score[rows, positive_class], sample_weight[rows]
            )
        )
        pair_weights.append(sample_weight[pair_mask].sum())
    return float(np.average(aucs, weights=pair_weights if weighted else None))


def compute_log_loss(y_true: Indices, probabilities: Floats, sample_weight: Floats) -> float:
    true_class_probabilities = probabilities[np.arange(len(y_true)), y_true]
    return np.average(-np.log(true_class_probabilities.clip(_MIN_PROBABILITY, 1)), weights=sample_weight)


def compute_rmse(y_true: Floats, y_pred: Floats | float, sample_weight: Floats) -> float:
    # Scaling by a power of two is exact, and prevents overflow and underflow of the squares.
    scale = math.ldexp(0.5, math.frexp(max(np.abs(y_true).max(), np.abs(y_pred).max()))[1])
    return math.sqrt(np.average((y_true / scale - y_pred / scale) ** 2, weights=sample_weight)) * scale


def compute_std(y_true: Floats, sample_weight: Floats) -> float:
    return compute_rmse(y_true, np.average(y_true, weights=sample_weight), sample_weight)


def compute_mse(y_true: Floats, y_pred: Floats, sample_weight: Floats) -> float:
    return np.square(compute_rmse(y_true, y_pred, sample_weight))


def compute_mae(y_true: Floats, y_pred: Floats | float, sample_weight: Floats) -> float:
    return np.average(np.abs(y_true - y_pred), weights=sample_weight)


def compute_r2(y_true: Floats, y_pred: Floats, sample_weight: Floats) -> float:
    """Return the weighted R². For constant `y_true`, return 1.0 if `y_pred` equals it, else 0.0."""
    if len(y_true) < 2:
        return math.nan
    rmse = compute_rmse(y_true, y_pred, sample_weight)
    std = compute_std(y_true, sample_weight)
    return 1 - np.square(rmse / std) if std else float(rmse == 0)
