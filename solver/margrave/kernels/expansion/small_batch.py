"""Kernel sums with the centers packed and the rows broadcast, the reverse of `TiledKernelSums`.

This suits a small batch, which would leave most lanes empty, and sparse rows against a few denser centers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from margrave.arrays import Array, Floats, Matrix
from margrave.jit.compiler import as_int, call_address, jit, jit_inline, specialize
from margrave.jit.simd import fma, get_dtype_lane_count
from margrave.kernels.hybrid_rows import (
    ColumnLayout,
    FlatMatrix,
    allocate_rows,
    compute_entry_capacity,
    fill_rows,
    flatten_matrix,
    skip_rows,
)
from margrave.kernels.tiles.kernel_sums import TiledKernelSums
from margrave.kernels.tiles.packing import merge_strips, pack_rows
from margrave.kernels.tiles.parallel_tasks import get_runner_address
from margrave.kernels.tiles.tasks import TiledWeights, TileTask, make_matrix_task

# A workspace holds WORKSPACE_ROWS rows. Up to MAX_SMALL_BATCH_ROWS, this path is faster for any weights.
MAX_SMALL_BATCH_ROWS = get_dtype_lane_count(np.float64) // 3
WORKSPACE_ROWS = get_dtype_lane_count(np.float64) * 3 // 4
_FLOAT64 = np.dtype(np.float64)


@jit_inline
def _sum_terms(
    values: Array, tiled_weights: TiledWeights, constants: Floats, norm: float, sums: Floats, row: int
) -> bool:
    """Sum one row's terms in `run_task`'s order, for identical bits. Return whether all are finite."""
    for output in range(len(sums)):
        sums[output, row] = 0 * norm  # NaN if the norm overflowed
    for run in range(tiled_weights.tile_run_starts[-1]):
        total = other_total = values.dtype.type(0)
        for term in range(
            np.uint64(tiled_weights.run_starts[run]), np.uint64(tiled_weights.run_starts[run + 1])
        ):
            total, other_total = (
                other_total,
                fma(values[tiled_weights.row_positions[term]], tiled_weights.weights[term], total),
            )
        sums[tiled_weights.run_outputs[run], row] += total + other_total
    is_finite = True
    for output in range(len(sums)):
        sums[output, row] += constants[output]
        is_finite &= np.isfinite(sums[output, row])
    return is_finite


@jit
def _evaluate_rows(
    source: FlatMatrix,
    sums: Floats,
    layout: ColumnLayout,
    row_buffer: Floats,
    task: TileTask,
    runner_address: int,
    tiled_weights: TiledWeights,
    constants: Floats,
) -> bool:
    zero, is_finite = as_int(0), True
    for first_row in range(0, sums.shape[1], WORKSPACE_ROWS):
        row_count = min(WORKSPACE_ROWS, sums.shape[1] - first_row)
        remaining_rows = skip_rows(source, len(layout.packed_indices), first_row)
        fill_rows(layout, remaining_rows, zero, row_count, zero, row_buffer, task.rows)
        call_address(
            runner_address, (task, zero, row_count, row_count, zero, len(task.packed.row_indices), zero)
        )
        for row in range(row_count):
            values, norm = task.values[task.offsets[row] :], task.rows.norms[row]
            is_finite &= _sum_terms(values, tiled_weights, constants, norm, sums, first_row + row)
    return is_finite


# Specializations by dtype. The argument types never vary, and type dispatch would take longer than the sums.
_specializations: dict[Any, Callable[..., bool]] = {}


class SmallBatchEvaluator:
    """Evaluates small batches with pooled workspaces, because allocation would take longer than the sums."""

    def __init__(self, kernel_sums: TiledKernelSums, constants: Floats) -> None:
        self._tiling = tiling = kernel_sums.tiling
        self._centers = packed = merge_strips(
            pack_rows(tiling, kernel_sums.centers, kernel_sums.center_indices)
        )
        self._tiled_weights, self._constants = kernel_sums.tiled_weights, constants
        empty_source, dtype = flatten_matrix(np.empty((0, 0))), packed.panels.dtype
        self._empty_indices, self._empty_indptr = empty_source.indices, empty_source.indptr
        self._dense_row_capacity = compute_entry_capacity(tiling.layout, empty_source, 1)
        self._idle_workspaces = [self._allocate_workspace(0)]
        if dtype not in _specializations:
            _specializations[dtype] = specialize(
                _evaluate_rows, (empty_source, np.empty((0, 0)), *self._idle_workspaces[0][1])
            )
        self._evaluate_compiled = _specializations[dtype]

    def _allocate_workspace(self, entry_capacity: int) -> tuple[int, tuple[Any, ...]]:
        """Return `entry_capacity` and the arguments of `_evaluate_rows` from `layout` on."""
        layout = self._tiling.layout
        rows = allocate_rows(layout, WORKSPACE_ROWS, entry_capacity, self._centers.panels.dtype)
        task = make_matrix_task(self._tiling.formula, rows, np.arange(WORKSPACE_ROWS), self._centers)
        row_buffer = np.empty(len(layout.packed_origins))
        arguments = layout, row_buffer, task, get_runner_address(task), self._tiled_weights, self._constants
        return entry_capacity, arguments

    def evaluate(self, matrix: Matrix) -> tuple[Floats, bool]:
        """Return the sums, shape (output_count, row_count), and whether all are finite."""
        row_count = matrix.shape[0]
        if type(matrix) is np.ndarray and matrix.dtype == _FLOAT64 and matrix.flags.aligned:
            source = FlatMatrix(matrix.ravel(), self._empty_indices, self._empty_indptr)
            entry_capacity = min(row_count, WORKSPACE_ROWS) * self._dense_row_capacity
        else:
            source = flatten_matrix(matrix)
            entry_capacity = compute_entry_capacity(
                self._tiling.layout, source, min(row_count, WORKSPACE_ROWS)
            )
            if row_count > WORKSPACE_ROWS and len(source.indptr):
                entry_capacity += int(
                    (source.indptr[WORKSPACE_ROWS:] - source.indptr[:-WORKSPACE_ROWS]).max()
                )
        try:
            workspace = self._idle_workspaces.pop()  # atomic, so no other thread gets the same one
        except IndexError:
            workspace = self._allocate_workspace(entry_capacity)
        if workspace[0] < entry_capacity:
            workspace = self._allocate_workspace(2 * entry_capacity)
        sums = np.empty((len(self._constants), row_count))
        is_finite = self._evaluate_compiled(source, sums, *workspace[1])
        self._idle_workspaces.append(workspace)
        return sums, is_finite
