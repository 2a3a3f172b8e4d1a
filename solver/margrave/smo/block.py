"""SMO with second-order working set selection (Fan, Chen and Lin, 2005) on one block of variables."""

from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats
from margrave.jit.compiler import call_address, jit_internal
from margrave.jit.lane_indices import pack_index, unpack_index
from margrave.jit.memory import allocate_aligned
from margrave.jit.simd import fma, get_lane_count, load, maximum, reduce_max, splat, store
from margrave.kernels.tiles.parallel_tasks import get_runner_address
from margrave.kernels.tiles.tasks import TileTask

NOT_COMPUTED = -1
STEP_SECONDS_PER_VARIABLE = 1.6e-10  # estimated CPU time
_EXCLUSION_PENALTY, _MAX_RESIDUAL = 1e30, 1e12
_SNAP_FACTOR = 1 + 1e-14  # a step that ends within rounding error of a bound is extended to it


class Block(NamedTuple):
    """A block of variables. `residuals` is (residual - bias) / kkt_gap, to fit float32 at any tolerance."""

    beta: Floats
    lower: Floats
    upper: Floats
    residuals: Array
    diagonal: Array
    # Shape (2 * group_count, capacity): zero if the variable is in the group's I_up (even rows) or I_low (odd
    # rows).
    penalties: Array
    min_curvature: float
    runner_address: int
    computed_row_count: Array  # shape (1,)
    # Kernel rows computed together when one is NOT_COMPUTED. The block's task has this many spare row
    # indices.
    rows_per_miss: int


def allocate_block(
    block_task: TileTask,
    group_count: int,
    kernel_bound: float,
    link_runner: bool = True,
    rows_per_miss: int = 1,
) -> Block:
    """Allocate a block whose kernel matrix is `block_task.values`.

    Without `link_runner` the tile code is not compiled, and the block serves only as a type for `specialize`.
    """
    capacity, dtype = len(block_task.packed.norms), block_task.values.dtype
    vectors = allocate_aligned((2 + 2 * group_count) * capacity, dtype).reshape(-1, capacity)
    min_curvature = kernel_bound * (1e-16 if dtype == np.float32 else 1e-40) + 1e-200
    beta, lower, upper = np.empty((3, capacity))
    counter, runner_address = np.zeros(1, np.int64), get_runner_address(block_task) if link_runner else 0
    return Block(
        beta,
        lower,
        upper,
        vectors[0],
        vectors[1],
        vectors[2:],
        min_curvature,
        runner_address,
        counter,
        rows_per_miss,
    )


@jit_internal
def clear_block(block: Block) -> None:
    for position in range(len(block.beta)):
        block.residuals[position] = block.diagonal[position] = 0
    for index_set in range(len(block.penalties)):
        for position in range(len(block.beta)):
            block.penalties[index_set, position] = _EXCLUSION_PENALTY


@jit_internal
def set_variable(
    block: Block,
    position: int,
    beta: float,
    lower: float,
    upper: float,
    group: int,
    residual: float,
    diagonal: float,
) -> None:
    block.beta[position], block.lower[position], block.upper[position] = beta, lower, upper
    block.residuals[position] = max(-_MAX_RESIDUAL, min(_MAX_RESIDUAL, residual))
    block.diagonal[position] = diagonal
    block.penalties[2 * group, position] = 0 if beta < upper else _EXCLUSION_PENALTY
    block.penalties[2 * group + 1, position] = 0 if beta > lower else _EXCLUSION_PENALTY


@jit_internal
def _find_uncomputed_violator(block: Block, block_task: TileTask, positions: range, index_set: int) -> int:
    """Return the maximal violator among `positions` that has no kernel row yet, or NOT_COMPUTED if none."""
    max_violation = block.residuals.dtype.type(0)
    best_position = NOT_COMPUTED
    sign = block.residuals.dtype.type(1 - 2 * index_set)
    for position in positions:
        violation = sign * block.residuals[position] - block.penalties[index_set, position]
        if violation > max_violation and block_task.offsets[position] == NOT_COMPUTED:
            max_violation, best_position = violation, position
    return best_position


