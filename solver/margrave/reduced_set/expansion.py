"""The reduced-set kernel expansion, and the loss gradient with respect to its parameters."""

from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Matrix
from margrave.kernels.column_layout import Tiling
from margrave.kernels.formula import Kernel
from margrave.kernels.hybrid_rows import ColumnLayout, HybridRows, convert_rows
from margrave.kernels.tiles.packing import pack_rows
from margrave.kernels.tiles.tasks import make_matrix_task, run_full_task
from margrave.parallel.thread_pool import split_range
from margrave.reduced_set.gradients import compute_gradient_sums
from margrave.reduced_set.losses import Examples, Loss

_BLOCK_CELLS = 1 << 17


class ReducedSet(NamedTuple):
    """The float32 parameters of a reduced-set expansion, or a gradient with the same shapes.

    f(x) = biases + sum_j alphas[j] exp(-sum_c |exp(log_scales[c]) (x[c] - positions[j, c])|^p)
    """

    positions: Array  # shape (vector_count, coordinate_count)
    alphas: Array  # shape (vector_count, output_count)
    biases: Array
    log_scales: Array

    def add(self, other: ReducedSet, factor: float = 1.0) -> ReducedSet:
        """Return `self + factor * other`."""
        return ReducedSet(*(left + factor * right for left, right in zip(self, other, strict=True)))

    def select_vectors(self, selector: Array) -> ReducedSet:
        """Return a copy with the vectors that `selector` (indices or a mask) selects."""
        return ReducedSet(
            self.positions[selector], self.alphas[selector], self.biases.copy(), self.log_scales.copy()
        )


def get_distance_power(kernel: Kernel) -> int:
    """Return the exponent p of the kernel's distance: 2 for RBF, 1 for Laplacian."""
    assert kernel.kind.power is not None
    return kernel.kind.power


class KernelBasis:
    """Reduced-set vectors packed into SIMD lanes, so that the solver's tile kernels can evaluate them."""

    def __init__(self, kernel: Kernel, positions: Array, log_scales: Array, is_dense: bool) -> None:
        vector_count, column_count = positions.shape
        self._power, self.scales = get_distance_power(kernel), np.exp(log_scales)
        scales, column_indices = np.append(self.scales, 0.0), np.arange(column_count, dtype=np.int32)
        dense_layout = ColumnLayout(
            column_indices,
            column_indices,
            scales,
            np.zeros(column_count),
            scales[:-1],
            column_count,
            column_count,
            True,
            self._power,
        )
        self._layout = dense_layout if is_dense else dense_layout._replace(dense_count=0, shifted_count=0)
        self._formula = Kernel(kernel.name).to_formula(1.0)
        self._positions = positions * self.scales
        vectors = convert_rows(self._layout, positions, np.float32)
        self._packed_vectors = pack_rows(
            Tiling(self._formula, self._layout, 0.0), vectors, np.arange(vector_count)
        )

    @property
    def block_rows(self) -> int:
        """The number of rows whose kernel values fit in the CPU cache."""
        return max(128, _BLOCK_CELLS // max(len(self._packed_vectors.norms), len(self.scales)))

    def _compute_kernel_block(self, matrix: Matrix) -> tuple[HybridRows, Array]:
        rows = convert_rows(self._layout, matrix, np.float32)
        task = run_full_task(
            make_matrix_task(self._formula, rows, np.arange(matrix.shape[0]), self._packed_vectors)
        )
        return rows, task.values.reshape(matrix.shape[0], -1)

    def compute_kernel_values(self, matrix: Matrix) -> Array:
        """Return the kernel values, shape (row_count, vector_count)."""
        return self._compute_kernel_block(matrix)[1][:, : len(self._positions)]

    def compute_outputs(self, reduced_set: ReducedSet, matrix: Matrix) -> Array:
        row_slices = split_range(matrix.shape[0], self.block_rows)
        return (
            np.vstack([self.compute_kernel_values(matrix[rows]) @ reduced_set.alphas for rows in row_slices])
            + reduced_set.biases
        )

    def compute_gradient(self, reduced_set: ReducedSet, loss: Loss, examples: Examples) -> ReducedSet:
        """Return the gradient of the summed loss. `examples` should have at most about `block_rows` rows."""
        rows, block = self._compute_kernel_block(examples.matrix)
        kernel_values = block[:, : len(self._positions)]
        output_gradient = loss.compute_gradient(
            kernel_values @ reduced_set.alphas + reduced_set.biases, examples.targets
        )
        output_gradient *= examples.weights[:, None]
        alpha_gradient = kernel_values.T @ output_gradient
        block[:, len(self._positions) :] = 0
        kernel_values *= np.dot(output_gradient, self._power * reduced_set.alphas.T)
        position_gradient, moments = compute_gradient_sums(
            self._power, rows, self._packed_vectors, self._positions, block
        )
        scale_gradient = np.einsum("jc,jc->c", position_gradient, self._positions) - moments
        return ReducedSet(
            position_gradient * self.scales, alpha_gradient, output_gradient.sum(axis=0), scale_gradient
        )
