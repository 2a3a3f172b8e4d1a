"""Decide which columns get a missing-indicator feature."""

import numpy as np

from margrave.arrays import Array

_MIN_MISSING_COUNT, _SUFFICIENT_MISSING_COUNT, _MIN_MISSING_FRACTION = 5, 50, 0.01


def needs_missing_indicator(missing_mask: Array) -> bool:
    """Return whether enough values of a column are missing to justify a missing-indicator feature."""
    missing_count = int(np.count_nonzero(missing_mask))
    return (
        missing_count < len(missing_mask)
        and missing_count >= _MIN_MISSING_COUNT
        and (
            missing_count > _MIN_MISSING_FRACTION * len(missing_mask)
            or missing_count >= _SUFFICIENT_MISSING_COUNT
        )
    )
