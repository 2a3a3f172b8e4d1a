"""The choice of a split, from the options and from the data."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.sparse import csr_array
from sklearn.model_selection import KFold

import margrave
from margrave.dataset.loading import load_dataset
from margrave.dataset.sampling import select_rows
from margrave.errors import InputError
from margrave.model.parts import Validation
from margrave.report.model_summary import describe_model

ROW_COUNT = 300
IDS = np.arange(ROW_COUNT) // 10 + 1000


def make_table(**columns):
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, ROW_COUNT))
    return pl.DataFrame({"a": a, "b": b, "target": a + noise} | columns)


def make_dates(*, is_sorted=False, step_days=1):
    offsets = np.arange(ROW_COUNT) if is_sorted else np.random.default_rng(1).permutation(ROW_COUNT)
    return [str(date(2020, 1, 1) - timedelta(step_days * int(ROW_COUNT - offset))) for offset in offsets]


def get_choice(data, target=None, **options):
    split = load_dataset(data, target, **options).split
    return split.kind, split.column


def assert_same_partition(codes, expected_codes):
    np.testing.assert_array_equal(
        np.equal.outer(codes, codes), np.equal.outer(expected_codes, expected_codes)
    )


@pytest.mark.parametrize("convert", [np.asarray, csr_array, pl.DataFrame])
@pytest.mark.parametrize("copy_count", [30, ROW_COUNT])
def test_copies_of_a_row_share_a_group(convert, copy_count):
    rng = np.random.default_rng(0)
    rows, targets = rng.normal(size=(ROW_COUNT, 6)), rng.integers(2, size=ROW_COUNT)
    rows[:, 2:] *= rng.random((ROW_COUNT, 4)) < 0.5
    sources = rng.permutation(np.r_[:ROW_COUNT, :copy_count])
    split = load_dataset(convert(rows[sources]), targets[sources]).split
    assert (split.kind, split.column) == ("group", None)
    assert f"{copy_count} of {len(sources)} rows" in split.reason
    assert_same_partition(split.groups, sources)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("column_count", [2, 5, 8, 12])
def test_a_small_feature_space_repeats_by_chance(seed, column_count):
    rows = np.random.default_rng(seed).choice(3, size=(1000, column_count), p=[0.7, 0.2, 0.1])
    assert get_choice(rows, rows[:, 0] > 0) == ("shuffle", None)


def test_a_small_feature_space_exported_twice_is_grouped():
    rows = np.tile(np.random.default_rng(0).integers(3, size=(500, 6)), (2, 1))
    assert get_choice(rows, rows[:, 0] > 0) == ("group", None)


def test_copies_of_zero_weight_are_ignored():
    table = make_table()
    weights = np.repeat([1, 0], ROW_COUNT)
    assert get_choice(pl.concat([table, table]), weight=weights) == ("shuffle", None)


@pytest.mark.parametrize(
    ("name", "template"),
    [("patient_id", None), ("subject#", None), ("CustomerNo", "C{}"), ("contact", "user{}@example.com")],
)
@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_repeating_identifier_is_a_group(name, template, is_dropped):
    values = IDS if template is None else [template.format(value) for value in IDS]
    split = load_dataset(make_table(**{name: values}), drop=[name] if is_dropped else []).split
    assert (split.kind, split.column) == ("group", name)
    assert_same_partition(split.groups, IDS)


def test_an_identifier_of_unknown_meaning_is_a_group_if_it_determines_the_target():
    assert get_choice(make_table(lot_id=IDS)) == ("shuffle", None)
    assert get_choice(make_table(lot_id=IDS, target=np.sin(IDS))) == ("group", "lot_id")


@pytest.mark.parametrize(
    "columns",
    [
        {"store_id": IDS, "target": np.sin(IDS)},
        {"engine": IDS, "target": np.sin(IDS)},
        {"customer_age": IDS - 980},
        {"customer_id": np.arange(ROW_COUNT) + 1000},
        {"subject": ["art", "law", "music", "physics", "biology", "history"] * 50},
        {"speaker_id": IDS, "target": [f"name {value}" for value in IDS]},
        {"date_of_birth": make_dates(is_sorted=True)},
        {"signup_date": make_dates()},
        {"d": make_dates(step_days=60)},
        {"closed": [text if index % 2 else None for index, text in enumerate(make_dates())]},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_ordinary_columns_are_shuffled(columns):
    assert get_choice(make_table(**columns)) == ("shuffle", None)


def test_a_categorical_column_is_a_group_only_if_it_names_an_entity():
    assert get_choice(make_table(lot_id=IDS, target=np.sin(IDS)), categorical="lot_id") == ("shuffle", None)
    assert get_choice(make_table(machine_id=IDS), categorical="machine_id") == ("group", "machine_id")


def test_missing_identifiers_are_separate_groups():
    values = [None if index >= 200 else f"P{value}" for index, value in enumerate(IDS)]
    groups = load_dataset(make_table(patient_id=values)).split.groups
    assert_same_partition(groups, np.r_[IDS[:200], :100])


def test_copies_under_another_identifier_merge_the_groups():
    table = make_table(patient_id=IDS)
    table = pl.concat([table, table.with_columns(pl.col("patient_id") + 500)])
    groups = load_dataset(table, drop="patient_id").split.groups
    assert_same_partition(groups, np.tile(IDS, 2))


@pytest.mark.parametrize("drop", [[], ["order_date"]])
def test_an_event_time_is_found_in_shuffled_rows(drop):
    texts = make_dates()
    split = load_dataset(make_table(dob=make_dates(is_sorted=True), order_date=texts), drop=drop).split
    assert (split.kind, split.column) == ("time", "order_date")
    np.testing.assert_array_equal(split.times, np.array(texts, "datetime64[s]").astype(float))


def test_the_date_that_orders_the_rows_is_preferred():
    assert get_choice(make_table(shipped=make_dates(), signup=make_dates(is_sorted=True))) == (
        "time",
        "signup",
    )


def test_an_identifier_outranks_a_time_only_if_it_determines_the_target():
    table = make_table(patient_id=IDS, visit=make_dates())
    assert get_choice(table) == ("time", "visit")
    assert get_choice(table, split="group") == ("group", "patient_id")
    table = table.with_columns(target=np.sin(IDS))
    assert get_choice(table) == ("group", "patient_id")
    assert get_choice(table, split="time") == ("time", "visit")
    assert get_choice(table, split="shuffle") == ("shuffle", None)


def test_a_time_column_stays_a_feature_and_a_group_column_does_not():
    table = make_table(year=IDS + 1000)
    dataset = load_dataset(table, time="year")
    assert dataset.encoder.column_names == ["a", "b", "year"]
    np.testing.assert_array_equal(select_rows(dataset, np.array([299, 0])).split.times, [2029, 2000])
    np.testing.assert_array_equal(load_dataset(table, time="year", drop="year").split.times, IDS + 1000)
    np.testing.assert_array_equal(
        load_dataset(table, time="year", categorical="year").split.times, IDS + 1000
    )
    assert get_choice(table, time=table["year"]) == ("time", "year")
    assert load_dataset(table, group="year").encoder.column_names == ["a", "b"]


@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda texts: np.array(texts, "datetime64[D]"),
        lambda texts: [*map(date.fromisoformat, texts)],
        lambda texts: pd.to_datetime(pd.Series(texts), utc=True),
    ],
)
def test_time_accepts_an_array(convert):
    table, texts = make_table(), make_dates()
    times = load_dataset(table["a", "b"].to_numpy(), table["target"], time=convert(texts)).split.times
    np.testing.assert_array_equal(times.argsort(), np.argsort(texts))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "random"}, "split must be auto, shuffle, group or time"),
        ({"group": "a", "time": "b"}, "Pass only one"),
        ({"split": "shuffle", "time": "b"}, "--time conflicts with --split shuffle"),
        ({"split": "time", "group": "b"}, "--group conflicts with --split time"),
        ({"split": "time"}, "Choose a column with --time"),
        ({"split": "group"}, "Choose a column with --group"),
        ({"time": "target"}, "cannot also be --time"),
        ({"time": "color"}, "neither dates nor numbers"),
        ({"time": "constant"}, "fewer than two distinct values"),
        ({"time": ["soon"] * ROW_COUNT}, "time must be a column"),
        ({"time": [1, 2]}, "one value for each of the 300 rows"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        load_dataset(make_table(color=["red", "blue"] * 150, constant=[1] * ROW_COUNT), **options)


def test_the_summary_records_the_split(tmp_path):
    result = margrave.tune(make_table(patient_id=IDS), C=1, gamma=0.1, folds=3)
    result.model.save(tmp_path / "model.margrave")
    model = margrave.load(tmp_path / "model.margrave")
    assert model.summary.validation == Validation("group", "patient_id", 3)
    expected_text = "grouped by patient_id (a repeating identifier, with 30 values in 300 rows)"
    assert ("Validation", expected_text) in describe_model(model)


def test_the_summary_reports_given_folds():
    folds = [(np.r_[:200], np.r_[200:300]), (np.r_[100:300], np.r_[:100])]
    summary = margrave.tune(make_table(day=make_dates()), C=1, gamma=0.1, folds=folds).model.summary
    assert (summary.validation, summary.split_reason) == (Validation("custom", None, 2), None)


@pytest.mark.filterwarnings("error")
def test_a_splitter_does_not_get_detected_groups():
    summary = margrave.tune(make_table(patient_id=IDS), C=1, gamma=0.1, folds=KFold(3)).model.summary
    assert summary.validation == Validation("custom", None, 3)


def test_an_unusable_time_split_falls_back_to_the_copies():
    # Only the last day has a positive row, so no forward fold trains on both classes.
    days = np.minimum(np.arange(ROW_COUNT), 200)
    table = make_table(day=days, target=days == 200)
    summary = margrave.train(pl.concat([table, table]), time="day").summary
    assert summary.validation == Validation("group", None, 5)
    assert "no time fold" in summary.split_reason
