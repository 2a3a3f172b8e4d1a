"""Choose the solver's methods for a problem. They differ in speed, and all meet the same KKT tolerance."""

import math
from dataclasses import dataclass

from scipy.sparse import csr_array

from margrave.kernels.gram.matrix import GramMatrix
from margrave.parallel.limits import ResourceLimits
from margrave.smo.deduplication import DeduplicatingSolver, MergedRows
from margrave.smo.diagnostics import Diagnostics, Method
from margrave.smo.method import SolverPlan
from margrave.smo.problem import DualProblem
from margrave.smo.small_solver import compute_step_budget
from margrave.smo.solver import Solver


@dataclass(frozen=True, kw_only=True)
class SolverThresholds:
    """The sizes at which one method becomes faster than another."""

    # A small problem is a single block. Its kernel matrix is computed at once up to `max_eager_variables`.
    # Computing one row on demand reads all the packed rows, so it is fast only while they fit the L2 cache.
    max_small_variables: int = 2000
    max_eager_variables: int = 320
    max_lazy_packed_bytes: int = 600_000

    # Small class pairs are solved in batches of about `batch_seconds`; the larger ones in float32 first.
    max_batched_variables: int = 2000
    batch_seconds: float = 0.01
    max_unscreened_variables: int = 320
    max_screened_packed_bytes: int = 2**23
    min_screening_tolerance: float = 5e-4
    screening_slack: float = 0.05  # variables this close to the margin, in its units, are kept for float64

    # The linear kernel's initial solution. With fewer rows, in total or per column, SMO alone is faster.
    min_primal_rows: int = 2001
    min_primal_rows_per_column: int = 12
    max_primal_columns: int = 1000
    min_coordinate_descent_seconds: float = 5e-4  # the kernel matrix's cost, for wide sparse rows

    min_sampled_variables: int = 6000
    max_unshrunk_rows: int = 4000
    min_low_rank_rows: int = 501


DEFAULT_THRESHOLDS = SolverThresholds()


def _is_wide_sparse_linear(gram: GramMatrix, size: int, thresholds: SolverThresholds) -> bool:
    """Return whether this is a linear kernel on `size` wide sparse rows, such as text.

    Nearly all such rows become support vectors, and their kernel rows cost more than coordinate descent.
    """
    return (
        isinstance(gram.features, csr_array)
        and thresholds.max_eager_variables < size < gram.features.shape[1]
        and size * size * gram.seconds_per_value > thresholds.min_coordinate_descent_seconds
    )


def choose_plan(
    gram: GramMatrix,
    thresholds: SolverThresholds,
    row_count: int,
    variables_per_row: int = 1,
    *,
    batch_tolerance: float | None = None,
    max_steps: float = math.inf,
) -> SolverPlan:
    """Return the methods for a problem on `row_count` rows of `gram`.

    `batch_tolerance` is the tolerance of a problem that may be batched with others, else None. `max_steps`
    is the iteration limit, which a batch does not check.
    """
    variable_count, features = row_count * variables_per_row, gram.features
    packed_bytes = 8 * variable_count * len(gram.tiling.layout.packed_origins)
    fits_l2_cache = packed_bytes <= thresholds.max_lazy_packed_bytes
    if fits_l2_cache and not _is_wide_sparse_linear(gram, variable_count, thresholds):
        fits_single_block = variable_count <= thresholds.max_small_variables
    else:
        fits_single_block = variable_count <= thresholds.max_eager_variables

    if batch_tolerance is not None and variable_count <= thresholds.max_batched_variables:
        needs_screening = variable_count > thresholds.max_unscreened_variables
        can_screen = (
            gram.is_local and gram.supports_float32 and batch_tolerance >= thresholds.min_screening_tolerance
        )
        # In float32, wide rows are fast enough from the last-level cache.
        can_screen_wide_rows = (
            can_screen
            and gram.should_cache
            and 4 * variable_count * gram.tiling.panel_depth <= thresholds.max_screened_packed_bytes
        )
        if (fits_single_block or can_screen_wide_rows) and compute_step_budget(variable_count) < max_steps:
            return SolverPlan(
                Method.BATCH_SMO,
                is_lazy=fits_l2_cache or needs_screening,
                screening_slack=thresholds.screening_slack if can_screen and needs_screening else None,
            )

    initial_method = None
    if features is not None and (
        row_count >= thresholds.min_primal_rows or _is_wide_sparse_linear(gram, row_count, thresholds)
    ):
        # An epoch of coordinate descent is one pass over the nonzeros; a Newton step is quadratic in the width.
        max_columns = min(thresholds.max_primal_columns, row_count / thresholds.min_primal_rows_per_column)
        if isinstance(features, csr_array):
            initial_method = Method.COORDINATE_DESCENT
        elif features.shape[1] <= max_columns:
            initial_method = Method.PRIMAL_NEWTON

    return SolverPlan(
        Method.SMALL_SMO if fits_single_block else Method.BLOCK_SMO,
        is_lazy=variable_count > thresholds.max_eager_variables,
        initial_method=initial_method,
        should_merge_rows=not fits_single_block
        and (gram.first_occurrences is not None or gram.regions is not None),
        should_sample=variable_count >= thresholds.min_sampled_variables and not gram.should_cache,
        max_unshrunk_rows=thresholds.max_unshrunk_rows,
        should_try_low_rank=row_count >= thresholds.min_low_rank_rows,
    )


def create_solver(
    gram: GramMatrix,
    template_problem: DualProblem,
    thresholds: SolverThresholds,
    limits: ResourceLimits,
    diagnostics: Diagnostics,
) -> Solver:
    """Return a solver for problems with the rows and groups of `template_problem`."""
    variables_per_row = template_problem.variables_per_row
    plan = choose_plan(gram, thresholds, len(template_problem.row_indices), variables_per_row)
    if not plan.should_merge_rows:
        return Solver(gram, template_problem, plan, limits, diagnostics)
    merged_rows = MergedRows(gram, template_problem)
    if merged_rows.row_count < len(template_problem.row_indices):
        diagnostics.methods.add(Method.DEDUPLICATION)
    plan = choose_plan(gram, thresholds, merged_rows.row_count, variables_per_row)
    return DeduplicatingSolver(gram, template_problem, plan, limits, diagnostics, merged_rows)
