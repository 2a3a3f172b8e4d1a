"""Row subsets of a Dataset, and stratified samples."""

from dataclasses import replace

import numpy as np

from margrave.arrays import Array, Indices
from margrave.dataset.dataset import Dataset

_MIN_ROWS_PER_CLASS = 20  # in a subsample, if available
# Oversampling gives each class at least this fraction of the rows that it would have in a balanced sample.
_MIN_BALANCED_FRACTION = 0.2


def select_rows(dataset: Dataset, row_indices: Indices) -> Dataset:
    """Return the rows of `dataset` at `row_indices`."""
    targets, weights = (
        None if array is None else array[row_indices] for array in (dataset.targets, dataset.weights)
    )
    split = dataset.split and dataset.split.select_rows(row_indices)
    return replace(dataset, matrix=dataset.matrix[row_indices], targets=targets, weights=weights, split=split)


def split_by_class(rows: Indices, class_indices: Array) -> list[Indices]:
    """Return the `rows` of each class, in their original order. `class_indices` is parallel to `rows`."""
    return np.split(rows[class_indices.argsort(kind="stable")], np.bincount(class_indices).cumsum()[:-1])


def _split_into_strata(dataset: Dataset, rows: Indices) -> list[Indices]:
    """Return the `rows` of each class, or one stratum if `dataset` has no classes."""
    return split_by_class(rows, np.asarray(dataset.targets)[rows]) if dataset.classes else [rows]


def subsample_training_rows(dataset: Dataset, rows: Indices, fraction: float, seed: int) -> Indices:
    """Return a stratified `fraction` of `rows`. Samples with the same `seed` are nested.

    The result is sorted by class, so that each class is contiguous in a fold's inner-product matrix.
    """
    if fraction < 1:
        rows = np.random.default_rng(seed).permutation(rows)
    return np.concatenate(
        [
            stratum[: max(round(fraction * len(stratum)), _MIN_ROWS_PER_CLASS)]
            for stratum in _split_into_strata(dataset, rows)
        ]
    )


def sample_strata(dataset: Dataset, sample_size: int, min_stratum_size: int, seed: int) -> list[Indices]:
    """Return shuffled rows of nonzero weight by stratum, about `sample_size` in all, oversampling rare classes."""
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(dataset.get_sample_weights()))
    strata = _split_into_strata(dataset, rows)
    min_size = max(round(_MIN_BALANCED_FRACTION * sample_size / len(strata)), min_stratum_size)
    return [stratum[: max(round(sample_size * len(stratum) / len(rows)), min_size)] for stratum in strata]


def shuffle_stratified(row_count: int, class_indices: Array | None, rng: np.random.Generator) -> Indices:
    """Return a permutation that starts with one row per class and whose contiguous ranges are stratified."""
    order = rng.permutation(row_count)
    if class_indices is None:
        return order
    order = order[class_indices[order].argsort(kind="stable")]
    class_counts = np.bincount(class_indices)
    ranks = np.arange(row_count) - np.repeat(class_counts.cumsum() - class_counts, class_counts)
    return order[(ranks / np.repeat(class_counts, class_counts)).argsort(kind="stable")]
