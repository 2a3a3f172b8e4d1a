"""The microkernel: kernel values between a few broadcast rows and one strip of packed rows.

Every inner product adds its rare, dense and frequent terms in column order, so a value depends neither on the
other rows in the tile nor on which of its two rows was packed. Unsigned indices avoid numba's wraparound
check.
"""

from typing import Any, NamedTuple

import numpy as np

from margrave.arrays import Array, Indices
from margrave.jit.compiler import as_int, jit_inline, jit_internal
from margrave.jit.int16 import convert_int32_to_float, multiply_add_int16
from margrave.jit.memory import CACHE_LINE_BYTES, CPU_CACHE_BYTES
from margrave.jit.simd import fma, get_dtype_lane_count, get_lane_count, load, prefetch, splat, store
from margrave.kernels.column_layout import Tiling
from margrave.kernels.formula import (
    MODE_INT16,
    MODE_PRECOMPUTED,
    MODE_PRODUCTS,
    KernelFormula,
    add_dense_term,
    add_difference_term,
    add_sparse_term,
    apply_formula,
    compute_norm_term,
)
from margrave.kernels.hybrid_rows import HybridRows
from margrave.kernels.tiles.packing import PackedRows

# Dense columns are summed in blocks of this many, which fit in the L1 cache and reduce the rounding error.
_BLOCK_DEPTH = 128
INT16_BLOCK_DEPTH = 64
# _INT16_POWER is the sentinel `power` for int16 rows.
_INT16_POWER, _FLOAT32_LANES = 0, get_dtype_lane_count(np.float32)


class Panel(NamedTuple):
    """One vector's width of packed rows."""

    data: Array  # shape (panel_depth, lane_count)
    norm_terms: Any  # `compute_norm_term` for each lane
    output: Array
    prefetch_stride: int  # see `_compute_prefetch_stride`


