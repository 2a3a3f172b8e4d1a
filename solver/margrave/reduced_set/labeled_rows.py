"""Encoded rows with targets and weights."""

from typing import Any, NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Matrix
from margrave.dataset import Dataset
from margrave.model import Model
from margrave.model.parts import Label


class LabeledRows(NamedTuple):
    """Encoded rows with targets and weights.

    `y_true` holds regression targets, zeros for novelty, or class indices (the model's classes come first).
    """

    matrix: Matrix
    y_true: Array
    weights: Floats

    @classmethod
    def from_arrays(cls, matrix: Matrix, y_true: Array | None, weights: Floats | None) -> LabeledRows:
        """Build from arrays, dropping rows of zero weight."""
        row_count = matrix.shape[0]
        y_true = np.zeros(row_count) if y_true is None else y_true
        rows = cls(matrix, y_true, np.ones(row_count) if weights is None else weights)
        return rows if rows.weights.all() else rows.take(rows.weights.nonzero()[0])

    @classmethod
    def from_model_classes(
        cls,
        model: Model,
        matrix: Matrix,
        y_true: Array | None,
        classes: tuple[Label, ...] | None,
        weights: Floats | None,
    ) -> LabeledRows:
        """Remap `y_true` from indices into `classes` to indices into `model.classes`.

        Rows are dropped if the model lacks their class, which happens if it had zero weight.
        """
        if model.classes and y_true is not None:
            index_by_label = {label: index for index, label in enumerate(model.classes)}
            y_true = np.array([index_by_label.get(label, -1) for label in classes or ()])[y_true]
            weights = np.where(y_true >= 0, 1.0 if weights is None else weights, 0.0)
        return cls.from_arrays(matrix, y_true, weights)

    @classmethod
    def from_dataset(cls, dataset: Dataset, model: Model) -> LabeledRows:
        matrix = model.encoder.transform(dataset.matrix)
        return cls.from_model_classes(model, matrix, dataset.targets, dataset.classes, dataset.weights)

    @property
    def row_count(self) -> int:
        return len(self.weights)

    @property
    def has_constant_target(self) -> bool:
        return not np.ptp(self.y_true)

    def drop_extra_columns(self, model: Model) -> LabeledRows:
        """Drop the columns beyond `model.encoder.width`."""
        column_count = model.encoder.width
        return (
            self._replace(matrix=self.matrix[:, :column_count])
            if self.matrix.shape[1] > column_count
            else self
        )

    def take(self, selector: Any) -> LabeledRows:
        return LabeledRows(self.matrix[selector], self.y_true[selector], self.weights[selector])
