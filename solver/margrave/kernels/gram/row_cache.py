"""Add weighted kernel rows to the sums of a fixed set of packed rows, with an optional kernel row cache."""

from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.jit.compiler import as_int, jit, jit_inline, jit_internal
from margrave.kernels.column_layout import Tiling
from margrave.kernels.hybrid_rows import HybridRows
from margrave.kernels.tiles.packing import pack_rows
from margrave.kernels.tiles.parallel_tasks import run_task_parallel
from margrave.kernels.tiles.regions import Regions, merge_masks
from margrave.kernels.tiles.tasks import (
    NO_REGIONS,
    TILE_ROWS,
    TileTask,
    allocate_tiled_weights,
    fill_tiled_weights,
    make_sum_task,
)

MAX_UPDATES = 1024
# Slots are stored in groups, strip by strip, so that a tile's values are adjacent and unused slots' pages are
# never touched.
_SLOTS_PER_GROUP = 16
_TIMESTAMP, _CLOCK_HAND = range(2)
_UNASSIGNED = -1


class RowCache(NamedTuple):
    """A kernel row cache with CLOCK eviction. A position is an index into `task.packed.row_indices`.

    `task.sums` has two rows: the sums, and optionally the sums for their error bound. A regression's two
    variables share a packed row, so variable indices may cover the positions twice.
    """

    task: TileTask
    update_positions: Indices  # the rows whose kernel rows are to be added
    update_weights: Floats  # shape (2, MAX_UPDATES)
    ordered_weights: Floats  # `update_weights`, flattened, in the order of `task.row_indices`
    weight_indices: Indices  # range(MAX_UPDATES), twice
    weight_bounds: Indices
    lane_offsets: Indices  # scratch space for one block
    slot_by_position: Indices
    position_by_slot: Indices
    last_used: Indices
    counters: Indices
    region_masks: Indices  # per position; empty unless tiles are skipped by region


_WEIGHT_INDICES = np.tile(np.arange(MAX_UPDATES), 2)


