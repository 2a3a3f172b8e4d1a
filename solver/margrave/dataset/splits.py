"""Folds and holdout rows that honor a `Split`: for tuning, calibration, the baseline check and reduced sets."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from margrave.arrays import Array, Indices
from margrave.dataset.dataset import Dataset
from margrave.dataset.fold_assignment import (
    FoldAssignment,
    assign_constrained_folds,
    assign_folds_with_all_classes,
    assign_kfold,
    assign_stratified_kfold,
)
from margrave.dataset.sampling import sample_strata, shuffle_stratified, split_by_class
from margrave.dataset.split import REQUESTED, Split
from margrave.errors import InputError
from margrave.formatting import format_count, format_list, format_value

DEFAULT_FOLD_COUNT = 5


class Fold(NamedTuple):
    """The dataset row indices of one split, excluding rows of zero weight."""

    training: Indices
    validation: Indices


def is_constrained(split: Split | None) -> TypeGuard[Split]:
    """Return whether `split` restricts which rows can be held out together."""
    return split is not None and split.kind != "shuffle"


def is_forward(split: Split | None) -> bool:
    return split is not None and split.kind == "time"


def _get_strata(dataset: Dataset, rows: Indices) -> Indices:
    return np.asarray(dataset.targets)[rows] if dataset.classes else np.zeros(len(rows), np.int64)


def _build_folds(rows: Indices, assignment: FoldAssignment) -> list[Fold]:
    folds = (
        Fold(rows[~assignment.get_holdout_mask(index)], rows[assignment.fold_indices == index])
        for index in range(assignment.fold_count)
    )
    return [fold for fold in folds if len(fold.validation)]


def assign_calibration_folds(
    split: Split | None, class_indices: Indices, fold_count: int, seed: int
) -> FoldAssignment:
    """Assign folds that each train on every class, so a class's only row or group is never held out."""
    if is_constrained(split):
        return assign_folds_with_all_classes(split, class_indices, fold_count, seed)
    fold_indices, rng = np.full(len(class_indices), -1), np.random.default_rng(seed)
    for rows in split_by_class(np.arange(len(class_indices)), class_indices):
        if len(rows) > 1:
            fold_indices[rows] = rng.permutation(len(rows)) % fold_count
    return FoldAssignment(fold_indices)


def make_sampled_folds(dataset: Dataset, fold_count: int, sample_size: int, seed: int) -> list[Fold]:
    """Build folds of about `sample_size` rows in all, each of which trains on every class."""
    strata = sample_strata(dataset, sample_size, fold_count, seed)
    rows, sizes = np.concatenate(strata), np.array([len(stratum) for stratum in strata])
    if is_constrained(dataset.split):
        split = dataset.split.select_rows(rows)
        assignment = assign_folds_with_all_classes(split, _get_strata(dataset, rows), fold_count, seed)
    else:
        can_hold_out = np.repeat(sizes > 1, sizes)
        assignment = FoldAssignment(np.where(can_hold_out, can_hold_out.cumsum() % fold_count, -1))
    return _build_folds(rows, assignment)


def make_holdout_fold(
    split: Split | None, rows: Indices, class_indices: Array | None, holdout_count: int, seed: int
) -> Fold:
    """Hold out about `holdout_count` of `rows`: whole groups, the latest rows, or else the end of `rows`.

    `rows` index `split` and `class_indices`. They are in `shuffle_stratified` order, and so are the training
    rows of the result.
    """
    if is_constrained(split):
        strata = np.zeros(len(rows), np.int64) if class_indices is None else class_indices[rows]
        fraction = holdout_count / len(rows)
        fold_count = 1 if is_forward(split) else max(2, round(1 / fraction))
        assignment = assign_folds_with_all_classes(
            split.select_rows(rows), strata, fold_count, seed, fraction
        )
        if assignment.fold_count:
            sizes = np.bincount(assignment.fold_indices + 1)[1:]
            fold_index = np.where(sizes, np.abs(sizes - holdout_count), np.inf).argmin()
            mask = assignment.fold_indices == fold_index
            order = shuffle_stratified(int((~mask).sum()), strata[~mask], np.random.default_rng(seed))
            return Fold(rows[~mask][order], rows[mask])
    return Fold(rows[:-holdout_count], rows[-holdout_count:])


def _make_constrained_folds(dataset: Dataset, split: Split, fold_count: int, seed: int) -> list[Fold]:
    rows = np.flatnonzero(dataset.get_sample_weights())
    fraction = fold_count / (fold_count + 1)  # as in TimeSeriesSplit
    strata = _get_strata(dataset, rows)
    return _build_folds(
        rows, assign_constrained_folds(split.select_rows(rows), strata, fold_count, seed, fraction)
    )


def _can_fit(dataset: Dataset, fold: Fold) -> bool:
    has_one_class = dataset.classes and len(np.unique(_get_strata(dataset, fold.training))) < 2
    return len(fold.training) > 1 and not has_one_class


def remove_time_order(split: Split) -> Split:
    """Return `split` without its times, so that only its groups constrain it."""
    return Split("shuffle" if split.groups is None else "group", reason=split.reason, groups=split.groups)


