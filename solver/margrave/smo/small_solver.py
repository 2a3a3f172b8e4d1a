"""The solver for small problems: a single float64 block whose kernel rows are computed on demand."""

from typing import Any

import numpy as np

from margrave.arrays import Array, Floats, Matrix
from margrave.jit.compiler import as_int, jit
from margrave.jit.simd import accumulate, get_lane_count, load
from margrave.kernels.gram.matrix import GramMatrix
from margrave.kernels.tiles.packing import merge_strips, pack_rows
from margrave.kernels.tiles.tasks import TileTask, make_matrix_task, run_full_task
from margrave.parallel.limits import ResourceLimits
from margrave.smo import newton
from margrave.smo.block import (
    NOT_COMPUTED,
    STEP_SECONDS_PER_VARIABLE,
    Block,
    allocate_block,
    clear_block,
    compute_kernel_row,
    set_variable,
    solve_block,
)
from margrave.smo.method import DescentStatus, SolverPlan
from margrave.smo.problem import DualProblem, KktState


@jit
def add_kernel_product(block: Block, block_task: TileTask, beta: Floats, outputs: Floats) -> None:
    """Add K @ beta to `outputs`, computing any kernel rows that it needs."""
    for position in range(len(beta)):
        if beta[position] != 0:
            if block_task.offsets[position] == NOT_COMPUTED:
                compute_kernel_row(block, block_task, len(beta), position)
            for offset in range(0, len(beta), get_lane_count(block_task.values)):
                accumulate(
                    outputs,
                    offset,
                    load(block_task.values, block_task.offsets[position] + offset) * beta[position],
                )


@jit
def solve_single_block(
    block: Block,
    block_task: TileTask,
    beta: Floats,
    lower: Floats,
    upper: Floats,
    groups: Array,
    centered_residuals: Floats,
    diagonal: Floats,
    kkt_gap: float,
    target_gap: float,
    max_steps: int,
) -> int:
    """Load every variable into `block`, solve it, and update `beta` in place. Return the step count."""
    clear_block(block)
    for i in range(len(beta)):
        set_variable(
            block,
            i,
            beta[i],
            lower[i],
            upper[i],
            as_int(groups[i]),
            centered_residuals[i] / kkt_gap,
            diagonal[i],
        )
    step_count = solve_block(block, block_task, len(beta), kkt_gap, target_gap, max_steps)
    for i in range(len(beta)):
        beta[i] = block.beta[i]
    return step_count


def compute_step_budget(variable_count: Any) -> Any:
    """Return the SMO step count that costs as much as Newton's method with 25% of the variables free."""
    return np.int64(
        newton.estimate_seconds(variable_count // 4) / ((variable_count + 200) * STEP_SECONDS_PER_VARIABLE)
    )


class SmallSolver:
    """An `SmoMethod` whose residuals are always exact."""

    uses_float32 = False
    features: Matrix | None = None

    def __init__(
        self, gram: GramMatrix, problem: DualProblem, plan: SolverPlan, limits: ResourceLimits
    ) -> None:
        row_indices = problem.variable_rows
        self._block_task = make_matrix_task(
            gram.tiling.formula,
            gram.exact_rows,
            row_indices,
            merge_strips(pack_rows(gram.tiling, gram.exact_rows, row_indices)),
        )
        if plan.is_lazy:
            self._block_task.offsets[:] = NOT_COMPUTED
        else:
            run_full_task(self._block_task)
        self._block = allocate_block(self._block_task, len(problem.totals), gram.kernel_bound)
        self._diagonal, self._limits = gram.diagonal[row_indices], limits
        self.step_count, self.latest_gap = 0, np.inf

    def rescale(self, factor: float) -> None:
        """Do nothing: no state depends on beta."""

    def use_float64(self) -> None:
        """Do nothing: this solver always uses float64."""

    def estimate_residuals(self, problem: DualProblem, beta: Floats) -> Floats:
        outputs = np.zeros(len(self._block.beta))
        add_kernel_product(self._block, self._block_task, beta, outputs)
        return problem.targets - outputs[: len(beta)]

    def certify_residuals(self, problem: DualProblem, beta: Floats, residuals: Floats) -> Floats:
        return residuals

    def is_sample_accurate(self, max_error: float) -> bool:
        return True

    def descend(
        self, problem: DualProblem, beta: Floats, residuals: Floats, kkt_state: KktState, target_gap: float
    ) -> DescentStatus:
        max_steps = min(compute_step_budget(len(beta)), self._limits.max_steps - self.step_count)
        step_count = solve_single_block(
            self._block,
            self._block_task,
            beta,
            problem.lower,
            problem.upper,
            problem.groups,
            residuals - problem.broadcast_groups(kkt_state.biases),
            self._diagonal,
            kkt_state.kkt_gap,
            target_gap,
            max_steps,
        )
        self.step_count += step_count
        return DescentStatus.TARGET_REACHED if 0 < step_count < max_steps else DescentStatus.SLOW_CONVERGENCE
