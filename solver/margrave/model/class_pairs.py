"""The order of a classifier's subproblems, which is scikit-learn's."""

import numpy as np

from margrave.arrays import Indices
from margrave.model.parts import Multiclass


def make_class_pairs(class_count: int) -> tuple[Indices, Indices]:
    """Return the first and second class of each one-vs-one pair: (0, 1), (0, 2), ..., (1, 2), and so on."""
    first_classes, second_classes = np.triu_indices(class_count, 1)
    return first_classes, second_classes


def compute_pair_index(first: int, second: int, class_count: int) -> int:
    """Return the index in `make_class_pairs` of the classes `first` < `second`."""
    return first * (2 * class_count - first - 3) // 2 + second - 1


def list_subproblem_classes(class_count: int, multiclass: Multiclass) -> list[tuple[int, int | None]]:
    """Return each subproblem's (positive, negative) class indices. None is "the rest" in one-vs-rest."""
    if class_count == 2:
        return [(1, 0)]
    if multiclass == "ovr":
        return [(index, None) for index in range(class_count)]
    first_classes, second_classes = make_class_pairs(class_count)
    return list(zip(first_classes.tolist(), second_classes.tolist(), strict=True))
