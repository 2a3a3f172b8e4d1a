"""Detect target leakage: single columns that predict the target almost perfectly."""

import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.dataset.dataset import Dataset
from margrave.formatting import format_value

_MIN_ROW_COUNT, _SAMPLE_ROW_COUNT = 40, 1000
_MIN_ROWS_PER_CLASS = 10
# The fraction of the baseline error that a column must eliminate to be reported.
_CLASSIFICATION_THRESHOLD, _REGRESSION_THRESHOLD = 0.9, 0.97
_MAX_REPORTED_COLUMNS = 3


def detect_target_leakage(dataset: Dataset, cells: Floats) -> list[str]:
    """Return a warning for each column of `cells` whose sort order makes adjacent rows' targets agree."""
    if dataset.targets is None or cells.shape[1] < 2:
        return []
    row_indices = _sample_rows(dataset, dataset.targets)
    targets = dataset.targets[row_indices]
    if len(row_indices) < _MIN_ROW_COUNT:
        return []
    baseline_error = _compute_neighbor_error(targets[:, None], dataset.task)[0]
    if not baseline_error > 0:
        return []
    # The sample is shuffled, so ties cannot appear predictive in a file that is sorted by its target.
    order = np.argsort(cells[row_indices].T, kind="stable").T
    error_reduction = 1 - _compute_neighbor_error(targets[order], dataset.task) / baseline_error
    threshold = _REGRESSION_THRESHOLD if dataset.task == "regress" else _CLASSIFICATION_THRESHOLD
    top_indices = np.argsort(-error_reduction, kind="stable")[:_MAX_REPORTED_COLUMNS]
    return [
        f"{format_value(dataset.encoder.named[index].name)} alone predicts the target almost perfectly: "
        "possible target leakage. If it is unavailable at prediction time, pass it to --drop."
        for index in top_indices
        if error_reduction[index] >= threshold
    ]


def _sample_rows(dataset: Dataset, targets: Array) -> Indices:
    """Return shuffled row indices, with equal counts per class where the classes are large enough."""
    row_indices = np.random.default_rng(0).permutation(np.flatnonzero(dataset.get_sample_weights()))
    if dataset.task == "regress":
        return row_indices[:_SAMPLE_ROW_COUNT]
    class_counts = np.bincount(targets[row_indices])
    max_rows_per_class = max(_SAMPLE_ROW_COUNT // len(class_counts), 3 * _MIN_ROWS_PER_CLASS)
    class_order = np.argsort(targets[row_indices], kind="stable")
    ranks = np.arange(len(row_indices)) - np.repeat(class_counts.cumsum() - class_counts, class_counts)
    selected_mask = (ranks < max_rows_per_class) & np.repeat(
        class_counts >= _MIN_ROWS_PER_CLASS, class_counts
    )
    return row_indices[np.sort(class_order[selected_mask])]


def _compute_neighbor_error(targets: Array, task: str) -> Floats:
    """Return, per column of `targets`, the error of predicting each target from the preceding row."""
    if task != "regress":
        return (targets[1:] != targets[:-1]).mean(axis=0)
    scaled = targets / (abs(targets).max() or 1.0)
    return (np.diff(scaled, axis=0) ** 2).mean(axis=0)
