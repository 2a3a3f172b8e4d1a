"""The solver for large problems: block SMO on an active set that shrinks as the KKT gap decreases."""

import numpy as np

from margrave.arrays import Floats, Indices, Matrix
from margrave.jit.simd import get_dtype_lane_count, round_up
from margrave.kernels.gram.matrix import GramMatrix
from margrave.kernels.gram.row_cache import RowCache
from margrave.kernels.tiles.packing import allocate_packed_rows, count_rare_entries
from margrave.kernels.tiles.parallel_tasks import start_workers
from margrave.kernels.tiles.tasks import TileTask, make_matrix_task
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.thread_pool import choose_thread_count
from margrave.smo import newton
from margrave.smo.block import allocate_block
from margrave.smo.diagnostics import Diagnostics, Method
from margrave.smo.gradient import Gradient
from margrave.smo.low_rank import get_linear_features
from margrave.smo.method import DescentStatus, SolverPlan
from margrave.smo.problem import DualProblem, KktState, make_low_discrepancy_order
from margrave.smo.rounds import NO_PROGRESS, PAUSED, SHRINKABLE, TARGET_REACHED, RoundOptions, run_rounds
from margrave.smo.selection import ActiveSet, make_active_set

_PAUSE_INTERVAL_SECONDS, _MAX_ROUND_SECONDS = 0.15, 0.5
_BLOCK_SIZE, _CACHED_BLOCK_SIZE, _MAX_SINGLE_BLOCK_SIZE = 384, 256, 512
# Shrinking repacks the rows and discards any row cache, so it waits until only this fraction would remain.
_SHRINK_FRACTION, _CACHED_SHRINK_FRACTION = 0.55, 0.2
# The first descent uses this fraction of the rows, until the KKT gap is reduced by this factor.
_SAMPLE_FRACTION, _SAMPLE_GAP_REDUCTION = 1 / 6, 0.15
# The active set's size per free variable when shrinking, and per free or violating one after a full check.
_ACTIVE_PER_FREE, _ACTIVE_PER_VIOLATOR, _EXTRA_ACTIVE = 1.05, 2.0, 500
# Inactive variables are not checked until the KKT gap is reduced by this factor.
_CHECK_GAP_REDUCTION = 0.05
# A float32 kernel leaves a true KKT gap of about this times the norm of (change in beta) * K(x, x).
_FLOAT32_NOISE = 5 * 2.0**-24
# A descent that reaches the precision limit before this reduction is not repeated in float32.
_MIN_FLOAT32_GAP_REDUCTION = 0.05


def _choose_block_size(variable_count: int, seconds_per_value: float, is_cached: bool) -> int:
    size = _CACHED_BLOCK_SIZE if is_cached else _BLOCK_SIZE
    if variable_count <= _MAX_SINGLE_BLOCK_SIZE:
        size = variable_count
    # A round cannot be interrupted, so limit its duration.
    max_size = int(_MAX_ROUND_SECONDS / (variable_count * seconds_per_value)) + 1
    return round_up(min(size, max_size), get_dtype_lane_count(np.float32))


def _select_top_violators(violations: Floats, count: int) -> Indices:
    if count >= len(violations):
        return np.arange(len(violations))
    return np.flatnonzero(violations >= np.partition(violations, -count)[-count])


class _ConvergenceMonitor:
    """Tracks a descent's progress by estimated work, not elapsed time, so that fits are deterministic."""

    def __init__(self, kkt_gap: float) -> None:
        self._check_gap, self._seconds_near_check_gap = _CHECK_GAP_REDUCTION * kkt_gap, 0.0
        self._reference_gap, self._steps_since_reference, self._seconds_since_reference = np.inf, 0, 0.0

    def record(self, kkt_gap: float, step_count: int, work_seconds: float) -> None:
        self._seconds_near_check_gap += work_seconds * (kkt_gap < 4 * self._check_gap)
        self._steps_since_reference += step_count
        self._seconds_since_reference += work_seconds
        if kkt_gap < self._reference_gap / 4:
            self._reference_gap, self._steps_since_reference, self._seconds_since_reference = kkt_gap, 0, 0.0

    def should_check(self, kkt_gap: float, check_seconds: float) -> bool:
        """Return whether to check the inactive variables now.

        Further steps are wasted if one is a violator, so check once the steps have cost as much as a check.
        """
        return kkt_gap < self._check_gap and self._seconds_near_check_gap > check_seconds

    def is_slow(self, variable_count: int, newton_seconds: float) -> bool:
        return (
            self._seconds_since_reference > newton_seconds
            and self._steps_since_reference > 20 * variable_count
        )


