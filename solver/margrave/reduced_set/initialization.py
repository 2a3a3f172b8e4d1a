"""Initialize new reduced-set vectors in regions of high error."""

import math

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, to_dense
from margrave.parallel.thread_pool import split_range
from margrave.reduced_set.expansion import ReducedSet, get_distance_power
from margrave.reduced_set.losses import Examples
from margrave.reduced_set.objective import Objective

_SAMPLE_ROWS, _SEED_CHUNK_SIZE = 4096, 256
_MIN_NEIGHBORS = 8
# Maps a quantile of the rows' distance from their median to the maximum initial kernel exponent at that
# distance.
_MAX_INITIAL_EXPONENTS = {0.1: 2.0, 0.5: 4.0}
_PRUNING_THRESHOLD = 0.03  # relative to the median vector's contribution


def _create_empty_set(objective: Objective) -> ReducedSet:
    """Return a set with no vectors, and a kernel wide enough that a few vectors cover most rows."""
    sample, power = objective.examples.take(slice(512)), get_distance_power(objective.exact_model.kernel)
    rows, output_count = to_dense(sample.matrix), sample.targets.shape[1]
    center = np.median(rows, axis=0)
    if objective.coordinates.is_reduced:
        center[-1] = 0
    distances = np.quantile((np.abs(rows - center) ** power).sum(axis=1), list(_MAX_INITIAL_EXPONENTS))
    distance_scale = float((distances / list(_MAX_INITIAL_EXPONENTS.values())).max())
    log_scale = -math.log(max(distance_scale or 1.0, 1e-6)) / power
    column_count = rows.shape[1]
    arrays = (
        np.zeros((0, column_count)),
        np.zeros((0, output_count)),
        np.zeros(output_count),
        np.full(column_count, log_scale),
    )
    return ReducedSet(*(array.astype(np.float32) for array in arrays))


def _prune_inactive_vectors(objective: Objective, reduced_set: ReducedSet, sample: Examples) -> ReducedSet:
    """Remove vectors that contribute almost nothing to the outputs, so that they are reinitialized."""
    kernel_values = objective.build_basis(reduced_set).compute_kernel_values(sample.matrix[:_SAMPLE_ROWS])
    contributions = kernel_values.std(axis=0) * np.linalg.norm(reduced_set.alphas, axis=1)
    return reduced_set.select_vectors(contributions >= _PRUNING_THRESHOLD * np.median(contributions))


def _average_neighbors(
    objective: Objective,
    template: ReducedSet,
    sample: Examples,
    seed_indices: Array,
    error_groups: Array,
    neighbor_count: int,
) -> Array:
    """Return, for each seed row, the mean of its `neighbor_count` nearest rows in the same error group."""
    similarities = (
        objective.build_basis(template._replace(positions=to_dense(sample.matrix[seed_indices])))
        .compute_kernel_values(sample.matrix)
        .T
    )
    nearest = np.argpartition(
        -similarities - (error_groups[seed_indices, None] == error_groups), neighbor_count - 1, axis=1
    )[:, :neighbor_count]
    averaging_csr = (
        np.full(nearest.size, 1 / neighbor_count),
        nearest.ravel(),
        np.arange(len(seed_indices) + 1) * neighbor_count,
    )
    return to_dense(csr_array(averaging_csr, similarities.shape) @ sample.matrix).astype(np.float32)


def add_vectors(
    objective: Objective, reduced_set: ReducedSet | None, vector_count: int, rng: np.random.Generator
) -> ReducedSet:
    """Grow the set to `vector_count`. Each new vector is the mean of nearby rows with similar errors."""
    example_count, sample_count = objective.examples.row_count, max(_SAMPLE_ROWS, 4 * vector_count)
    sample = objective.examples.take(
        rng.choice(example_count, min(example_count, sample_count), replace=False)
    )
    if reduced_set is None:
        reduced_set, outputs = _create_empty_set(objective), np.zeros_like(sample.targets)
    else:
        reduced_set = _prune_inactive_vectors(objective, reduced_set, sample)
        outputs = objective.compute_outputs(reduced_set, sample.matrix)
    errors = objective.loss.compute_gradient(outputs, sample.targets)
    new_count = vector_count - len(reduced_set.alphas)
    error_magnitudes = np.abs(errors).max(axis=1) * sample.weights + 1e-12
    seed_indices = np.resize(
        np.argsort(rng.exponential(size=len(error_magnitudes)) / error_magnitudes), new_count
    )
    error_groups = errors.argmin(axis=1) if errors.shape[1] > 1 else errors[:, 0] > 0
    neighbor_count = min(
        len(error_magnitudes), max(_MIN_NEIGHBORS, len(error_magnitudes) // (4 * vector_count))
    )
    means = [
        _average_neighbors(objective, reduced_set, sample, seed_indices[chunk], error_groups, neighbor_count)
        for chunk in split_range(new_count, _SEED_CHUNK_SIZE)
    ]
    positions = np.vstack([reduced_set.positions, *means])
    if objective.coordinates.is_reduced:
        positions[:, -1] = 0
    return reduced_set._replace(
        positions=positions, alphas=np.pad(reduced_set.alphas, [(0, new_count), (0, 0)])
    )
