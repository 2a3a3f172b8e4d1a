"""One-vs-one voting."""

import numpy as np

from margrave.arrays import Array, Floats
from margrave.jit.compiler import jit

VOTE_SECONDS = 3e-9  # per row and class pair


@jit
def _accumulate_votes(
    margins: Floats, error_bounds: Floats, wins: Floats, losses: Floats, margin_sums: Floats
) -> None:
    """Visit the pairs in the order of `make_class_pairs`."""
    pair, row_count = 0, margins.shape[1]
    for first in range(len(wins)):
        for second in range(first + 1, len(wins)):
            pair_bounds = error_bounds[min(pair, len(error_bounds) - 1)]
            for row in range(row_count):
                is_win = margins[pair, row] >= pair_bounds[row]
                wins[first, row] += is_win
                losses[second, row] += is_win
            for row in range(row_count):
                is_loss = margins[pair, row] < -pair_bounds[row]
                wins[second, row] += is_loss
                losses[first, row] += is_loss
            for row in range(row_count):
                margin_sums[first, row] += margins[pair, row]
                margin_sums[second, row] -= margins[pair, row]
            pair += 1


def _count_votes(margins: Floats, class_count: int, error_bounds: Floats) -> Floats:
    """Return wins, losses and summed margins, with shape (3, class_count, row_count).

    `margins` has shape (row_count, pair_count), and `error_bounds` (pair_count or 1, row_count). A margin
    within its bound of zero is neither a win nor a loss.
    """
    counts = np.zeros((3, class_count, len(margins)))
    _accumulate_votes(np.ascontiguousarray(margins.T), error_bounds, counts[0], counts[1], counts[2])
    return counts


def compute_class_scores(margins: Floats, class_count: int) -> Floats:
    """Return each class's votes plus its summed margins, mapped into (-1/3, 1/3) to only break ties."""
    wins, _, margin_sums = _count_votes(margins, class_count, np.zeros((1, len(margins))))
    return np.ascontiguousarray((wins + margin_sums / (3 * (np.abs(margin_sums) + 1))).T)


def certify_winners(margins: Floats, class_count: int, error_bounds: Floats) -> tuple[Array, Array]:
    """Return each row's top-voted class, and whether it wins for all margins within `error_bounds`."""
    wins, losses, _ = _count_votes(margins, class_count, error_bounds)
    contender_mask = class_count - 1 - losses >= wins.max(axis=0)
    return wins.argmax(axis=0), contender_mask.sum(axis=0) == 1
