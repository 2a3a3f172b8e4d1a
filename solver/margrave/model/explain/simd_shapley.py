"""Shapley values of a sum of product kernels, with one support vector per SIMD lane.

A kernel term is a product over features. With a_k its factor at the input row and b_k at a background row,
the value of feature j is (a_j - b_j) times the integral over t in [0, 1] of
prod_{k != j} (t a_k + (1 - t) b_k). These products are computed from prefix and suffix products, without
division, so factors that underflow are harmless.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.jit.compiler import jit, jit_inline, jit_internal
from margrave.jit.exponential import exp2
from margrave.jit.memory import allocate_aligned
from margrave.jit.simd import (
    fma,
    get_dtype_lane_count,
    get_lane_count,
    load,
    maximum,
    minimum,
    reduce_add,
    reduce_max,
    splat,
    store,
)
from margrave.kernels.hybrid_rows import FlatMatrix, get_row_bounds
from margrave.model.explain.quadrature import (
    LOG2_TOLERANCE,
    QuadratureRules,
    get_quadrature_rules,
    select_rule,
)

_MAX_DISTANCE = 1000.0  # 2^-1000 is negligible, and sums of clamped distances stay finite
_LN_2 = math.log(2)


class ProductKernelVectors(NamedTuple):
    """Support vectors for the kernel 2^-sum |(x - z) * column_scales|^power."""

    matrix: FlatMatrix
    column_scales: Floats  # one per column, plus one for the unknown columns
    power: int


class ShapleyProblem(NamedTuple):
    """Dense rows and background rows on a subset of the columns. Both are zero in all other columns."""

    column_indices: Indices
    # Per model column: 1 + its index in `column_indices`, or 0 if it is absent.
    column_map: Array
    feature_starts: Indices  # each feature's first local column, then the local column count
    rows: Floats
    background: Floats
    weights: Floats


class _Scratch(NamedTuple):
    """Work buffers. Each float array holds one SIMD vector per item named in its comment."""

    panel: Floats  # local columns
    # A single vector: the distance summed over the columns outside the subset.
    outside_distance: Floats
    alphas: Floats  # a single vector
    distances: Floats  # (background rows and then the explained row) x features
    factors: Floats  # same layout as `distances`
    # Indices of the features in which the row differs from a background row.
    active_features: Indices
    # Active features x (b, a - b, the integral, the prefix product at t, the prefix product at 1 - t).
    work: Floats
    totals: Floats  # features


_WORK_SLOTS = 5


@jit_inline
def _compute_clamped_distance(difference: Any, power: int) -> Any:
    return minimum(
        difference * difference if power == 2 else maximum(difference, 0.0 - difference), _MAX_DISTANCE
    )


@jit_internal
def _load_tile(
    vectors: ProductKernelVectors,
    support_indices: Indices,
    alphas: Floats,
    problem: ShapleyProblem,
    scratch: _Scratch,
) -> None:
    """Load up to one SIMD vector of support vectors, and their alphas, into `scratch`."""
    matrix, lane_count = vectors.matrix, get_lane_count(alphas)
    for local_column in range(len(problem.column_indices)):
        store(scratch.panel, local_column * lane_count, splat(alphas, 0.0))
    # Unused lanes repeat the last vector with a zero alpha, so they never require more quadrature nodes.
    for lane in range(lane_count):
        start, stop = get_row_bounds(
            matrix, len(vectors.column_scales) - 1, support_indices[min(lane, len(support_indices) - 1)]
        )
        outside_distance = 0.0
        for entry in range(start, stop):
            column = matrix.indices[entry] if len(matrix.indptr) else entry - start
            local_column = problem.column_map[column]
            if local_column > 0:
                scratch.panel[(local_column - 1) * lane_count + lane] = matrix.values[entry]
            else:
                outside_distance += _compute_clamped_distance(
                    matrix.values[entry] * vectors.column_scales[column], vectors.power
                )
        scratch.outside_distance[lane] = outside_distance
        scratch.alphas[lane] = alphas[min(lane, len(support_indices) - 1)] * (lane < len(support_indices))


@jit_internal
def _compute_factors(
    vectors: ProductKernelVectors, problem: ShapleyProblem, row: Floats, slot: int, scratch: _Scratch
) -> None:
    """Store `row`'s per-feature distances to the tile, and its kernel factors, at `slot` in `scratch`."""
    feature_count, lane_count = len(problem.feature_starts) - 1, get_lane_count(row)
    for feature in range(feature_count):
        distance = splat(row, 0.0)
        for local_column in range(problem.feature_starts[feature], problem.feature_starts[feature + 1]):
            scale = vectors.column_scales[problem.column_indices[local_column]]
            difference = (load(scratch.panel, local_column * lane_count) - row[local_column]) * scale
            distance = distance + _compute_clamped_distance(difference, vectors.power)
        store(scratch.distances, (slot * feature_count + feature) * lane_count, distance)
        store(scratch.factors, (slot * feature_count + feature) * lane_count, exp2(0.0 - distance))


