"""Shapley values of one function sum_j alpha_j K(z_j, x), for linear kernels and for product kernels.

Rows have one more column than the model, which represents all columns unseen in training.
`column_to_feature` holds each column's feature index, and is non-decreasing.
"""

import math
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Indices, Matrix, to_dense
from margrave.kernels.column_layout import scale_matrix
from margrave.kernels.expansion.evaluator import compute_primal_weights
from margrave.kernels.hybrid_rows import flatten_matrix
from margrave.model.explain.simd_shapley import (
    ProductKernelVectors,
    ShapleyProblem,
    compute_shapley_values,
    estimate_scratch_bytes,
)
from margrave.model.parts import Background
from margrave.model.state import ModelState
from margrave.parallel.thread_pool import parallel_map, split_range

# Maximum sizes per call of the compiled code. They are fixed so that the summation order does not depend on
# the thread count.
_BACKGROUND_BLOCK_ROWS, _VECTOR_BLOCK_SIZE = 16, 2048
_MAX_DENSE_COLUMNS = 256
# Per support vector and background row: the time for one differing feature, and for one column's distance.
_FEATURE_SECONDS, _COLUMN_SECONDS = 1.3e-9, 1e-10
_ENTRY_SECONDS, _SPARSE_ROW_SECONDS = 2e-9, 1e-4
# With more features, the working set exceeds that cache level and the time per feature increases.
_L1_CACHE_FEATURES, _LAST_LEVEL_CACHE_FEATURES = 48, 8192


class MarginFunction(NamedTuple):
    """The function sum_j alphas[j] K(support_vectors[support_indices[j]], x)."""

    support_indices: Indices
    alphas: Floats


class Workload(NamedTuple):
    """The sizes that determine the cost of explaining one row. Non-zero counts are means per row."""

    term_count: float
    vector_nonzeros: float
    row_nonzeros: float
    feature_count: int
    background_row_count: int
    background_nonzeros: float
    background_column_count: int


def should_use_dense(model: ModelState) -> bool:
    """Return whether to explain rows over all columns, instead of over their non-zeros only."""
    return isinstance(model.support_vectors, np.ndarray) or model.encoder.width <= _MAX_DENSE_COLUMNS


def _find_feature_starts(column_to_feature: Indices) -> Indices:
    """Return each feature's first column index, followed by the column count."""
    return np.flatnonzero(np.diff(column_to_feature, prepend=-1, append=-1))


class LinearShapley:
    """For a linear kernel: a column's value is its weight times its deviation from the background mean."""

    def __init__(self, model: ModelState) -> None:
        self._model = model

    def estimate_cost(self, workload: Workload) -> tuple[float, int]:
        """Return single-core seconds per row, and bytes per thread."""
        model = self._model
        value_count = (
            workload.row_nonzeros + workload.background_column_count
            if not should_use_dense(model)
            else model.encoder.width
        )
        weight_operations = workload.term_count * workload.vector_nonzeros + model.encoder.width
        # With many classes, each row may need its own weight vector.
        seconds = _ENTRY_SECONDS * (10 * value_count + weight_operations * (len(model.biases) > 1))
        return seconds + _SPARSE_ROW_SECONDS * (len(model.biases) > 1), 32 * int(weight_operations)

    def compute_values(
        self,
        function: MarginFunction,
        rows: Matrix,
        background: Background,
        column_to_feature: Indices,
        threads: int,
    ) -> Matrix:
        """Return Shapley values of shape (row_count, feature_count), dense or CSR like `rows`."""
        model = self._model
        support_indices, alphas = function
        _, offset, scale = model.scaler
        weights = compute_primal_weights(
            model.support_vectors[support_indices], csr_array(alphas[None]), offset, scale
        )
        padded_weights = np.append(to_dense(weights)[0], 0.0)
        _, offset, scale = model.scaler.pad_to(len(padded_weights))
        rows = scale_matrix(rows, offset, scale)
        background_mean = background.weights @ scale_matrix(background.rows, offset, scale)
        if isinstance(rows, np.ndarray):
            return np.add.reduceat(
                (rows - background_mean) * padded_weights,
                _find_feature_starts(column_to_feature)[:-1],
                axis=1,
            )
        deviations = rows - csr_array(np.ones((rows.shape[0], 1))) @ csr_array(background_mean[None])
        csr_parts = (
            deviations.data * padded_weights[deviations.indices],
            column_to_feature[deviations.indices],
            deviations.indptr,
        )
        values = csr_array(csr_parts, shape=(rows.shape[0], column_to_feature[-1] + 1))
        values.sum_duplicates()
        return values


