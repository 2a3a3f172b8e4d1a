"""Evaluate kernel expansions f(x) = constant + sum_j weight_j K(z_j, x)."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Floats, Indices, Matrix
from margrave.kernels.column_layout import MAX_PACKED_SPARSE_COLUMNS, prepare_rows, scale_matrix
from margrave.kernels.expansion.low_precision import FunctionGroups, LowPrecisionEvaluator
from margrave.kernels.expansion.small_batch import SmallBatchEvaluator
from margrave.kernels.formula import MODE_DIFFERENCES, Kernel, compute_kernel_bound
from margrave.kernels.hybrid_rows import convert_rows
from margrave.kernels.sums import KernelSumsFactory
from margrave.kernels.tiles.kernel_sums import TiledKernelSums
from margrave.kernels.tiles.packing import choose_strip_lanes, pack_rows
from margrave.kernels.tiles.quantization import (
    QuantizedRows,
    make_int16_tiling,
    quantize_float32,
    quantize_int16,
)
from margrave.kernels.tiles.regions import Regions, build_regions
from margrave.kernels.tiles.tasks import SECONDS_PER_TERM, compute_kernel_matrix, tile_weight_matrix

_MAX_PACKED_SPARSE_CENTERS = 64
_ROW_SECONDS, _PACKED_COLUMN_SECONDS = 3e-8, 1e-9  # to convert and pack one row


def compute_primal_weights(centers: Matrix, weights: csr_array, offset: Floats, scale: Floats) -> Matrix:
    """Return each output's primal weight vector for the linear kernel. It applies to (x - offset) * scale."""
    vectors = weights @ scale_matrix(centers, offset, scale)
    if not isinstance(vectors, np.ndarray):
        vectors.sort_indices()
    return vectors


def _is_primal_compact(centers: Matrix, weights: csr_array) -> bool:
    """Return whether the primal form, which copies a sparse center into each class pair, is small."""
    if isinstance(centers, np.ndarray):
        return True
    primal_nonzeros = min(np.diff(centers.indptr)[weights.indices].sum(), weights.shape[0] * centers.shape[1])
    return bool(primal_nonzeros <= max(10**6, 4 * centers.nnz))


def _should_pack_centers(vectors: Matrix) -> bool:
    """Return whether `vectors` is a small sparse set, which is usually much denser than the rows it scores.

    Reduced-set vectors and primal weight vectors are such sets.
    """
    return not isinstance(vectors, np.ndarray) and vectors.shape[0] <= _MAX_PACKED_SPARSE_CENTERS


