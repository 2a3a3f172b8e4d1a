"""Class imbalance: class weights and the choice of the positive class."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from margrave.arrays import Array, Floats
from margrave.dataset.dataset import Dataset
from margrave.dataset.labels import normalize_label
from margrave.errors import InputError
from margrave.formatting import format_list
from margrave.model.parts import Label

_IMBALANCE_RATIO = 2


def is_imbalanced(class_totals: Array) -> bool:
    """Return whether the largest class has at least twice the total weight of the smallest nonempty class."""
    nonzero_totals = class_totals[class_totals > 0]
    return bool(len(nonzero_totals)) and bool(nonzero_totals.max() >= _IMBALANCE_RATIO * nonzero_totals.min())


def resolve_positive_class(requested: Any, classes: tuple[Label, ...], class_totals: Array) -> Label | None:
    """Return the positive class of a binary problem, or None if there are not exactly two nonempty classes.

    It is `requested` if given, else the minority class if the classes are imbalanced, else the second class.
    """
    nonempty_indices = class_totals.nonzero()[0].tolist()
    if requested is None:
        if len(nonempty_indices) != 2:
            return None
        return classes[
            min(nonempty_indices, key=class_totals.__getitem__)
            if is_imbalanced(class_totals)
            else nonempty_indices[1]
        ]
    if len(nonempty_indices) != 2:
        raise InputError(
            f"positive requires two classes, but the target has {len(nonempty_indices):,}; omit it"
        )
    nonempty_classes = tuple(classes[index] for index in nonempty_indices)
    return nonempty_classes[_find_class_index(requested, nonempty_classes, "positive")]


def _find_class_index(name: Any, classes: tuple[Label, ...], option_name: str) -> int:
    if name in classes:
        return classes.index(name)
    # A label from the command line is a string, regardless of its type in the data.
    matches = [
        index for index, label in enumerate(classes) if normalize_label(label) == normalize_label(str(name))
    ]
    if len(matches) != 1:
        raise InputError(
            f"{option_name} names {name!r}, which is not one of the classes: {format_list(classes, 20)}"
        )
    return matches[0]


def iterate_class_weight_entries(class_weight: Any) -> Iterable[tuple[Any, Any]]:
    """Return the unvalidated (label, weight) pairs of a mapping, or of a string such as "yes=5,no=1"."""
    if isinstance(class_weight, Mapping):
        return class_weight.items()
    return (part.rpartition("=")[::2] for part in str(class_weight).split(","))


def compute_class_weights(
    class_weight: str | Mapping[Any, float] | None, classes: tuple[Label, ...], class_totals: Array
) -> Floats:
    """Return one weight per class. `class_totals` are summed sample weights. "auto" initially gives all ones."""
    weights = np.ones(len(classes))
    if class_weight in (None, "auto", "none"):
        return weights
    if class_weight == "balanced":
        return np.divide(
            class_totals.sum(),
            np.count_nonzero(class_totals) * class_totals,
            out=weights,
            where=class_totals > 0,
        )
    assigned_indices: set[int] = set()
    for name, value in iterate_class_weight_entries(class_weight):
        try:
            weight = float(value)
        except TypeError, ValueError:
            weight = math.nan
        if not 0 <= weight < math.inf:
            raise InputError(
                "class_weight must be auto, none, balanced, or weights of 0 or more such as yes=5,no=1; "
                f"not {class_weight!r}"
            )
        index = _find_class_index(name, classes, "class_weight")
        if index in assigned_indices and weights[index] != weight:
            raise InputError(f"class_weight assigns two weights to {classes[index]!r}; remove one")
        assigned_indices.add(index)
        weights[index] = weight
    return weights


def sum_weights_by_class(dataset: Dataset) -> Array:
    return np.bincount(np.asarray(dataset.targets), dataset.weights, len(dataset.classes or ()))
