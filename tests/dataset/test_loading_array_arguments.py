"""Targets, weights and groups passed as Python objects rather than as column names."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest

import margrave
from margrave.dataset.loading import load_dataset

X = np.array([[0.5], [1.75], [2.25], [4.5]])
COLUMNS = {"x": X[:, 0], "y": ["a", "b", "a", "b"]}


@pytest.mark.parametrize("library", [pd, pl])
def test_single_column_frame_target_resolves_to_that_column(library):
    frame = library.DataFrame(COLUMNS)
    dataset = load_dataset(frame, frame[["y"]])
    assert (dataset.encoder.column_names, dataset.target_name) == (["x"], "y")


@pytest.mark.parametrize("labels", [["a", "b", "a", "b"], [0, 1, 0, 1], pd.Categorical(list("abab"))])
@pytest.mark.parametrize("container_type", [np.array, list])
def test_target_array_equal_to_label_column_resolves_to_that_column(labels, container_type):
    frame = pd.DataFrame({"x": X[:, 0], "Label": labels})
    assert load_dataset(frame, container_type(labels)).encoder.column_names == ["x"]
    assert load_dataset(frame, container_type(labels)[::-1]).target_name is None


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("labels", [["a", "b"] * 20, [0, 1] * 20, np.linspace(0, 1, 40) ** 2])
def test_column_equal_to_target_array_is_excluded_from_features(library, labels):
    frame = library.DataFrame({"x": np.sin(np.arange(40)), "y": labels})
    assert load_dataset(frame, frame["y"].to_numpy()).encoder.column_names == ["x"]
    assert len(load_dataset(frame, frame["y"].to_numpy()[::-1]).encoder.features) == 2


def test_group_series_from_frame_is_excluded_from_features():
    frame = pd.DataFrame(COLUMNS | {"ward": [7, 7, 3, 3]})
    dataset = load_dataset(frame, "y", group=frame["ward"])
    assert (dataset.encoder.column_names, dataset.split.groups.tolist()) == (["x"], [1, 1, 0, 0])


@pytest.mark.parametrize("number_type", [Decimal, Fraction])
def test_decimal_and_fraction_targets_are_numeric(number_type):
    dataset = load_dataset(X, [number_type("1.5"), number_type("2"), Decimal("NaN"), number_type("1.5")])
    assert (dataset.task, dataset.targets.tolist()) == ("regress", [1.5, 2, 1.5])
    assert load_dataset(X, [number_type(2**60), number_type(2**60 + 1)] * 2).classes == (2**60, 2**60 + 1)


def test_masked_array_element_is_missing():
    masked = np.ma.masked_equal([1, 2, 999, 2], 999)
    dataset = load_dataset(X, masked)
    assert (dataset.classes, dataset.matrix.tolist()) == ((1, 2), [[0.5], [1.75], [4.5]])
    with pytest.raises(margrave.InputError, match="Row 2 has the weight nan"):
        load_dataset(X, COLUMNS["y"], weight=masked)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": X[:, 0] + 1j}, "target contains complex numbers"),
        ({"target": "y", "weight": X[:, 0] + 1j}, "weight contains complex numbers"),
        ({"target": "y", "drop": 1.5}, "no column 1.5"),
        ({"target": "y", "class_weight": "a=2,A=3"}, "two weights to 'a'"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(margrave.InputError, match=message):
        margrave.train(COLUMNS, **options)
