"""The algorithms that assign each row a fold index: shuffled, by group, or forward in time.

A model depends on its folds, so a change to any assignment here changes what a given seed trains. None imports
scikit-learn, because the import takes longer than most fits.
"""

from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Indices
from margrave.dataset.sampling import split_by_class
from margrave.dataset.split import Split

# By default, forward folds that must resemble the final model validate only this fraction of the rows.
_LATE_FRACTION = 0.5


class FoldAssignment(NamedTuple):
    """Each row's validation fold, or -1 for a row that every fold trains on."""

    fold_indices: Indices
    is_forward: bool = False  # whether a fold trains only on the rows with a lower fold index

    @property
    def fold_count(self) -> int:
        return int(self.fold_indices.max()) + 1

    def select_rows(self, row_indices: Indices) -> FoldAssignment:
        return self._replace(fold_indices=self.fold_indices[row_indices])

    def get_holdout_mask(self, fold_index: int) -> Array:
        """Return a mask of the rows that the fold does not train on, which include its validation rows."""
        return self.fold_indices >= fold_index if self.is_forward else self.fold_indices == fold_index


def assign_stratified_kfold(strata: Indices, fold_count: int, seed: int) -> FoldAssignment:
    """Assign the folds of a shuffled StratifiedKFold."""
    rng, fold_indices, assigned_count = np.random.RandomState(seed), np.empty(len(strata), np.int64), 0
    stratum_rows = split_by_class(np.arange(len(strata)), strata)
    for rows in sorted(filter(len, stratum_rows), key=min):
        fold_indices[rows] = rng.permutation(np.sort((assigned_count + np.arange(len(rows))) % fold_count))
        assigned_count += len(rows)
    return FoldAssignment(fold_indices)


def assign_kfold(row_count: int, fold_count: int, seed: int) -> FoldAssignment:
    """Assign the folds of a shuffled KFold."""
    order = np.random.RandomState(seed).permutation(row_count).argsort()
    return FoldAssignment(np.sort(np.arange(row_count) % fold_count)[order])


def _assign_group_folds(groups: Indices, strata: Indices, fold_count: int, seed: int) -> Indices:
    """Deal the groups to the folds: by their rarest stratum, then largest first, then in random order."""
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    row_ranks = np.bincount(strata).argsort(kind="stable").argsort()[strata]
    group_ranks = np.full(len(group_sizes), row_ranks.max())
    np.minimum.at(group_ranks, group_indices, row_ranks)
    rarest_counts = np.bincount(group_indices, row_ranks == group_ranks[group_indices])
    random_keys = np.random.default_rng(seed).permutation(len(group_sizes))
    order = np.lexsort((random_keys, -rarest_counts, group_ranks))
    return (order.argsort() % fold_count)[group_indices]


def _assign_forward_folds(split: Split, fold_count: int, validation_fraction: float) -> Indices:
    """Cut the latest `validation_fraction` of the rows into consecutive folds, never between equal times.

    A group has the time of its latest row. Tied times can leave fewer than `fold_count` folds.
    """
    times = np.asarray(split.times)
    if split.groups is not None:
        group_indices = np.unique(split.groups, return_inverse=True)[1]
        group_times = np.full(group_indices.max() + 1, -np.inf)
        np.maximum.at(group_times, group_indices, times)
        times = group_times[group_indices]
    distinct_times, counts = np.unique(times, return_counts=True)
    if len(distinct_times) < 2:
        return np.full(len(times), -1)
    ideal_offsets = len(times) * (1 - validation_fraction * np.arange(fold_count, 0, -1) / fold_count)
    offsets = counts.cumsum()[:-1]  # the row count before each of distinct_times[1:]
    start_indices = np.unique([np.abs(offsets - offset).argmin() + 1 for offset in ideal_offsets])
    return distinct_times[start_indices].searchsorted(times, side="right") - 1


def assign_constrained_folds(
    split: Split,
    strata: Indices,
    fold_count: int,
    seed: int,
    validation_fraction: float,
) -> FoldAssignment:
    """Assign up to `fold_count` folds under a "group" or "time" `split`, which is parallel to `strata`.

    Forward folds validate the latest `validation_fraction` of the rows, and group folds all of them.
    """
    if split.kind == "time":
        return FoldAssignment(_assign_forward_folds(split, fold_count, validation_fraction), is_forward=True)
    return FoldAssignment(_assign_group_folds(np.asarray(split.groups), strata, fold_count, seed))


def assign_folds_with_all_classes(
    split: Split,
    strata: Indices,
    fold_count: int,
    seed: int,
    validation_fraction: float = _LATE_FRACTION,
) -> FoldAssignment:
    """Like `assign_constrained_folds`, but every fold trains on every stratum.

    A stratum within one group fold is never held out. A stratum with only early or only late rows is cut into
    forward folds separately.
    """
    assignment = assign_constrained_folds(split, strata, fold_count, seed, validation_fraction)
    fold_indices = assignment.fold_indices
    for rows in filter(len, split_by_class(np.arange(len(strata)), strata)):
        first_fold, last_fold = fold_indices[rows].min(), fold_indices[rows].max()
        if assignment.is_forward and not first_fold < 0 <= last_fold:
            fold_indices[rows] = _assign_forward_folds(
                split.select_rows(rows), fold_count, validation_fraction
            )
        elif first_fold == last_fold:
            fold_indices[rows] = -1
    return assignment
