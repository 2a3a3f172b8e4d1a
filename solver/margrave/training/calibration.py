"""Platt scaling: fit a sigmoid that maps margins to probabilities."""

import math

import numpy as np

from margrave.arrays import Array, Floats
from margrave.jit.compiler import jit, jit_internal

CALIBRATION_FOLD_COUNT = 5
# KKT gap tolerance of the fold fits. Their margins only feed a two-parameter fit, for which this is as good
# as exact.
FOLD_TOL = 0.05
# A slope <= 0 would rank the probabilities opposite to the decision values.
_MIN_SLOPE = 1e-6
_RELATIVE_ROUNDING_ERROR = 1e-12


@jit_internal
def _compute_loss_derivatives(
    slope: float, intercept: float, margins: Floats, soft_targets: Floats, weights: Floats
) -> tuple[float, ...]:
    """Return the log loss, its gradient (2 values) and Hessian (3 values) in `slope` and `intercept`."""
    loss = grad_slope = grad_intercept = hess_cross = 0.0
    hess_slope = hess_intercept = 1e-12
    for i in range(len(margins)):
        logit = slope * margins[i] + intercept
        exp_term = math.exp(-abs(logit))
        loss += weights[i] * (max(logit, 0.0) - soft_targets[i] * logit + math.log(1 + exp_term))
        error = weights[i] * ((1.0 if logit >= 0 else exp_term) / (1 + exp_term) - soft_targets[i])
        curvature = weights[i] * exp_term / ((1 + exp_term) * (1 + exp_term))
        grad_slope, grad_intercept = grad_slope + error * margins[i], grad_intercept + error
        hess_slope += curvature * margins[i] * margins[i]
        hess_cross += curvature * margins[i]
        hess_intercept += curvature
    return loss, grad_slope, grad_intercept, hess_slope, hess_cross, hess_intercept


@jit
def _minimize_log_loss(
    slope: float, intercept: float, margins: Floats, soft_targets: Floats, weights: Floats
) -> tuple[float, float]:
    """Return the optimal (slope, intercept), by Newton's method with step halving."""
    best_loss, slope_step, intercept_step = np.inf, 0.0, 0.0
    for _ in range(200):
        loss, grad_slope, grad_intercept, hess_slope, hess_cross, hess_intercept = _compute_loss_derivatives(
            slope + slope_step, intercept + intercept_step, margins, soft_targets, weights
        )
        if not loss <= best_loss:
            slope_step, intercept_step = slope_step / 2, intercept_step / 2
            continue
        best_loss, slope, intercept = loss, slope + slope_step, intercept + intercept_step
        determinant = hess_slope * hess_intercept - hess_cross * hess_cross
        slope_step = (hess_cross * grad_intercept - hess_intercept * grad_slope) / determinant
        intercept_step = (hess_cross * grad_slope - hess_slope * grad_intercept) / determinant
        if not -(grad_slope * slope_step + grad_intercept * intercept_step) > 1e-10 * loss:
            break
    return slope, intercept


def _compute_margin_scale(margins: Floats) -> float:
    """Return the largest absolute margin, or 1.0 if that is larger."""
    return float(np.abs(margins).max(initial=1.0))


def compute_margin_std(margins: Floats) -> float:
    """Return the standard deviation of `margins`, or 0.0 if they differ only by rounding error."""
    std = float(margins.std())
    return std if std > _RELATIVE_ROUNDING_ERROR * _compute_margin_scale(margins) else 0.0


def fit_platt(margins: Floats, positive_mask: Array, weights: Floats) -> tuple[float, float]:
    """Return the (slope, intercept) of the logit, fitted to Platt's smoothed targets.

    For uninformative `margins`, the sigmoid returns the class prior for every row.
    """
    weights = weights / weights.mean()
    negative_weight, positive_weight = np.bincount(positive_mask, weights, 2).tolist()
    soft_targets = np.where(
        positive_mask, (positive_weight + 1) / (positive_weight + 2), 1 / (negative_weight + 2)
    )
    prior_logit, mean = math.log((positive_weight + 1) / (negative_weight + 1)), float(margins.mean())
    if std := compute_margin_std(margins):
        slope, intercept = _minimize_log_loss(0.0, prior_logit, (margins - mean) / std, soft_targets, weights)
        if slope > _MIN_SLOPE:
            return slope / std, intercept - slope * mean / std
    return _MIN_SLOPE / _compute_margin_scale(margins), prior_logit
