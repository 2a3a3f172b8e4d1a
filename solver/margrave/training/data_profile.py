"""The training-data profile stored in a model: an explanation background, and histograms for drift."""

from dataclasses import replace

import numpy as np

from margrave.arrays import Floats, Indices, Matrix
from margrave.drift.distributions import compute_distributions, find_rare_category_columns
from margrave.drift.periods import compute_period_limits
from margrave.model.explain.background import build_background
from margrave.model.model import Model

_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS, _TARGET_SAMPLE_VALUES = 320, 1024, 2**16


def _sample_rows(row_count: int, weights: Floats | None, sample_size: int) -> tuple[Indices, Floats]:
    """Return up to `sample_size` distinct row indices in random order, and their weights in the sample."""
    rng = np.random.default_rng(0)
    if weights is None or weights.min() == weights.max():
        sample_size = min(sample_size, row_count)
        return rng.choice(row_count, sample_size, replace=False), np.ones(sample_size)
    if np.count_nonzero(weights) <= sample_size:
        row_indices = rng.permutation(np.flatnonzero(weights))
        return row_indices, weights[row_indices] / weights.max()
    relative_weights = weights / weights.max()
    row_indices, draw_counts = np.unique(
        rng.choice(row_count, sample_size, p=relative_weights / relative_weights.sum()), return_counts=True
    )
    order = rng.permutation(len(row_indices))
    return row_indices[order], draw_counts[order].astype(np.float64)


def attach_data_profile(
    model: Model, matrix: Matrix, weights: Floats | None = None, is_imputed: bool = True
) -> Model:
    """Return `model` with its `background` and `distributions` computed from `matrix`.

    `matrix` holds the encoded training rows in their original order. Unless `is_imputed`, its missing
    values are imputed here.
    """
    row_count = matrix.shape[0]
    sample_size = int(
        np.clip(_TARGET_SAMPLE_VALUES * row_count / max(matrix.size, 1), _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS)
    )
    row_indices, sample_weights = _sample_rows(row_count, weights, sample_size)

    def impute_rows(rows: Matrix) -> Matrix:
        return rows if is_imputed else model.encoder.transform(rows)

    sample = impute_rows(matrix[row_indices])
    model = replace(model, background=build_background(model.encoder.layout, sample))
    distributions = compute_distributions(
        model, sample, sample_weights, find_rare_category_columns(model.encoder, matrix)
    )
    if distributions:
        period_limits = compute_period_limits(model, distributions, matrix, impute_rows)
        distributions = distributions._replace(period_limits=period_limits)
    return replace(model, distributions=distributions)
