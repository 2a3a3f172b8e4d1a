"""K beta at every row: float32 estimates with error bounds, and float64 values on request."""

from functools import cached_property

import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.jit.memory import allocate_aligned, raise_mmap_threshold
from margrave.kernels.formula import NEGLIGIBLE_KERNEL_VALUE
from margrave.kernels.gram.matrix import GramMatrix
from margrave.kernels.gram.row_cache import MAX_UPDATES, RowCache, add_kernel_rows, make_row_cache
from margrave.kernels.tiles.error_bounds import bound_errors
from margrave.kernels.tiles.parallel_tasks import start_workers
from margrave.kernels.tiles.regions import Regions
from margrave.kernels.tiles.tasks import TILE_ROWS
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.thread_pool import choose_thread_count, split_range

_FULL_CACHE_FRACTION = 0.75  # of the memory limit; the rest is for the active set's cache
_CHUNK_SECONDS = 0.4
_SAMPLE_SIZE = 64


class Gradient:
    """Maintains `values` within `errors` of K @ `coefficients`. An update computes only the changed terms."""

    def __init__(
        self, gram: GramMatrix, row_indices: Indices, variables_per_row: int, limits: ResourceLimits
    ) -> None:
        raise_mmap_threshold()
        self.gram = gram
        self.row_indices = row_indices
        self._variables_per_row = variables_per_row
        self._limits = limits
        self.thread_count = choose_thread_count(
            4 * len(row_indices) * MAX_UPDATES * gram.tiling.seconds_per_value, limits.threads
        )
        self._full_row_cache: RowCache | None = None
        self._active_row_cache: RowCache | None = None
        self._active_buffer = np.empty(0, np.uint8)
        self.uses_float32 = gram.supports_float32
        self.coefficients, self.values, self.errors = np.zeros((3, len(row_indices)))
        # The latest float64 values, valid at `_exact_mask`, for incremental updates.
        self._exact_coefficients, self._exact_values = np.zeros((2, len(row_indices)))
        self._exact_mask = np.ones(len(row_indices), bool)

    @property
    def regions(self) -> Regions | None:
        return self.gram.regions if self.uses_float32 else None

    @cached_property
    def _sensitivities(self) -> Floats:
        return self.gram.quantized.sensitivities.take(self.row_indices, axis=1)

    def _create_cache(self, row_indices: Indices, buffer: Array) -> RowCache:
        rows = self.gram.quantized.rows if self.uses_float32 else self.gram.exact_rows
        buffer = buffer.view(rows.dense.dtype)
        return make_row_cache(
            self.gram.tiling,
            rows,
            row_indices,
            buffer,
            self.regions,
            self.thread_count,
            self._variables_per_row,
        )

    def _compute_cache_bytes(self, row_count: int, fraction: float) -> int:
        """Return `fraction` of the memory limit, or less if that caches all `row_count` kernel rows."""
        if not self.gram.should_cache:
            return 0
        full_bytes = (row_count + 16) * (row_count + 512) * (4 if self.uses_float32 else 8)
        return min(int(self._limits.memory * fraction), full_bytes) // 8 * 8

    def _get_full_cache(self) -> RowCache:
        if self._full_row_cache is None:
            self._full_row_cache = self._create_cache(
                self.row_indices,
                allocate_aligned(
                    self._compute_cache_bytes(len(self.row_indices), _FULL_CACHE_FRACTION), np.uint8
                ),
            )
        return self._full_row_cache

    def get_cache(self, row_indices: Indices) -> RowCache:
        """Return a row cache for `row_indices`. This may invalidate the previously returned cache."""
        if np.array_equal(row_indices, self.row_indices):
            return self._get_full_cache()
        if self._active_row_cache is None or not np.array_equal(
            row_indices, self._active_row_cache.task.packed.row_indices
        ):
            self._active_row_cache = None
            cache_bytes = self._compute_cache_bytes(len(row_indices), 1 - _FULL_CACHE_FRACTION)
            # otherwise reuse the buffer, whose pages are already mapped
            if cache_bytes > len(self._active_buffer):
                self._active_buffer = allocate_aligned(cache_bytes, np.uint8)
            self._active_row_cache = self._create_cache(row_indices, self._active_buffer[:cache_bytes])
        return self._active_row_cache

    def use_float64(self) -> None:
        self.uses_float32, self._full_row_cache, self._active_row_cache = False, None, None

    def rescale(self, factor: float) -> None:
        for array in (
            self.coefficients,
            self.values,
            self.errors,
            self._exact_coefficients,
            self._exact_values,
        ):
            array *= factor

    def estimate(self, coefficients: Floats) -> None:
        """Update `values` and `errors` for `coefficients`, in float32 where possible."""
        changed_indices = np.flatnonzero(coefficients != self.coefficients)
        new_coefficients, old_coefficients = coefficients[changed_indices], self.coefficients[changed_indices]
        # A change of one ULP, as from rescaling, is below the sum's float64 error.
        changed_indices = changed_indices[
            np.abs(new_coefficients - old_coefficients) > 1e-15 * np.abs(new_coefficients)
        ]
        if len(changed_indices) == 0:
            return
        if not self.uses_float32 or self.gram.features is not None:
            self.compute_exact(coefficients, np.ones(len(self.row_indices), bool))
            return
        if 0 < len(nonzero_indices := np.flatnonzero(coefficients != 0)) <= len(changed_indices):
            self.coefficients[:] = self.values[:] = self.errors[:] = 0.0
            changed_indices = nonzero_indices
        quantized, cache = self.gram.quantized, self._get_full_cache()
        if len(cache.slot_by_position):  # cached rows first, before the others can evict them
            changed_indices = changed_indices[
                (cache.slot_by_position[changed_indices] < 0).argsort(kind="stable")
            ]
        changes = coefficients[changed_indices] - self.coefficients[changed_indices]
        error_weights = quantized.compute_error_weights(self.row_indices[changed_indices], changes)
        row_seconds = len(self.row_indices) * quantized.tiling.seconds_per_value
        tasks, sums = (cache.task, cache.task), cache.task.sums[:, : len(self.row_indices)]
        sums[:] = 0
        with start_workers(
            tasks,
            choose_thread_count(row_seconds * min(len(changed_indices), MAX_UPDATES), self.thread_count),
        ) as queue:
            for chunk in split_range(
                len(changed_indices), min(MAX_UPDATES, int(_CHUNK_SECONDS / row_seconds) + TILE_ROWS)
            ):
                self._limits.check_deadline()
                update_count = chunk.stop - chunk.start
                cache.update_positions[:update_count] = changed_indices[chunk]
                cache.update_weights[:, :update_count] = changes[chunk], error_weights[chunk]
                add_kernel_rows(queue, tasks, cache, update_count, 1 + self.gram.is_local)
        self.values += sums[0]
        max_magnitude = quantized.magnitudes[self.row_indices[changed_indices]].max()
        bound_errors(
            quantized.tiling.formula, self._sensitivities, max_magnitude, error_weights.sum(), sums[1]
        )
        self.errors += sums[1]
        if self.regions:
            self.errors += 2 * NEGLIGIBLE_KERNEL_VALUE * error_weights.sum()
        self.coefficients[:] = coefficients

    def measure_sample_error(self) -> float:
        """Return the largest actual error at a sample of the support vectors."""
        support_indices = np.flatnonzero(self.coefficients)
        sample_indices = support_indices[:: len(support_indices) // _SAMPLE_SIZE + 1]
        exact_values = self.gram.compute_sums(
            self.row_indices[sample_indices],
            self.row_indices[support_indices],
            self.coefficients[support_indices],
            1,
        )
        return float(np.abs(exact_values - self.values[sample_indices]).max(initial=0.0))

    def _add_exact_sums(self, values: Floats, target_mask: Array, weights: Floats) -> None:
        if not target_mask.any():
            return
        nonzero_mask, check_deadline = weights != 0, self._limits.check_deadline
        source_indices, weights = self.row_indices[nonzero_mask], weights[nonzero_mask]
        if self.gram.features is None and target_mask[nonzero_mask].all():
            values[nonzero_mask] += self.gram.compute_symmetric_sums(
                source_indices, weights, self.thread_count, check_deadline
            )
            target_mask = target_mask & ~nonzero_mask
        values[target_mask] += self.gram.compute_sums(
            self.row_indices[target_mask], source_indices, weights, self.thread_count, check_deadline
        )

    def compute_exact(self, coefficients: Floats, requested_mask: Array) -> None:
        """Compute the rows in `requested_mask` in float64. For a subset, call `estimate` first."""
        changes = coefficients - self._exact_coefficients
        # An incremental update from much larger coefficients would retain their rounding errors.
        incremental_mask = self._exact_mask & (np.abs(changes).sum() < np.abs(coefficients).sum() / 2)
        if self.gram.features is not None or not self.uses_float32:
            incremental_mask[:] = False
        # a copy, because the sums can be interrupted
        values = np.where(incremental_mask, self._exact_values, 0.0)
        self._add_exact_sums(values, requested_mask & incremental_mask, changes)
        self._add_exact_sums(values, requested_mask & ~incremental_mask, coefficients)
        self.values[requested_mask], self.errors[requested_mask] = values[requested_mask], 0.0
        self._exact_mask = requested_mask | (self._exact_mask if not changes.any() else False)
        self._exact_values[requested_mask] = self.values[requested_mask]
        self.coefficients[:] = self._exact_coefficients[:] = coefficients
