"""The interface between the outer loop and its descent methods."""

from enum import Enum, auto
from typing import NamedTuple, Protocol

from margrave.arrays import Floats, Matrix
from margrave.smo.diagnostics import Method
from margrave.smo.problem import DualProblem, KktState


class SolverPlan(NamedTuple):
    """How to solve one problem, or one batch of problems. `dispatch.choose_plan` creates it."""

    smo_method: Method  # BATCH_SMO, SMALL_SMO or BLOCK_SMO
    is_lazy: bool = False  # whether a single block's kernel rows are computed on demand
    screening_slack: float | None = None  # None unless a batch is solved in float32 first
    initial_method: Method | None = None  # PRIMAL_NEWTON or COORDINATE_DESCENT
    should_merge_rows: bool = False  # merge duplicate rows, and sort the rows by region
    should_sample: bool = False  # descend on a sample of the rows first
    max_unshrunk_rows: int = 0
    should_try_low_rank: bool = False  # if SMO is slow, factor the kernel for Newton's method


class DescentStatus(Enum):
    """Why a `descend` call returned."""

    TARGET_REACHED = auto()
    PRECISION_LIMIT = auto()  # float32 cannot reduce the KKT gap further
    SLOW_CONVERGENCE = auto()
    INTERRUPTED = auto()


class DescentMethod(Protocol):
    """A method that lowers the dual objective: `SmallSolver`, `BlockSolver` or `NewtonSolver`."""

    def descend(
        self, problem: DualProblem, beta: Floats, residuals: Floats, kkt_state: KktState, target_gap: float
    ) -> DescentStatus:
        """Update `beta` in place, given its `residuals` and `kkt_state`, toward a KKT gap of `target_gap`."""


class SmoMethod(DescentMethod, Protocol):
    """A descent method that also holds the kernel values, and therefore computes the residuals."""

    step_count: int
    latest_gap: float
    features: Matrix | None  # low-rank features, if any, which make switching to Newton's method cheaper

    @property
    def uses_float32(self) -> bool:
        """Whether `estimate_residuals` is approximate."""

    def use_float64(self) -> None:
        """Compute in float64 from now on."""

    def rescale(self, factor: float) -> None:
        """Prepare for the next beta to be `factor` times the latest one."""

    def estimate_residuals(self, problem: DualProblem, beta: Floats) -> Floats:
        """Return the residual of every variable."""

    def certify_residuals(self, problem: DualProblem, beta: Floats, residuals: Floats) -> Floats:
        """Return residuals that are exact at every support vector and every possible maximal violator."""

    def is_sample_accurate(self, max_error: float) -> bool:
        """Return whether the latest estimate is within `max_error` at a sample of the support vectors."""