class BlockSolver:
    """An `SmoMethod` that works in float32 where the kernel allows, until `use_float64` is called."""

    def __init__(
        self,
        gram: GramMatrix,
        problem: DualProblem,
        plan: SolverPlan,
        limits: ResourceLimits,
        diagnostics: Diagnostics,
    ) -> None:
        self._gram, self._plan, self._limits, self._diagnostics = gram, plan, limits, diagnostics
        self._gradient = Gradient(gram, problem.row_indices, problem.variables_per_row, limits)
        self._active_indices = np.empty(0, np.int64)
        self.step_count, self.latest_gap = 0, np.inf
        self.features: Matrix | None = get_linear_features(gram)

    @property
    def uses_float32(self) -> bool:
        return self._gradient.uses_float32

    def use_float64(self) -> None:
        self._gradient.use_float64()

    def rescale(self, factor: float) -> None:
        self._gradient.rescale(factor)

    def estimate_residuals(self, problem: DualProblem, beta: Floats) -> Floats:
        self._gradient.estimate(problem.sum_by_row(beta))
        return problem.targets - problem.expand_to_variables(self._gradient.values)

    def certify_residuals(self, problem: DualProblem, beta: Floats, residuals: Floats) -> Floats:
        if not self._gradient.errors.any():
            return residuals
        errors = problem.expand_to_variables(self._gradient.errors)
        max_up = problem.broadcast_groups(problem.compute_kkt_state(beta, residuals - errors).max_up)
        min_low = problem.broadcast_groups(problem.compute_kkt_state(beta, residuals + errors).min_low)
        uncertain_mask = (beta < problem.upper) & ~(residuals + errors < max_up)
        uncertain_mask |= (beta > problem.lower) & ~(residuals - errors > min_low)
        self._gradient.compute_exact(
            problem.sum_by_row(beta), problem.sum_by_row(uncertain_mask | (beta != 0)) > 0
        )
        return problem.targets - problem.expand_to_variables(self._gradient.values)

    def is_sample_accurate(self, max_error: float) -> bool:
        return self._gradient.measure_sample_error() <= max_error

    def descend(
        self, problem: DualProblem, beta: Floats, residuals: Floats, kkt_state: KktState, target_gap: float
    ) -> DescentStatus:
        """Update `beta` in place until the active gap is within `target_gap` or a full check is due."""
        methods, row_count = self._diagnostics.methods, len(problem.row_indices)
        if self._plan.should_sample and not (beta.any() or len(self._active_indices)):
            # An approximate fit to a sample finds the likely support vectors, for less than a full pass costs.
            methods.add(Method.SAMPLE_DESCENT)
            sample_positions = make_low_discrepancy_order(row_count)[: int(row_count * _SAMPLE_FRACTION)]
            active_indices = np.sort(problem.get_variable_indices(sample_positions))
            target_gap = max(target_gap, _SAMPLE_GAP_REDUCTION * kkt_state.kkt_gap)
        else:
            violations = problem.compute_violations(beta, residuals, kkt_state.biases)
            active_indices = self._select_active_indices(violations)
        residuals, biases = residuals[active_indices], kkt_state.biases.copy()
        monitor = _ConvergenceMonitor(kkt_state.kkt_gap)
        initial_beta = beta.copy()
        while True:
            self._active_indices, active_problem = active_indices, problem.select_variables(active_indices)
            half = len(active_indices) // 2
            are_paired = problem.variables_per_row == 2 and np.array_equal(
                active_indices[:half] + row_count, active_indices[half:]
            )
            row_indices = active_problem.row_indices[:half] if are_paired else active_problem.row_indices
            cache = self._gradient.get_cache(row_indices)
            self._record_methods(cache, are_paired)
            active = make_active_set(
                active_problem,
                beta[active_indices],
                cache.task.sums,
                biases,
                cache.region_masks,
                len(row_indices),
            )
            active.residuals[:], active.similarities[:] = residuals, 0.0
            status = self._run_until_shrinkable(
                cache,
                active,
                target_gap,
                monitor,
                initial_beta[active_indices],
                len(active_indices) < len(beta),
            )
            beta[active_indices] = active.beta
            if (
                status == DescentStatus.PRECISION_LIMIT
                and self.latest_gap > _MIN_FLOAT32_GAP_REDUCTION * kkt_state.kkt_gap
            ):
                return DescentStatus.SLOW_CONVERGENCE
            if status:
                return status
            methods.add(Method.SHRINKING)
            violations = active_problem.compute_violations(active.beta, active.residuals, biases)
            keep_count = max(
                int(active.keep_mask.sum()), int(_ACTIVE_PER_FREE * np.count_nonzero(violations == np.inf)), 2
            )
            keep_indices = _select_top_violators(violations, keep_count)
            active_indices, residuals = active_indices[keep_indices], active.residuals[keep_indices]
            del cache, active  # free the memory before packing the next active set

    def _record_methods(self, cache: RowCache, are_paired: bool) -> None:
        is_used_by_method = {
            Method.ROW_CACHE: len(cache.position_by_slot) > 0,
            Method.REGIONS: len(cache.region_masks) > 0,
            Method.PAIRED_VARIABLES: are_paired,
            Method.FLOAT64_BLOCKS: not self.uses_float32,
        }
        self._diagnostics.methods.update(method for method, is_used in is_used_by_method.items() if is_used)

    def _get_shrink_threshold(self, row_count: int) -> int:
        if row_count <= self._plan.max_unshrunk_rows:
            return 0
        return int(row_count * (_CACHED_SHRINK_FRACTION if self._gram.should_cache else _SHRINK_FRACTION))

    def _select_active_indices(self, violations: Floats) -> Indices:
        violator_count = np.count_nonzero(violations >= 0)
        if (
            np.count_nonzero(violations[self._active_indices] >= 0) == violator_count
            and len(self._active_indices) < 3 * violator_count
        ):
            return self._active_indices  # reuses its row cache
        active_count = int(_ACTIVE_PER_VIOLATOR * violator_count) + _EXTRA_ACTIVE
        row_count = len(self._gradient.row_indices)
        max_count = self._get_shrink_threshold(row_count) if self._gram.should_cache else 0.8 * row_count
        return _select_top_violators(
            violations, active_count if active_count <= max_count else len(violations)
        )

    def _make_block_task(self, cache: RowCache, block_size: int, variables_per_row: int) -> TileTask:
        """Return the task that computes the kernel matrix of any block of up to `block_size`."""
        tiling, rows, rare_capacity = self._gram.tiling, cache.task.rows, 0
        if tiling.layout.has_rare_columns:
            rare_capacity = int(
                variables_per_row
                * np.sort(count_rare_entries(rows, cache.task.packed.row_indices))[-block_size:].sum()
            )
        row_indices = np.zeros(block_size, np.int64)
        block_task = make_matrix_task(
            tiling.formula, rows, row_indices, allocate_packed_rows(tiling, rows, row_indices, rare_capacity)
        )
        block_task.values[:] = 0  # vector loads read past a block's end and must not find NaN
        return block_task

    def _estimate_noise_floor(self, beta_changes: Floats, row_indices: Indices) -> float:
        """Return the KKT gap below which float32 rounding error dominates, after `beta_changes`."""
        diagonal = self._gram.diagonal[row_indices]
        scaled_changes = (beta_changes.reshape(-1, len(row_indices)) * diagonal).ravel()
        norm = float(np.einsum("i,i", scaled_changes, scaled_changes)) ** 0.5
        return _FLOAT32_NOISE * self.uses_float32 * norm

    def _run_until_shrinkable(
        self,
        cache: RowCache,
        active: ActiveSet,
        target_gap: float,
        monitor: _ConvergenceMonitor,
        initial_beta: Floats,
        is_shrunk: bool,
    ) -> DescentStatus | None:
        """Run rounds until the descent ends, or return None when the active set can shrink.

        Rounds pause periodically for Ctrl-C, the deadline, and the decision to change method.
        """
        variable_count, row_count = len(active.beta), len(cache.task.packed.row_indices)
        seconds_per_value = self._gram.tiling.seconds_per_value * cache.task.values.itemsize / 4
        block_indices = np.empty(
            _choose_block_size(variable_count, seconds_per_value, self._gram.should_cache), np.int64
        )
        tasks = cache.task, self._make_block_task(cache, len(block_indices), variable_count // row_count)
        block = allocate_block(tasks[1], len(active.biases), self._gram.kernel_bound)
        thread_count = choose_thread_count(
            16 * row_count * len(block_indices) * seconds_per_value, self._gradient.thread_count
        )
        has_started, status = False, PAUSED
        while True:
            free_count = int(np.count_nonzero((active.lower < active.beta) & (active.beta < active.upper)))
            shrink_threshold = self._get_shrink_threshold(row_count)
            if _ACTIVE_PER_FREE * free_count >= shrink_threshold:
                shrink_threshold = 0
            if status == SHRINKABLE and shrink_threshold:
                return None
            newton_seconds = newton.estimate_seconds(free_count, self.features)
            remaining_steps = self._limits.max_steps - self.step_count
            check_seconds = (
                len(self._gradient.row_indices) * free_count * seconds_per_value + 1e-3
                if is_shrunk
                else np.inf
            )
            pause_seconds = min(_PAUSE_INTERVAL_SECONDS, newton_seconds, max(check_seconds / 2, 4e-3))
            noise_floor = (
                self._estimate_noise_floor(active.beta - initial_beta, cache.task.packed.row_indices)
                if has_started
                else 0.0
            )
            with start_workers(tasks, thread_count) as queue:
                options = RoundOptions(
                    max(target_gap, noise_floor),
                    shrink_threshold,
                    pause_seconds,
                    remaining_steps,
                    seconds_per_value,
                    self._gram.is_local,
                )
                status, kkt_gap, step_count, work_seconds = run_rounds(
                    queue, tasks, cache, active, block, block_indices, has_started, options
                )
            has_started |= step_count > 0
            self.step_count += step_count
            self.latest_gap = kkt_gap
            monitor.record(kkt_gap, step_count, work_seconds)
            if status == TARGET_REACHED and kkt_gap > target_gap:
                return DescentStatus.PRECISION_LIMIT
            if status == TARGET_REACHED or (
                kkt_gap > 10 * target_gap and monitor.should_check(kkt_gap, check_seconds)
            ):
                return DescentStatus.TARGET_REACHED
            if not self._limits.should_continue(kkt_gap) or step_count >= remaining_steps:
                return DescentStatus.INTERRUPTED
            if status == NO_PROGRESS or monitor.is_slow(variable_count, newton_seconds):
                return DescentStatus.SLOW_CONVERGENCE
