"""Tile tasks: kernel matrices, and weighted kernel sums that never materialize the matrix."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Indices
from margrave.jit.compiler import jit
from margrave.jit.memory import allocate_aligned
from margrave.jit.simd import accumulate, fma, get_lane_count, load, reduce_add, splat
from margrave.kernels.formula import KernelFormula
from margrave.kernels.hybrid_rows import HybridRows
from margrave.kernels.tiles.microkernel import fill_tile
from margrave.kernels.tiles.packing import PackedRows

# Broadcast rows per tile, so that a tile fits in the L1 cache. Sums are accumulated in float64 after each
# tile.
TILE_ROWS = 48
SECONDS_PER_TERM = 2e-11  # per weight and lane
_EMPTY_SUMS, NO_REGIONS = np.empty((1, 0)), np.empty(0, np.int64)


class TiledWeights(NamedTuple):
    """Sparse weights of shape (output_count, row_count), split into runs that share a tile and an output."""

    tile_run_starts: Indices
    run_outputs: Indices
    run_starts: Indices
    row_positions: Array
    weights: Array
    output_count: int

    def to_dense(self, row_count: int) -> Floats:
        """Return the weights as an array of shape (output_count, row_count)."""
        run_count = self.tile_run_starts[-1]
        output_indices = self.run_outputs[:run_count].repeat(np.diff(self.run_starts[: run_count + 1]))
        term_count, dense = len(output_indices), np.zeros((self.output_count, row_count))
        dense[output_indices, self.row_positions[:term_count]] = self.weights[:term_count]
        return dense


@jit
def fill_tiled_weights(
    cursors: Indices,
    ends: Indices,
    row_positions: Indices,
    weights: Floats,
    row_count: int,
    tiled_weights: TiledWeights,
) -> None:
    """Fill `tiled_weights` from CSR rows that span `cursors` to `ends`. Advances `cursors` in place."""
    run = term = 0
    for tile in range(-(-row_count // TILE_ROWS)):
        for output in range(len(cursors)):
            while cursors[output] < ends[output] and row_positions[cursors[output]] < (tile + 1) * TILE_ROWS:
                tiled_weights.row_positions[term] = row_positions[cursors[output]]
                tiled_weights.weights[term] = weights[cursors[output]]
                term += weights[cursors[output]] != 0
                cursors[output] += 1
            if term > tiled_weights.run_starts[run]:
                tiled_weights.run_outputs[run], tiled_weights.run_starts[run + 1] = output, term
                run += 1
        tiled_weights.tile_run_starts[tile + 1] = run


def allocate_tiled_weights(row_count: int, output_count: int, entry_count: int, dtype: Any) -> TiledWeights:
    tile_count = -(-row_count // TILE_ROWS)
    run_count = min(entry_count, tile_count * output_count)
    return TiledWeights(
        tile_run_starts=np.zeros(tile_count + 1, np.int64),
        run_outputs=np.empty(run_count, np.int64),
        run_starts=np.zeros(run_count + 1, np.int64),
        row_positions=np.empty(entry_count, np.uint32),
        weights=np.empty(entry_count, dtype),
        output_count=output_count,
    )


def tile_csr_arrays(
    indptr: Array, row_positions: Array, weights: Floats, row_count: int, dtype: Any
) -> TiledWeights:
    tiled_weights = allocate_tiled_weights(row_count, len(indptr) - 1, len(weights), dtype)
    cursors, ends = np.array(indptr[:-1], np.int64), np.array(indptr[1:], np.int64)
    fill_tiled_weights(
        cursors, ends, np.array(row_positions, np.int64), np.array(weights), row_count, tiled_weights
    )
    return tiled_weights


def tile_weight_matrix(weights: csr_array, dtype: Any) -> TiledWeights:
    """Convert `weights`, of shape (output_count, row_count), to `TiledWeights`."""
    weights = weights if weights.has_sorted_indices else weights.sorted_indices()
    return tile_csr_arrays(weights.indptr, weights.indices, weights.data, weights.shape[1], dtype)


def tile_weight_vector(weights: Floats) -> TiledWeights:
    return tile_csr_arrays(
        np.array([0, len(weights)]), np.arange(len(weights)), weights, len(weights), np.float64
    )


class TileTask(NamedTuple):
    """Kernel values between the broadcast rows `row_indices` and `packed`, and weighted sums per packed row.

    The values of broadcast row m for strip s start at offsets[m] + s * strip_stride. With a nonzero stride
    they persist, as a matrix or a cache; with a zero stride each tile overwrites the previous one.
    """

    formula: KernelFormula
    rows: HybridRows
    row_indices: Indices
    packed: PackedRows
    values: Array
    offsets: Indices
    strip_stride: int
    tiled_weights: TiledWeights
    sums: Floats  # shape (output_count, padded packed row count)
    # Optional transposed sum: one weight per lane, and one total per broadcast row.
    lane_weights: Array
    row_sums: Floats = _EMPTY_SUMS[0]
    # Optional bit masks for skipping tiles; see `regions.py`.
    tile_region_masks: Indices = NO_REGIONS
    strip_neighbor_masks: Indices = NO_REGIONS


@jit
def run_task(
    task: TileTask,
    first_row: int,
    first_cached: int,
    stop_row: int,
    first_lane: int,
    stop_lane: int,
    worker_index: int,
) -> None:
    """Run broadcast rows [first_row, stop_row) against lanes [first_lane, stop_lane).

    Rows from `first_cached` on already have their kernel values in `task.values`.
    """
    tiled_weights, values, strip_lanes = task.tiled_weights, task.values, task.packed.strip_lanes
    for strip_start in range(first_lane, stop_lane, strip_lanes):
        strip, used_lanes = strip_start // strip_lanes, min(strip_lanes, stop_lane - strip_start)
        base_offset = (
            strip * task.strip_stride if task.strip_stride else worker_index * TILE_ROWS * strip_lanes
        )
        for start in range(first_row, stop_row, TILE_ROWS):
            if (
                len(task.strip_neighbor_masks)
                and not task.strip_neighbor_masks[strip] & task.tile_region_masks[start // TILE_ROWS]
            ):
                continue
            if start < first_cached:
                row_indices = task.row_indices[start : min(start + TILE_ROWS, first_cached)]
                fill_tile(
                    task.formula,
                    task.rows,
                    row_indices,
                    task.offsets[start:],
                    task.packed,
                    strip,
                    used_lanes,
                    values[base_offset:],
                )
            for position in range(start, min(start + TILE_ROWS, len(task.row_sums))):
                total, offset = splat(values, 0.0), base_offset + task.offsets[position]
                for lane in range(0, used_lanes, get_lane_count(values)):
                    total = fma(
                        load(values, offset + lane), load(task.lane_weights, strip_start + lane), total
                    )
                task.row_sums[position] += reduce_add(total)
            for run in range(
                tiled_weights.tile_run_starts[start // TILE_ROWS],
                tiled_weights.tile_run_starts[start // TILE_ROWS + 1],
            ):
                for lane in range(0, used_lanes, get_lane_count(values)):
                    # Two alternating accumulators hide the multiply-add latency.
                    total = other_total = splat(values, 0.0)
                    for term in range(
                        np.uint64(tiled_weights.run_starts[run]), np.uint64(tiled_weights.run_starts[run + 1])
                    ):
                        offset = base_offset + lane + task.offsets[tiled_weights.row_positions[term]]
                        total, other_total = (
                            other_total,
                            fma(load(values, offset), tiled_weights.weights[term], total),
                        )
                    total = total + other_total
                    accumulate(
                        task.sums,
                        tiled_weights.run_outputs[run] * task.sums.shape[1] + strip_start + lane,
                        total,
                    )


def make_sum_task(
    formula: KernelFormula,
    rows: HybridRows,
    row_indices: Indices,
    packed: PackedRows,
    tiled_weights: TiledWeights,
    thread_count: int = 1,
) -> TileTask:
    scratch = allocate_aligned(thread_count * TILE_ROWS * packed.strip_lanes, packed.panels.dtype)
    sums = np.zeros((tiled_weights.output_count, len(packed.norms)))
    tile_offsets = np.arange(TILE_ROWS) * packed.strip_lanes
    return TileTask(
        formula=formula,
        rows=rows,
        row_indices=row_indices,
        packed=packed,
        values=scratch,
        offsets=tile_offsets[None].repeat(len(row_indices) // TILE_ROWS + 1, axis=0).ravel(),
        strip_stride=0,
        tiled_weights=tiled_weights,
        sums=sums,
        lane_weights=scratch[:0],
    )


def make_matrix_task(
    formula: KernelFormula, rows: HybridRows, row_indices: Indices, packed: PackedRows
) -> TileTask:
    """Return a task whose `values` receive the kernel matrix, shape (len(row_indices), padded lane count)."""
    dtype, padded_count = packed.panels.dtype, len(packed.norms)
    values = allocate_aligned(len(row_indices) * padded_count, dtype)
    offsets = np.arange(len(row_indices)) * padded_count
    empty_weights = allocate_tiled_weights(len(row_indices), 0, 0, dtype)
    return TileTask(
        formula=formula,
        rows=rows,
        row_indices=row_indices,
        packed=packed,
        values=values,
        offsets=offsets,
        strip_stride=packed.strip_lanes,
        tiled_weights=empty_weights,
        sums=_EMPTY_SUMS[:0],
        lane_weights=values[:0],
    )


def run_full_task(task: TileTask) -> TileTask:
    run_task(task, 0, len(task.row_indices), len(task.row_indices), 0, len(task.packed.row_indices), 0)
    return task


def compute_kernel_matrix(
    formula: KernelFormula, rows: HybridRows, row_indices: Indices, packed: PackedRows
) -> Array:
    """Return the kernel matrix of shape (len(row_indices), len(packed.row_indices))."""
    values = run_full_task(make_matrix_task(formula, rows, row_indices, packed)).values
    return values.reshape(len(row_indices), -1)[:, : len(packed.row_indices)]
