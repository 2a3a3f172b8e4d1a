"""Predictions for evaluation, in memory proportional to the number of classes rather than class pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Indices, Matrix
from margrave.encoding import EncodedRows
from margrave.errors import RowError
from margrave.model import Model, Output, get_decision_rule
from margrave.model.parts import Label
from margrave.parallel.thread_pool import split_range

# Bounds memory use. The model splits each chunk further, for threading and cache locality.
_MAX_CHUNK_MARGINS = 1 << 22
_ABSENT_CLASS_SCORE = -1e300


class Predictions(NamedTuple):
    """Model outputs, with the evaluation's class indices.

    For regression and novelty detection, `decisions`, `margins` and `predicted_margins` are identical.
    """

    outcomes: Array  # class indices, regression values, or 1 (normal) and -1 (novel)
    decisions: Floats  # shape (row_count,), or (row_count, class_count) for a classifier
    # minimum signed margin of the true class; NaN if the model lacks that class
    margins: Floats
    predicted_margins: Floats  # minimum signed margin of the predicted class
    probabilities: Floats | None  # shape (row_count, class_count)
    out_of_support_count: int  # rows whose decision value is just the bias


def concatenate_predictions(parts: Sequence[Predictions]) -> Predictions:
    if len(parts) == 1:
        return parts[0]
    *columns, probabilities, out_of_support_counts = zip(*parts, strict=True)
    y_pred, decisions, margins, predicted_margins = map(np.concatenate, columns)
    all_probabilities = None if probabilities[0] is None else np.concatenate(probabilities)
    return Predictions(
        y_pred, decisions, margins, predicted_margins, all_probabilities, sum(out_of_support_counts)
    )


def expand_class_columns(
    values: Floats, class_indices: Indices, class_count: int, fill_value: float = _ABSENT_CLASS_SCORE
) -> Floats:
    """Scatter decisions or probabilities to columns `class_indices` of a (row_count, class_count) array."""
    expanded = np.full((len(values), class_count), fill_value)
    expanded[:, class_indices] = np.outer(values, [-1, 1]) if values.ndim == 1 else values
    return expanded


def compute_predictions(
    model: Model, matrix: Matrix, targets: Array | None, classes: Sequence[Label]
) -> Predictions:
    """Score `matrix` with `model`.

    `classes` must include `model.classes`. A classifier's `targets` index `classes`; larger ones are unknown.
    """
    if model.classes is None:
        score_result = model.score(EncodedRows(matrix, {}, {}), ("predict", "decision"))
        y_pred, values = score_result.arrays
        return Predictions(y_pred, values, values, values, None, score_result.far)
    class_indices = np.array([classes.index(label) for label in model.classes])
    y_true = np.full(matrix.shape[0], -1)
    if targets is not None:
        model_class_indices = np.full(max(len(classes), targets.max() + 1), -1)
        model_class_indices[class_indices] = np.arange(len(class_indices))
        y_true = model_class_indices[targets]
    subproblem_indices, signs = _get_class_subproblems(model)
    outputs: tuple[Output, ...] = ("predict", "decision", "margins")
    outputs += () if model.platt is None else ("probabilities",)

    def compute_min_margins(margins: Floats, row_classes: Indices) -> Floats:
        return (
            np.take_along_axis(margins, subproblem_indices[row_classes], axis=1) * signs[row_classes]
        ).min(axis=1)

    def predict_chunk(row_slice: slice) -> Predictions:
        try:
            score_result = model.score(EncodedRows(matrix[row_slice], {}, {}), outputs)
        except RowError as error:
            raise error.offset_row(row_slice.start) from None
        _, decisions, margins, *probabilities = score_result.arrays
        y_pred = np.asarray(score_result.outcomes)
        return Predictions(
            class_indices[y_pred],
            expand_class_columns(decisions, class_indices, len(classes)),
            np.where(y_true[row_slice] >= 0, compute_min_margins(margins, y_true[row_slice]), np.nan),
            compute_min_margins(margins, y_pred),
            expand_class_columns(probabilities[0], class_indices, len(classes), 0.0)
            if probabilities
            else None,
            score_result.far,
        )

    chunk_rows = max(1, _MAX_CHUNK_MARGINS // len(model.biases))
    return concatenate_predictions(
        [predict_chunk(row_slice) for row_slice in split_range(matrix.shape[0], chunk_rows)]
    )


def _get_class_subproblems(model: Model) -> tuple[Array, Array]:
    """Return, for each class, the indices of its subproblems and its sign (1 or -1) in each."""
    class_count = len(model.classes or ())
    class_pairs = get_decision_rule(model).subproblem_classes
    if class_pairs[0][1] is None:
        return np.tile(np.arange(class_count), (class_count, 1)), 2 * np.eye(class_count) - 1
    # Flattened, subproblem p has its positive class at index 2p and its negative class at 2p + 1.
    flat_indices = np.argsort(np.ravel(np.array(class_pairs)), kind="stable").reshape(class_count, -1)
    return flat_indices // 2, 1.0 - 2 * (flat_indices % 2)