def resolve_split(
    dataset: Dataset,
    fold_count: int = DEFAULT_FOLD_COUNT,
    seed: int = 0,
    is_usable: Callable[[Fold], bool] | None = None,
) -> Dataset:
    """Relax the split of `dataset`, from time to group to shuffle, until a fold `is_usable`. Add a note if so.

    By default, a fold is usable if a model can be fitted to it.
    """
    split, is_usable = dataset.split, is_usable or partial(_can_fit, dataset)
    if not is_constrained(split) or fold_count < 2 or not dataset.get_sample_weights().any():
        return dataset
    if any(map(is_usable, _make_constrained_folds(dataset, split, fold_count, seed))):
        return dataset
    if is_forward(split):
        relaxed_split, cause = remove_time_order(split), "there are too few distinct times"
    else:
        relaxed_split, cause = Split("shuffle"), "there are too few groups"
    reason = f"no {split.kind} fold can be fitted and scored, because {cause} or the target is constant in it"
    note = f"Did not split by {split.kind}, so validation scores may be optimistic: {reason}."
    relaxed = replace(dataset, split=replace(relaxed_split, reason=reason), notes=(*dataset.notes, note))
    return resolve_split(relaxed, fold_count, seed, is_usable)


def _make_counted_folds(dataset: Dataset, fold_count: int, seed: int, notes: list[str]) -> list[Fold]:
    rows = np.flatnonzero(dataset.get_sample_weights())
    strata = _get_strata(dataset, rows)
    if not 2 <= fold_count <= len(rows):
        raise InputError(
            f"Cannot split {format_count(len(rows), 'row')} into {format_count(fold_count, 'fold')}. "
            "folds must be at least 2, and at most the number of rows."
        )
    if dataset.classes:
        class_counts = np.bincount(strata)
        if class_counts.max() < 2:
            raise InputError("No class has two rows, so none can be held out. Add more rows.")
        if class_counts.max() < fold_count:
            fold_count = int(class_counts.max())
            notes.append(f"Used {fold_count} folds, the row count of the largest class.")
        if rare_classes := [
            dataset.classes[index]
            for index in np.flatnonzero((class_counts > 0) & (class_counts < fold_count))
        ]:
            notes.append(
                f"Some folds have no validation row of the rare class {format_list(rare_classes, 5)}."
            )
    if not is_constrained(dataset.split):
        assignment = (
            assign_stratified_kfold(strata, fold_count, seed)
            if dataset.classes
            else assign_kfold(len(rows), fold_count, seed)
        )
        return _build_folds(rows, assignment)
    folds = _make_constrained_folds(dataset, dataset.split, fold_count, seed)
    if len(folds) < fold_count:
        unit_name = "distinct times" if is_forward(dataset.split) else "groups"
        notes.append(
            f"Used {format_count(len(folds), 'fold')}: there are too few {unit_name} for {fold_count}."
        )
    if dataset.classes and is_forward(dataset.split) and folds:
        late_indices = np.setdiff1d(strata, _get_strata(dataset, folds[0].training))
        if late_classes := [dataset.classes[index] for index in late_indices]:
            notes.append(
                f"The early rows lack the class {format_list(late_classes, 5)}, so its first rows count as errors."
            )
    return folds


def select_independent_targets(dataset: Dataset, rows: Indices) -> Array:
    """Return the targets of `rows` for a significance test, in which a group of one class counts as one row."""
    targets = np.asarray(dataset.targets)[rows]
    if not dataset.classes or dataset.split is None or dataset.split.groups is None:
        return targets
    _, first_indices, group_indices = np.unique(
        dataset.split.groups[rows], return_index=True, return_inverse=True
    )
    mask = (np.bincount(group_indices, targets != targets[first_indices][group_indices]) > 0)[group_indices]
    mask[first_indices] = True
    return targets[mask]


def compute_forward_baselines(dataset: Dataset, folds: Iterable[Fold]) -> list[float] | None:
    """Return each fold's mean training target for a regression with a time split, and otherwise None."""
    if dataset.task != "regress" or not is_forward(dataset.split):
        return None
    targets, weights = np.asarray(dataset.targets), dataset.get_sample_weights()
    return [float(np.average(targets[rows], weights=weights[rows])) for rows, _ in folds]


def _resolve_custom_splits(dataset: Dataset, folds: Any) -> list[Fold]:
    if isinstance(folds, str | bytes) or not (hasattr(folds, "split") or isinstance(folds, Iterable)):
        raise InputError(f"folds must be an integer or a scikit-learn splitter, not {format_value(folds)}")
    targets = np.array(dataset.classes)[dataset.targets] if dataset.classes else dataset.targets
    all_indices = np.arange(dataset.matrix.shape[0])
    # A splitter gets only the caller's own groups, because most splitters warn that they ignore them.
    split = dataset.split
    groups = split.groups if split and (split.kind, split.reason) == ("group", REQUESTED) else None
    try:
        with warnings.catch_warnings():  # the groups may have been detected, not passed
            warnings.filterwarnings("ignore", "The groups parameter is ignored")
            splits = folds.split(dataset.matrix, targets, groups) if hasattr(folds, "split") else folds
            return [Fold(all_indices[training], all_indices[validation]) for training, validation in splits]
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"The folds option cannot split {format_count(len(all_indices), 'row')}: {error}"
        ) from error


def make_folds(dataset: Dataset, folds: Any, seed: int, notes: list[str]) -> list[Fold]:
    """Build folds from `folds`: a count, a scikit-learn splitter, or (training, validation) index pairs."""
    if isinstance(folds, Integral):
        splits = _make_counted_folds(dataset, int(folds), seed, notes)
    else:
        splits = _resolve_custom_splits(dataset, folds)
    if dataset.weights is None:
        return splits
    return [Fold(*(rows[dataset.weights[rows] > 0] for rows in split)) for split in splits]
