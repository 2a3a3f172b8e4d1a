"""Block SMO rounds: select a block, compute its kernel matrix, solve it, and update every active residual."""

from typing import NamedTuple

import numpy as np

from margrave.arrays import Indices
from margrave.jit.compiler import as_int, jit, jit_internal
from margrave.kernels.gram.row_cache import (
    RowCache,
    add_kernel_rows,
    copy_cached_values,
    get_row_position,
    partition_uncached,
)
from margrave.kernels.tiles.packing import fill_strips
from margrave.kernels.tiles.parallel_tasks import run_task_parallel
from margrave.kernels.tiles.tasks import TileTask
from margrave.smo.block import STEP_SECONDS_PER_VARIABLE, Block, clear_block, set_variable, solve_block
from margrave.smo.selection import (
    ActiveSet,
    center_biases,
    compute_set_bits,
    scan_candidates,
    select_block,
    update_keep_mask,
    update_paired_variables,
)

TARGET_REACHED, SHRINKABLE, PAUSED, NO_PROGRESS = range(4)
_CACHED_VALUE_SECONDS = 1.5e-10
# A block is solved until its gap is reduced by this factor, or for this many steps per variable. A block that
# contains every active variable is solved further.
_GAP_REDUCTION, _STEPS_PER_VARIABLE = 0.2, 8
_SINGLE_BLOCK_GAP_REDUCTION, _SINGLE_BLOCK_STEPS_PER_VARIABLE = 1e-4, 100
_SHRINKING_SLACK = 0.3  # times the KKT gap; below LIBSVM's 0.5 because full checks are cheap here
# If few of a block's variables change, most of its kernel matrix is unused, so the next block is smaller.
_CAPACITY_PER_CHANGE, _CAPACITY_INCREMENT = 3, 64


class RoundOptions(NamedTuple):
    target_gap: float
    shrink_threshold: int  # stop when shrinking would keep at most this many variables
    max_seconds: float  # of estimated work
    max_steps: int
    seconds_per_value: float
    is_local: bool  # whether kernel values measure similarity by distance


@jit_internal
def _load_block(
    block: Block, block_task: TileTask, active: ActiveSet, block_indices: Indices, kkt_gap: float
) -> None:
    clear_block(block)
    for position, i in enumerate(block_indices):
        group = as_int(active.groups[i])
        residual = (active.residuals[i] - active.biases[group]) / kkt_gap
        diagonal = np.float64(block_task.values[block_task.offsets[position] + position])
        set_variable(
            block, position, active.beta[i], active.lower[i], active.upper[i], group, residual, diagonal
        )


@jit_internal
def _collect_updates(block: Block, active: ActiveSet, block_indices: Indices, cache: RowCache) -> int:
    """Copy the block's solution to `active`, queue the changed kernel rows, and return their count.

    Every queued row updates the residuals; a violator's also updates the similarities.
    """
    changed_count = 0
    for position, i in enumerate(block_indices):
        if block.beta[position] != active.beta[i]:
            # `select_block` reset the other variables' similarities to zero
            is_violator = active.similarities[i] > 0
            cache.update_positions[changed_count] = get_row_position(cache, i)
            cache.update_weights[0, changed_count] = active.beta[i] - block.beta[position]
            cache.update_weights[1, changed_count] = is_violator
            active.beta[i] = block.beta[position]
            active.set_bits[i] = compute_set_bits(
                active.beta[i], active.lower[i], active.upper[i], active.groups[i]
            )
            changed_count += 1
        else:
            active.similarities[i] = 0.0
    return changed_count


@jit
def run_rounds(
    queue: Indices,
    tasks: tuple[TileTask, TileTask],
    cache: RowCache,
    active: ActiveSet,
    block: Block,
    block_indices: Indices,
    has_started: bool,
    options: RoundOptions,
) -> tuple[int, float, int, float]:
    """Run rounds until a limit in `options` is reached. Return (status, kkt_gap, step_count, work_seconds).

    `has_started` is whether a round has already run on this active set.
    """
    block_task, variable_count, zero = tasks[1], len(active.beta), as_int(0)
    for i in range(variable_count):
        active.set_bits[i] = compute_set_bits(
            active.beta[i], active.lower[i], active.upper[i], active.groups[i]
        )
    row_count = len(cache.task.packed.row_indices)
    is_single_block, capacity = variable_count <= len(block_indices), len(block_indices)
    gap_reduction, steps_per_variable = (
        (_SINGLE_BLOCK_GAP_REDUCTION, _SINGLE_BLOCK_STEPS_PER_VARIABLE)
        if is_single_block
        else (_GAP_REDUCTION, _STEPS_PER_VARIABLE)
    )
    step_count, work_seconds, uncached_count = 0, 0.0, zero
    while True:
        kkt_gap = scan_candidates(active)
        if kkt_gap <= options.target_gap:
            return TARGET_REACHED, kkt_gap, step_count, work_seconds
        if work_seconds > options.max_seconds or step_count >= options.max_steps:
            return PAUSED, kkt_gap, step_count, work_seconds
        block_size = (
            len(active.beta)
            if is_single_block and has_started
            else select_block(active, block_indices[:capacity])
        )
        center_biases(active)
        if (
            has_started
            and options.shrink_threshold
            and update_keep_mask(active, _SHRINKING_SLACK * kkt_gap) <= options.shrink_threshold
        ):
            return SHRINKABLE, kkt_gap, step_count, work_seconds
        if not (is_single_block and has_started):
            uncached_count = (
                partition_uncached(cache, block_indices[:block_size])
                if len(cache.position_by_slot)
                else block_size
            )
            for position in range(uncached_count):
                block_task.row_indices[position] = cache.task.packed.row_indices[
                    get_row_position(cache, block_indices[position])
                ]
            fill_strips(
                block_task.rows,
                block_task.packed,
                uncached_count,
                zero,
                -(-uncached_count // block_task.packed.strip_lanes),
                zero,
            )
            run_task_parallel(queue, tasks, as_int(1), uncached_count, uncached_count)
            if uncached_count < block_size:
                copy_cached_values(cache, block_indices[:block_size], uncached_count, block_task)

        _load_block(block, block_task, active, block_indices[:block_size], kkt_gap)
        target_gap = max(0.9 * options.target_gap, gap_reduction * kkt_gap)
        max_steps = min(steps_per_variable * block_size, options.max_steps - step_count)
        block_steps = solve_block(block, block_task, block_size, kkt_gap, target_gap, max_steps)
        changed_count = _collect_updates(block, active, block_indices[:block_size], cache)
        if changed_count == 0:
            return NO_PROGRESS, kkt_gap, step_count, work_seconds
        computed_count = add_kernel_rows(
            queue, tasks, cache, changed_count, as_int(2 if options.is_local else 1)
        )
        update_paired_variables(active)

        has_started, step_count = True, step_count + block_steps
        work_seconds += (
            computed_count * row_count + uncached_count * uncached_count
        ) * options.seconds_per_value
        work_seconds += block_steps * (block_size + 200) * STEP_SECONDS_PER_VARIABLE
        work_seconds += (changed_count - computed_count) * row_count * _CACHED_VALUE_SECONDS
        if not is_single_block:
            capacity = min(
                len(block_indices),
                max(2, _CAPACITY_PER_CHANGE * changed_count // _CAPACITY_INCREMENT + 1) * _CAPACITY_INCREMENT,
            )
