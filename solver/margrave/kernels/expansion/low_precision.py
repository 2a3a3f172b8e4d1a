"""Evaluate kernel expansions in low precision, with error bounds."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Indices, Matrix
from margrave.jit.compiler import jit, jit_internal
from margrave.kernels.expansion.small_batch import SmallBatchEvaluator
from margrave.kernels.formula import EXPONENTIAL, NEGLIGIBLE_KERNEL_VALUE, KernelFormula
from margrave.kernels.hybrid_rows import convert_rows
from margrave.kernels.tiles.error_bounds import bound_errors
from margrave.kernels.tiles.kernel_sums import StripBatch, TiledKernelSums, copy_columns, sum_strip
from margrave.kernels.tiles.quantization import QuantizedRows, quantize_float32, quantize_int16
from margrave.kernels.tiles.regions import Regions, assign_regions, merge_masks
from margrave.kernels.tiles.tasks import (
    NO_REGIONS,
    SECONDS_PER_TERM,
    TILE_ROWS,
    TiledWeights,
    tile_csr_arrays,
)


class FunctionGroups(NamedTuple):
    """Groups of kernel expansions over selected centers. Each row is evaluated with one group."""

    center_indices: Indices
    group_bounds: Indices  # see `TiledKernelSums`
    weights: csr_array  # shape (output_count, len(center_indices))
    constants: Floats  # shape (output_count, group_count)

    @classmethod
    def from_weights(cls, weights: csr_array, constants: Floats) -> FunctionGroups:
        """Return a single group over all the centers."""
        center_count = weights.shape[1]
        return cls(np.arange(center_count), np.array([[0, center_count]]), weights, constants[:, None])


class _BoundParameters(NamedTuple):
    """Parameters that turn kernel sums into values and error bounds.

    The sums have one row per output, followed by one row per bound.
    """

    formula: KernelFormula
    constants: Floats
    total_weights: Floats  # shape (bound_count, group_count)
    max_center_magnitude: float
    min_quantization_error: float
    min_error: float
    # the sums of the positive terms come first, then those of the negative terms
    is_split_by_sign: bool


@jit
def _finalize_sums(parameters: _BoundParameters, group: int, sensitivities: Floats, sums: Floats) -> None:
    """Convert `sums` in place to the outputs' values, followed by their error bounds."""
    output_count, row_count = len(parameters.constants), sums.shape[1]
    for output in range(output_count):
        values, constant = sums[output], parameters.constants[output, group]
        if parameters.is_split_by_sign:
            negative_sums = sums[output_count + output]
            for row in range(row_count):
                values[row], negative_sums[row] = (
                    values[row] - negative_sums[row],
                    values[row] + negative_sums[row],
                )
        for row in range(row_count):
            values[row] += constant
    for bound_index, total_weights in enumerate(parameters.total_weights):
        errors = sums[output_count + bound_index]
        bound_errors(
            parameters.formula, sensitivities, parameters.max_center_magnitude, total_weights[group], errors
        )
        for row in range(row_count):
            errors[row] += parameters.min_error


@jit_internal
def _find_minimum(sums: Floats, output_count: int, minima: Floats) -> None:
    """Write to `minima`, per row, the value, error and index of the output with the least lower bound."""
    values, errors, output_indices = minima[0], minima[1], minima[2]
    for row in range(len(values)):
        values[row], errors[row] = np.inf, 0.0
    for output in range(output_count):
        output_values, bounds = sums[output], sums[min(output_count + output, len(sums) - 1)]
        for row in range(len(values)):
            is_lower_bound_smaller = (output_values[row] - bounds[row] < values[row] - errors[row]) | (
                bounds[row] == np.inf
            )
            values[row], errors[row] = (
                (output_values[row], bounds[row]) if is_lower_bound_smaller else (values[row], errors[row])
            )
            output_indices[row] = output if is_lower_bound_smaller else output_indices[row]


