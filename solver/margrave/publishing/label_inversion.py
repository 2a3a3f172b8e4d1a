"""Detection of predictions that are inverted relative to the live model's, as after swapped labels.

Swapping labels in a data export leaves the recorded score unchanged, so both models are instead compared on
the rows that the live model stores.
"""

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from margrave.arrays import Floats
from margrave.formatting import format_list
from margrave.model import Model
from margrave.publishing.stored_rows import PairedPredictions

_MIN_ROWS_PER_CLASS = 5
_CORRELATION_THRESHOLD, _MIN_Z_SCORE = -0.25, 3


def _find_anticorrelation(first: Floats, second: Floats, comparison_count: int = 1) -> float | None:
    """Return the correlation if it is significantly negative, corrected for `comparison_count` tests."""
    with np.errstate(all="ignore"):  # either input may be constant
        correlation = float(np.corrcoef(first, second)[0, 1])
    min_z_score = math.sqrt(_MIN_Z_SCORE**2 + 2 * math.log(comparison_count))
    limit = min(_CORRELATION_THRESHOLD, -min_z_score / math.sqrt(len(first)))
    return correlation if correlation < limit else None


def find_label_inversions(new: Model, paired: PairedPredictions) -> Iterator[str]:
    """Yield a message if the predictions of `new` are inverted relative to the live model's."""
    classes, live_outcomes = new.classes or (), paired.live.outcomes
    advice = "Check the data's targets, or score both models with --test."
    if new.task == "regress" and (correlation := _find_anticorrelation(live_outcomes, paired.new.outcomes)):
        yield f"The new model's predictions have correlation {correlation:.2f} with the live model's. {advice}"
    if not classes:
        return
    # With two classes, compare the decision values even if one class is too rare to be predicted.
    counts = np.bincount(live_outcomes, minlength=len(classes))
    frequent_classes = np.flatnonzero((counts >= _MIN_ROWS_PER_CLASS) | (len(classes) == 2))
    for first_class, second_class in combinations(frequent_classes, 2):
        pair_mask = (live_outcomes == first_class) | (live_outcomes == second_class)
        first, second = (
            predictions.decisions[pair_mask, first_class] - predictions.decisions[pair_mask, second_class]
            for predictions in (paired.live, paired.new)
        )
        if correlation := _find_anticorrelation(first, second, math.comb(len(frequent_classes), 2)):
            yield (
                f"The new model swaps the live model's classes "
                f"{format_list([classes[first_class], classes[second_class]])}: "
                f"their decision values have correlation {correlation:.2f}. {advice}"
            )
            return