@jit_inline
def _has_difference(row: Floats, background_row: Floats, start: int, stop: int) -> bool:
    while start < stop and row[start] == background_row[start]:
        start += 1
    return start < stop


@jit_inline
def _accumulate_node_pair(work: Floats, active_count: int, node: float, weight: float) -> None:
    """Add the quadrature terms at `node` and 1 - `node` to each active feature's integral."""
    lane_count = get_lane_count(work)
    product = mirrored_product = splat(work, 1.0)
    for offset in range(0, active_count * _WORK_SLOTS * lane_count, _WORK_SLOTS * lane_count):
        store(work, offset + 3 * lane_count, product)
        store(work, offset + 4 * lane_count, mirrored_product)
        b, a_minus_b = load(work, offset), load(work, offset + lane_count)
        product = product * fma(a_minus_b, node, b)
        mirrored_product = mirrored_product * fma(a_minus_b, 1 - node, b)
    product = mirrored_product = splat(work, weight)
    for offset in range((active_count - 1) * _WORK_SLOTS * lane_count, -1, -_WORK_SLOTS * lane_count):
        integral = fma(load(work, offset + 3 * lane_count), product, load(work, offset + 2 * lane_count))
        store(
            work,
            offset + 2 * lane_count,
            fma(load(work, offset + 4 * lane_count), mirrored_product, integral),
        )
        b, a_minus_b = load(work, offset), load(work, offset + lane_count)
        product = product * fma(a_minus_b, node, b)
        mirrored_product = mirrored_product * fma(a_minus_b, 1 - node, b)


