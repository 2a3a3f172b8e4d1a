"""Precomputed inner products of wide rows, shared by every gamma, C and class pair."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Matrix
from margrave.kernels.column_layout import MAX_EXPANDED_EXPONENT, estimate_medians, prepare_rows_with_origin
from margrave.kernels.formula import (
    EXPONENTIAL,
    MODE_PRECOMPUTED,
    Kernel,
    compute_diagonal,
    compute_kernel_bound,
)
from margrave.kernels.gram.matrix import GramMatrix, ignore_cancellation
from margrave.kernels.tiles.packing import pack_rows
from margrave.kernels.tiles.quantization import QuantizedRows
from margrave.kernels.tiles.tasks import compute_kernel_matrix
from margrave.parallel.limits import CancellationCheck
from margrave.parallel.thread_pool import count_usable_cores, parallel_map, split_range

# For narrower or sparser rows, recomputing a product is about as fast as reading it.
_MIN_COLUMNS, _MIN_DENSITY = 128, 1 / 6
_BAND_ROWS, _SAMPLE_SIZE = 128, 64
_FLOAT32_RANGE = 1e15


@dataclass(frozen=True, kw_only=True)
class _InnerProductGram(GramMatrix):
    float32_products: Array

    @cached_property
    def quantized(self) -> QuantizedRows:
        rows = self.exact_rows._replace(dense=self.float32_products, entry_values=np.empty(0, np.float32))
        return QuantizedRows(self.tiling, rows, rows.norms)

    @cached_property
    def diagonal(self) -> Floats:
        return compute_diagonal(self.tiling.formula, self.exact_rows.norms)

    @property
    def _mode_supports_float32(self) -> bool:
        return True


class InnerProducts(NamedTuple):
    float64_values: Floats
    float32_values: Array

    @staticmethod
    def should_precompute(matrix: Matrix) -> bool:
        row_count, column_count = matrix.shape
        if column_count < _MIN_COLUMNS:
            return False
        sample = matrix[:: row_count // _SAMPLE_SIZE + 1]
        nonzero_count = np.count_nonzero(sample if isinstance(sample, np.ndarray) else sample.data)
        return bool(nonzero_count >= _MIN_DENSITY * sample.shape[0] * column_count)

    @staticmethod
    def estimate_bytes(row_count: int) -> int:
        return 12 * row_count * row_count

    @classmethod
    def from_matrix(
        cls,
        kernel: Kernel,
        matrix: Matrix,
        offset: Floats,
        scale: Floats,
        max_threads: int | None,
        check_cancelled: CancellationCheck = ignore_cancellation,
    ) -> InnerProducts:
        """Compute the products that `kernel.name` needs on (matrix - offset) * scale.

        `check_cancelled` may raise to abort the computation.
        """
        origin = estimate_medians(matrix) if kernel.is_local else offset
        linear_formula = Kernel("linear").to_formula(1.0)._replace(power=kernel.kind.power or 2)
        # with no negative element, the diagonal holds the rows' magnitudes
        if linear_formula.power == 1:
            origin = (matrix.min(0) if isinstance(matrix, np.ndarray) else matrix.min(0).toarray()).ravel()
        tiling, rows = prepare_rows_with_origin(
            linear_formula, matrix, origin, np.append(scale, 1.0), max_threads, np.float64
        )
        row_count = matrix.shape[0]
        row_indices = np.arange(row_count)
        float64_values = np.empty((row_count, row_count))
        float32_values = np.empty((row_count, row_count), np.float32)

        def fill_band(band: slice) -> None:
            check_cancelled()
            packed = pack_rows(tiling, rows, row_indices[band])
            lower_block = compute_kernel_matrix(tiling.formula, rows, row_indices[band.start :], packed)
            with np.errstate(over="ignore", invalid="ignore"):
                for products in float64_values, float32_values:
                    products[band.start :, band], products[band, band.start :] = lower_block, lower_block.T

        parallel_map(fill_band, split_range(row_count, _BAND_ROWS), max_threads or count_usable_cores())
        return cls(float64_values, float32_values)

    def to_gram(self, kernel: Kernel) -> GramMatrix | None:
        """Return the Gram matrix for `kernel`, or None if the products lack the range or precision for it."""
        formula, norms = kernel.to_formula(1.0, MODE_PRECOMPUTED), self.float64_values.diagonal().copy()
        kernel_bound, max_norm = compute_kernel_bound(formula, norms), float(norms.max())
        if not (
            1 / _FLOAT32_RANGE < max_norm < _FLOAT32_RANGE
            and max(kernel_bound, formula.gain) < _FLOAT32_RANGE
        ):
            return None
        if formula.kind == EXPONENTIAL and formula.gain * max_norm > MAX_EXPANDED_EXPONENT:
            return None
        template = GramMatrix.from_precomputed(self.float64_values[:1, :1].copy())
        rows = template.rows._replace(
            dense=self.float64_values, norms=norms, entry_bounds=np.zeros((len(norms), 3), np.int64)
        )
        return _InnerProductGram(
            template.tiling._replace(formula=formula),
            rows,
            None,
            kernel_bound,
            float32_products=self.float32_values,
        )
