"""Packing, as in BLAS: transpose rows into panels, so that one SIMD vector holds one column of many rows."""

from typing import Any, NamedTuple

import numpy as np

from margrave.arrays import Array, Indices
from margrave.jit.compiler import jit, jit_internal
from margrave.jit.memory import allocate_aligned
from margrave.jit.simd import get_dtype_lane_count, get_lane_count, round_up, splat, store
from margrave.jit.transpose import TRANSPOSE_SIZE, transpose_block
from margrave.kernels.column_layout import Tiling
from margrave.kernels.hybrid_rows import HybridRows
from margrave.parallel.thread_pool import choose_thread_count, parallel_map, split_range

# Rare entries are looked up once per strip, so layouts with rare columns use wide strips.
_RARE_STRIP_LANES = 2048
# Very wide broadcast rows are read from main memory, so each read is amortized over several panels.
_WIDE_ROW_BYTES, _WIDE_STRIP_LANES = 4096, 256
_MAX_BUCKETS = 1 << 14


class PackedRows(NamedTuple):
    """Packed rows. A panel has one row per lane; a strip is the panels that share a rare-entry hash table."""

    row_indices: Indices  # the row in each lane
    panels: Array  # shape (panel_count, panel_depth, lane_count)
    norms: Array
    strip_lanes: int
    bucket_starts: Array  # shape (strip_count, bucket_count + 1): offsets into the rare entries
    rare_columns: Array
    rare_lanes: Array  # within the strip
    rare_values: Array


@jit_internal
def _fill_panel(rows: HybridRows, row_indices: Indices, panel: Array, norms: Array) -> None:
    panel_depth, lane_count, row_count = panel.shape[0], get_lane_count(panel), len(row_indices)
    dense_count = min(rows.dense.shape[1], panel_depth)
    for packed_index in range(dense_count if row_count == lane_count else 0, panel_depth):
        store(panel, packed_index * lane_count, splat(panel, 0.0))
    store(norms, 0, splat(panel, 0.0))
    transposed_count = row_count // TRANSPOSE_SIZE * TRANSPOSE_SIZE if dense_count >= TRANSPOSE_SIZE else 0
    for lane in range(0, transposed_count, TRANSPOSE_SIZE):
        # the last block overlaps the previous one
        for packed_index in range(0, dense_count, TRANSPOSE_SIZE):
            transpose_block(
                rows.dense, row_indices[lane:], min(packed_index, dense_count - TRANSPOSE_SIZE), panel, lane
            )
    for lane, row in enumerate(row_indices):
        norms[lane] = rows.norms[row]
        for packed_index in range(0 if lane < transposed_count else dense_count):
            panel[packed_index, lane] = rows.dense[row, packed_index]
        for entry in range(np.uint64(rows.entry_bounds[row, 1]), np.uint64(rows.entry_bounds[row, 2])):
            panel[np.uint32(rows.entry_columns[entry]), lane] = rows.entry_values[entry]


@jit_internal
def _sort_rare_entries_by_hash(
    rows: HybridRows, row_indices: Indices, packed: PackedRows, bucket_starts: Array, entry: int
) -> int:
    """Counting-sort the rows' rare entries by hashed column, from index `entry` on. Return the stop index."""
    hash_mask = len(bucket_starts) - 2
    for bucket in range(len(bucket_starts)):
        bucket_starts[bucket] = 0
    for row in row_indices:
        for source_entry in range(np.uint64(rows.entry_bounds[row, 0]), np.uint64(rows.entry_bounds[row, 1])):
            bucket_starts[rows.entry_columns[source_entry] & hash_mask] += 1
    for bucket in range(len(bucket_starts)):
        entry += bucket_starts[bucket]
        bucket_starts[bucket] = entry
    for lane, row in enumerate(row_indices):
        for source_entry in range(np.uint64(rows.entry_bounds[row, 0]), np.uint64(rows.entry_bounds[row, 1])):
            column = rows.entry_columns[source_entry]
            bucket_starts[column & hash_mask] -= 1
            target_entry = np.uint64(bucket_starts[column & hash_mask])
            packed.rare_columns[target_entry], packed.rare_lanes[target_entry] = column, lane
            packed.rare_values[target_entry] = rows.entry_values[source_entry]
    return entry