def make_row_cache(
    tiling: Tiling,
    rows: HybridRows,
    row_indices: Indices,
    buffer: Array,
    regions: Regions | None,
    thread_count: int,
    variables_per_row: int,
) -> RowCache:
    """Build a cache over `row_indices`. `buffer` is used only if it holds a full batch of kernel rows."""
    packed, dtype = pack_rows(tiling, rows, row_indices, thread_count), rows.dense.dtype
    max_updates = min(MAX_UPDATES, variables_per_row * len(row_indices))
    tiled_weights = allocate_tiled_weights(max_updates, 2, 2 * max_updates, dtype)
    task = make_sum_task(
        tiling.formula, rows, np.empty(max_updates, np.int64), packed, tiled_weights, thread_count
    )
    task = task._replace(sums=np.zeros((2, variables_per_row * len(packed.norms))))
    slot_size = len(packed.bucket_starts) * packed.strip_lanes
    group_count = min(len(buffer) // (slot_size * _SLOTS_PER_GROUP), -(-len(row_indices) // _SLOTS_PER_GROUP))
    slot_count = group_count * _SLOTS_PER_GROUP
    if slot_count < min(max_updates, len(row_indices)):
        slot_count = 0
    if slot_count:
        task = task._replace(values=buffer, strip_stride=_SLOTS_PER_GROUP * packed.strip_lanes)
    if regions:
        task = task._replace(
            tile_region_masks=np.empty(-(-max_updates // TILE_ROWS), np.int64),
            strip_neighbor_masks=merge_masks(regions.neighbor_masks[row_indices], packed.strip_lanes),
        )
    return RowCache(
        task=task,
        update_positions=np.empty(MAX_UPDATES, np.int64),
        update_weights=np.zeros((2, MAX_UPDATES)),
        ordered_weights=np.empty(2 * MAX_UPDATES),
        weight_indices=_WEIGHT_INDICES,
        weight_bounds=np.empty(4, np.int64),
        lane_offsets=np.empty(MAX_UPDATES, np.int64),
        slot_by_position=np.full(len(row_indices) if slot_count else 0, _UNASSIGNED),
        position_by_slot=np.full(slot_count, _UNASSIGNED),
        last_used=np.zeros(slot_count, np.int64),
        counters=np.zeros(2, np.int64),
        region_masks=regions.region_masks[row_indices] if regions else NO_REGIONS,
    )


@jit_inline
def get_row_position(cache: RowCache, variable: int) -> int:
    row_count = len(cache.task.packed.row_indices)
    return variable - row_count * (variable >= row_count)


@jit_internal
def _get_row_offset(cache: RowCache, position: int) -> int:
    group, slot_in_group = divmod(cache.slot_by_position[position], _SLOTS_PER_GROUP)
    return (
        group * len(cache.task.packed.bucket_starts) * cache.task.strip_stride
        + slot_in_group * cache.task.packed.strip_lanes
    )


@jit_internal
def partition_uncached(cache: RowCache, variables: Indices) -> int:
    """Move the `variables` without a cached kernel row to the front, and return their count."""
    uncached_count = 0
    for i, variable in enumerate(variables):
        if cache.slot_by_position[get_row_position(cache, variable)] == _UNASSIGNED:
            variables[i], variables[uncached_count] = variables[uncached_count], variable
            uncached_count += 1
    return uncached_count


@jit_internal
def copy_cached_values(
    cache: RowCache, variables: Indices, uncached_count: int, block_task: TileTask
) -> None:
    """Copy the kernel matrix of `variables` from the cache, except among the first `uncached_count`."""
    lane_offsets, task = cache.lane_offsets, cache.task
    for i, variable in enumerate(variables):
        strip, lane = divmod(get_row_position(cache, variable), task.packed.strip_lanes)
        lane_offsets[i] = strip * task.strip_stride + lane
    for i in range(uncached_count, len(variables)):
        cached_row = task.values[_get_row_offset(cache, get_row_position(cache, variables[i])) :]
        row = block_task.values[block_task.offsets[i] :]
        for j in range(len(variables)):
            row[j] = cached_row[np.uint64(lane_offsets[j])]
    for j in range(uncached_count):
        row = block_task.values[block_task.offsets[j] :]
        for i in range(np.uint64(uncached_count), np.uint64(len(variables))):
            row[i] = block_task.values[np.uint64(block_task.offsets[i] + j)]


@jit
def add_kernel_rows(
    queue: Indices, tasks: tuple[TileTask, TileTask], cache: RowCache, update_count: int, output_count: int
) -> int:
    """Apply the first `update_count` updates to the sums, and return the number of cache misses.

    `tasks[0]` must be `cache.task`.
    """
    task, counters, slot_count = cache.task, cache.counters, len(cache.position_by_slot)
    counters[_TIMESTAMP] += 1
    if slot_count:
        for update in range(update_count):
            if cache.slot_by_position[cache.update_positions[update]] != _UNASSIGNED:
                cache.last_used[cache.slot_by_position[cache.update_positions[update]]] = counters[_TIMESTAMP]
    computed_count, first_cached = as_int(0), update_count
    for update in range(update_count):
        position = cache.update_positions[update]
        if slot_count and cache.slot_by_position[position] != _UNASSIGNED:
            first_cached -= 1
            task_position = first_cached
        else:
            task_position = computed_count
            computed_count += 1
        if slot_count and cache.slot_by_position[position] == _UNASSIGNED:
            # CLOCK eviction: a row used since the hand last passed gets a second chance.
            slot = counters[_CLOCK_HAND]
            while cache.last_used[slot] > 0:
                if cache.last_used[slot] < counters[_TIMESTAMP]:
                    cache.last_used[slot] = 0
                slot = (slot + 1) % slot_count
            counters[_CLOCK_HAND] = (slot + 1) % slot_count
            if cache.position_by_slot[slot] != _UNASSIGNED:
                cache.slot_by_position[cache.position_by_slot[slot]] = _UNASSIGNED
            cache.position_by_slot[slot], cache.slot_by_position[position] = position, slot
            cache.last_used[slot] = counters[_TIMESTAMP]
        if slot_count:
            task.offsets[task_position] = _get_row_offset(cache, position)
        if len(cache.region_masks):
            tile, is_first = task_position // TILE_ROWS, task_position % TILE_ROWS == 0
            task.tile_region_masks[tile] = cache.region_masks[position] | (
                0 if is_first else task.tile_region_masks[tile]
            )
        task.row_indices[task_position] = task.packed.row_indices[position]
        cache.ordered_weights[task_position] = cache.update_weights[0, update]
        cache.ordered_weights[MAX_UPDATES + task_position] = cache.update_weights[1, update]
    cursors, ends = cache.weight_bounds[:output_count], cache.weight_bounds[2:]
    for output in range(output_count):
        cursors[output], ends[output] = output * MAX_UPDATES, output * MAX_UPDATES + update_count
    fill_tiled_weights(
        cursors, ends, cache.weight_indices, cache.ordered_weights, update_count, task.tiled_weights
    )
    run_task_parallel(queue, tasks, as_int(0), update_count, computed_count)
    return computed_count
