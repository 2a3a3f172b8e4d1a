"""Loss gradients with respect to the vector positions and the column scales.

Let d(t) be the derivative of |t|^p / p, and w the weight of a (row x, vector z) pair. Both gradients follow
from two sums over the rows: position_gradient = sum w d(x - z), and moments = sum w d(x - z) x.
"""

from typing import Any

import numpy as np

from margrave.arrays import Array
from margrave.jit.compiler import jit, jit_inline
from margrave.jit.simd import fma, get_lane_count, load, maximum, minimum, splat, store
from margrave.kernels.hybrid_rows import HybridRows
from margrave.kernels.tiles.packing import PackedRows

_SIGN_MULTIPLIER = 1e12  # clip(x * _SIGN_MULTIPLIER, -1, 1) approximates sign(x)
_BLOCK_ROWS = 96


@jit_inline
def _differentiate_distance(power: int, difference: Any) -> Any:
    return difference if power == 2 else minimum(maximum(difference * _SIGN_MULTIPLIER, -1.0), 1.0)


@jit
def _accumulate_gradient_sums(
    power: int, rows: HybridRows, panels: Array, pair_weights: Array, position_gradient: Array, moments: Array
) -> None:
    """Accumulate into `position_gradient` and `moments`.

    `rows` are all dense or all sparse. A sparse entry adds its difference from an all-zero row.
    """
    lane_count, column_count, stride = get_lane_count(panels), panels.shape[1], pair_weights.shape[1]
    for panel in range(len(panels)):
        for block_start in range(0, len(pair_weights) if rows.dense.shape[1] else 0, _BLOCK_ROWS):
            for column in range(column_count):
                offset = (panel * column_count + column) * lane_count
                z, gradient, moment = (
                    load(panels, offset),
                    load(position_gradient, offset),
                    load(moments, column * lane_count),
                )
                for row in range(block_start, min(block_start + _BLOCK_ROWS, len(pair_weights))):
                    x = rows.dense[np.uint64(row), column]
                    term = load(pair_weights, row * stride + panel * lane_count) * _differentiate_distance(
                        power, x - z
                    )
                    gradient, moment = gradient + term, fma(term, x, moment)
                store(position_gradient, offset, gradient)
                store(moments, column * lane_count, moment)
        if rows.dense.shape[1]:
            continue
        weight_sum = splat(panels, 0.0)
        for row in range(len(pair_weights)):
            weight = load(pair_weights, row * stride + panel * lane_count)
            weight_sum = weight_sum + weight
            for entry in range(np.uint64(rows.entry_bounds[row, 1]), np.uint64(rows.entry_bounds[row, 2])):
                x, column_offset = rows.entry_values[entry], rows.entry_columns[entry] * lane_count
                offset = panel * column_count * lane_count + column_offset
                z = load(panels, offset)
                term = weight * _differentiate_distance(power, x - z)
                store(
                    position_gradient,
                    offset,
                    fma(weight, _differentiate_distance(power, z), load(position_gradient, offset) + term),
                )
                store(moments, column_offset, fma(term, x, load(moments, column_offset)))
        for offset in range(
            panel * column_count * lane_count, (panel + 1) * column_count * lane_count, lane_count
        ):
            store(
                position_gradient,
                offset,
                load(position_gradient, offset)
                - weight_sum * _differentiate_distance(power, load(panels, offset)),
            )


def compute_gradient_sums(
    power: int, rows: HybridRows, packed_vectors: PackedRows, positions: Array, pair_weights: Array
) -> tuple[Array, Array]:
    """Return the position gradient, shape (vector_count, column_count), and the moments, (column_count,).

    `packed_vectors` holds `positions`. `pair_weights` has one row per input row and one column per packed
    lane.
    """
    vector_count, column_count = positions.shape
    if power == 2 and rows.dense.shape[1]:
        pair_weights = pair_weights[:, :vector_count]
        weighted_row_sums = pair_weights.T @ rows.dense
        vector_totals, row_totals = (
            np.ones(len(pair_weights), np.float32) @ pair_weights,
            pair_weights @ np.ones(vector_count, np.float32),
        )
        moments = row_totals @ np.square(rows.dense) - np.einsum("jc,jc->c", weighted_row_sums, positions)
        return weighted_row_sums - vector_totals[:, None] * positions, moments
    position_gradient, moments = np.zeros_like(packed_vectors.panels), np.zeros_like(packed_vectors.panels[0])
    _accumulate_gradient_sums(power, rows, packed_vectors.panels, pair_weights, position_gradient, moments)
    return position_gradient.transpose(0, 2, 1).reshape(-1, column_count)[:vector_count], moments.sum(axis=1)
