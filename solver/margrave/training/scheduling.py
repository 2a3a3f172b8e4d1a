"""Schedule a fit's subproblems on local threads or on a cluster."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from margrave.arrays import Array, Indices
from margrave.errors import InputError, NotConvergedError
from margrave.kernels.formula import MODE_PRECOMPUTED
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.runner import Runner
from margrave.parallel.thread_pool import choose_thread_count, parallel_map
from margrave.parallel.thread_runner import ThreadRunner
from margrave.smo.diagnostics import Diagnostics, Method
from margrave.smo.solver import SolverStatus
from margrave.training.fit_options import FitOptions
from margrave.training.preprocessing import TrainingData
from margrave.training.solution_path import get_batchable_mask, solve_path
from margrave.training.subproblems import SubproblemResult, check_nu_feasible

# Called from any thread with (completed subproblems, total subproblems, KKT gap of a running subproblem).
ProgressCallback = Callable[[int, int, float], None]
PathResults = list[list[SubproblemResult | InputError]]

_ROW_SECONDS = 3e-7  # a subproblem's estimated cost per row, besides its kernel values
# Enough batches for load balancing, but few enough that hundreds of small class pairs are not one task each.
_BATCHES_PER_SLOT = 4


def _split_into_batches(indices: Indices, costs: Array, batch_seconds: float) -> list[list[int]]:
    """Sort subproblem `indices` by descending cost, and split them into batches of about `batch_seconds`."""
    indices = indices[(-costs[indices]).argsort(kind="stable")]
    batch_indices = (costs[indices].cumsum() - costs[indices]) // batch_seconds
    batches = np.split(indices, np.flatnonzero(np.diff(batch_indices)) + 1)
    return [batch.tolist() for batch in batches if len(batch)]


def _make_unstarted_result(diagnostics: Diagnostics) -> SubproblemResult:
    return SubproblemResult(
        support=np.zeros(0, np.int64),
        alphas=np.zeros(0),
        at_bound=np.zeros(0, bool),
        bias=0.0,
        squared_norm=0.0,
        objective=0.0,
        kkt_gap=math.inf,
        iteration_count=0,
        status=SolverStatus.TIME_LIMIT,
        margins=np.zeros(0),
        leave_one_out_margins=np.zeros(0),
        diagnostics=diagnostics,
    )


def solve_subproblems(
    data: TrainingData,
    indices: Sequence[int],
    path: Sequence[FitOptions],
    limits: ResourceLimits,
    on_progress: ProgressCallback | None = None,
    certify: bool = True,
) -> PathResults:
    """Return `results[i][j]`: subproblem `indices[i]` solved with `path[j]` (see `solve_path`).

    A subproblem too large for load balancing uses all threads; the others run concurrently, one per thread.
    """
    results: dict[int, list[SubproblemResult | InputError]] = {}
    diagnostics, thresholds = Diagnostics(), data.solver_thresholds
    if on_progress:
        limits = replace(limits, on_gap=lambda gap: on_progress(len(results), len(indices), gap))

    def solve_group(group: list[int], limits: ResourceLimits) -> None:
        if batchable_mask[group[0]] and limits.should_continue():
            results.update(solve_path(data, group, path, limits, diagnostics, certify, batched=True))
        for index in group:
            if index in results:
                continue
            if not limits.should_continue():
                return
            results.update(solve_path(data, [index], path, limits, diagnostics, certify, batched=False))

    try:
        with diagnostics.time_phase("setup"):
            gram, batchable_mask = data.gram, get_batchable_mask(data, path, limits)
        if gram.tiling.formula.mode == MODE_PRECOMPUTED:
            diagnostics.methods.add(Method.STORED_GRAM)
        if data.subproblem_count == 1:
            return [solve_path(data, [0], path, limits, diagnostics, certify, batched=False)[0]]
        index_array = np.asarray(indices)
        costs = data.row_counts * (data.row_counts * gram.seconds_per_value + _ROW_SECONDS)
        remaining_cost = float(costs[index_array].sum())
        worker_count = choose_thread_count(remaining_cost / 2, limits.threads) if len(indices) > 1 else 1
        batch_seconds = thresholds.batch_seconds
        if worker_count > 1:
            batch_seconds = min(batch_seconds, remaining_cost / (_BATCHES_PER_SLOT * worker_count))
        pending = sorted(index_array[~batchable_mask[index_array]].tolist(), key=costs.__getitem__)
        while pending and (worker_count == 1 or costs[pending[-1]] > remaining_cost / (1.5 * worker_count)):
            remaining_cost -= costs[pending[-1]]
            solve_group([pending.pop()], limits)
        parallel_groups = [[index] for index in reversed(pending)]
        large_mask = data.row_counts > thresholds.max_unscreened_variables
        for size_mask in large_mask, ~large_mask:
            batched_indices = index_array[(batchable_mask & size_mask)[index_array]]
            parallel_groups += _split_into_batches(batched_indices, costs, batch_seconds)
        worker_limits = replace(limits, threads=1, memory=limits.memory // worker_count)
        parallel_map(lambda group: solve_group(group, worker_limits), parallel_groups, worker_count)
    except BaseException:
        limits.cancel_event.set()
        raise
    unstarted: list[SubproblemResult | InputError] = [_make_unstarted_result(diagnostics)] * len(path)
    return [results.get(index, unstarted) for index in indices]


def unwrap_results(results: Sequence[SubproblemResult | InputError]) -> list[SubproblemResult]:
    """Return `results` as a list, or raise the first InputError among them."""
    valid_results = []
    for result in results:
        if isinstance(result, InputError):
            raise result
        valid_results.append(result)
    return valid_results


def run_subproblem_task(
    shared: tuple[TrainingData, FitOptions], indices: list[int], limits: ResourceLimits
) -> PathResults:
    data, fit_options = shared
    return solve_subproblems(data, indices, [fit_options], limits)


def solve_all_subproblems(
    runner: Runner | None,
    data: TrainingData,
    fit_options: FitOptions,
    limits: ResourceLimits,
    on_progress: ProgressCallback | None = None,
) -> list[SubproblemResult]:
    """Solve every subproblem on `runner`. A single one cannot be distributed, and is solved locally."""
    check_nu_feasible(data, fit_options)
    if runner is None or isinstance(runner, ThreadRunner) or data.subproblem_count == 1:
        results = solve_subproblems(data, range(data.subproblem_count), [fit_options], limits, on_progress)
        return unwrap_results([path[0] for path in results])
    largest_first = (-data.row_counts).argsort(kind="stable").tolist()
    batch_count = min(data.subproblem_count, _BATCHES_PER_SLOT * max(runner.slot_count, 1))
    results_by_index: dict[int, SubproblemResult | InputError] = {}

    def on_result(indices: list[int], results: PathResults) -> None:
        results_by_index.update(zip(indices, (path[0] for path in results), strict=True))
        if on_progress and len(results_by_index) < data.subproblem_count:
            kkt_gaps = [path[0].kkt_gap for path in results if isinstance(path[0], SubproblemResult)]
            on_progress(len(results_by_index) - 1, data.subproblem_count, max(kkt_gaps, default=0.0))

    runner.run(
        run_subproblem_task,
        (data, fit_options),
        [largest_first[offset::batch_count] for offset in range(batch_count)],
        limits,
        on_result,
    )
    if len(results_by_index) < data.subproblem_count:
        raise NotConvergedError(
            f"not converged: the time limit was reached with {len(results_by_index):,} of "
            f"{data.subproblem_count:,} subproblems solved; increase max_time, add workers, scale the data, "
            "or lower C"
        )
    return unwrap_results([results_by_index[index] for index in range(data.subproblem_count)])
