"""The interface to exact kernel sums, through which fits are certified and batches are scored.

`tiles.kernel_sums.TiledKernelSums` implements it on the CPU. `GramMatrix` and `KernelExpansion` accept another
implementation as `make_sums`.
"""

from collections.abc import Callable
from typing import Protocol

from margrave.arrays import Floats, Indices
from margrave.kernels.column_layout import Tiling
from margrave.kernels.hybrid_rows import HybridRows
from margrave.kernels.tiles.tasks import TiledWeights
from margrave.parallel.limits import CancellationCheck


class KernelSums(Protocol):
    """Computes sum_j weights[output, j] K(center j, x) in float64, for fixed centers and weights."""

    def evaluate(self, rows: HybridRows, row_indices: Indices) -> Floats:
        """Return the sums at `row_indices` of `rows`, with shape (output_count, len(row_indices)).

        Threads call this concurrently. A row's sums must be bitwise independent of the other rows.
        """

    def evaluate_at_centers(self, max_threads: int | None, check_cancelled: CancellationCheck) -> Floats:
        """Return the sum at each center, where symmetry halves the work.

        Requires a single output, and a layout without rare columns.
        """


# The parameters are the tiling, rows that include the centers, the centers' indices in them, and the weights.
type KernelSumsFactory = Callable[[Tiling, HybridRows, Indices, TiledWeights], KernelSums]