class KernelExpansion:
    """Several kernel expansions over shared centers z, all applied to (x - offset) * scale.

    Attributes:
        is_primal: Whether a linear kernel's centers were replaced by one weight vector per output.
        packs_centers: Whether the layout suits only the small-batch path, whatever the batch size.
        has_few_terms: Whether there is at most one weight per center.
        row_seconds: The estimated CPU time per row in float64.
        kernel_row_seconds: The part of `row_seconds` that is spent on kernel sums.
        row_bytes: The working memory per row.
        strip_rows: The number of rows that are packed together.
    """

    def __init__(
        self,
        kernel: Kernel,
        centers: Matrix,
        weights: csr_array,
        offset: Floats,
        scale: Floats,
        constants: Floats | None = None,
        make_sums: KernelSumsFactory = TiledKernelSums,
    ) -> None:
        self.output_count = weights.shape[0]
        self._constants = np.zeros(self.output_count) if constants is None else np.array(constants)
        self.is_primal = kernel.name == "linear" and _is_primal_compact(centers, weights)
        if self.is_primal:
            vectors = compute_primal_weights(centers, weights, offset, scale)
            self.packs_centers = _should_pack_centers(vectors)
            self._prepare_primal_vectors(kernel, vectors, offset, scale)
            weights = csr_array(
                (np.ones(self.output_count), np.arange(self.output_count), np.arange(self.output_count + 1))
            )
        else:
            self.packs_centers = _should_pack_centers(centers)
            self._tiling, self._centers = prepare_rows(
                kernel, centers, offset, scale, force_sparse=self.packs_centers
            )
        self._source_centers, self._weights = centers, weights
        self.center_count = weights.shape[1]
        self._tiled_weights = tile_weight_matrix(weights, np.float64)
        self._kernel_sums = make_sums(
            self._tiling, self._centers, np.arange(self.center_count), self._tiled_weights
        )
        self.has_few_terms = weights.nnz <= self.center_count
        self.kernel_row_seconds = 2 * self.estimate_row_seconds(self.center_count, weights.nnz)
        self.row_seconds = (
            self.kernel_row_seconds + _ROW_SECONDS + _PACKED_COLUMN_SECONDS * self._tiling.panel_depth
        )
        self.strip_rows = choose_strip_lanes(self._tiling, np.float32)
        converted_count = 0 if self.packs_centers else len(self._tiling.layout.packed_origins)
        self.row_bytes = 8 * (self.output_count + 3 * converted_count + 6)

    def estimate_row_seconds(self, center_count: int, term_count: int) -> float:
        """Estimate the CPU time to evaluate one row in float32."""
        return center_count * self._tiling.seconds_per_value + term_count * SECONDS_PER_TERM

    def _prepare_primal_vectors(self, kernel: Kernel, vectors: Matrix, offset: Floats, scale: Floats) -> None:
        """Convert primal weight vectors, which share the rows' layout but are already scaled."""
        is_wide = not isinstance(vectors, np.ndarray) and vectors.shape[1] > MAX_PACKED_SPARSE_COLUMNS
        self._tiling, _ = prepare_rows(
            kernel, vectors, offset, scale, force_sparse=self.packs_centers or is_wide
        )
        layout = self._tiling.layout
        unscaled_layout = layout._replace(
            scales=np.ones_like(layout.scales),
            packed_origins=np.zeros_like(layout.packed_origins),
            packed_scales=np.ones_like(layout.packed_scales),
        )
        self._centers = convert_rows(unscaled_layout, vectors)

    @cached_property
    def small_batch_evaluator(self) -> SmallBatchEvaluator:
        sums = TiledKernelSums(self._tiling, self._centers, np.arange(self.center_count), self._tiled_weights)
        return SmallBatchEvaluator(sums, self._constants)

    @cached_property
    def center_bytes(self) -> int:
        """The size of the centers that every row reads."""
        # Rare entries are excluded: a row reads only those that it matches.
        frequent_count = (self._centers.entry_bounds[:, 2] - self._centers.entry_bounds[:, 1]).sum()
        return 8 * int(self._centers.dense.size + frequent_count)

    def evaluate(self, matrix: Matrix, is_small_batch: bool = False) -> Floats:
        """Return float64 values of shape (output_count, row_count); NaN for a row whose norm overflows.

        A row's values are bitwise independent of the other rows, and of `is_small_batch`.
        """
        if is_small_batch or self.packs_centers:
            return self.small_batch_evaluator.evaluate(matrix)[0]
        rows = convert_rows(self._tiling.layout, matrix)
        sums = self._kernel_sums.evaluate(rows, np.arange(matrix.shape[0]))
        sums += self._constants[:, None]
        if not np.isfinite(rows.norms).all():
            sums[:, ~np.isfinite(rows.norms)] = np.nan
        return sums

    @cached_property
    def supports_float32(self) -> bool:
        """Whether the layout has a low-precision path, and the values are within float32's range."""
        formula, absolute_weights = self._tiling.formula, np.abs(self._weights.data)
        is_in_range = (
            compute_kernel_bound(formula, self._centers.norms) < 1e15
            and 1e-15 < absolute_weights.max(initial=0.0) < 1e15
        )
        return formula.mode != MODE_DIFFERENCES and is_in_range and not self.packs_centers

    def compute_center_kernel(self, row_indices: Indices, column_indices: Indices) -> Floats:
        """Return the kernel matrix between two sets of centers."""
        packed = pack_rows(self._tiling, self._centers, column_indices)
        return compute_kernel_matrix(self._tiling.formula, self._centers, row_indices, packed)

    @cached_property
    def float32_centers(self) -> QuantizedRows:
        return quantize_float32(self._tiling, self._centers)

    @cached_property
    def float32_evaluator(self) -> LowPrecisionEvaluator:
        return self._make_evaluator(self.float32_centers)

    def make_region_evaluator(self) -> LowPrecisionEvaluator | None:
        """Return a float32 evaluator that skips distant centers, or None if it would skip too few."""
        regions = build_regions(self._tiling, self.float32_centers.rows)
        return self._make_evaluator(self.float32_centers, regions) if regions else None

    def make_int16_evaluator(self) -> LowPrecisionEvaluator | None:
        """Return an int16 evaluator, or None if int16 is no faster or a center's error is too large to bound."""
        if (tiling := make_int16_tiling(self._tiling)) is None:
            return None
        centers = quantize_int16(tiling, self._source_centers)
        return self._make_evaluator(centers) if centers.mean_quantization_error < np.inf else None

    def _make_evaluator(
        self, centers: QuantizedRows, regions: Regions | None = None
    ) -> LowPrecisionEvaluator:
        functions = FunctionGroups.from_weights(self._weights, self._constants)
        return LowPrecisionEvaluator(centers, functions, regions)
