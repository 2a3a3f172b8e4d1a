"""The Gram matrix of the training rows, computed on demand and stored whole only if it was precomputed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Floats, Indices, Matrix
from margrave.errors import InputError
from margrave.kernels.column_layout import Tiling, prepare_rows, scale_matrix
from margrave.kernels.formula import (
    EXPONENTIAL,
    MODE_DIFFERENCES,
    MODE_PRECOMPUTED,
    Kernel,
    compute_diagonal,
    compute_kernel_bound,
)
from margrave.kernels.gram.duplicates import find_first_occurrences
from margrave.kernels.hybrid_rows import ColumnLayout, HybridRows, compute_magnitudes, convert_rows
from margrave.kernels.sums import KernelSums, KernelSumsFactory
from margrave.kernels.tiles.kernel_sums import MIN_SYMMETRIC_ROWS, TiledKernelSums
from margrave.kernels.tiles.packing import choose_strip_lanes, pack_rows
from margrave.kernels.tiles.quantization import QuantizedRows, quantize_float32
from margrave.kernels.tiles.regions import MIN_REGION_ROWS, Regions, build_regions
from margrave.kernels.tiles.tasks import (
    compute_kernel_matrix,
    tile_weight_vector,
)
from margrave.parallel.blas import limit_blas_threads
from margrave.parallel.limits import CancellationCheck
from margrave.parallel.thread_pool import parallel_map, plan_chunks

_MAX_KERNEL_VALUE = 1e140  # its square must be finite
# Caching is worthwhile only if computing a kernel value takes longer than this.
_CACHE_THRESHOLD_SECONDS = 7e-10
_MAX_SPARSE_FEATURE_DENSITY = 0.25
# A smaller fraction of the rows, such as one class pair of many, is cheaper to gather.
_MAX_GATHER_FRACTION = 0.5
_MAX_FLOAT64_ROWS, _MAX_FLOAT64_ELEMENTS = 2000, 10**6


def ignore_cancellation() -> None:
    pass


@dataclass(frozen=True)
class GramMatrix:
    tiling: Tiling
    rows: HybridRows  # float32 or float64; the norms are always float64
    features: Matrix | None = None  # the scaled rows, for the linear kernel
    kernel_bound: float = 1.0  # upper bound on |K(x, z)|
    source: Matrix | None = None  # the matrix that `rows` was converted from
    make_sums: KernelSumsFactory = TiledKernelSums

    @classmethod
    def from_matrix(
        cls, kernel: Kernel, matrix: Matrix, offset: Floats, scale: Floats, max_threads: int | None
    ) -> GramMatrix:
        # A large matrix is stored in float32, because only a few rows at a time are needed in float64.
        is_large = matrix.shape[0] > _MAX_FLOAT64_ROWS and matrix.size > _MAX_FLOAT64_ELEMENTS
        tiling, rows = prepare_rows(
            kernel, matrix, offset, scale, max_threads, np.float32 if is_large else np.float64
        )
        kernel_bound = compute_kernel_bound(tiling.formula, rows.norms)
        if not (kernel_bound < _MAX_KERNEL_VALUE and np.isfinite(rows.norms).all()):
            raise InputError(
                f"the {kernel.name} kernel overflows float64 on this data; "
                "scale the data, or lower gamma or degree"
            )
        features = None
        if kernel.name == "linear":
            features = scale_matrix(matrix, offset, scale)
            nonzero_count = (
                np.count_nonzero(features) if isinstance(features, np.ndarray) else features.count_nonzero()
            )
            if nonzero_count < _MAX_SPARSE_FEATURE_DENSITY * matrix.shape[0] * matrix.shape[1]:
                features = csr_array(features)
            elif not isinstance(features, np.ndarray):
                features = features.toarray()
        return cls(tiling, rows, features, kernel_bound, matrix)

    @classmethod
    def from_precomputed(cls, values: Floats) -> GramMatrix:
        row_count, no_values, no_columns = len(values), np.empty(0), np.empty(0, np.int32)
        layout = ColumnLayout(no_columns, no_columns, no_values, no_values, no_values, 0, 0, True, 2)
        tiling = Tiling(Kernel("linear").to_formula(1.0, MODE_PRECOMPUTED), layout, 4e-10)
        kernel_bound = float(max(values.max(), -values.min()))
        if not kernel_bound < _MAX_KERNEL_VALUE:
            raise InputError(
                f"the kernel matrix overflows: its largest magnitude is {kernel_bound:.3g}, "
                f"and the limit is {_MAX_KERNEL_VALUE:g}; scale it down"
            )
        # The diagonal does not bound an indefinite matrix, so every row's norm is set to the largest value.
        norms, entry_bounds = np.full(row_count, kernel_bound), np.zeros((row_count, 3), np.int64)
        rows = HybridRows(
            np.require(values, np.float64, ["C", "A", "W"]), norms, entry_bounds, no_columns, no_values
        )
        return cls(tiling, rows, None, kernel_bound)

    @property
    def _is_float32(self) -> bool:
        return self.rows.dense.dtype == np.float32

    @cached_property
    def first_occurrences(self) -> Indices | None:
        """Per row, the index of the first equal row; None if there are few duplicates."""
        return None if self.source is None else find_first_occurrences(self.source, self.rows.norms)

    @cached_property
    def exact_rows(self) -> HybridRows:
        """The rows in float64."""
        return convert_rows(self.tiling.layout, self.source) if self._is_float32 else self.rows

    @cached_property
    def quantized(self) -> QuantizedRows:
        """The rows in float32, for estimates."""
        return quantize_float32(self.tiling, self.rows)

    @cached_property
    def regions(self) -> Regions | None:
        """The regions by which tiles are skipped; None if rows are cached, since those must be complete."""
        can_skip_tiles = self.is_local and self.supports_float32 and not self.should_cache
        if not can_skip_tiles or len(self.rows.norms) < MIN_REGION_ROWS:
            return None
        return build_regions(self.quantized.tiling, self.quantized.rows)

    @cached_property
    def diagonal(self) -> Floats:
        if self.tiling.formula.mode == MODE_PRECOMPUTED:
            return self.exact_rows.dense.diagonal()
        return compute_diagonal(self.tiling.formula, self.rows.norms)

    @property
    def supports_float32(self) -> bool:
        return self._mode_supports_float32 and 1e-9 < self.kernel_bound < 1e9

    @property
    def _mode_supports_float32(self) -> bool:
        return self.tiling.formula.mode not in (MODE_DIFFERENCES, MODE_PRECOMPUTED)

    @property
    def seconds_per_value(self) -> float:
        """The estimated CPU time per float32 kernel value."""
        return self.tiling.seconds_per_value

    @property
    def should_cache(self) -> bool:
        return self.tiling.seconds_per_value > _CACHE_THRESHOLD_SECONDS

    @property
    def error_amplification(self) -> float:
        """The factor by which expanding a squared distance into norms amplifies rounding errors."""
        return 1 + self.is_local * self.tiling.formula.gain * float(
            compute_magnitudes(self.tiling.layout, self.rows).max()
        )

    @property
    def is_local(self) -> bool:
        return self.tiling.formula.kind == EXPONENTIAL

    def _select_exact_rows(self, row_indices: Indices) -> tuple[HybridRows, Indices]:
        """Return float64 rows that include `row_indices`, and the indices of those within them."""
        if self.source is None or not self._is_float32 or "exact_rows" in self.__dict__:
            return self.exact_rows, row_indices
        return convert_rows(self.tiling.layout, self.source[row_indices]), np.arange(len(row_indices))

    def _prepare_sums(self, source_indices: Indices, weights: Floats) -> KernelSums:
        return self.make_sums(
            self.tiling, *self._select_exact_rows(source_indices), tile_weight_vector(weights)
        )

    def compute_sums(
        self,
        target_indices: Indices,
        source_indices: Indices,
        weights: Floats,
        max_threads: int | None,
        check_cancelled: CancellationCheck = ignore_cancellation,
    ) -> Floats:
        """Return sum_j weights[j] K(source_indices[j], t) for each t in `target_indices`, in float64."""
        if len(target_indices) == 0 or len(source_indices) == 0:
            return np.zeros(len(target_indices))
        if self.features is not None:
            with limit_blas_threads():
                if len(source_indices) + len(target_indices) < _MAX_GATHER_FRACTION * self.features.shape[0]:
                    return self.features[target_indices] @ (weights @ self.features[source_indices])
                row_weights = np.bincount(source_indices, weights, self.features.shape[0])
                return (self.features @ (row_weights @ self.features))[target_indices]
        kernel_sums = self._prepare_sums(source_indices, weights)

        def sum_chunk(chunk: slice) -> Floats:
            check_cancelled()
            return kernel_sums.evaluate(*self._select_exact_rows(target_indices[chunk]))[0]

        row_seconds = 2 * len(source_indices) * self.tiling.seconds_per_value
        row_bytes = 8 * len(self.tiling.layout.packed_origins) + 24
        strip_rows = choose_strip_lanes(self.tiling, np.float64)
        chunks, thread_count = plan_chunks(
            len(target_indices), row_seconds, row_bytes, strip_rows, max_threads
        )
        return np.concatenate(parallel_map(sum_chunk, chunks, thread_count))

    def compute_symmetric_sums(
        self,
        row_indices: Indices,
        weights: Floats,
        max_threads: int | None,
        check_cancelled: CancellationCheck = ignore_cancellation,
    ) -> Floats:
        """Like `compute_sums` with `row_indices` as targets and sources, computing each pair once."""
        if (
            len(row_indices) < MIN_SYMMETRIC_ROWS
            or self.features is not None
            or self.tiling.layout.has_rare_columns
        ):
            return self.compute_sums(row_indices, row_indices, weights, max_threads, check_cancelled)
        return self._prepare_sums(row_indices, weights).evaluate_at_centers(max_threads, check_cancelled)

    def compute_submatrix(self, row_indices: Indices, column_indices: Indices | None = None) -> Floats:
        """Return the float64 submatrix at `row_indices` and `column_indices` (default: `row_indices`)."""
        column_indices = row_indices if column_indices is None else column_indices
        packed = pack_rows(self.tiling, self.exact_rows, column_indices)
        return compute_kernel_matrix(self.tiling.formula, self.exact_rows, row_indices, packed)
