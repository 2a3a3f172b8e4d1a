"""`Split`: the constraints on assigning a dataset's rows to folds."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from margrave.arrays import Array, Floats, Indices

# The `reason` of a split that an option selects.
REQUESTED = "as requested"


@dataclass(frozen=True)
class Split:
    """The kind of cross-validation split, and the per-row values that it needs.

    A "group" split has `groups`. A "time" split has `times`, and `groups` too if rows were copied.
    `column` is None for copied rows and for array arguments. `reason` is a clause for the summary.
    """

    kind: Literal["shuffle", "group", "time"]
    column: str | None = None
    reason: str = ""
    # Nonnegative codes, not necessarily contiguous. Rows with equal codes share a fold.
    groups: Indices | None = None
    # Finite event times in any unit, not sorted. Validation rows are later than their training rows.
    times: Floats | None = None

    def select_rows(self, row_indices: Indices) -> Split:
        groups = None if self.groups is None else self.groups[row_indices]
        times = None if self.times is None else self.times[row_indices]
        return replace(self, groups=groups, times=times)


def encode_groups(values: Array) -> Indices:
    """Return group codes in sorted order, as scikit-learn does. Unorderable values sort as strings."""
    try:
        return np.unique(values, return_inverse=True)[1]
    except TypeError:
        return np.unique(values.astype(str), return_inverse=True)[1]