@jit
def _estimate_batch(
    batch: StripBatch,
    parameters: _BoundParameters,
    sensitivities: Floats,
    scratch: Floats,
    minimum_only: bool,
    results: Floats,
) -> None:
    sums, output_count = batch.task.sums, len(parameters.constants)
    for group in range(len(batch.group_starts) - 1):
        for start in range(
            batch.group_starts[group], batch.group_starts[group + 1], len(batch.task.packed.row_indices)
        ):
            row_count = sum_strip(batch, group, start)
            for lane, row in enumerate(batch.row_indices[start : start + row_count]):
                scratch[0, lane], scratch[1, lane] = sensitivities[0, row], sensitivities[1, row]
                scratch[2, lane] = max(sensitivities[2, row], parameters.min_quantization_error)
            _finalize_sums(parameters, group, scratch, sums)
            if minimum_only:
                _find_minimum(sums, output_count, scratch)
            copy_columns(scratch if minimum_only else sums, row_count, results, start)


class _CsrArrays(NamedTuple):
    """The arrays of a CSR matrix, without scipy's validation, which costs more than scoring a small model."""

    indptr: Array
    indices: Array
    values: Floats


def _select_error_weights(centers: QuantizedRows, center_indices: Indices, weights: _CsrArrays) -> _CsrArrays:
    """Return the error-bound weights: per output if that is cheap, else their maximum per center."""
    indptr, indices, absolute_weights = weights.indptr, weights.indices, np.abs(weights.values)
    if (
        len(absolute_weights) * SECONDS_PER_TERM
        > 0.15 * len(center_indices) * centers.tiling.seconds_per_value
        and len(indptr) > 2
    ):
        max_weights = np.zeros(len(center_indices))
        np.maximum.at(max_weights, indices, absolute_weights)
        indptr = np.array([0, len(center_indices)])
        indices = np.arange(len(center_indices))
        absolute_weights = max_weights
    return _CsrArrays(
        indptr, indices, centers.compute_error_weights(center_indices[indices], absolute_weights)
    )


def _sum_error_weights(error_weights: _CsrArrays, group_bounds: Indices) -> Floats:
    bound_count = len(error_weights.indptr) - 1
    group_indices = group_bounds[:, 0].searchsorted(error_weights.indices, "right") - 1
    flat_indices = (
        np.arange(bound_count).repeat(np.diff(error_weights.indptr)) * len(group_bounds) + group_indices
    )
    return (
        np.bincount(flat_indices, error_weights.values, bound_count * len(group_bounds))
        .astype(float)
        .reshape(bound_count, -1)
    )


def _stack_weights(first: _CsrArrays, second: _CsrArrays, center_count: int) -> TiledWeights:
    indptr = np.append(first.indptr, second.indptr[1:] + first.indptr[-1])
    indices, values = np.append(first.indices, second.indices), np.append(first.values, second.values)
    return tile_csr_arrays(indptr, indices, values, center_count, np.float32)


