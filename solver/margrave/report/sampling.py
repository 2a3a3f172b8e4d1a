"""Sampling of the rows and support vectors to plot, which bounds rendering time and page size."""

from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Indices, Matrix
from margrave.evaluation.evaluator import Evaluation
from margrave.formatting import format_count
from margrave.model import Model, get_decision_rule
from margrave.report.formatting import get_vector_kind

_MAX_SAMPLE_ELEMENTS = 1 << 23
_MIN_ROWS_PER_GROUP = 10


class RowSample(NamedTuple):
    row_indices: Indices  # into the evaluation's rows
    matrix: Matrix  # imputed; if sparse, it may have more columns than the model
    groups: Indices  # see `get_row_groups`


def get_row_groups(evaluation: Evaluation) -> tuple[Indices, tuple[object, ...]]:
    """Return each row's group index and the group names.

    The groups are the true classes, normal and anomalous (true or predicted), or one group for regression.
    """
    targets = evaluation.targets
    if evaluation.scores["task"] == "regress":
        return np.zeros(len(evaluation.weights), np.int64), ("rows",)
    if targets is None:
        return (evaluation.answers.outcomes < 0).astype(np.int64), ("normal", "flagged")
    return targets.astype(np.int64), evaluation.classes or ("normal", "anomaly")


def sample_stratified_indices(groups: Indices, max_count: int, balanced: bool = False) -> Indices:
    """Return about `max_count` shuffled indices, including some from every group.

    Groups are sampled in proportion to their sizes or, if `balanced`, equally.
    """
    permutation = np.random.default_rng(0).permutation(len(groups))
    if len(groups) <= max_count:
        return permutation
    counts = np.bincount(groups)
    balanced_quota = max(1, max_count // int(np.count_nonzero(counts)))
    quotas = np.maximum(counts * max_count // len(groups), min(balanced_quota, _MIN_ROWS_PER_GROUP))
    if balanced:
        quotas[:] = balanced_quota
    order = groups[permutation].argsort(kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.repeat(counts.cumsum() - counts, counts)
    return permutation[ranks < quotas[groups[permutation]]]


def limit_sample_size(matrix: Matrix, max_count: int) -> int:
    """Return a sample size of at most `max_count` rows and about `_MAX_SAMPLE_ELEMENTS` values."""
    return min(max_count, max(50, _MAX_SAMPLE_ELEMENTS * matrix.shape[0] // max(matrix.size, 1)))


def sample_evaluation_rows(
    model: Model, evaluation: Evaluation, max_count: int, balanced: bool = False
) -> RowSample:
    groups, _ = get_row_groups(evaluation)
    row_indices = sample_stratified_indices(groups, limit_sample_size(evaluation.matrix, max_count), balanced)
    return RowSample(row_indices, get_imputed_rows(model, evaluation, row_indices), groups[row_indices])


def get_imputed_rows(model: Model, evaluation: Evaluation, row_indices: Indices) -> Matrix:
    return (
        evaluation.matrix[row_indices]
        if evaluation.is_filled
        else model.encoder.transform(evaluation.matrix[row_indices])
    )


def sample_support_vectors(model: Model, max_count: int) -> Indices:
    """Sample support vector indices; none for weight or reduced-set vectors, which are not rows."""
    if get_vector_kind(model) != "support":
        return np.zeros(0, np.int64)
    return sample_stratified_indices(
        get_support_vector_classes(model), limit_sample_size(model.support_vectors, max_count)
    )


def get_support_vector_classes(model: Model) -> Array:
    """Return each support vector's class index; zeros if the model has no classes."""
    summary, vector_count = model.summary, model.alphas.shape[1]
    if model.classes is None:
        return np.zeros(vector_count, np.int64)
    class_counts = np.add(summary.free_vectors, summary.bound_vectors)
    if len(class_counts) == len(model.classes) and class_counts.sum() == vector_count:
        return np.repeat(np.arange(len(class_counts)), class_counts)
    # An imported model has no per-class counts, but an alpha's sign identifies the class within its
    # subproblem.
    entries = model.alphas.tocoo()
    class_pairs = np.array(
        [
            (positive, -1 if negative is None else negative)
            for positive, negative in get_decision_rule(model).subproblem_classes
        ]
    )
    class_indices = np.zeros(vector_count, np.int64)
    np.maximum.at(
        class_indices,
        entries.col,
        class_pairs[entries.row, (entries.data < 0).astype(int)] * (entries.data != 0),
    )
    return class_indices


def format_sample_note(sample_count: int, total_count: int, noun: str = "rows") -> str:
    return f" Showing {sample_count:,} of the {total_count:,} {noun}." if sample_count < total_count else ""


def format_out_of_range_note(out_of_range_mask: Array) -> str:
    count = np.count_nonzero(out_of_range_mask)
    return f" Outside the axis limits: {format_count(int(count), 'row')}." if count else ""