@jit_internal
def compute_kernel_row(block: Block, block_task: TileTask, block_size: int, position: int) -> None:
    """Compute the kernel row at `position`.

    For wide rows, also compute those of other violators, to amortize reading the packed rows.
    """
    first_row = stop_row = (
        position if block.rows_per_miss == 1 else len(block_task.row_indices) - block.rows_per_miss
    )
    for i in range(block.rows_per_miss):
        if i:
            position = _find_uncomputed_violator(
                block, block_task, range(i // 2, block_size, block.rows_per_miss // 2), i % 2
            )
        if position != NOT_COMPUTED:
            block_task.row_indices[stop_row] = block_task.row_indices[position]
            block_task.offsets[stop_row] = block_task.offsets[position] = block.computed_row_count[0] * len(
                block.beta
            )
            block.computed_row_count[0], stop_row = block.computed_row_count[0] + 1, stop_row + 1
    call_address(
        block.runner_address,
        (block_task, first_row, stop_row, stop_row, np.int64(0), block_size, np.int64(0)),
    )


@jit_internal
def solve_block(
    block: Block, block_task: TileTask, block_size: int, kkt_gap: float, target_gap: float, max_steps: int
) -> int:
    """Take SMO steps, alternating groups, until the gap is within `target_gap`. Return the step count."""
    residuals, diagonal, beta, penalties = block.residuals, block.diagonal, block.beta, block.penalties
    kernel = block_task.values
    lane_count = get_lane_count(block_task.values)
    group_count = len(penalties) // 2
    roundoff = 1e-7 if kernel.itemsize == 4 else 1e-15
    step_count = converged_groups = group = row_i = row_j = 0
    step = 0.0
    while converged_groups < group_count and step_count < max_steps:
        up_penalties, low_penalties = penalties[2 * group], penalties[2 * group + 1]
        group = group_count - 1 - group
        # Apply the previous step, and select i: the largest residual in I_up.
        max_up, pending_step = splat(kernel, -_EXCLUSION_PENALTY), splat(kernel, step / kkt_gap)
        for offset in range(0, block_size, lane_count):
            new_residuals = load(residuals, offset)
            if step > 0:
                new_residuals = fma(
                    load(kernel, row_j + offset) - load(kernel, row_i + offset), pending_step, new_residuals
                )
                store(residuals, offset, new_residuals)
            max_up = maximum(pack_index(new_residuals - load(up_penalties, offset), offset), max_up)
        i = min(unpack_index(reduce_max(max_up)), block_size - 1)
        if block_task.offsets[i] == NOT_COMPUTED:
            compute_kernel_row(block, block_task, block_size, i)
        # Select j in I_low to maximize the second-order gain, violation^2 / curvature.
        max_gain = max_violation = splat(kernel, 0.0)
        residual_i, row_i = residuals[i] - up_penalties[i], block_task.offsets[i]
        min_curvature = roundoff * abs(diagonal[i]) + block.min_curvature
        for offset in range(0, block_size, lane_count):
            violation = maximum(residual_i - load(residuals, offset) - load(low_penalties, offset), 0.0)
            curvature = maximum(
                fma(load(kernel, row_i + offset), -2.0, load(diagonal, offset) + diagonal[i]), min_curvature
            )
            max_gain = maximum(pack_index(violation * violation / curvature, offset), max_gain)
            max_violation = maximum(violation, max_violation)
        j = min(unpack_index(reduce_max(max_gain)), block_size - 1)
        if (
            reduce_max(max_violation) * kkt_gap <= target_gap
            or low_penalties[j] != 0
            or residuals[j] >= residual_i
        ):
            converged_groups, step = converged_groups + 1, 0.0
            continue
        if block_task.offsets[j] == NOT_COMPUTED:
            compute_kernel_row(block, block_task, block_size, j)
        row_j = block_task.offsets[j]
        unclipped_step = (
            kkt_gap
            * (residual_i - residuals[j])
            / max(diagonal[i] + diagonal[j] - 2.0 * kernel[row_i + j], min_curvature)
        )
        max_increase, max_decrease = block.upper[i] - beta[i], beta[j] - block.lower[j]
        step = min(unclipped_step, max_increase, max_decrease)
        beta[i] = block.upper[i] if max_increase <= step * _SNAP_FACTOR else beta[i] + step
        beta[j] = block.lower[j] if max_decrease <= step * _SNAP_FACTOR else beta[j] - step
        up_penalties[i], low_penalties[i] = (0 if beta[i] < block.upper[i] else _EXCLUSION_PENALTY), 0
        up_penalties[j], low_penalties[j] = 0, (0 if beta[j] > block.lower[j] else _EXCLUSION_PENALTY)
        converged_groups, step_count = 0, step_count + 1
    return step_count
