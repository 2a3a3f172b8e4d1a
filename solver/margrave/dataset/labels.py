"""Target values: task inference and class encoding."""

import math
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from itertools import compress
from typing import Any

import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.errors import InputError
from margrave.formatting import format_list, format_value
from margrave.model.parts import Label, Task
from margrave.parsing.normalization import (
    BOOLEAN_LITERALS,
    compute_category_keys,
    is_null_value,
    normalize_category,
)

MAX_INFERRED_CLASSES = 20
# Thresholds of `_is_integer_quantity`.
_MIN_DISTINCT_QUANTITIES = 100
_MAX_RANGE_COVERAGE = 0.95
_MIN_SINGLETON_FRACTION = 0.1
MULTI_LABEL_MESSAGE = (
    "Multi-label and multi-output targets are not supported. Train one model for each label or output"
)


@dataclass(frozen=True)
class Labels:
    """The targets of the rows in the mask `present`: numbers, booleans, or indices into the sorted `texts`."""

    values: Array
    present: Array
    texts: tuple[str, ...] | None = None

    @classmethod
    def from_numbers(cls, values: Array) -> Labels:
        if values.dtype.kind == "f" and (infinite_mask := np.isinf(values)).any():
            raise InputError(f"The target of row {infinite_mask.argmax()} is infinite. Use a finite number.")
        present_mask = ~np.isnan(values)
        return cls(values[present_mask], present_mask)

    @classmethod
    def from_strings(cls, strings: list[str | None], codes: Array) -> Labels:
        """Build labels from `codes`, which index into `strings`. None in `strings` is a missing target."""
        texts = sorted({text for text in strings if text is not None})
        index_by_text = {text: index for index, text in enumerate(texts)}
        class_indices = np.array(
            [-1 if text is None else index_by_text[text] for text in strings], dtype=np.int64
        )
        values = class_indices[codes]
        return cls(values[values >= 0], values >= 0, tuple(texts))

    @classmethod
    def from_array(cls, target: Any, row_count: int) -> Labels:
        """Build labels from Python values without type coercion: the string "1" remains a string."""
        values = to_per_row_array(target, row_count, "target")
        if values.dtype.kind in "biuf":
            return cls.from_numbers(values)
        cells = [_to_builtin_scalar(cell) for cell in values.tolist()]
        if not {list, tuple, set, frozenset, dict, np.ndarray}.isdisjoint(map(type, cells)):
            raise InputError(f"The target contains collections of values. {MULTI_LABEL_MESSAGE}.")
        present_mask = np.array([_is_present(cell) for cell in cells], dtype=bool)
        cells = list(compress(cells, present_mask))
        if (
            not any(isinstance(cell, str) for cell in cells)
            and (numeric_values := np.array(cells)).dtype.kind in "biuf"
        ):
            return cls(cls.from_numbers(numeric_values).values, present_mask)
        code_by_text: dict[str, int] = {}
        codes = np.array(
            [code_by_text.setdefault(str(cell), len(code_by_text)) for cell in cells], dtype=np.int64
        )
        string_labels = cls.from_strings(list(code_by_text), codes)
        return cls(string_labels.values, present_mask, string_labels.texts)

    def infer_task(self, description: str) -> Task:
        if self.texts is not None:
            if len(self.texts) > max(MAX_INFERRED_CLASSES, len(self.values) / 2):
                raise InputError(
                    f"{description} has {len(self.texts):,} distinct strings in {len(self.values):,} rows, such as "
                    f"{format_list(self.texts, 3)}. Choose another --target, or pass --task classify."
                )
            return "classify"
        if not self._is_integer_valued():
            return "regress"
        unique_values, row_counts = np.unique(self.values, return_counts=True)
        if (unique_count := len(unique_values)) > MAX_INFERRED_CLASSES:
            if _is_integer_quantity(unique_values, row_counts):
                return "regress"
            raise InputError(
                f"{description} has {unique_count:,} distinct integers, which could be quantities or class labels. "
                "Pass --task regress or --task classify."
            )
        return "classify"

    def to_regression_targets(self, description: str) -> Floats:
        if self.texts:
            raise InputError(
                f"{description} contains text, such as {format_value(self.texts[0])}. Regression requires numbers."
            )
        return self.values.astype(np.float64)

    def encode_classes(self) -> tuple[tuple[Label, ...], Indices]:
        """Return the sorted classes and each row's class index."""
        if self.texts is not None:
            return self.texts, self.values
        unique_values = np.unique(self.values)
        classes = unique_values.tolist()
        if unique_values.dtype.kind == "f" and self._is_integer_valued():
            classes = [int(label) for label in classes]
        return tuple(classes), np.searchsorted(unique_values, self.values).astype(np.int64)

    def match_classes(self, classes: tuple[Label, ...]) -> tuple[tuple[Label, ...], Indices]:
        """Return a model's `classes` with unknown labels appended, and each row's index into that tuple."""
        data_classes, data_indices = self.encode_classes()
        exact_indices = {(type(label), label): index for index, label in enumerate(classes)}
        texts = [label for label in (*classes, *data_classes) if isinstance(label, str)]
        text_keys: dict[Label, str] = dict(zip(texts, compute_category_keys(texts), strict=True))
        normalized_indices = {
            normalize_label(text_keys.get(label, label)): index for index, label in enumerate(classes)
        }
        all_classes, class_indices = list(classes), []
        for label in data_classes:
            key = normalize_label(text_keys.get(label, label))
            class_index = exact_indices.get(
                (type(label), label), normalized_indices.get(key, len(all_classes))
            )
            if class_index == len(all_classes):
                all_classes.append(label)
            class_indices.append(class_index)
        return tuple(all_classes), np.array(class_indices, dtype=np.int64)[data_indices]

    def _is_integer_valued(self) -> bool:
        return self.values.dtype.kind != "f" or bool(
            ((self.values == np.floor(self.values)) & (abs(self.values) < 2**63)).all()
        )


