"""Adjustments fitted to out-of-fold decision values: a decision threshold, or a linear calibration."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec import structs

from margrave.arrays import Array, Floats
from margrave.model import Model
from margrave.training.threshold import apply_threshold, find_best_f1_threshold

# A line fitted to noise explains the squared error of about two rows. It must explain this many to be
# significant.
_SIGNIFICANCE_ROWS = 6
_SLOPE_BOUNDS = 0.5, 2.0


class FoldDecisions(NamedTuple):
    """A fold's validation decision values and targets, for a model with one subproblem."""

    decisions: Floats
    y_true: Array  # regression targets, or a mask of the second class
    weights: Floats


class Adjustment(NamedTuple):
    """The affine map `slope * decision + shift`."""

    slope: float = 1.0
    shift: float = 0.0

    def apply(self, model: Model) -> Model:
        if self.slope == 1:
            return apply_threshold(model, -self.shift) if self.shift else model
        tube = model.summary.tube and model.summary.tube * self.slope
        biases, summary = model.biases * self.slope + self.shift, structs.replace(model.summary, tube=tube)
        return replace(model, alphas=model.alphas * self.slope, biases=biases, summary=summary)


def _fit_linear_calibration(decisions: Floats, y_true: Floats, weights: Floats) -> Adjustment:
    """Regress `y_true` on `decisions`, shrinking toward the identity by the fraction attributable to noise.

    SVR estimates the conditional median, but the mean minimizes squared error; they differ for skewed
    targets.
    """
    scale = float(np.abs(y_true).max()) or 1.0
    normalized_weights, residuals = weights / weights.sum(), (y_true - decisions) / scale
    mean_decision = float(normalized_weights @ decisions)
    mean_residual = float(normalized_weights @ residuals)
    centered = (decisions - mean_decision) / scale
    variance = float(normalized_weights @ centered**2)
    slope_delta = (
        float(np.clip(1 + normalized_weights @ (centered * residuals) / variance, *_SLOPE_BOUNDS)) - 1
        if variance
        else 0.0
    )
    residual_variance = float(normalized_weights @ (residuals - mean_residual - slope_delta * centered) ** 2)
    explained_variance = float(normalized_weights @ residuals**2) - residual_variance
    noise_variance = _SIGNIFICANCE_ROWS * residual_variance / len(y_true)
    if explained_variance <= noise_variance:
        return Adjustment()
    shrinkage = 1 - noise_variance / explained_variance
    return Adjustment(
        1 + shrinkage * slope_delta, shrinkage * (mean_residual * scale - slope_delta * mean_decision)
    )


def fit_adjustment(folds: Sequence[FoldDecisions], positive_index: int | None) -> Adjustment:
    """Fit a threshold to the pooled `folds`, or a linear calibration if `positive_index` is None."""
    if not folds:
        return Adjustment()
    decisions, y_true, weights = map(np.concatenate, zip(*folds, strict=True))
    if positive_index is None:
        return _fit_linear_calibration(decisions, y_true, weights)
    return Adjustment(shift=-find_best_f1_threshold(decisions, y_true, weights, positive_index))


def cross_fit_adjustments(
    folds: Sequence[FoldDecisions], positive_index: int | None, is_forward: bool = False
) -> list[Adjustment]:
    """Return, for each fold, the adjustment fitted to all other folds, or to the earlier ones if `is_forward`."""
    return [
        fit_adjustment([*folds[:index], *([] if is_forward else folds[index + 1 :])], positive_index)
        for index in range(len(folds))
    ]
