"""Validate per-row targets and sample weights, and attach the targets to a `Dataset`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from margrave.arrays import Array, Floats
from margrave.dataset.dataset import Dataset
from margrave.dataset.labels import Labels, to_per_row_array
from margrave.errors import InputError
from margrave.formatting import format_count, format_value
from margrave.model.parts import Task


def read_labels(load_labels: Callable[[], Labels], task: Task | None) -> Labels | None:
    """Return `load_labels()`. Novelty detection needs no labels, so there an InputError gives None."""
    try:
        return load_labels()
    except InputError:
        if task != "novelty":
            raise
    return None


def get_labeled_mask(labels: Labels | None, row_count: int, origin: str) -> Array:
    """Return the mask of rows with a target (all rows if `labels` is None). Raise InputError if it is empty."""
    if not row_count:
        raise InputError(f"{origin} has no rows. At least one is required.")
    if labels is not None and not labels.present.any():
        raise InputError(f"{origin} has no row with a target. Add the targets, or choose another --target.")
    return np.ones(row_count, dtype=bool) if labels is None else labels.present


def validate_sample_weights(sample_weight: Any, row_count: int) -> Floats:
    values = to_per_row_array(sample_weight, row_count, "weight")
    try:
        weights = values.astype(np.float64)
    except TypeError, ValueError:
        raise InputError("The weights are not all numbers. Pass one number per row.") from None
    if (invalid_mask := ~np.isfinite(weights) | (weights < 0)).any():
        raise InputError(
            f"Row {invalid_mask.argmax()} has the weight {weights[invalid_mask][0]}. "
            "Weights must be finite and non-negative."
        )
    return weights


def format_unlabeled_notes(labels: Labels | None) -> list[str]:
    unlabeled_count = 0 if labels is None else len(labels.present) - len(labels.values)
    return [f"Skipped {format_count(unlabeled_count, 'row')} with no target."] if unlabeled_count else []


def attach_targets(dataset: Dataset, labels: Labels | None, task: Task | None) -> Dataset:
    """Return `dataset` with its targets set. If `task` is None, infer it; without `labels` it is novelty."""
    if not dataset.get_sample_weights().any():
        raise InputError("Every weight is zero. Give some rows a positive weight.")
    if labels is None or task == "novelty":
        return replace(dataset, labels=labels if labels is not None and labels.present.any() else None)
    dataset = replace(dataset, notes=(*format_unlabeled_notes(labels), *dataset.notes))
    description = "The target" + (f" {format_value(dataset.target_name)}" if dataset.target_name else "")
    if (task or labels.infer_task(description)) == "regress":
        return replace(dataset, task="regress", targets=labels.to_regression_targets(description))
    classes, targets = labels.encode_classes()
    return replace(dataset, task="classify", targets=targets, classes=classes)
