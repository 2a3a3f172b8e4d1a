"""The five SVM formulations as `DualProblem`s. `weights` has one value per row; zero excludes the row."""

import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.smo.problem import DualProblem


def _make_single_group(variable_count: int) -> Array:
    return np.zeros(variable_count, np.uint8)


def _compute_box_sizes(weights: Floats, C: float) -> Floats:
    return C * weights if np.isfinite(C) else np.where(weights > 0, C, 0.0)


def _make_signed_box(positive_mask: Array, box_sizes: Floats) -> tuple[Floats, Floats]:
    return np.where(positive_mask, 0.0, -box_sizes), np.where(positive_mask, box_sizes, 0.0)


def formulate_c_svc(row_indices: Indices, positive_mask: Array, weights: Floats, C: float) -> DualProblem:
    targets = np.where(positive_mask, 1.0, -1.0)
    return DualProblem(
        row_indices,
        targets,
        *_make_signed_box(positive_mask, _compute_box_sizes(weights, C)),
        _make_single_group(len(row_indices)),
        np.zeros(1),
    )


def formulate_nu_svc(row_indices: Indices, positive_mask: Array, weights: Floats, nu: float) -> DualProblem:
    """Return the nu-SVC dual. Its margin is half the difference between the two classes' biases."""
    totals = np.array([1, -1]) * nu * weights.sum() / 2
    groups = (~positive_mask).astype(np.uint8)
    return DualProblem(
        row_indices,
        np.zeros(len(row_indices)),
        *_make_signed_box(positive_mask, weights),
        groups,
        totals,
        (-0.5, 0.5),
    )


def _make_regression_box(weights: Floats, C: float) -> tuple[Floats, Floats]:
    return _make_signed_box(
        np.repeat([True, False], len(weights)), _compute_box_sizes(np.tile(weights, 2), C)
    )


def formulate_epsilon_svr(
    row_indices: Indices, y: Floats, weights: Floats, C: float, epsilon: float
) -> DualProblem:
    targets = np.concatenate([y - epsilon, y + epsilon])
    return DualProblem(
        row_indices, targets, *_make_regression_box(weights, C), _make_single_group(len(targets)), np.zeros(1)
    )


def formulate_nu_svr(row_indices: Indices, y: Floats, weights: Floats, C: float, nu: float) -> DualProblem:
    totals = np.array([1, -1]) * C * nu * weights.sum() / 2
    groups = np.repeat(np.array([0, 1], np.uint8), len(row_indices))
    return DualProblem(row_indices, np.tile(y, 2), *_make_regression_box(weights, C), groups, totals)


def formulate_one_class(row_indices: Indices, weights: Floats, nu: float) -> DualProblem:
    """Return the one-class dual. Its offset is the negated bias."""
    zeros, totals = np.zeros(len(row_indices)), np.array([nu * weights.sum()])
    return DualProblem(
        row_indices, zeros, zeros, np.array(weights), _make_single_group(len(row_indices)), totals, (-1.0,)
    )
