"""Low-precision rows for estimates: float32, or int16 where RBF rows are wide enough for it to be faster.

Quantizing to int16 perturbs a row, and the kernel is then that of the perturbed rows. `error_bounds.py`
bounds the effect from each row's quantization error.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from margrave.arrays import Array, Floats, Matrix
from margrave.jit.compiler import as_int, jit, jit_internal
from margrave.jit.int16 import HAS_INT16_MULTIPLY_ADD
from margrave.jit.simd import add_reassociable
from margrave.kernels.column_layout import (
    FORMULA_OPERATION_COUNT,
    SECONDS_PER_OPERATION,
    Tiling,
    make_dense_layout,
)
from margrave.kernels.formula import EXPONENTIAL, MODE_INT16, MODE_PRODUCTS
from margrave.kernels.hybrid_rows import (
    ColumnLayout,
    FlatMatrix,
    HybridRows,
    allocate_rows,
    append_rare_entries,
    compute_magnitudes,
    fill_rows,
    flatten_matrix,
    skip_rows,
)
from margrave.kernels.tiles.error_bounds import bound_errors, compute_error_weights
from margrave.kernels.tiles.microkernel import INT16_BLOCK_DEPTH, count_roundings

# By Cauchy-Schwarz, a depth block's inner product then fits in int32.
_MAX_QUANTIZED_VALUE, _MAX_BLOCK_NORM = 32760.0, 46300.0
_MIN_INT16_COLUMNS, _MIN_INT16_SPEEDUP = 96, 1.2
_MAX_QUANTIZATION_ERROR = 0.005  # in exponent units; a value above 2^-40 then changes by under 7%


@dataclass(frozen=True)
class QuantizedRows:
    """Rows in float32 or int16, with the quantities that their error bounds need."""

    tiling: Tiling
    rows: HybridRows
    magnitudes: Floats
    quantization_errors: Floats | None = None  # int16 only: each row's distance from the original

    def compute_error_weights(self, row_indices: Array, weights: Floats) -> Floats:
        """Return the error-bound weights of the terms with `row_indices` and `weights`."""
        base_weights = compute_error_weights(self.tiling.formula, self.magnitudes[row_indices], weights)
        return (
            base_weights
            if self.quantization_errors is None
            else base_weights * (1 + self.quantization_errors[row_indices] / self.mean_quantization_error)
        )

    @cached_property
    def sensitivities(self) -> Floats:
        table = np.zeros((3, len(self.magnitudes)))
        table[0], table[1] = self.magnitudes, count_roundings(self.tiling, self.rows)
        if self.quantization_errors is not None:
            table[2] = self.quantization_errors
        return table

    @cached_property
    def max_relative_error(self) -> float:
        """The largest error bound of a local kernel sum at any row, relative to the total error weight.

        The factor 1.1 covers a weighted sum slightly below the total.
        """
        errors = np.ones(len(self.magnitudes))
        bound_errors(self.tiling.formula, self.sensitivities, self.magnitudes.max(), 1.0, errors)
        return 1.1 * float(errors.max())

    @cached_property
    def mean_quantization_error(self) -> float:
        return 0.0 if self.quantization_errors is None else float(self.quantization_errors.mean()) + 1e-30


@jit_internal
def _choose_quantization_step(values: Array) -> np.float32:
    """Return the smallest step at which no element and no sum over a depth block can overflow."""
    max_squared_norm = np.float32(0)
    for block_start in range(0, len(values), 2 * INT16_BLOCK_DEPTH):
        block, squared_norm = values[block_start : block_start + 2 * INT16_BLOCK_DEPTH], np.float32(0)
        for column in range(len(block)):
            squared_norm = add_reassociable(squared_norm, block[column] * block[column])
        max_squared_norm = max(max_squared_norm, squared_norm)
    bits, max_bits = values.view(np.int32), np.int32(0)
    # absolute values sort like their bits, and integer loops vectorize
    for column in range(len(values)):
        max_bits = np.int32(max(max_bits, np.int32(bits[column] & 0x7FFFFFFF)))
    max_value = np.int32(max_bits).view(np.float32)
    return np.float32(
        max(np.sqrt(max_squared_norm) / _MAX_BLOCK_NORM, max_value / _MAX_QUANTIZED_VALUE, 1e-15)
    )


@jit
def _quantize_rows(
    layout: ColumnLayout,
    source: FlatMatrix,
    row_buffer: Floats,
    float32_row: HybridRows,
    rows: HybridRows,
    quantization_errors: Floats,
) -> None:
    """Quantize `source` into `rows`, converting each row through the one-row buffer `float32_row`."""
    values, zero = float32_row.dense[0], as_int(0)
    for row in range(len(quantization_errors)):
        fill_rows(
            layout, skip_rows(source, len(row_buffer), row), zero, as_int(1), zero, row_buffer, float32_row
        )
        step, integers = _choose_quantization_step(values), rows.dense[row].view(np.int16)
        inverse_step, integers[-3] = np.float32(1) / step, 0  # pads an odd column count
        for column in range(len(values)):
            integers[column] = np.int32(np.rint(values[column] * inverse_step))
        norm = squared_error = 0.0
        for column in range(len(values)):
            value = np.float64(step) * integers[column]
            norm = add_reassociable(norm, value * value)
            squared_error = add_reassociable(squared_error, (value - values[column]) ** 2)
        # The layout is dense, so this covers only the columns beyond it, which are never quantized.
        _, extra_norm = append_rare_entries(layout, source, row, float32_row, zero)
        rows.dense[row, -1], rows.norms[row] = step, norm + extra_norm
        quantization_errors[row] = np.sqrt(squared_error) + 2.0**-24 * np.sqrt(float32_row.norms[0])


def quantize_float32(tiling: Tiling, rows: HybridRows) -> QuantizedRows:
    float32_rows = rows if rows.dense.dtype == np.float32 else rows.astype(np.float32)
    return QuantizedRows(tiling, float32_rows, compute_magnitudes(tiling.layout, rows))


def make_int16_tiling(tiling: Tiling) -> Tiling | None:
    """Return the int16 version of `tiling`, or None if int16 is unsupported or not sufficiently faster."""
    formula, column_count = tiling.formula, len(tiling.layout.packed_indices)
    is_rbf = formula.kind == EXPONENTIAL and formula.power == 2
    is_supported = is_rbf and formula.mode == MODE_PRODUCTS and HAS_INT16_MULTIPLY_ADD
    seconds_per_value = (FORMULA_OPERATION_COUNT + 4 + 0.55 * column_count) * SECONDS_PER_OPERATION
    if not (
        is_supported
        and column_count >= _MIN_INT16_COLUMNS
        and _MIN_INT16_SPEEDUP * seconds_per_value <= tiling.seconds_per_value
    ):
        return None
    return Tiling(formula._replace(mode=MODE_INT16), make_dense_layout(tiling.layout), seconds_per_value)


def quantize_int16(tiling: Tiling, matrix: Matrix) -> QuantizedRows:
    """Quantize `matrix`. Each row is stored as int16 pairs followed by its float32 quantization step."""
    row_count, layout, no_values = matrix.shape[0], tiling.layout, np.empty(0, np.float32)
    dense = np.empty((row_count, tiling.panel_depth), np.float32)
    norms, quantization_errors = np.empty((2, row_count))
    rows = HybridRows(dense, norms, np.zeros((row_count, 3), np.int64), np.empty(0, np.int32), no_values)
    float32_row = allocate_rows(layout, 1, 1, np.float32)
    row_buffer = np.empty(len(layout.packed_indices))
    _quantize_rows(layout, flatten_matrix(matrix), row_buffer, float32_row, rows, quantization_errors)
    quantization_errors[~(quantization_errors * tiling.formula.gain**0.5 <= _MAX_QUANTIZATION_ERROR)] = np.inf
    return QuantizedRows(tiling, rows, norms, quantization_errors)
