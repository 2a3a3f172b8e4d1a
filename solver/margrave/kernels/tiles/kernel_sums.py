"""Weighted kernel sums for a batch of rows, packed one strip at a time so that the strip stays in cache."""

import math
from typing import NamedTuple

import numpy as np

from margrave.arrays import Floats, Indices
from margrave.jit.compiler import as_int, call_address, jit, jit_internal
from margrave.jit.simd import get_dtype_lane_count
from margrave.kernels.column_layout import Tiling
from margrave.kernels.hybrid_rows import HybridRows
from margrave.kernels.tiles.packing import (
    allocate_packed_rows,
    choose_strip_lanes,
    count_rare_entries,
    fill_strips,
    pack_rows,
)
from margrave.kernels.tiles.parallel_tasks import get_runner_address
from margrave.kernels.tiles.tasks import (
    NO_REGIONS,
    TILE_ROWS,
    TiledWeights,
    TileTask,
    make_sum_task,
    run_full_task,
)
from margrave.parallel.limits import CancellationCheck
from margrave.parallel.thread_pool import choose_thread_count, parallel_map, split_range

# `evaluate_at_centers` splits the lower triangle into bands of rows, in multiples of _BAND_ALIGNMENT.
_BAND_ALIGNMENT = math.lcm(TILE_ROWS, get_dtype_lane_count(np.float64))
_MIN_BANDS, _BANDS_PER_BATCH, _MAX_BAND_ROWS, _BAND_SECONDS = 12, 64, 2000, 0.05
MIN_SYMMETRIC_ROWS = 4 * _BAND_ALIGNMENT  # with fewer bands, symmetry saves little


class StripBatch(NamedTuple):
    """Row indices sorted by group, and a task with capacity for one strip of them."""

    rows: HybridRows
    row_indices: Indices
    group_starts: Indices  # shape (group_count + 1,)
    neighbor_masks: Indices  # per row; empty unless tiles are skipped by region
    group_bounds: Indices
    task: TileTask
    runner_address: int


@jit_internal
def sum_strip(batch: StripBatch, group: int, start: int) -> int:
    """Compute `batch.task.sums` for one strip of `row_indices` from `start` on. Return its row count."""
    task, zero = batch.task, as_int(0)
    strip_rows = batch.row_indices[
        start : min(start + len(task.packed.row_indices), batch.group_starts[group + 1])
    ]
    for lane, row in enumerate(strip_rows):
        task.packed.row_indices[lane] = row
    for lane in range(len(strip_rows) if len(batch.neighbor_masks) else 0):
        task.strip_neighbor_masks[0] = batch.neighbor_masks[strip_rows[lane]] | (
            task.strip_neighbor_masks[0] if lane else 0
        )
    for output in range(len(task.sums)):
        for lane in range(task.sums.shape[1]):
            task.sums[output, lane] = 0.0
    fill_strips(batch.rows, task.packed, len(strip_rows), zero, as_int(1), zero)
    first_center, stop_center = batch.group_bounds[group, 0], batch.group_bounds[group, 1]
    call_address(
        batch.runner_address, (task, first_center, stop_center, stop_center, zero, len(strip_rows), zero)
    )
    return len(strip_rows)


@jit_internal
def copy_columns(source: Floats, column_count: int, target: Floats, start: int) -> None:
    for row in range(len(target)):
        target_row = target[row, start:]
        for column in range(column_count):
            target_row[column] = source[row, column]


@jit
def _sum_strips(batch: StripBatch, sums: Floats) -> None:
    for start in range(0, len(batch.row_indices), len(batch.task.packed.row_indices)):
        copy_columns(batch.task.sums, sum_strip(batch, as_int(0), start), sums, start)


class TiledKernelSums(NamedTuple):
    """The CPU implementation of `KernelSums`. If the centers are grouped, each row uses only one group."""

    tiling: Tiling
    centers: HybridRows
    center_indices: Indices
    tiled_weights: TiledWeights
    # Shape (group_count, 2): each group's start (tile-aligned) and stop in `center_indices`.
    group_bounds: Indices | None = None
    tile_region_masks: Indices = NO_REGIONS

    def make_batch(
        self,
        rows: HybridRows,
        row_indices: Indices,
        group_starts: Indices | None = None,
        neighbor_masks: Indices = NO_REGIONS,
    ) -> StripBatch:
        group_bounds = (
            np.array([[0, len(self.center_indices)]]) if self.group_bounds is None else self.group_bounds
        )
        group_starts = np.array([0, len(row_indices)]) if group_starts is None else group_starts
        strip_size = max(1, min(choose_strip_lanes(self.tiling, rows.dense.dtype), len(row_indices)))
        rare_capacity = 0
        if self.tiling.layout.has_rare_columns and len(row_indices):
            rare_offsets = np.append(0, count_rare_entries(rows, row_indices).cumsum())
            rare_capacity = int((rare_offsets[strip_size:] - rare_offsets[:-strip_size]).max())
        packed = allocate_packed_rows(self.tiling, rows, np.empty(strip_size, np.int64), rare_capacity)
        task = make_sum_task(
            self.tiling.formula, self.centers, self.center_indices, packed, self.tiled_weights
        )
        if len(neighbor_masks):
            task = task._replace(
                tile_region_masks=self.tile_region_masks, strip_neighbor_masks=np.empty(1, np.int64)
            )
        return StripBatch(
            rows, row_indices, group_starts, neighbor_masks, group_bounds, task, get_runner_address(task)
        )

    def evaluate(self, rows: HybridRows, row_indices: Indices) -> Floats:
        """Return the sums at `row_indices`, shape (output_count, len(row_indices))."""
        sums = np.empty((self.tiled_weights.output_count, len(row_indices)))
        _sum_strips(self.make_batch(rows, row_indices), sums)
        return sums

    def evaluate_at_centers(self, max_threads: int | None, check_cancelled: CancellationCheck) -> Floats:
        """Return the single output's sum at each center, computing each pair of centers once."""
        tiling, centers, center_indices = self.tiling, self.centers, self.center_indices
        center_count = len(center_indices)
        weights = self.tiled_weights.to_dense(center_count)[0]
        row_seconds = center_count * tiling.seconds_per_value
        # The bands do not depend on the thread count, so neither does the rounding.
        max_band_rows = int(min(center_count / _MIN_BANDS, _BAND_SECONDS / row_seconds, _MAX_BAND_ROWS))
        bands = split_range(center_count, _BAND_ALIGNMENT * max(1, max_band_rows // _BAND_ALIGNMENT))[::-1]

        def sum_band(band: slice) -> Floats:
            check_cancelled()
            packed = pack_rows(tiling, centers, center_indices[band])
            lane_weights = np.zeros(len(packed.norms))
            lane_weights[: len(packed.row_indices)] = weights[band]
            task = make_sum_task(
                tiling.formula, centers, center_indices[: band.stop], packed, self.tiled_weights
            )
            task = run_full_task(task._replace(lane_weights=lane_weights, row_sums=np.zeros(band.start)))
            return np.concatenate([task.row_sums, task.sums[0, : len(packed.row_indices)]])

        totals = np.zeros(center_count)
        thread_count = choose_thread_count(center_count * row_seconds, max_threads)
        for band_slice in split_range(len(bands), _BANDS_PER_BATCH):
            for partial_sums in parallel_map(sum_band, bands[band_slice], thread_count):
                totals[: len(partial_sums)] += partial_sums
        return totals