class LowPrecisionEvaluator:
    """Evaluates `FunctionGroups` over float32 or int16 centers, with error bounds."""

    def __init__(
        self, centers: QuantizedRows, functions: FunctionGroups, regions: Regions | None = None
    ) -> None:
        """With the `regions` of `centers`, distant tiles are skipped. That requires a single group."""
        self.centers, self._tiling, self._output_count = centers, centers.tiling, len(functions.constants)
        self._regions = regions
        center_indices, group_bounds, matrix, constants = functions
        tile_region_masks = NO_REGIONS
        if self._regions:
            order = self._regions.region_masks[center_indices].argsort(kind="stable")
            center_indices, matrix = center_indices[order], matrix[:, order]
            tile_region_masks = merge_masks(self._regions.region_masks[center_indices], TILE_ROWS)
        matrix = matrix if matrix.has_sorted_indices else matrix.sorted_indices()
        weights = _CsrArrays(matrix.indptr, matrix.indices, matrix.data)
        error_weights = _select_error_weights(centers, center_indices, weights)
        total_weights = _sum_error_weights(error_weights, group_bounds)

        # A local kernel's bound also needs the kernel sum of `error_weights`. If those are the absolute
        # weights, summing the positive and negative terms separately gives both sums.
        is_local = self._tiling.formula.kind == EXPONENTIAL
        is_split_by_sign = (
            is_local and len(total_weights) == self._output_count and centers.quantization_errors is None
        )
        if is_split_by_sign:
            first, second = (
                weights._replace(values=np.maximum(sign * weights.values, 0)) for sign in (1, -1)
            )
        else:
            first, second = weights, error_weights._replace(values=error_weights.values * is_local)
        tiled_weights = _stack_weights(first, second, len(center_indices))
        self._kernel_sums = TiledKernelSums(
            self._tiling, centers.rows, center_indices, tiled_weights, group_bounds, tile_region_masks
        )
        skipped_error = 2 * NEGLIGIBLE_KERNEL_VALUE * total_weights.max() if self._regions else 0.0
        self._bound_parameters = _BoundParameters(
            formula=self._tiling.formula,
            constants=np.array(constants, order="C"),
            total_weights=total_weights,
            max_center_magnitude=float(centers.magnitudes.max()),
            min_quantization_error=centers.mean_quantization_error,
            min_error=skipped_error + 1e-13 * np.abs(constants).max(where=constants < np.inf, initial=0.0),
            is_split_by_sign=is_split_by_sign,
        )

    @cached_property
    def _small_batch_evaluator(self) -> SmallBatchEvaluator:
        return SmallBatchEvaluator(self._kernel_sums, np.zeros(self._kernel_sums.tiled_weights.output_count))

    def quantize(self, matrix: Matrix) -> QuantizedRows:
        """Convert `matrix` to the centers' precision."""
        if self.centers.quantization_errors is None:
            return quantize_float32(self._tiling, convert_rows(self._tiling.layout, matrix, np.float32))
        return quantize_int16(self._tiling, matrix)

    def estimate(self, matrix: Matrix, is_small_batch: bool = False) -> tuple[Floats, Floats]:
        """Return the first group's values, shape (output_count, row_count), and their error bounds.

        The bounds have that shape too, or (1, row_count).
        """
        quantized, row_indices = self.quantize(matrix), np.arange(matrix.shape[0])
        if is_small_batch:
            results = self._small_batch_evaluator.evaluate(matrix)[0]
            _finalize_sums(self._bound_parameters, 0, quantized.sensitivities, results)
        elif self._regions:
            regions = assign_regions(self._tiling, self._regions.boxes, quantized.rows)
            row_indices = regions.region_masks.argsort(kind="stable")
            batch = self._kernel_sums.make_batch(
                quantized.rows, row_indices, neighbor_masks=regions.neighbor_masks
            )
            results = self._run_batch(quantized, batch).take(row_indices.argsort(), axis=1)
        else:
            results = self._run_batch(quantized, self._kernel_sums.make_batch(quantized.rows, row_indices))
        return results[: self._output_count], results[self._output_count :]

    def estimate_minimum(
        self, quantized: QuantizedRows, row_indices: Indices, group_starts: Indices
    ) -> tuple[Floats, Floats, Indices]:
        """Return, per row, the value, error bound and index of the output with the least lower bound.

        `row_indices` must be sorted by group.
        """
        batch = self._kernel_sums.make_batch(quantized.rows, row_indices, group_starts)
        values, errors, output_indices = self._run_batch(quantized, batch, minimum_only=True)
        return values, errors, output_indices.astype(np.int64)

    def _run_batch(self, quantized: QuantizedRows, batch: StripBatch, minimum_only: bool = False) -> Floats:
        sums = batch.task.sums
        results = np.empty((3 if minimum_only else len(sums), len(batch.row_indices)))
        scratch = np.zeros((3, sums.shape[1]))
        _estimate_batch(
            batch, self._bound_parameters, quantized.sensitivities, scratch, minimum_only, results
        )
        return results