@jit
def fill_strips(
    rows: HybridRows, packed: PackedRows, row_count: int, first_strip: int, stop_strip: int, entry: int
) -> None:
    """Pack strips [first_strip, stop_strip) of the first `row_count` rows; rare entries start at `entry`."""
    lane_count = get_lane_count(packed.panels)
    for strip in range(first_strip, stop_strip):
        strip_start = strip * packed.strip_lanes
        strip_stop = min(strip_start + packed.strip_lanes, row_count)
        for start in range(strip_start, strip_stop, lane_count):
            row_indices = packed.row_indices[start : min(start + lane_count, strip_stop)]
            _fill_panel(rows, row_indices, packed.panels[start // lane_count], packed.norms[start:])
        if packed.bucket_starts.shape[1] > 1:
            entry = _sort_rare_entries_by_hash(
                rows, packed.row_indices[strip_start:strip_stop], packed, packed.bucket_starts[strip], entry
            )


def count_rare_entries(rows: HybridRows, row_indices: Indices) -> Indices:
    return rows.entry_bounds[row_indices, 1] - rows.entry_bounds[row_indices, 0]


def choose_strip_lanes(tiling: Tiling, dtype: Any) -> int:
    if tiling.layout.has_rare_columns:
        return _RARE_STRIP_LANES
    row_bytes = min(tiling.layout.dense_count, tiling.panel_depth) * np.dtype(dtype).itemsize
    return _WIDE_STRIP_LANES if row_bytes >= _WIDE_ROW_BYTES else get_dtype_lane_count(dtype)


def allocate_packed_rows(
    tiling: Tiling, rows: HybridRows, row_indices: Indices, rare_entry_count: int
) -> PackedRows:
    dtype, panel_depth = rows.dense.dtype, tiling.panel_depth
    lane_count = get_dtype_lane_count(dtype)
    padded_count = round_up(len(row_indices), lane_count)
    strip_lanes, bucket_count = choose_strip_lanes(tiling, dtype), 0
    if tiling.layout.has_rare_columns:
        entries_per_strip = rare_entry_count * strip_lanes // max(len(row_indices), strip_lanes)
        bucket_count = min(
            _MAX_BUCKETS, 1 << min(2 * entries_per_strip, len(tiling.layout.packed_indices)).bit_length()
        )
    return PackedRows(
        row_indices=row_indices,
        panels=allocate_aligned(padded_count * panel_depth, dtype).reshape(
            padded_count // lane_count, panel_depth, lane_count
        ),
        norms=np.empty(padded_count, dtype),
        strip_lanes=strip_lanes,
        bucket_starts=np.empty((-(-padded_count // strip_lanes), bucket_count + 1), np.int64),
        rare_columns=np.empty(rare_entry_count, np.int32),
        rare_lanes=np.empty(rare_entry_count, np.uint16),
        rare_values=np.empty(rare_entry_count, dtype),
    )


def merge_strips(packed: PackedRows) -> PackedRows:
    """Merge strips without rare entries, so that a few broadcast rows need only one tile call."""
    has_rare = packed.bucket_starts.shape[1] > 1
    return packed if has_rare else packed._replace(strip_lanes=max(len(packed.norms), packed.strip_lanes))


def pack_rows(
    tiling: Tiling, rows: HybridRows, row_indices: Indices, max_threads: int | None = 1
) -> PackedRows:
    rare_offsets = (
        np.append(0, count_rare_entries(rows, row_indices).cumsum())
        if tiling.layout.has_rare_columns
        else None
    )
    packed = allocate_packed_rows(
        tiling, rows, row_indices, 0 if rare_offsets is None else int(rare_offsets[-1])
    )

    def fill_chunk(strip_slice: slice) -> None:
        entry = 0 if rare_offsets is None else int(rare_offsets[strip_slice.start * packed.strip_lanes])
        fill_strips(rows, packed, len(row_indices), strip_slice.start, strip_slice.stop, entry)

    thread_count = choose_thread_count(1e-9 * packed.panels.size, max_threads)
    strip_count = len(packed.bucket_starts)
    parallel_map(fill_chunk, split_range(strip_count, -(-strip_count // thread_count) or 1), thread_count)
    return packed
