"""Drop the cross-validation folds, and the validation rows, that cannot be fitted or scored."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from margrave.arrays import Indices
from margrave.dataset import Dataset
from margrave.dataset.splits import Fold
from margrave.errors import InputError
from margrave.formatting import format_list
from margrave.metrics.scorers import Metric

_MAX_EXCLUDED_FRACTION = 0.05


def exclude_rare_classes(dataset: Dataset, folds: list[Fold], notes: list[str]) -> list[Fold]:
    """Remove from the validation rows the classes that have fewer rows than there are folds.

    Balanced accuracy would give one such row the weight of a whole class, and would average over different
    classes in each fold. Rare classes that make up over `_MAX_EXCLUDED_FRACTION` of the rows are kept.
    """
    targets = np.asarray(dataset.targets)
    class_counts = np.bincount(targets[dataset.get_sample_weights() > 0])
    rare_indices = np.flatnonzero((class_counts > 0) & (class_counts < len(folds)))
    rare_fraction = class_counts[rare_indices].sum() / class_counts.sum()
    if (
        not 0 < rare_fraction <= _MAX_EXCLUDED_FRACTION
        or np.count_nonzero(class_counts) - len(rare_indices) < 2
    ):
        return folds
    labels = format_list([(dataset.classes or ())[index] for index in rare_indices], 5)
    notes.append(
        f"The scores omit the classes with fewer than {len(folds)} rows, which are still fitted: {labels}."
    )
    return [
        fold._replace(validation=fold.validation[~np.isin(targets[fold.validation], rare_indices)])
        for fold in folds
    ]


def find_fold_defect(dataset: Dataset, weighted_indices: Indices, fold: Fold, metric: Metric) -> str | None:
    """Return why no candidate can be fitted or scored on `fold`, or None if it is valid.

    `weighted_indices` are the rows whose row weight and class weight are both nonzero.
    """
    targets, weights = np.asarray(dataset.targets), dataset.get_sample_weights()
    class_count = 2 if dataset.task == "novelty" else len(dataset.classes or ())
    training_targets = targets[fold.training[np.isin(fold.training, weighted_indices, kind="table")]]
    if not (len(training_targets) and len(fold.validation)):
        return "there are no training or no validation rows"
    if dataset.classes and not np.ptp(training_targets):
        return "the training rows are all of one class"
    if not metric.is_defined(targets[fold.validation], weights[fold.validation], class_count):
        return f"{metric.name} is undefined on the validation rows"
    return None


def filter_valid_folds(
    dataset: Dataset, weighted_indices: Indices, folds: Sequence[Fold], metric: Metric, notes: list[str]
) -> list[Fold]:
    """Drop the folds that `find_fold_defect` rejects, and append the reasons to `notes`."""
    valid_folds: list[Fold] = []
    reason_counts: Counter[str] = Counter()
    for fold in folds:
        if reason := find_fold_defect(dataset, weighted_indices, fold, metric):
            reason_counts[reason] += 1
        else:
            valid_folds.append(fold)
    if not valid_folds:
        cause = next(iter(reason_counts), "there are none")
        raise InputError(f"No fold can be scored: {cause}. Use other folds, another metric or more rows.")
    notes += [
        f"Skipped {count} of the {len(folds)} folds, where {reason}."
        for reason, count in reason_counts.items()
    ]
    return valid_folds
