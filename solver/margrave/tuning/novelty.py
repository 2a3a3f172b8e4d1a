"""Validation anomalies for a one-class search: labeled ones if available, otherwise synthetic ones.

Anomalies are used only for validation. A synthetic anomaly is a copy of a row with some features resampled,
and is in the same validation fold as that row.
"""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csr_array

from margrave.arrays import Array, Matrix, stack_rows
from margrave.dataset import Dataset
from margrave.dataset.sampling import select_rows
from margrave.dataset.splits import Fold, make_folds, resolve_split
from margrave.evaluation.evaluator import select_anomaly_labels

_RESAMPLED_FEATURE_FRACTION = 0.25


def convert_to_binary_task(dataset: Dataset) -> Dataset:
    """Return `dataset` as a binary classification task with anomalies as class 1, for folds and metrics."""
    return replace(dataset, task="classify", classes=(0, 1))


def _get_anomaly_mask(dataset: Dataset, positive: Any, notes: list[str]) -> Array:
    """Return a mask of the labeled anomalies. Unlabeled rows are normal."""
    anomaly_mask = np.zeros(dataset.matrix.shape[0], bool)
    if dataset.labels is not None and dataset.labels.present.any():
        labels, label_indices = dataset.labels.encode_classes()
        anomaly_indices, note = select_anomaly_labels(labels, np.bincount(label_indices), positive)
        anomaly_mask[dataset.labels.present] = np.isin(label_indices, anomaly_indices)
        notes.append(note)
    return anomaly_mask


def _generate_synthetic_anomalies(dataset: Dataset, rng: np.random.Generator) -> Matrix:
    """Resample some features per row: numeric ones uniformly over their range, others from a random row."""
    matrix, layout = dataset.matrix, dataset.encoder.layout
    weights = dataset.get_sample_weights()
    row_count = len(weights)
    feature_indices = np.repeat(np.arange(layout.feature_count), np.diff(layout.column_offsets))
    replacements = matrix[rng.choice(row_count, row_count, p=weights / weights.sum())]
    window_starts = rng.random(row_count)
    # Each row resamples a cyclic window of one shared feature permutation, which avoids a (row_count,
    # feature_count) mask.
    feature_offsets = (rng.permutation(layout.feature_count) / layout.feature_count)[feature_indices]
    fraction = max(_RESAMPLED_FEATURE_FRACTION, 1 / layout.feature_count)

    def is_resampled(rows: Array, columns: Array) -> Array:
        return (feature_offsets[columns] - window_starts[rows]) % 1 < fraction

    if not isinstance(matrix, np.ndarray):
        original, replacement = coo_array(matrix, copy=True), coo_array(replacements)
        original.data[is_resampled(*original.coords)] = 0
        replacement.data[~is_resampled(*replacement.coords)] = 0
        return csr_array(original + replacement)
    column_slices = layout.get_column_slices("number") if dataset.encoder.named else [slice(None)]
    for column_slice in column_slices:
        values = matrix[weights > 0, column_slice]
        minimums, maximums = np.fmin.reduce(values), np.fmax.reduce(values)
        replacements[:, column_slice] = minimums + (maximums - minimums) * rng.random(
            replacements[:, column_slice].shape
        )
    return np.where(is_resampled(*np.ogrid[:row_count, : matrix.shape[1]]), replacements, matrix)


def make_novelty_folds(
    dataset: Dataset, folds: Any, positive: Any, seed: int, notes: list[str]
) -> tuple[Dataset, Dataset, list[Fold]]:
    """Return the normal rows, an evaluation dataset whose targets are 1 for anomalies, and its folds."""
    anomaly_mask, row_count = _get_anomaly_mask(dataset, positive, notes), dataset.matrix.shape[0]
    evaluation_dataset = replace(dataset, targets=anomaly_mask.astype(np.int64), labels=None)
    if anomaly_mask.any():
        notes.append(f"Fitted to the normal rows only, and validated on {anomaly_mask.sum():,} anomalies.")

        def is_usable(fold: Fold) -> bool:
            return (
                not anomaly_mask[fold.training].all() and len(np.unique(anomaly_mask[fold.validation])) == 2
            )

        binary_dataset = convert_to_binary_task(evaluation_dataset)
        if isinstance(folds, Integral):
            binary_dataset = resolve_split(binary_dataset, int(folds), seed, is_usable)
            dataset, evaluation_dataset = (
                replace(part, split=binary_dataset.split, notes=binary_dataset.notes)
                for part in (dataset, evaluation_dataset)
            )
        splits = make_folds(binary_dataset, folds, seed, notes)
        normal_dataset = select_rows(replace(dataset, labels=None), np.flatnonzero(~anomaly_mask))
        return (
            normal_dataset,
            evaluation_dataset,
            [Fold(rows[~anomaly_mask[rows]], validation) for rows, validation in splits],
        )
    notes.append(
        "With no labeled anomaly, the search used synthetic ones: validation rows with a quarter of their "
        "features resampled. Its score ranks candidates, but does not estimate performance on real anomalies."
    )
    splits = make_folds(evaluation_dataset, folds, seed, notes)
    synthetic_rows = _generate_synthetic_anomalies(dataset, np.random.default_rng(seed))
    weights = None if dataset.weights is None else np.tile(dataset.weights, 2)
    evaluation_dataset = replace(
        evaluation_dataset,
        matrix=stack_rows([dataset.matrix, synthetic_rows]),
        targets=np.repeat([0, 1], row_count),
        weights=weights,
        split=dataset.split and dataset.split.select_rows(np.tile(np.arange(row_count), 2)),
    )
    return (
        dataset,
        evaluation_dataset,
        [Fold(rows, np.append(validation, validation + row_count)) for rows, validation in splits],
    )
