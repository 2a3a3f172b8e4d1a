"""Joint mini-batch gradient descent on vector positions, alphas, biases and column scales.

Shard boundaries depend only on the estimated cost, and shard gradients are summed in order, so the result is
bitwise independent of the thread count.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from margrave.arrays import Array, Indices
from margrave.parallel.thread_pool import count_usable_cores, parallel_map, split_range
from margrave.reduced_set.expansion import KernelBasis, ReducedSet, get_distance_power
from margrave.reduced_set.losses import Examples
from margrave.reduced_set.objective import Objective
from margrave.reduced_set.soap import MAX_PRECONDITIONER_SIZE, SoapOptimizer

_MAX_GROUP_VECTORS = 128
_SHARD_SECONDS, _MAX_SHARDS = 3e-4, 8
# Maximum step sizes of: a position (in kernel widths), an alpha or bias, a column's log scale, the global log
# scale.
_POSITION_STEP, _ALPHA_STEP, _COLUMN_SCALE_STEP, _GLOBAL_SCALE_STEP = 0.15, 1.0, 0.02, 0.005
_ALPHA_DECAY = 0.001
_WARMUP_STEPS, _DECAY_FRACTION = 20, 0.7
_LOG_SCALE_RANGE = 6.0
_MAX_NOVELTY_BIAS = -1.0  # in output units


def estimate_row_seconds(objective: Objective, vector_count: int) -> float:
    """Estimate the single-core time to compute one row's gradient."""
    matrix, output_count = objective.examples.matrix, objective.examples.targets.shape[1]
    cells_per_row = matrix.shape[1] if isinstance(matrix, np.ndarray) else 5 * matrix.nnz / matrix.shape[0]
    lane_count = -(-vector_count // 64) * 64
    cost_per_lane = (
        60
        + cells_per_row * (2 if get_distance_power(objective.exact_model.kernel) == 2 else 5)
        + 4 * output_count
    )
    return 1e-11 * lane_count * cost_per_lane + 1e-9 * cells_per_row


def estimate_step_seconds(objective: Objective, vector_count: int) -> float:
    """Estimate the single-core time of one optimizer step."""
    column_count, group_size = objective.examples.matrix.shape[1], min(vector_count, _MAX_GROUP_VECTORS)
    rotation_cost = (
        column_count * (group_size + (column_count <= MAX_PRECONDITIONER_SIZE) * column_count + 150)
        + 1.5 * group_size * group_size
    )
    return (
        2e-4
        + objective.batch_rows * estimate_row_seconds(objective, vector_count)
        + 4e-11 * vector_count * rotation_cost
    )


def _partition_vectors(positions: Array, vector_indices: Indices, rng: np.random.Generator) -> list[Indices]:
    """Group nearby vectors by recursive bisection along their first principal component."""
    if len(vector_indices) <= _MAX_GROUP_VECTORS:
        return [vector_indices]
    centered = positions[vector_indices] - positions[vector_indices].mean(axis=0)
    projections = rng.normal(size=len(vector_indices))
    for _ in range(5):
        projections = centered @ (projections @ centered)
        projections /= np.abs(projections).max() or 1.0
    halves = np.array_split(vector_indices[projections.argsort(kind="stable")], 2)
    return [group for half in halves for group in _partition_vectors(positions, half, rng)]


class ReducedSetOptimizer:
    def __init__(
        self, objective: Objective, initial: ReducedSet, rng: np.random.Generator, threads: int | None
    ) -> None:
        self._objective, self._initial, self._rng = objective, initial, rng
        self._current = initial.select_vectors(np.arange(len(initial.alphas)))
        (vector_count, column_count), output_count = initial.positions.shape, len(initial.biases)
        self._groups = [
            (group, SoapOptimizer((len(group), column_count)), SoapOptimizer((len(group), output_count)))
            for group in _partition_vectors(
                initial.positions * np.exp(initial.log_scales), np.arange(vector_count), rng
            )
        ]
        # Normalize the step by the number of columns that change. With an L1 kernel, a sparse row's zero
        # columns stay at zero.
        power, matrix = get_distance_power(objective.exact_model.kernel), objective.examples.matrix
        active_columns = (
            column_count if power == 2 or isinstance(matrix, np.ndarray) else 1 + matrix.nnz / matrix.shape[0]
        )
        self._position_step = _POSITION_STEP * active_columns ** (-1 / power)
        self._bias_scale_optimizer = SoapOptimizer((1, output_count + column_count + 1), precondition=False)
        self._batch_rows = min(objective.batch_rows, objective.examples.row_count)
        shard_count = max(
            1, self._batch_rows * estimate_row_seconds(objective, vector_count) / _SHARD_SECONDS
        )
        shard_count = min(_MAX_SHARDS, 2 ** int(math.log2(shard_count)))
        self._shards = split_range(self._batch_rows, -(-self._batch_rows // shard_count))
        self._thread_count = min(len(self._shards), threads or count_usable_cores())
        self._batches: dict[int, list[Examples]] = {}

    def run(
        self,
        step_count: int,
        on_step: Callable[[int], None],
        learning_rate: float = 1.0,
        full_gradient: ReducedSet | None = None,
    ) -> ReducedSet:
        """Run `step_count` steps and return the optimized reduced set.

        `full_gradient` is the mean per-row gradient of the initial set over a larger dataset than the
        examples. If given, that dataset's loss is minimized as in SVRG: each batch only estimates the change
        in the gradient.
        """
        objective, current, initial = self._objective, self._current, self._initial
        initial_basis = objective.build_basis(initial)
        batch_count = objective.examples.row_count // self._batch_rows
        batch_order = np.concatenate(
            [self._rng.permutation(batch_count) for _ in range(-(-step_count // batch_count))]
        )
        for step, batch_index in enumerate(batch_order[:step_count].tolist()):
            on_step(step)
            basis = objective.build_basis(current)
            gradient = self._compute_batch_gradient(basis, current, batch_index)
            if full_gradient:
                gradient = gradient.add(self._compute_batch_gradient(initial_basis, initial, batch_index), -1)
                gradient = gradient.add(full_gradient, self._batch_rows)
            current_rate = learning_rate * min(
                (step + 1) / _WARMUP_STEPS, 1.0, (1 - step / step_count) / _DECAY_FRACTION
            )
            self._update_positions_and_alphas(gradient, current_rate, basis.scales)
            self._update_biases_and_scales(gradient, current_rate)
        return current

    def _compute_batch_gradient(
        self, basis: KernelBasis, reduced_set: ReducedSet, batch_index: int
    ) -> ReducedSet:
        if batch_index not in self._batches:
            start_row = batch_index * self._batch_rows
            batch = self._objective.examples.take(slice(start_row, start_row + self._batch_rows))
            self._batches[batch_index] = [batch.take(shard) for shard in self._shards]
        compute_shard_gradient = partial(basis.compute_gradient, reduced_set, self._objective.loss)
        return reduce(
            ReducedSet.add,
            parallel_map(compute_shard_gradient, self._batches[batch_index], self._thread_count),
        )

    def _update_positions_and_alphas(self, gradient: ReducedSet, current_rate: float, scales: Array) -> None:
        positions, alphas = self._current.positions, self._current.alphas
        step_sizes = current_rate * self._position_step / scales
        if self._objective.coordinates.is_reduced:
            gradient.positions[:, -1] = step_sizes[-1] = 0

        def update_group(group: tuple[Indices, SoapOptimizer, SoapOptimizer]) -> None:
            vector_indices, position_optimizer, alpha_optimizer = group
            positions[vector_indices] -= step_sizes * position_optimizer.compute_direction(
                gradient.positions[vector_indices] / scales
            )
            alpha_direction = alpha_optimizer.compute_direction(gradient.alphas[vector_indices])
            alphas[vector_indices] -= current_rate * (
                _ALPHA_STEP * alpha_direction + _ALPHA_DECAY * alphas[vector_indices]
            )

        parallel_map(update_group, self._groups, self._thread_count)

    def _update_biases_and_scales(self, gradient: ReducedSet, current_rate: float) -> None:
        biases, log_scales = self._current.biases, self._current.log_scales
        flat_gradient = np.hstack([gradient.biases, gradient.log_scales, gradient.log_scales.sum()])
        updates = current_rate * self._bias_scale_optimizer.compute_direction(flat_gradient[None])[0]
        biases -= _ALPHA_STEP * updates[: len(biases)]
        log_scales -= _GLOBAL_SCALE_STEP * updates[-1]
        if self._objective.learns_column_scales:
            log_scales -= _COLUMN_SCALE_STEP * updates[len(biases) : -1]
            np.maximum(log_scales, log_scales.max() - _LOG_SCALE_RANGE, out=log_scales)
        # a row far from every vector scores the bias, and must be novel
        if self._objective.exact_model.task == "novelty":
            np.minimum(biases, _MAX_NOVELTY_BIAS, out=biases)