def _is_integer_quantity(unique_values: Array, row_counts: Indices) -> bool:
    """Distinguish prices and counts from class codes, which are few, consecutive, or all repeated."""
    return bool(
        len(unique_values) > min(_MIN_DISTINCT_QUANTITIES, row_counts.sum() / 2)
        and len(unique_values) < _MAX_RANGE_COVERAGE * (int(unique_values[-1]) - int(unique_values[0]) + 1)
        and np.mean(row_counts == 1) >= _MIN_SINGLETON_FRACTION
    )


def to_per_row_array(data: Any, row_count: int, argument_name: str) -> Array:
    """Return `data` as an array of shape (row_count,), or raise an InputError that names `argument_name`."""
    # Without dtype=object, numpy would convert the NaN in ["a", nan] to a string.
    has_strings = isinstance(data, list | tuple) and any(isinstance(cell, str) for cell in data)
    length_hint = f"Pass one value for each of the {row_count:,} rows."
    multi_label_hint = f" {MULTI_LABEL_MESSAGE}." if argument_name == "target" else ""
    try:
        values = np.asarray(data, dtype=object if has_strings else None)
    except ValueError:
        raise InputError(f"The {argument_name} is ragged. {length_hint}{multi_label_hint}") from None
    if values.shape not in ((row_count,), (row_count, 1)):
        hint = multi_label_hint if values.ndim > 1 and len(values) == row_count else ""
        raise InputError(f"The {argument_name} has shape {values.shape}. {length_hint}{hint}")
    if values.dtype.kind == "c":
        raise InputError(f"The {argument_name} contains complex numbers. Pass real numbers.")
    if np.ma.is_masked(data):
        values = np.where(data.mask, np.array(None), values)
    return values.reshape(row_count)


def _to_builtin_scalar(cell: Any) -> Any:
    """Convert Decimal and Fraction, which numpy does not treat as numeric, to int or float; decode bytes."""
    if isinstance(cell, Decimal | Fraction):
        return int(cell) if math.isfinite(cell) and cell == int(cell) else float(cell)
    return cell.decode() if isinstance(cell, bytes) else cell


def _is_present(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else not is_null_value(cell)


def normalize_label(label: Label) -> Label:
    """Return a comparison key that is equal for -1, -1.0 and "-1", and for "true" and 1."""
    if not isinstance(label, str):
        return label
    key = normalize_category(label)
    if key not in ("nan", "inf"):
        for number_type in int, float:  # Try int first: float would round a large integer.
            with suppress(ValueError):
                return number_type(key)
    return BOOLEAN_LITERALS.get(key, key)