class ProductKernelShapley:
    """For kernels exp(-gamma * sum |x - z|^power), which factorize over the features."""

    def __init__(self, model: ModelState, power: int) -> None:
        scale = model.scaler.pad_to(model.encoder.width + 1).scale
        column_scales = scale * (model.kernel.gamma * math.log2(math.e)) ** (1 / power)
        self._vectors = ProductKernelVectors(flatten_matrix(model.support_vectors), column_scales, power)
        self._is_dense = should_use_dense(model)

    def estimate_cost(self, workload: Workload) -> tuple[float, int]:
        """Return single-core seconds per row, and bytes per thread."""
        total_column_count = len(self._vectors.column_scales)
        background_row_count = workload.background_row_count
        column_count = (
            total_column_count
            if self._is_dense
            else int(workload.row_nonzeros) + workload.background_column_count
        )
        differing_feature_count = min(
            workload.feature_count, workload.row_nonzeros + workload.background_nonzeros
        )
        feature_seconds = _FEATURE_SECONDS * (
            1
            + (differing_feature_count > _L1_CACHE_FEATURES)
            + 16 * (differing_feature_count > _LAST_LEVEL_CACHE_FEATURES)
        )
        seconds = (
            workload.term_count
            * background_row_count
            * (differing_feature_count * feature_seconds + column_count * _COLUMN_SECONDS)
        )
        if not self._is_dense:
            seconds += _SPARSE_ROW_SECONDS + _ENTRY_SECONDS * workload.term_count * workload.vector_nonzeros
        return seconds, 8 * total_column_count + estimate_scratch_bytes(
            column_count,
            min(column_count, workload.feature_count),
            min(background_row_count, _BACKGROUND_BLOCK_ROWS),
        )

    def compute_values(
        self,
        function: MarginFunction,
        rows: Matrix,
        background: Background,
        column_to_feature: Indices,
        threads: int,
    ) -> Matrix:
        """Return Shapley values of shape (row_count, feature_count), dense or CSR like `rows`."""
        blocks = [
            Background(background.rows[row_slice], np.array(background.weights[row_slice]))
            for row_slice in split_range(len(background.weights), _BACKGROUND_BLOCK_ROWS)
        ]
        if isinstance(rows, np.ndarray):
            column_indices, feature_starts = np.arange(rows.shape[1]), _find_feature_starts(column_to_feature)
            problems = [
                ShapleyProblem(column_indices, column_indices + 1, feature_starts, rows, *block)
                for block in blocks
            ]
            return self._sum_block_values(function, problems, threads)
        column_map = np.zeros(len(column_to_feature), np.int64)
        block_values = (
            self._compute_sparse_values(function, rows, block, column_to_feature, column_map, threads)
            for block in blocks
        )
        return sum(block_values, start=next(block_values))

    def _compute_sparse_values(
        self,
        function: MarginFunction,
        rows: csr_array,
        block: Background,
        column_to_feature: Indices,
        column_map: Array,
        threads: int,
    ) -> csr_array:
        """Explain each row on the columns where it or `block` is non-zero. `column_map` is all zeros."""
        background_entries, values, feature_indices = csr_array(block.rows).tocoo(), [], []
        for start, stop in pairwise(rows.indptr):
            row_columns = rows.indices[start:stop]
            column_indices = np.union1d(row_columns, background_entries.col).astype(np.int64)
            column_map[column_indices] = np.arange(1, len(column_indices) + 1)
            dense_rows = np.zeros((1 + len(block.weights), len(column_indices)))
            dense_rows[0, column_map[row_columns] - 1] = rows.data[start:stop]
            dense_rows[1 + background_entries.row, column_map[background_entries.col] - 1] = (
                background_entries.data
            )
            feature_starts = (
                _find_feature_starts(column_to_feature[column_indices])
                if len(column_indices)
                else np.zeros(1, np.int64)
            )
            problem = ShapleyProblem(
                column_indices, column_map, feature_starts, dense_rows[:1], dense_rows[1:], block.weights
            )
            values.append(self._sum_block_values(function, [problem], threads)[0])
            feature_indices.append(column_to_feature[column_indices[feature_starts[:-1]]])
            column_map[column_indices] = 0
        indptr = np.cumsum([0, *map(len, values)])
        return csr_array(
            (np.concatenate(values), np.concatenate(feature_indices), indptr),
            shape=(len(values), column_to_feature[-1] + 1),
        )

    def _sum_block_values(
        self, function: MarginFunction, problems: list[ShapleyProblem], threads: int
    ) -> Floats:
        """Sum the Shapley values over `problems` and over blocks of support vectors, in a fixed order."""

        def compute_block(problem: ShapleyProblem, vector_slice: slice) -> Floats:
            return compute_shapley_values(
                self._vectors, function.support_indices[vector_slice], function.alphas[vector_slice], problem
            )

        vector_slices = split_range(len(function.support_indices), _VECTOR_BLOCK_SIZE) or [slice(0)]
        block_values = parallel_map(
            lambda task: compute_block(*task), list(product(problems, vector_slices)), threads
        )
        return sum(block_values[1:], start=block_values[0])