def count_roundings(tiling: Tiling, rows: HybridRows) -> Indices:
    """Return, per row, the maximum number of roundings that a term of one of its inner products undergoes."""
    dense_count = tiling.layout.dense_count
    roundings_per_block = 4 if tiling.formula.mode == MODE_INT16 else min(dense_count, _BLOCK_DEPTH)
    return (
        rows.entry_bounds[:, 2]
        - rows.entry_bounds[:, 0]
        + (roundings_per_block + dense_count // _BLOCK_DEPTH + 1)
    )


@jit_internal
def _accumulate_rare_column_terms(
    power: int,
    rows: HybridRows,
    row_indices: Indices,
    offsets: Indices,
    packed: PackedRows,
    strip: int,
    used_lanes: int,
    values: Array,
) -> None:
    bucket_starts = packed.bucket_starts[strip]
    hash_mask = len(bucket_starts) - 2
    for i in range(len(row_indices)):
        products = values[offsets[i] :]
        for lane in range(0, used_lanes, get_lane_count(values)):
            store(products, lane, splat(values, 0.0))
        for entry in range(
            np.uint64(rows.entry_bounds[row_indices[i], 0]), np.uint64(rows.entry_bounds[row_indices[i], 1])
        ):
            column, value = rows.entry_columns[entry], rows.entry_values[entry]
            bucket = np.uint32(column & hash_mask)
            for match in range(
                np.uint64(bucket_starts[bucket]), np.uint64(bucket_starts[bucket + np.uint32(1)])
            ):
                if packed.rare_columns[match] == column:
                    lane = packed.rare_lanes[match]
                    products[lane] = add_sparse_term(power, packed.rare_values[match], value, products[lane])


@jit_inline
def _compute_prefetch_stride(panels: Array, dense_count: int, row_count: int) -> int:
    """Return the elements to prefetch per step so that one tile covers a panel; 0 if `panels` fits in cache.

    Without prefetching, the first six rows stall on the whole panel and the others leave the memory bus idle.
    """
    if dense_count <= _BLOCK_DEPTH or panels.size * panels.itemsize <= CPU_CACHE_BYTES:
        return 0
    return min(
        CACHE_LINE_BYTES // panels.itemsize, panels[0].size // (dense_count * (row_count // 6) + 1) + 1
    )


@jit_inline
def _add_term(power: int, z: Any, x: float, product: Any) -> Any:
    return (
        multiply_add_int16(z, x, product) if power == _INT16_POWER else add_dense_term(power, z, x, product)
    )


@jit_inline
def _compute_argument(
    power: int, formula: KernelFormula, rows: HybridRows, row: np.uint64, panel: Panel, product: Any
) -> Any:
    """Return the kernel's argument, given `product` over the rare and dense columns."""
    data = panel.data
    if power == _INT16_POWER:  # a row's last element is its quantization step
        product = product * load(data, (len(data) - 1) * get_lane_count(data)) * rows.dense[row, -1]
    elif len(data) > rows.dense.shape[1]:
        for entry in range(np.uint64(rows.entry_bounds[row, 1]), np.uint64(rows.entry_bounds[row, 2])):
            z = load(data, rows.entry_columns[entry] * get_lane_count(data))
            product = add_sparse_term(power, z, rows.entry_values[entry], product)
    return fma(
        product,
        formula.gain,
        panel.norm_terms + compute_norm_term(formula, data, data.dtype.type(rows.norms[row])),
    )


@jit_inline
def _store_product(
    power: int,
    formula: KernelFormula,
    rows: HybridRows,
    row: np.uint64,
    panel: Panel,
    offset: int,
    product: Any,
    has_partial_sum: bool,
    is_last_block: bool,
) -> None:
    """Add `product` to the partial sum at `offset`. After the last block, store the kernel's argument."""
    product = convert_int32_to_float(product) if power == _INT16_POWER else product
    product = product + load(panel.output, offset) if has_partial_sum else product
    store(
        panel.output,
        offset,
        _compute_argument(power, formula, rows, row, panel, product) if is_last_block else product,
    )


@jit_inline
def _compute_arguments_tiled(
    power: int,
    formula: KernelFormula,
    rows: HybridRows,
    row_indices: Indices,
    offsets: Indices,
    panel: Panel,
    has_partial_sum: bool,
) -> None:
    """Compute kernel arguments six rows at a time, so that each panel load feeds six multiply-adds."""
    dense, data, zero = rows.dense, panel.data, splat(panel.data, 0.0)
    column_count, block_depth = (
        (dense.shape[1] - 1, INT16_BLOCK_DEPTH) if power == _INT16_POWER else (dense.shape[1], _BLOCK_DEPTH)
    )
    tiled_count = len(row_indices) // 6 * 6
    # Far enough ahead to cover the frequent columns, which come last.
    prefetch_offset = (len(data) - column_count + block_depth) * get_lane_count(data)
    for block_start in range(0, max(column_count, 1), block_depth):
        block_columns = range(np.uint64(block_start), np.uint64(min(block_start + block_depth, column_count)))
        is_last_block = block_start + block_depth >= column_count
        for register_tile in range(len(row_indices) // 6):
            m = 6 * register_tile
            row0 = np.uint64(row_indices[m])
            row1 = np.uint64(row_indices[m + 1])
            row2 = np.uint64(row_indices[m + 2])
            row3 = np.uint64(row_indices[m + 3])
            row4 = np.uint64(row_indices[m + 4])
            row5 = np.uint64(row_indices[m + 5])
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = zero
            for column in block_columns:
                if panel.prefetch_stride:
                    prefetch(data, prefetch_offset)
                    prefetch_offset += panel.prefetch_stride
                z = load(data, as_int(column) * get_lane_count(data))
                sum0 = _add_term(power, z, dense[row0, column], sum0)
                sum1 = _add_term(power, z, dense[row1, column], sum1)
                sum2 = _add_term(power, z, dense[row2, column], sum2)
                sum3 = _add_term(power, z, dense[row3, column], sum3)
                sum4 = _add_term(power, z, dense[row4, column], sum4)
                sum5 = _add_term(power, z, dense[row5, column], sum5)
            _store_product(
                power, formula, rows, row0, panel, offsets[m], sum0, has_partial_sum, is_last_block
            )
            _store_product(
                power, formula, rows, row1, panel, offsets[m + 1], sum1, has_partial_sum, is_last_block
            )
            _store_product(
                power, formula, rows, row2, panel, offsets[m + 2], sum2, has_partial_sum, is_last_block
            )
            _store_product(
                power, formula, rows, row3, panel, offsets[m + 3], sum3, has_partial_sum, is_last_block
            )
            _store_product(
                power, formula, rows, row4, panel, offsets[m + 4], sum4, has_partial_sum, is_last_block
            )
            _store_product(
                power, formula, rows, row5, panel, offsets[m + 5], sum5, has_partial_sum, is_last_block
            )
        for m in range(tiled_count, len(row_indices)):
            row, product = np.uint64(row_indices[m]), zero
            for column in block_columns:
                product = _add_term(
                    power, load(data, as_int(column) * get_lane_count(data)), dense[row, column], product
                )
            _store_product(
                power, formula, rows, row, panel, offsets[m], product, has_partial_sum, is_last_block
            )
        has_partial_sum = True


@jit_internal
def _compute_arguments_by_row(
    formula: KernelFormula,
    rows: HybridRows,
    row_indices: Indices,
    offsets: Indices,
    panel: Panel,
    lane_rows: Indices,
    has_partial_sum: bool,
) -> None:
    """Compute kernel arguments one row at a time, from precomputed products or from differences."""
    data, values = panel.data, panel.output
    for m in range(len(row_indices)):
        row, offset = np.uint64(row_indices[m]), offsets[m]
        x, product = rows.dense[row], load(values, offset) if has_partial_sum else splat(values, 0.0)
        if formula.mode == MODE_PRECOMPUTED:
            store(values, offset, product)
            for lane in range(min(get_lane_count(values), len(lane_rows))):
                values[np.uint64(offset + lane)] = x[np.uint64(lane_rows[lane])]
            product = load(values, offset)
        for column in range(0 if formula.mode == MODE_PRECOMPUTED else len(x)):
            product = add_difference_term(
                formula.power, load(data, column * get_lane_count(data)), x[column], product
            )
        store(values, offset, _compute_argument(formula.power, formula, rows, row, panel, product))


@jit_inline
def fill_tile(
    formula: KernelFormula,
    rows: HybridRows,
    row_indices: Indices,
    offsets: Indices,
    packed: PackedRows,
    strip: int,
    used_lanes: int,
    values: Array,
) -> None:
    """Write the kernel of row `row_indices[m]` and the strip's `used_lanes` at `values[offsets[m]]`."""
    has_rare = packed.bucket_starts.shape[1] > 1
    prefetch_stride = _compute_prefetch_stride(packed.panels, rows.dense.shape[1], len(row_indices))
    if has_rare:
        _accumulate_rare_column_terms(
            formula.power, rows, row_indices, offsets, packed, strip, used_lanes, values
        )
    for lane in range(0, used_lanes, get_lane_count(values)):
        first_lane = strip * packed.strip_lanes + lane
        norm_terms = compute_norm_term(formula, values, load(packed.norms, first_lane))
        panel = Panel(
            packed.panels[first_lane // get_lane_count(values)], norm_terms, values[lane:], prefetch_stride
        )
        if formula.mode == MODE_PRODUCTS:
            if formula.power == 1:  # a constant `power` removes the branch from the loops
                _compute_arguments_tiled(as_int(1), formula, rows, row_indices, offsets, panel, has_rare)
            else:
                _compute_arguments_tiled(as_int(2), formula, rows, row_indices, offsets, panel, has_rare)
        elif formula.mode == MODE_INT16 and get_lane_count(values) == _FLOAT32_LANES:
            _compute_arguments_tiled(
                as_int(_INT16_POWER), formula, rows, row_indices, offsets, panel, has_rare
            )
        else:
            _compute_arguments_by_row(
                formula, rows, row_indices, offsets, panel, packed.row_indices[first_lane:], has_rare
            )
        apply_formula(formula, panel.output, offsets[: len(row_indices)])
