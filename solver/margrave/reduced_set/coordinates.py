"""The optimization space of reduced-set vectors: the model's columns, shifted and scaled so that gamma is 1.

High-dimensional input is reduced, by column selection if sparse or by principal axes if dense. The vectors
are zero in all discarded directions, so a row's residual norm suffices; it becomes the last coordinate.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array, hstack

from margrave.arrays import Array, Floats, Indices, Matrix, stack_rows, to_dense
from margrave.kernels.column_layout import estimate_medians, scale_matrix
from margrave.model import Kernel, Model
from margrave.parallel.thread_pool import count_usable_cores, parallel_map, split_range
from margrave.reduced_set.expansion import KernelBasis, get_distance_power

# Column selection for sparse input.
_MIN_SELECTED_COLUMNS, _MAX_SELECTED_COLUMNS, _RETAINED_VARIANCE = 2048, 8192, 0.999
_MAX_UNPROJECTED_COLUMNS, _PRINCIPAL_AXIS_COUNT = 192, 127
_MIN_DENSE_DENSITY, _MIN_SPARSE_COLUMNS = 0.25, 24
_SAMPLE_ROWS, _CHUNK_CELLS = 2000, 1 << 20
# The kernel underflows to zero well before this value, and its square still fits in float32.
_MAX_COORDINATE = 1e6


@dataclass(frozen=True)
class CoordinateTransform:
    kernel: Kernel
    origin: Floats
    scale: Floats
    is_dense: bool
    column_indices: Indices | None = None
    axes: Floats | None = None  # shape (column_count, axis_count)

    @classmethod
    def from_model(cls, model: Model, matrix: Matrix, rng: np.random.Generator) -> CoordinateTransform:
        """Fit the transform to `model` and a sample of the rows of `matrix`."""
        sample = matrix[:: matrix.shape[0] // _SAMPLE_ROWS + 1]
        column_count, power = matrix.shape[1], get_distance_power(model.kernel)
        origin, scale = estimate_medians(sample), model.scaler.scale * model.kernel.gamma ** (1 / power)
        column_densities = (scale_matrix(sample, origin, scale) != 0).sum(axis=0) / sample.shape[0]
        is_dense = bool(column_count < _MIN_SPARSE_COLUMNS or column_densities.mean() >= _MIN_DENSE_DENSITY)
        unreduced = cls(model.kernel, origin, scale, is_dense)
        if not unreduced.is_dense and column_count > _MIN_SELECTED_COLUMNS:
            return replace(unreduced, column_indices=unreduced._select_columns(model, column_densities))
        if unreduced.is_dense and column_count > _MAX_UNPROJECTED_COLUMNS and power == 2:
            centered = replace(unreduced, origin=np.asarray(sample.mean(axis=0)))
            return replace(centered, axes=centered._compute_principal_axes(model, sample, rng))
        return unreduced

    def _select_columns(self, model: Model, column_densities: Floats) -> Indices:
        """Return the columns that contribute the most decision variance under a linear approximation."""
        linear_weights = model.alphas @ csr_array(
            scale_matrix(model.support_vectors, self.origin, self.scale)
        )
        variances = linear_weights.power(2).sum(axis=0) * (column_densities + 0.5 / _SAMPLE_ROWS)
        # columns with a nonzero origin first: vectors are nonzero there
        order = np.lexsort([-variances, self.origin == 0])
        column_count = variances[order].cumsum().searchsorted(_RETAINED_VARIANCE * variances.sum())
        return np.sort(order[: min(max(column_count, _MIN_SELECTED_COLUMNS), _MAX_SELECTED_COLUMNS)])

    def _compute_principal_axes(self, model: Model, sample: Matrix, rng: np.random.Generator) -> Floats:
        """Return the principal axes of the rows and decision gradients, by randomized subspace iteration."""
        from scipy.linalg import qr

        rows = to_dense(self.transform(sample)).astype(np.float32)
        gradients, random_weights = np.zeros_like(rows), rng.normal(size=(len(rows), model.alphas.shape[0]))
        alphas = model.alphas.tocsc() / np.abs(model.alphas.data).max()
        for chunk in split_range(alphas.shape[1], _SAMPLE_ROWS)[:8]:
            vectors = to_dense(self.transform(model.support_vectors[chunk])).astype(np.float32)
            weighted_kernel = KernelBasis(
                self.kernel, vectors, np.zeros(rows.shape[1], np.float32), True
            ).compute_kernel_values(rows)
            weighted_kernel *= random_weights @ alphas[:, chunk]
            gradients += weighted_kernel @ vectors - weighted_kernel.sum(axis=1, keepdims=True) * rows
        combined = np.vstack([part / (np.linalg.norm(part) or 1) for part in (rows, gradients)])
        axes = rng.standard_normal((rows.shape[1], _PRINCIPAL_AXIS_COUNT), np.float32)
        for _ in range(3):
            axes = qr(combined.T @ (combined @ axes), mode="economic")[0]
        return qr(axes.astype(np.float64), mode="economic")[0]

    @property
    def is_reduced(self) -> bool:
        return self.column_indices is not None or self.axes is not None

    def transform(self, matrix: Matrix, threads: int | None = 1) -> Matrix:
        """Map encoded, unscaled rows into the optimization space."""
        row_count, column_count = matrix.shape
        cells_per_row = (
            column_count
            if self.is_dense or isinstance(matrix, np.ndarray)
            else 1 + matrix.nnz // max(row_count, 1)
        )
        row_slices = split_range(row_count, _CHUNK_CELLS // cells_per_row + 1) or [slice(0)]
        return stack_rows(
            parallel_map(
                lambda rows: self._transform_chunk(matrix[rows]), row_slices, threads or count_usable_cores()
            )
        )

    def _transform_chunk(self, matrix: Matrix) -> Matrix:
        with np.errstate(over="ignore"):
            rows = scale_matrix(to_dense(matrix) if self.is_dense else matrix, self.origin, self.scale)
        if self.is_dense:
            rows = rows.clip(-_MAX_COORDINATE, _MAX_COORDINATE, out=rows)
            if self.axes is None:
                return rows
            projected = rows @ self.axes
            squared_residuals = np.einsum("ij,ij->i", rows, rows) - np.einsum(
                "ij,ij->i", projected, projected
            )
            return np.column_stack([projected, np.sqrt(np.maximum(squared_residuals, 0))])
        rows = csr_array(rows)
        rows.data = rows.data.clip(-_MAX_COORDINATE, _MAX_COORDINATE)
        if self.column_indices is None:
            return rows
        discarded_mask, power = np.ones(len(self.origin)), get_distance_power(self.kernel)
        discarded_mask[self.column_indices] = 0
        norms = (abs(rows).power(power) @ discarded_mask) ** (1 / power)
        return hstack([rows[:, self.column_indices], csr_array(norms[:, None])], format="csr")

    def inverse_transform(self, positions: Array) -> Matrix:
        """Map `positions` back to encoded, unscaled rows."""
        offsets = positions[:, : -1 if self.is_reduced else None].astype(np.float64)
        offsets = offsets if self.axes is None else offsets @ self.axes.T
        column_selector = slice(None) if self.column_indices is None else self.column_indices
        scale = self.scale[column_selector]
        values = self.origin[column_selector] + np.divide(
            offsets, scale, out=np.zeros_like(offsets), where=scale != 0
        )
        if self.column_indices is None:
            return values
        sparse_values = csr_array(values)
        return csr_array(
            (sparse_values.data, self.column_indices[sparse_values.indices], sparse_values.indptr),
            (len(values), len(self.origin)),
        )
