"""Solve many small problems in one compiled call, because the Python overhead would exceed each solve."""

from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.jit.compiler import as_int, call_address, jit, jit_internal, specialize
from margrave.jit.simd import get_lane_count
from margrave.kernels.gram.matrix import GramMatrix
from margrave.kernels.hybrid_rows import HybridRows
from margrave.kernels.tiles.packing import allocate_packed_rows, count_rare_entries, fill_strips, merge_strips
from margrave.kernels.tiles.tasks import TILE_ROWS, TileTask, make_matrix_task
from margrave.smo.block import NOT_COMPUTED, Block, allocate_block
from margrave.smo.convergence import DESCENT_TARGET_FRACTION, finalize_solution
from margrave.smo.diagnostics import Diagnostics, Method
from margrave.smo.method import SolverPlan
from margrave.smo.problem import DualProblem, compute_kkt_gap
from margrave.smo.small_solver import add_kernel_product, compute_step_budget, solve_single_block

# Wide rows are computed one register tile (six rows) at a time, which amortizes reading the packed rows from
# the last-level cache.
_ROWS_PER_MISS = 6
# Fields of ProblemBatch: those whose last axis is the variables, those whose last is the problems, and outputs.
_VARIABLE_FIELDS = "row_indices", "targets", "groups", "diagonal", "lower", "upper", "beta", "residuals"
_PROBLEM_FIELDS = "max_steps", "kkt_gaps", "biases", "step_counts"
_RESULT_FIELDS = "beta", "residuals", "kkt_gaps", "biases", "step_counts"


class ProblemBatch(NamedTuple):
    """Problems concatenated along the variable axis, each in variants that differ in their bounds."""

    problem_starts: Indices  # shape (problem_count + 1,)
    is_lazy: bool  # whether kernel rows are computed on demand
    kernel_bound: float
    max_steps: Indices
    row_indices: Indices  # per variable
    targets: Floats
    groups: Array
    diagonal: Floats
    tolerances: Floats  # per variant
    lower: Floats  # shape (variant_count, variable_count)
    upper: Floats
    beta: Floats
    residuals: Floats
    # Shape (variant_count, problem_count). Above the tolerance where a problem needs the full solver.
    kkt_gaps: Floats
    biases: Floats
    step_counts: Indices
    has_initial_beta: bool


@jit_internal
def _fill_kernel_matrix(block: Block, block_task: TileTask, block_size: int) -> None:
    """Compute the block's kernel matrix. For wide rows, compute one triangle and mirror it."""
    zero, band_size = as_int(0), block_size if block.rows_per_miss == 1 else TILE_ROWS
    for start in range(0, block_size, band_size):
        stop = min(start + band_size, block_size)
        call_address(block.runner_address, (block_task, start, stop, stop, zero, stop, zero))
        for i in range(start):
            row = block_task.values[block_task.offsets[i] :]
            for j in range(start, min(start + band_size + get_lane_count(row), len(block.beta))):
                row[j] = block_task.values[block_task.offsets[j] + i] if j < stop else 0


