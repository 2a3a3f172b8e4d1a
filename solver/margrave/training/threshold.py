"""Binary classification: resolve the positive class, and find the decision threshold that maximizes F1."""

from dataclasses import replace

import numpy as np

from margrave.arrays import Array, Floats
from margrave.dataset import Dataset
from margrave.dataset.class_weights import resolve_positive_class, sum_weights_by_class
from margrave.errors import InputError
from margrave.formatting import format_value
from margrave.model import Model
from margrave.training.calibration import compute_margin_std
from margrave.training.fit_options import FitOptions

# The smoothing bandwidth is _BANDWIDTH_FACTOR * std(decisions) * positive_count ** -0.2.
_BANDWIDTH_FACTOR, _BINS_PER_BANDWIDTH = 0.3, 4


def apply_positive_class(fit_options: FitOptions, dataset: Dataset) -> FitOptions:
    """Return `fit_options` with `positive` set to one of the dataset's two labels, so that all folds agree."""
    if dataset.classes is None:
        return fit_options
    totals = sum_weights_by_class(dataset)
    positive = resolve_positive_class(fit_options.positive, dataset.classes, totals)
    if fit_options.positive is None and positive is not None and isinstance(fit_options.threshold, float):
        second_class = dataset.classes[totals.nonzero()[0][1]]
        if positive != second_class:
            raise InputError(
                f"threshold={fit_options.threshold:g} is ambiguous: it could apply to the minority class, "
                f"{format_value(positive)}, or the second class, {format_value(second_class)}. "
                "Choose one with --positive."
            )
    return replace(fit_options, positive=positive)


def find_best_f1_threshold(
    decisions: Floats, is_second_class: Array, weights: Floats, positive_index: int
) -> float:
    """Return the decision threshold that maximizes the smoothed F1 of class `positive_index`.

    Predictions near the threshold are smoothed by a sigmoid, because the maximum of the raw F1 is mostly
    noise.
    """
    sign, is_positive = 2 * positive_index - 1, is_second_class == positive_index
    bandwidth = _BANDWIDTH_FACTOR * compute_margin_std(decisions) * max(int(is_positive.sum()), 1) ** -0.2
    if not bandwidth:
        return 0.0
    # Bin the decision values in units of the bandwidth, so that the cost does not grow with the row count.
    bin_centers, bin_indices = np.unique(
        (sign * decisions / bandwidth * _BINS_PER_BANDWIDTH).round() / _BINS_PER_BANDWIDTH,
        return_inverse=True,
    )
    thresholds = (bin_centers[1:] + bin_centers[:-1]) / 2
    # The sigmoid, written with tanh because scipy.special is slow to import.
    soft_predictions = (1 + np.tanh((bin_centers - thresholds[:, None]) / 2)) / 2
    bin_weights = np.bincount(bin_indices, weights)
    positive_weights = np.bincount(bin_indices, weights * is_positive)
    f1 = 2 * (soft_predictions @ positive_weights) / (soft_predictions @ bin_weights + positive_weights.sum())
    return float(sign * bandwidth * thresholds[f1.argmax()])


def apply_threshold(model: Model, threshold: float) -> Model:
    """Return `model` with `threshold` subtracted from its decision values. Probabilities are unchanged."""
    platt = model.platt
    if platt is not None:
        platt = np.column_stack([platt[:, 0], platt[:, 1] + platt[:, 0] * threshold])
    return replace(model, biases=model.biases - threshold, platt=platt)
