"""The supervised reduced-set objective, and its gradient summed over any number of rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from margrave.arrays import Floats
from margrave.model import Model
from margrave.parallel.blas import limit_blas_threads
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.thread_pool import split_range
from margrave.reduced_set.coordinates import CoordinateTransform
from margrave.reduced_set.expansion import ReducedSet
from margrave.reduced_set.labeled_rows import LabeledRows
from margrave.reduced_set.losses import Examples
from margrave.reduced_set.objective import Objective
from margrave.training.scaling.outliers import compute_target_inlier_statistics

# larger than for distillation, because targets are noisier than model outputs
_BATCH_ROWS = 2048
_CHUNK_ROWS = 1 << 14


class GradientSum(NamedTuple):
    row_count: int
    gradient: ReducedSet  # in float64

    @classmethod
    def create_zero(cls, template: ReducedSet) -> GradientSum:
        return cls(0, ReducedSet(*(np.zeros(array.shape) for array in template)))

    def add(self, other: GradientSum, factor: int = 1) -> GradientSum:
        return GradientSum(
            self.row_count + factor * other.row_count, self.gradient.add(other.gradient, factor)
        )


class SupervisedObjective(NamedTuple):
    """Converts labeled rows to Examples. It holds no training rows, so it is cheap to send to workers."""

    objective: Objective
    # One element for regression. Normalized so that the product with the row weights has a mean of about 1.
    class_weights: Floats

    @classmethod
    def from_model(
        cls, exact_model: Model, rows: LabeledRows, rng: np.random.Generator
    ) -> SupervisedObjective:
        empty_examples = Examples(np.zeros((0, 0)), np.zeros((0, 0)), np.zeros(0))
        objective = Objective(
            exact_model,
            CoordinateTransform.from_model(exact_model, rows.matrix, rng),
            empty_examples,
            batch_rows=_BATCH_ROWS,
        )
        if exact_model.classes:
            class_weights = np.array(exact_model.summary.class_weights or np.ones(len(exact_model.classes)))
            return cls(objective, class_weights / (rows.weights * class_weights[rows.y_true]).mean())
        center = float(np.average(rows.y_true, weights=rows.weights))
        mean_deviation = float(np.average(np.abs(rows.y_true - center), weights=rows.weights)) or 1.0
        inliers = compute_target_inlier_statistics(rows.y_true, rows.weights)
        if inliers is not None and inliers.mean_absolute_deviation is not None:
            center, mean_deviation = float(inliers.mean[0]), float(inliers.mean_absolute_deviation[0])
        return cls(
            replace(objective, gain=1 / mean_deviation, center=center), 1 / rows.weights.mean(keepdims=True)
        )

    def build_examples(self, rows: LabeledRows) -> Examples:
        objective, class_count = self.objective, len(self.objective.exact_model.classes or ())
        if class_count:
            targets = rows.y_true[:, None] == (np.arange(class_count) if class_count > 2 else 1)
        else:
            targets = (rows.y_true[:, None] - objective.center) * objective.gain
        weights = rows.weights * self.class_weights[rows.y_true if class_count else 0]
        matrix = objective.coordinates.transform(rows.matrix)
        return Examples(matrix, targets.astype(np.float32), weights.astype(np.float32))

    def build_resampled_objective(self, examples: Examples, rng: np.random.Generator) -> Objective:
        """Resample `examples` by weight, so that every batch includes rare, high-weight classes."""
        weights = examples.weights.astype(np.float64)
        if np.ptp(weights):
            row_indices = weights.cumsum().searchsorted((np.arange(len(weights)) + 0.5) * weights.mean())
            uniform_weights = np.full_like(examples.weights, weights.mean())
            examples = examples.take(rng.permutation(row_indices))._replace(weights=uniform_weights)
        return replace(self.objective, examples=examples)

    def sum_gradients(self, reduced_set: ReducedSet, examples: Examples) -> GradientSum:
        basis = self.objective.build_basis(reduced_set)
        blocks = (examples.take(block) for block in split_range(examples.row_count, basis.block_rows))
        gradients = (basis.compute_gradient(reduced_set, self.objective.loss, block) for block in blocks)
        return GradientSum(
            examples.row_count,
            reduce(ReducedSet.add, gradients, GradientSum.create_zero(reduced_set).gradient),
        )


class GradientPass(NamedTuple):
    """The data shared by all chunks in one gradient pass."""

    read_chunk: Callable[[Any], LabeledRows | None]
    supervised: SupervisedObjective
    reduced_set: ReducedSet

    def sum_chunk_gradients(self, chunk: Any, limits: ResourceLimits) -> GradientSum:
        read_chunk, supervised, reduced_set = self
        rows, total = read_chunk(chunk), GradientSum.create_zero(reduced_set)
        if rows is None:
            return total
        with limit_blas_threads():
            for row_slice in split_range(rows.row_count, _CHUNK_ROWS):
                limits.check_cancelled()
                total = total.add(
                    supervised.sum_gradients(reduced_set, supervised.build_examples(rows.take(row_slice)))
                )
        return total