@jit
def _solve_problems(
    batch: ProblemBatch, block_task: TileTask, block: Block, scratch: Floats, group_stats: Floats
) -> None:
    zero = as_int(0)
    for problem in range(len(batch.max_steps)):
        start, stop = batch.problem_starts[problem], batch.problem_starts[problem + 1]
        variable_count, groups, diagonal = stop - start, batch.groups[start:stop], batch.diagonal[start:stop]
        block.computed_row_count[0] = 0
        for i in range(variable_count):
            block_task.row_indices[i] = batch.row_indices[start + i]
            block_task.offsets[i] = NOT_COMPUTED if batch.is_lazy else i * len(block.beta)
        fill_strips(
            block_task.rows,
            block_task.packed,
            variable_count,
            zero,
            -(-variable_count // block_task.packed.strip_lanes),
            zero,
        )
        if not batch.is_lazy:
            _fill_kernel_matrix(block, block_task, variable_count)
        for variant in range(len(batch.tolerances)):
            beta, residuals = batch.beta[variant, start:stop], batch.residuals[variant, start:stop]
            lower = batch.lower[variant, start:stop]
            upper = batch.upper[variant, start:stop]
            tolerance = batch.tolerances[variant]
            # Without an initial beta, start from the previous variant's solution if it is within the bounds.
            previous_beta = batch.beta[variant - 1, start:stop]
            can_warm_start = variant > 0 and not batch.has_initial_beta
            for i in range(variable_count):
                can_warm_start &= lower[i] <= previous_beta[i] <= upper[i]
            for i in range(variable_count if can_warm_start else 0):
                beta[i] = previous_beta[i]
            step_count, last_step_count = 0, 1
            while True:
                for i in range(len(scratch)):
                    scratch[i] = 0.0
                add_kernel_product(block, block_task, beta, scratch)
                for i in range(variable_count):
                    residuals[i] = batch.targets[start + i] - scratch[i]
                kkt_gap = compute_kkt_gap(beta, lower, upper, groups, residuals, group_stats)
                remaining_steps = batch.max_steps[problem] - step_count
                if kkt_gap <= tolerance or remaining_steps <= 0 or last_step_count == 0:
                    break
                for i in range(variable_count):
                    scratch[i] = residuals[i] - group_stats[2, 0]
                last_step_count = solve_single_block(
                    block,
                    block_task,
                    beta,
                    lower,
                    upper,
                    groups,
                    scratch,
                    diagonal,
                    kkt_gap,
                    DESCENT_TARGET_FRACTION * tolerance,
                    remaining_steps,
                )
                step_count += last_step_count
            kkt_gap = finalize_solution(
                beta, lower, upper, groups, residuals, group_stats, kkt_gap, batch.kernel_bound, tolerance
            )
            batch.kkt_gaps[variant, problem], batch.biases[variant, problem] = kkt_gap, group_stats[2, 0]
            batch.step_counts[variant, problem] += step_count
            if not kkt_gap <= tolerance:
                break


def _solve_with_rows(gram: GramMatrix, rows: HybridRows, batch: ProblemBatch) -> None:
    """Solve `batch` in the precision of `rows`, and store the results in its arrays."""
    max_size = int(np.diff(batch.problem_starts).max())
    rows_per_miss = _ROWS_PER_MISS if gram.should_cache else 1
    row_indices = np.zeros(max_size + rows_per_miss, np.int64)
    rare_capacity = 0
    if gram.tiling.layout.has_rare_columns:
        rare_capacity = int(
            np.add.reduceat(count_rare_entries(rows, batch.row_indices), batch.problem_starts[:-1]).max()
        )
    block_task = make_matrix_task(
        gram.tiling.formula,
        rows,
        row_indices,
        merge_strips(allocate_packed_rows(gram.tiling, rows, row_indices[:max_size], rare_capacity)),
    )
    scratch = np.empty(len(block_task.packed.norms)), np.empty((3, 1))
    if not _solve_problems.overloads:  # type: ignore[attr-defined]
        # Compile this before the tile code, which another process compiles concurrently on a first run.
        unlinked_block = allocate_block(block_task, 1, gram.kernel_bound, link_runner=False)
        specialize(_solve_problems, (batch, block_task, unlinked_block, *scratch))
    block = allocate_block(block_task, 1, gram.kernel_bound, rows_per_miss=rows_per_miss)
    _solve_problems(batch, block_task, block, *scratch)


def _refine_in_float64(
    gram: GramMatrix, batch: ProblemBatch, variable_mask: Array, is_lazy: bool
) -> ProblemBatch:
    """Continue in float64 with only the variables in `variable_mask`. A problem with none is unchanged."""
    variable_indices = variable_mask.nonzero()[0]
    variable_counts = np.add.reduceat(variable_mask, batch.problem_starts[:-1], dtype=np.int64)
    problem_indices = variable_counts.nonzero()[0]
    if len(problem_indices) == 0:
        return batch
    sub_batch = batch._replace(
        **{name: getattr(batch, name).take(variable_indices, axis=-1) for name in _VARIABLE_FIELDS},
        **{name: getattr(batch, name).take(problem_indices, axis=-1) for name in _PROBLEM_FIELDS},
        problem_starts=np.append(0, variable_counts[problem_indices].cumsum()),
        is_lazy=is_lazy,
        has_initial_beta=True,
    )
    sub_batch.kkt_gaps[:] = np.inf
    _solve_with_rows(gram, gram.exact_rows, sub_batch)
    results = {name: getattr(batch, name).copy() for name in _RESULT_FIELDS}
    for name, full_array in results.items():
        full_array[:, variable_indices if name in _VARIABLE_FIELDS else problem_indices] = getattr(
            sub_batch, name
        )
    return batch._replace(**results)


def _certify_batch(
    gram: GramMatrix, estimate: ProblemBatch, screening_slack: float, diagnostics: Diagnostics
) -> ProblemBatch:
    """Finish a float32 `estimate` in float64, with only the support vectors and variables near the margin.

    A problem is solved again in full if errors and changes could let the others determine its KKT gap.
    """
    sizes = np.diff(estimate.problem_starts)

    def sum_by_problem(values: Array) -> Array:
        return np.add.reduceat(values, estimate.problem_starts[:-1], axis=-1)

    errors = gram.quantized.max_relative_error * sum_by_problem(np.abs(estimate.beta)).repeat(sizes, axis=1)
    # A lower bound on how far each zero variable is from violating the KKT conditions.
    signs = np.where(estimate.upper > 0, -1.0, 1.0)
    slack = signs * (estimate.residuals - estimate.biases.repeat(sizes, axis=1)) - errors
    slack[estimate.lower == estimate.upper] = np.inf
    is_near_margin = ~(slack > screening_slack + estimate.tolerances[:, None])
    candidate_mask = ((estimate.beta != 0) | is_near_margin).any(axis=0)
    converged_mask = (estimate.kkt_gaps.T <= estimate.tolerances).all(axis=1)
    certified_mask = converged_mask & (sum_by_problem(candidate_mask) > 0)
    refined = _refine_in_float64(gram, estimate, candidate_mask & certified_mask.repeat(sizes), is_lazy=False)
    # With a local kernel, the decision function changes nowhere by more than the RKHS norm of its change.
    beta_changes = refined.beta - estimate.beta
    norm_terms = beta_changes * (estimate.residuals - refined.residuals) + np.abs(beta_changes) * errors
    max_changes = np.sqrt(np.abs(sum_by_problem(norm_terms))) + np.abs(refined.biases - estimate.biases)
    certified_mask &= (max_changes <= screening_slack).all(axis=0)
    if not certified_mask.all():
        diagnostics.methods.add(Method.SCREENING_FALLBACK)
    return _refine_in_float64(gram, refined, ~certified_mask.repeat(sizes), is_lazy=True)


def solve_batch(
    gram: GramMatrix,
    sizes: list[int],
    variants: list[DualProblem],
    tolerances: list[float],
    plan: SolverPlan,
    diagnostics: Diagnostics,
) -> ProblemBatch:
    """Solve C-SVC problems with the `plan` of the largest. Each of `variants` concatenates all the problems.

    A problem's result is bitwise independent of the others if all `sizes` are on the same side of
    `SolverThresholds.max_unscreened_variables`.
    """
    first_variant, problem_starts = variants[0], np.array([0, *sizes]).cumsum()
    variable_shape, problem_shape = (len(variants), problem_starts[-1]), (len(variants), len(sizes))
    batch = ProblemBatch(
        problem_starts=problem_starts,
        is_lazy=plan.is_lazy,
        kernel_bound=gram.kernel_bound,
        max_steps=compute_step_budget(np.array(sizes)),
        row_indices=first_variant.row_indices,
        targets=first_variant.targets,
        groups=first_variant.groups,
        diagonal=gram.diagonal[first_variant.row_indices],
        tolerances=np.array(tolerances),
        lower=np.array([variant.lower for variant in variants]),
        upper=np.array([variant.upper for variant in variants]),
        beta=np.zeros(variable_shape),
        residuals=np.zeros(variable_shape),
        kkt_gaps=np.full(problem_shape, np.inf),
        biases=np.zeros(problem_shape),
        step_counts=np.zeros(problem_shape, np.int64),
        has_initial_beta=False,
    )
    diagnostics.methods.add(Method.BATCH_SMO)
    with diagnostics.time_phase("smo"):
        _solve_with_rows(
            gram, gram.exact_rows if plan.screening_slack is None else gram.quantized.rows, batch
        )
    if plan.screening_slack is None:
        return batch
    diagnostics.methods.add(Method.FLOAT32_SCREENING)
    with diagnostics.time_phase("certification"):
        return _certify_batch(gram, batch, plan.screening_slack, diagnostics)
