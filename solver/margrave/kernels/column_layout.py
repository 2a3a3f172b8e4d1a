"""Choose each column's origin and its class (dense, frequent or rare) from the data's values."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Matrix
from margrave.kernels.formula import EXPONENTIAL, MODE_DIFFERENCES, MODE_INT16, Kernel, KernelFormula
from margrave.kernels.hybrid_rows import (
    RARE_COLUMN,
    ColumnLayout,
    HybridRows,
    compute_magnitudes,
    convert_rows,
)

_DENSITY_SAMPLE_SIZE, _MEDIAN_SAMPLE_SIZE = 256, 32
_DENSE_THRESHOLD, _MAX_ALWAYS_DENSE_COLUMNS = 0.5, 32
# The lower density threshold applies while a panel of such columns fits in the L1 cache.
_FREQUENT_THRESHOLD, _LOW_FREQUENT_THRESHOLD, _MAX_LOW_THRESHOLD_COLUMNS = 1 / 16, 1 / 40, 192
# Each column class costs one pass over every tile, which is not worthwhile for fewer columns than this.
_MIN_SPARSE_COLUMNS, _MIN_RARE_COLUMNS = 8, 320
MAX_PACKED_SPARSE_COLUMNS = 1024  # a panel of them fits in the L2 cache
# x.x + z.z - 2 x.z has an error of about 1e-16 times the norms. Above this kernel exponent, distances are
# computed from differences.
MAX_EXPANDED_EXPONENT = 1e6
_MAX_DIFFERENCE_COLUMNS = 256

# CPU seconds per float32 operation per lane. It is used only to size work, so an approximation suffices.
SECONDS_PER_OPERATION = 8e-12
FORMULA_OPERATION_COUNT = 14  # to apply the formula to one value and add it to a sum


class Tiling(NamedTuple):
    """How tiles compute a kernel on one data set: the formula, the column layout and the estimated cost."""

    formula: KernelFormula
    layout: ColumnLayout
    seconds_per_value: float  # CPU time per float32 kernel value

    @property
    def panel_depth(self) -> int:
        """The number of vectors in a panel of packed rows."""
        packed_count = len(self.layout.packed_origins)
        return (packed_count + 1) // 2 + 1 if self.formula.mode == MODE_INT16 else packed_count


def _sample_rows(matrix: Matrix, max_count: int) -> Matrix:
    return matrix[:: -(-matrix.shape[0] // max_count) or 1]


def estimate_medians(matrix: Matrix) -> Floats:
    """Estimate each column's median. As an origin it keeps norms small and near-constant columns sparse."""
    sample = _sample_rows(matrix, _MEDIAN_SAMPLE_SIZE)
    sample_size, medians = sample.shape[0], np.zeros(matrix.shape[1])
    if sample_size == 0:
        return medians
    columns: slice | Array = slice(None)
    if not isinstance(sample, np.ndarray):
        columns = np.flatnonzero(np.bincount(sample.indices) >= sample_size / 2)
        sample = sample[:, columns].toarray()
    medians[columns] = np.sort(sample, axis=0)[(sample_size - 1) // 2]
    return medians


def _estimate_densities(matrix: Matrix, origin: Floats) -> Floats:
    """Estimate, per column, the fraction of rows that differ from `origin`."""
    if matrix.shape[0] <= _DENSITY_SAMPLE_SIZE and matrix.shape[1] <= _MAX_ALWAYS_DENSE_COLUMNS:
        return np.ones(len(origin))  # sampling would cost more than sparsity could save
    sample = _sample_rows(matrix, _DENSITY_SAMPLE_SIZE)
    sample_size = max(sample.shape[0], 1)
    if isinstance(sample, np.ndarray):
        return (sample != origin).sum(axis=0) / sample_size
    stored_counts = np.bincount(sample.indices, minlength=len(origin))
    off_origin_counts = np.bincount(sample.indices, sample.data != origin[sample.indices], len(origin))
    return (off_origin_counts + (origin != 0) * (sample_size - stored_counts)) / sample_size


def _build_layout(
    densities: Floats, origin: Floats, scales: Floats, power: int, difference_columns: Array | None = None
) -> ColumnLayout:
    dense_mask = densities >= _DENSE_THRESHOLD
    if difference_columns is not None:
        dense_mask[difference_columns] = True
    if len(dense_mask) - np.count_nonzero(dense_mask) < _MIN_SPARSE_COLUMNS:
        column_count = len(dense_mask)
        packed_indices = np.arange(column_count, dtype=np.int32)
        return ColumnLayout(
            packed_indices=packed_indices,
            input_columns=packed_indices,
            scales=scales,
            packed_origins=origin.copy(),
            packed_scales=scales[:-1],
            dense_count=column_count,
            shifted_count=column_count,
            norms_include_dense=difference_columns is None,
            power=power,
        )
    use_low_threshold = np.count_nonzero(densities >= _LOW_FREQUENT_THRESHOLD) <= _MAX_LOW_THRESHOLD_COLUMNS
    frequent_mask = ~dense_mask & (
        (densities >= (_LOW_FREQUENT_THRESHOLD if use_low_threshold else _FREQUENT_THRESHOLD)) | (origin != 0)
    )
    if len(dense_mask) - np.count_nonzero(dense_mask | frequent_mask) < _MIN_RARE_COLUMNS:
        frequent_mask = ~dense_mask
    shifted_mask = frequent_mask & (origin != 0)
    input_columns = np.concatenate(
        [mask.nonzero()[0] for mask in (dense_mask, shifted_mask, frequent_mask & ~shifted_mask)]
    )
    packed_indices = np.full(len(densities), RARE_COLUMN, np.int32)
    packed_indices[input_columns] = np.arange(len(input_columns))
    dense_count = int(np.count_nonzero(dense_mask))
    shifted_count = dense_count + int(np.count_nonzero(shifted_mask))
    return ColumnLayout(
        packed_indices=packed_indices,
        input_columns=input_columns.astype(np.int32),
        scales=scales,
        packed_origins=origin[input_columns],
        packed_scales=scales[input_columns],
        dense_count=dense_count,
        shifted_count=shifted_count,
        norms_include_dense=difference_columns is None,
        power=power,
    )


def make_dense_layout(layout: ColumnLayout) -> ColumnLayout:
    origin = np.zeros(len(layout.packed_indices))
    origin[layout.input_columns] = layout.packed_origins
    return _build_layout(np.ones(len(origin)), origin, layout.scales, layout.power)


def _find_wide_range_columns(matrix: Matrix, origin: Floats, scales: Floats, power: int) -> Array:
    """Return the columns whose values are too far from `origin` for the norm expansion to be accurate."""
    extremes = [
        extreme if isinstance(extreme, np.ndarray) else extreme.toarray()
        for extreme in (matrix.min(0), matrix.max(0))
    ]
    max_deviations = np.maximum(origin - extremes[0].ravel(), extremes[1].ravel() - origin) * np.abs(
        scales[:-1]
    )
    widest_columns = np.argsort(-max_deviations, kind="stable")[:_MAX_DIFFERENCE_COLUMNS]
    return widest_columns[max_deviations[widest_columns] > (MAX_EXPANDED_EXPONENT / 1e4) ** (1 / power)]


def prepare_rows(
    kernel: Kernel,
    matrix: Matrix,
    offset: Floats,
    scale: Floats,
    max_threads: int | None = 1,
    dtype: Any = np.float64,
    force_sparse: bool = False,
) -> tuple[Tiling, HybridRows]:
    """Return the tiling for `kernel` on (matrix - offset) * scale, and the rows converted to its layout.

    With `force_sparse` no column is dense. Use it for vectors much denser than the sparse rows they will
    score.
    """
    origin = estimate_medians(matrix) if kernel.is_local else offset
    scales = np.append(scale, 1.0) * kernel.row_factor
    # a shift makes a column dense, so shift only for precision
    if kernel.is_local and force_sparse:
        origin[np.abs(origin * scales[:-1]) < 1] = 0.0
    return prepare_rows_with_origin(
        kernel.to_formula(kernel.row_factor), matrix, origin, scales, max_threads, dtype, force_sparse
    )


def prepare_rows_with_origin(
    formula: KernelFormula,
    matrix: Matrix,
    origin: Floats,
    scales: Floats,
    max_threads: int | None,
    dtype: Any,
    force_sparse: bool = False,
) -> tuple[Tiling, HybridRows]:
    """Like `prepare_rows`, with a given `origin`. `scales[-1]` is for columns beyond `matrix`."""
    power = formula.power
    forced_density = _FREQUENT_THRESHOLD if len(origin) <= MAX_PACKED_SPARSE_COLUMNS else 0.0
    densities = np.full(len(origin), forced_density) if force_sparse else _estimate_densities(matrix, origin)
    layout = _build_layout(densities, origin, scales, power)
    rows = convert_rows(layout, matrix, dtype, max_threads)
    if (
        formula.kind == EXPONENTIAL
        and not formula.gain * compute_magnitudes(layout, rows).max(initial=0.0) <= MAX_EXPANDED_EXPONENT
    ):
        difference_columns = _find_wide_range_columns(matrix, origin, scales, power)
        origin[difference_columns] = 0.0  # subtracting a distant origin would itself lose precision
        formula = formula._replace(mode=MODE_DIFFERENCES)
        layout = _build_layout(densities, origin, scales, power, difference_columns)
        rows = convert_rows(layout, matrix, dtype, max_threads)
    rare_start_sum, frequent_start_sum, stop_sum = (int(column.sum()) for column in rows.entry_bounds.T)
    rare_count, frequent_count = frequent_start_sum - rare_start_sum, stop_sum - frequent_start_sum
    terms_per_row = layout.dense_count + (2 * frequent_count + 3 * rare_count) / max(len(rows.norms), 1)
    operation_count = FORMULA_OPERATION_COUNT + terms_per_row * (1.5 if power == 1 else 1)
    return Tiling(formula, layout, operation_count * SECONDS_PER_OPERATION), rows


def scale_matrix(matrix: Matrix, offset: Floats, scale: Floats) -> Matrix:
    """Return (matrix - offset) * scale. Columns of a sparse matrix stay sparse where `offset` is zero."""
    if isinstance(matrix, np.ndarray):
        return (matrix - offset) * scale
    if offset.any():
        matrix = matrix - csr_array(np.ones((matrix.shape[0], 1))) @ csr_array(offset[None])
    return csr_array((matrix.data * scale[matrix.indices], matrix.indices, matrix.indptr), matrix.shape)
