"""The result type of `Model.explain`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from margrave.arrays import Array, Floats, Indices, Matrix
from margrave.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Shapley values of a batch of rows. A row's base value plus the sum of its values is its decision value.

    With more than two classes, that value is the margin of the predicted class over the runner-up.

    Attributes:
        values: Shape (row_count, feature_count).
        base_values: Shape (row_count,): the mean decision value of the background.
        feature_names: One name per column of `values`.
        predictions: Shape (row_count,), as from `Model.predict`.
        runners_up: Shape (row_count,): the second-ranked labels. None unless there are more than two classes.
        words: For each row, {text feature: {word: value}}. None if the model has no text feature.
        notes: Messages about the background.
        far: The count of rows that are far from every support vector.
        filled: The count of imputed values, by feature name.
        unseen: The count of unseen categories and of texts with no known term, by feature name.
        out_of_range: The count of dates outside the training range, by feature name.
    """

    values: Matrix  # CSR only for a sparse model with over 10,000 features
    base_values: Floats
    feature_names: Sequence[str]
    predictions: Array
    runners_up: Array | None
    words: list[dict[str, dict[str, float]]] | None  # only the words of largest magnitude
    notes: tuple[str, ...]
    far: int
    filled: Mapping[str, int]
    unseen: Mapping[str, int]
    out_of_range: Mapping[str, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        return "<margrave.Explanation: {} rows x {} features>".format(*self.values.shape)

    def contributions(self, top: int | None = None) -> list[dict[str, float]]:
        """Return one {feature name: value} dict per row, in descending order of magnitude.

        Args:
            top: The maximum number of features per row, at least 1. None returns all.
        """
        if top is not None and top < 1:
            raise InputError(f"top must be at least 1; got {top}.")
        return select_top_values(self.feature_names, self.values, top)


def select_top_values(names: Sequence[str], values: Matrix, top: int | None) -> list[dict[str, float]]:
    """Return, for each row of `values`, its `top` entries of largest magnitude, keyed by `names`."""

    def select_row(column_indices: Indices, row: Floats) -> dict[str, float]:
        order = np.argsort(-np.abs(row), kind="stable")[:top]
        top_names = [names[column_index] for column_index in column_indices[order].tolist()]
        return dict(zip(top_names, row[order].tolist(), strict=True))

    if isinstance(values, np.ndarray):
        all_columns = np.arange(values.shape[1])
        return [select_row(all_columns, row) for row in values]
    row_slices = map(slice, values.indptr[:-1], values.indptr[1:], strict=True)
    return [select_row(values.indices[row_slice], values.data[row_slice]) for row_slice in row_slices]
