"""The variation between periods of date-ordered training rows, such as seasons, which is not drift.

A period is MIN_DRIFT_ROWS consecutive rows. A longer window is a mixture of periods, so it obeys their limits.
"""

from collections.abc import Callable

import numpy as np

from margrave.arrays import Array, Floats, Matrix, to_dense
from margrave.drift.distributions import (
    MIN_DRIFT_ROWS,
    compute_drift_margins,
    compute_hellinger_distances,
    compute_histograms,
    project_features,
)
from margrave.encoding.transforms import select_columns
from margrave.model.model import Model
from margrave.model.parts import Distributions

# Periods are sampled in blocks of consecutive rows, which are large enough to test a feature for variation.
_BLOCK_ROWS, _MAX_BLOCKS = 5 * MIN_DRIFT_ROWS, 64
_ORDER_SAMPLE_ROWS, _MIN_DATE_STEPS, _MIN_MONOTONICITY = 256, 16, 0.7
# Tolerances for periods that were not sampled: the fraction of rows in excess of the bins' maxima, the excess of
# the mean as a fraction of its range, and the ratio to the minimum standard deviation.
_MAX_EXCESS_FRACTION, _MEAN_TOLERANCE, _MIN_STD_RATIO = 0.25, 0.25, 0.25


def _is_ordered_by_date(model: Model, matrix: Matrix) -> bool:
    """Return whether a date feature mostly ascends, or mostly descends, over the rows of `matrix`."""
    layout = model.encoder.layout
    trend_columns = layout.column_offsets[
        [index for index, feature in layout.get_features_of_type("date") if "trend" in feature.parts]
    ]
    if not len(trend_columns):
        return False
    sample = matrix[:: max(1, matrix.shape[0] // _ORDER_SAMPLE_ROWS)]
    signs = np.nan_to_num(np.sign(np.diff(to_dense(select_columns(sample, trend_columns)), axis=0)))
    step_counts = np.count_nonzero(signs, axis=0).clip(_MIN_DATE_STEPS)
    return bool((abs(signs.sum(axis=0)) >= _MIN_MONOTONICITY * step_counts).any())


def _compute_limits(edges: Floats, blocks: list[Floats]) -> Floats:
    """Return each column's limits over the periods of `blocks`, in the layout of `Distributions.period_limits`."""
    periods = [period for block in blocks for period in np.array_split(block, len(block) // MIN_DRIFT_ROWS)]
    means = np.array([period.mean(axis=0) for period in periods])
    return np.column_stack(
        [
            means.min(axis=0),
            means.max(axis=0),
            np.min([period.std(axis=0) for period in periods], axis=0),
            np.max([compute_histograms(edges, period) for period in periods], axis=0),
        ]
    )


def compute_period_limits(
    model: Model, reference: Distributions, matrix: Matrix, impute: Callable[[Matrix], Matrix]
) -> Floats | None:
    """Return `reference.period_limits`, or None unless `matrix` is ordered by date and varies between periods.

    `matrix` holds the encoded training rows in their original order, and `impute` fills their missing values.
    """
    row_count = matrix.shape[0]
    if not _is_ordered_by_date(model, matrix):
        return None
    block_rows = min(_BLOCK_ROWS, row_count)
    starts = np.linspace(0, row_count - block_rows, min(_MAX_BLOCKS, -(-row_count // block_rows)), dtype=int)
    # Imputed for each use, so that only one block of encoded rows is in memory.
    block_slices = [slice(start, start + block_rows) for start in starts]
    feature_indices = reference.features.astype(np.int64)
    value_blocks = [
        project_features(model.encoder, impute(matrix[rows]), feature_indices) for rows in block_slices
    ]
    distances = [
        compute_hellinger_distances(
            reference.counts, compute_histograms(reference.edges, values) * len(values)
        )
        for block in value_blocks
        for values in (block, *np.array_split(block, block_rows // MIN_DRIFT_ROWS))
    ]
    varying_mask = np.any(distances, axis=0)
    if not varying_mask.any():
        return None
    limits = _compute_limits(reference.edges, value_blocks) * varying_mask[:, None]
    if len(reference.margin_edges):
        margin_blocks = [compute_drift_margins(model, impute(matrix[rows])) for rows in block_slices]
        limits = np.vstack([limits, _compute_limits(reference.margin_edges, margin_blocks)])
    return limits if np.isfinite(limits).all() else None


@np.errstate(over="ignore", invalid="ignore")
def compute_within_limits_mask(limits: Floats, edges: Floats, values: Floats) -> Array:
    """Return, for each column of `values`, whether it is within its row of `limits`."""
    min_means, max_means, min_stds = limits[:, :3].T
    means, tolerances = values.mean(axis=0), _MEAN_TOLERANCE * (max_means - min_means)
    excess_fractions = (compute_histograms(edges, values) - limits[:, 3:]).clip(0).sum(axis=1)
    return (
        (excess_fractions <= _MAX_EXCESS_FRACTION)
        & (min_means - tolerances <= means)
        & (means <= max_means + tolerances)
        & (values.std(axis=0) >= _MIN_STD_RATIO * min_stds)
    )