@jit_internal
def _accumulate_background_row(
    problem: ShapleyProblem, row: Floats, background_index: int, rules: QuadratureRules, scratch: _Scratch
) -> None:
    """Add the tile's Shapley values for `row`, against one background row, to `scratch.totals`."""
    feature_count, lane_count, work = len(problem.feature_starts) - 1, get_lane_count(row), scratch.work
    row_offset = len(problem.weights) * feature_count * lane_count
    background_offset = background_index * feature_count * lane_count
    shared_distance = load(scratch.outside_distance, 0)
    active_count = 0
    background_row = problem.background[background_index]
    min_distance_sum = variation = splat(row, 0.0)
    for feature in range(feature_count):
        offset = feature * lane_count
        distance = load(scratch.distances, row_offset + offset)
        if not _has_difference(
            row, background_row, problem.feature_starts[feature], problem.feature_starts[feature + 1]
        ):
            shared_distance = shared_distance + distance
            continue
        background_distance = load(scratch.distances, background_offset + offset)
        b = load(scratch.factors, background_offset + offset)
        min_distance = minimum(distance, background_distance)
        min_distance_sum = min_distance_sum + min_distance
        variation = variation + minimum((maximum(distance, background_distance) - min_distance) * _LN_2, 1.0)
        store(work, active_count * _WORK_SLOTS * lane_count, b)
        store(
            work,
            (active_count * _WORK_SLOTS + 1) * lane_count,
            load(scratch.factors, row_offset + offset) - b,
        )
        store(work, (active_count * _WORK_SLOTS + 2) * lane_count, splat(row, 0.0))
        scratch.active_features[active_count] = feature
        active_count += 1
    log2_max_product = reduce_max(0.0 - shared_distance - min_distance_sum)
    if log2_max_product < LOG2_TOLERANCE:
        return
    rule_index = select_rule(rules, active_count, reduce_max(variation), log2_max_product)
    for node_index in range(rules.starts[rule_index], rules.starts[rule_index + 1]):
        _accumulate_node_pair(work, active_count, rules.nodes[node_index], rules.weights[node_index])
    weight = load(scratch.alphas, 0) * exp2(0.0 - shared_distance) * problem.weights[background_index]
    for index in range(active_count):
        a_minus_b = load(work, (index * _WORK_SLOTS + 1) * lane_count)
        value = a_minus_b * load(work, (index * _WORK_SLOTS + 2) * lane_count)
        offset = scratch.active_features[index] * lane_count
        store(scratch.totals, offset, fma(value, weight, load(scratch.totals, offset)))


@jit
def _accumulate_values(
    vectors: ProductKernelVectors,
    support_indices: Indices,
    alphas: Floats,
    problem: ShapleyProblem,
    rules: QuadratureRules,
    scratch: _Scratch,
    values: Floats,
) -> None:
    lane_count, background_count = get_lane_count(alphas), len(problem.weights)
    for start in range(0, len(support_indices), lane_count):
        _load_tile(vectors, support_indices[start : start + lane_count], alphas[start:], problem, scratch)
        for background_index in range(background_count):
            _compute_factors(
                vectors, problem, problem.background[background_index], background_index, scratch
            )
        for row_index in range(len(values)):
            _compute_factors(vectors, problem, problem.rows[row_index], background_count, scratch)
            for feature in range(values.shape[1]):
                store(scratch.totals, feature * lane_count, splat(alphas, 0.0))
            for background_index in range(background_count):
                _accumulate_background_row(problem, problem.rows[row_index], background_index, rules, scratch)
            for feature in range(values.shape[1]):
                values[row_index, feature] += reduce_add(load(scratch.totals, feature * lane_count))


def estimate_scratch_bytes(column_count: int, feature_count: int, background_row_count: int) -> int:
    return (
        8
        * get_dtype_lane_count(np.float64)
        * (column_count + feature_count * (2 * background_row_count + 3 + _WORK_SLOTS))
    )


def compute_shapley_values(
    vectors: ProductKernelVectors, support_indices: Indices, alphas: Floats, problem: ShapleyProblem
) -> Floats:
    """Return the Shapley values of sum_j alphas[j] K(vectors[support_indices[j]], x).

    The result has shape (row_count, feature_count). A row's values are bitwise independent of other rows.
    """
    feature_count = len(problem.feature_starts) - 1
    factor_count = (len(problem.weights) + 1) * feature_count
    buffer_ends = get_dtype_lane_count(np.float64) * np.cumsum(
        [
            len(problem.column_indices),
            1,
            1,
            factor_count,
            factor_count,
            _WORK_SLOTS * feature_count,
            feature_count,
        ]
    )
    panel, outside_distance, tile_alphas, distances, factors, work, totals, _ = np.split(
        allocate_aligned(buffer_ends[-1], np.float64), buffer_ends
    )
    scratch = _Scratch(
        panel,
        outside_distance,
        tile_alphas,
        distances,
        factors,
        np.empty(feature_count, np.int64),
        work,
        totals,
    )
    values = np.zeros((len(problem.rows), feature_count))
    _accumulate_values(
        vectors, support_indices, alphas, problem, get_quadrature_rules(feature_count), scratch, values
    )
    return values
