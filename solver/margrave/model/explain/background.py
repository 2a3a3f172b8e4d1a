"""The default background: a few synthetic rows distributed like the training rows.

Each column's values are sorted and split into equal groups, and each group's mean goes to one synthetic
row. The assignment follows the ranks of the means of random groups of rows, which preserves the correlations
between columns. Every value is therefore a mean over many rows, and no training row is reproduced.
"""

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Floats, Indices, Matrix, to_dense
from margrave.encoding.layout import FeatureLayout
from margrave.encoding.transforms import select_columns
from margrave.model.parts import Background

MAX_BACKGROUND_ROWS, MIN_GROUP_SIZE = 16, 10
# Rarer columns would make the synthetic rows denser than real ones.
_MIN_COLUMN_DENSITY = 1 / 32
_PERTURBATION = 1e-3


def find_frequent_columns(layout: FeatureLayout, sample: Matrix) -> Indices:
    """Return the indices of the columns with enough non-zeros to average. Text columns are excluded."""
    if isinstance(sample, np.ndarray):
        return np.flatnonzero(np.count_nonzero(sample, axis=0) >= MIN_GROUP_SIZE)
    column_indices, nonzero_counts = np.unique(sample.indices[sample.data != 0], return_counts=True)
    column_indices = column_indices[
        nonzero_counts >= max(MIN_GROUP_SIZE, _MIN_COLUMN_DENSITY * sample.shape[0] * layout.is_one_to_one)
    ]
    for column_slice in layout.get_column_slices("text"):
        column_indices = column_indices[
            (column_indices < column_slice.start) | (column_indices >= column_slice.stop)
        ]
    return column_indices.astype(np.int64)


def build_background(layout: FeatureLayout, sample: Matrix) -> Background | None:
    """Return the synthetic background, or None if `sample` has fewer than MIN_GROUP_SIZE rows.

    `sample` holds encoded training rows, shuffled and drawn without replacement.
    """
    if (group_count := min(MAX_BACKGROUND_ROWS, sample.shape[0] // MIN_GROUP_SIZE)) == 0:
        return None
    sample = sample[: sample.shape[0] // group_count * group_count]
    column_indices = find_frequent_columns(layout, sample)
    column_values = np.ascontiguousarray(to_dense(select_columns(sample, column_indices)).T)
    sort_keys = column_values.copy()
    # One-hot columns share a sort key, so that each row keeps a single category.
    for column_slice in layout.get_column_slices("category"):
        category_slice = slice(*column_indices.searchsorted([column_slice.start, column_slice.stop]))
        sort_keys[category_slice] = (
            np.arange(1, category_slice.stop - category_slice.start + 1) @ column_values[category_slice]
        )

    def compute_group_means(values: Floats) -> Floats:
        return values.reshape(len(values), group_count, values.shape[1] // group_count).mean(axis=2)

    means = compute_group_means(np.take_along_axis(column_values, sort_keys.argsort(axis=1), axis=1))
    ranks = compute_group_means(sort_keys).argsort(axis=1, kind="stable").argsort(axis=1)
    rows = np.take_along_axis(means, ranks, axis=1).T
    # Perturb one column: if all values are discrete, a synthetic row could equal a training row.
    stds = column_values.std(axis=1)
    if len(varying_columns := np.flatnonzero(stds)):
        rows[:, varying_columns[0]] += (
            _PERTURBATION * stds[varying_columns[0]] * (-1) ** np.arange(group_count)
        )
    else:
        rows = rows[:1]
    entries = csr_array(rows)
    matrix = csr_array(
        (entries.data, column_indices[entries.indices], entries.indptr), (len(rows), layout.width)
    )
    weights = np.full(len(rows), 1 / len(rows))
    return Background(matrix.toarray() if isinstance(sample, np.ndarray) else matrix, weights)
