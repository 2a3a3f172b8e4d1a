"""Integer codes, durations, missing indicators, rare categories, PII and target leakage."""

import uuid
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from margrave.dataset.loading import load_dataset
from margrave.errors import InputError

ROW_COUNT = 200
RNG = np.random.default_rng(0)
NOISE, PERMUTATION = RNG.normal(size=ROW_COUNT), RNG.permutation(ROW_COUNT)
RANDOM_LABELS = RNG.random(ROW_COUNT) < 0.5


def load_with_noise_column(name, values, target=RANDOM_LABELS, **options):
    return load_dataset(pd.DataFrame({name: values, "noise": NOISE}), target, **options)


@pytest.mark.parametrize(
    ("name", "values", "expected_category_count"),
    [
        ("c", pd.Categorical((PERMUTATION % 7).astype(str)), 7),
        ("c", [f"{17 * (index % 9):05}" for index in PERMUTATION], 9),
        ("page", [f"https://example.org/{index % 3}" for index in PERMUTATION], 3),
        ("plan_id", PERMUTATION % 2 + 1, 2),
        ("store_id", PERMUTATION % 20 * 3, 20),
        ("store_id", PERMUTATION % 20 - 1, 20),
    ],
)
def test_integer_codes_are_categorical(name, values, expected_category_count):
    assert len(load_with_noise_column(name, values).encoder.features[0].categories) == expected_category_count


def test_zero_padded_codes_match_unpadded_integers(write_data_file):
    encoder = load_dataset(write_data_file("zip,target\n" + "00017,a\n90210,b\n00450,a\n" * 3)).encoder
    assert encoder.features[0].categories == ("00017", "00450", "90210")
    assert encoder.encode(pd.DataFrame({"zip": [450]})).matrix.tolist() == [[0, 1, 0]]


def test_duration_is_encoded_as_seconds_in_every_container(write_data_file):
    durations = [timedelta(seconds=int(index) * 4001 - 9000) for index in PERMUTATION]
    expected, frame = [duration.total_seconds() for duration in durations], pd.DataFrame({"wait": durations})
    iso_frame = pd.DataFrame({"wait": [pd.Timedelta(abs(duration)).isoformat() for duration in durations]})
    for data in (
        frame,
        pl.DataFrame({"wait": durations}),
        [{"wait": duration} for duration in durations],
        write_data_file(frame.to_csv(index=False)),
    ):
        dataset = load_dataset(data, task="novelty")
        assert dataset.matrix[:, 0].tolist() == dataset.encoder.encode(data).matrix[:, 0].tolist() == expected
    assert dataset.encoder.encode(iso_frame).matrix[:, 0].tolist() == np.abs(expected).tolist()


@pytest.mark.parametrize(
    ("values", "missing_count", "has_indicator"),
    [(1.0, 100, True), (1.0, 1, True), (NOISE, 20, True), (NOISE, 2, False)],
)
def test_frequent_missing_values_add_indicator_column(values, missing_count, has_indicator):
    dataset = load_with_noise_column("c", np.where(PERMUTATION < missing_count, np.nan, values))
    assert dataset.encoder.column_names == ["c", *["c:missing"] * has_indicator, "noise"]
    if has_indicator:
        assert dataset.matrix[:, 1].tolist() == (PERMUTATION < missing_count).tolist()


def test_array_and_table_get_same_missing_indicators():
    array = np.column_stack([np.where(PERMUTATION < 20, np.nan, NOISE), NOISE[::-1]])
    dataset = load_dataset(array, RANDOM_LABELS)
    np.testing.assert_array_equal(dataset.matrix, load_dataset(pd.DataFrame(array), RANDOM_LABELS).matrix)
    encoder = dataset.encoder.fit(dataset.matrix)
    np.testing.assert_array_equal(encoder.encode(array).matrix, encoder.transform(dataset.matrix))


@pytest.mark.parametrize("na_token", ["NA", "NULL", "None"])
def test_pandas_na_token_encodes_identically_from_file_and_frame(write_data_file, na_token):
    path = write_data_file("fence,target\n" + f"wood,a\n{na_token},b\nwire,a\n" * 2)
    for data in path, pd.read_csv(path):
        encoder = load_dataset(data).encoder
        expected = encoder.encode(path).matrix
        np.testing.assert_array_equal(encoder.encode(pd.read_csv(path)).matrix, expected)
        np.testing.assert_array_equal(encoder.encode([[None], [na_token]]).matrix, expected[[1, 1]])
        assert len(np.unique(expected, axis=0)) == 3


def test_rare_categories_are_pooled_and_distinct_from_missing():
    values = [
        f"odd {index}" if index < 12 else None if index < 30 else "ab"[index % 2] for index in PERMUTATION
    ]
    encoder = load_with_noise_column("c", values).encoder
    assert encoder.column_names == ["c=a", "c=b", "c:missing", "noise"]
    matrix, _, unseen, _ = encoder.encode([["odd 3", 0], ["new", 0], [None, 0]])
    assert (matrix[:, :3].tolist(), unseen) == ([[0, 0, 0], [0, 0, 0], [0, 0, 1]], {"c": 1})
    assert len(load_with_noise_column("c", values, categorical="c").encoder.features[0].categories) == 14


@pytest.mark.parametrize(
    ("name", "format_cell", "expected_reason"),
    [
        ("c", "user{}@example.org".format, "e-mail addresses"),
        ("c", lambda n: str(uuid.UUID(int=n * 7**40)), "UUIDs or hashes"),
        ("c", "10.0.3.{}".format, "network addresses"),
        ("c", "+44 20 7946 {:04}".format, "phone or account numbers"),
        ("c", "+4915112345{:03}".format, "phone or account numbers"),
        ("c", "(555) 010-{:04}".format, "phone or account numbers"),
        ("c", "078-05-{:04}".format, "phone or account numbers"),
        ("mobile", lambda n: 5550100000 + 13 * n, "phone or account numbers"),
        ("c", "{} Mill Lane, Leeds".format, "street addresses"),
    ],
)
def test_pii_columns_are_excluded_unless_typed_explicitly(
    write_data_file, name, format_cell, expected_reason
):
    frame = pd.DataFrame(
        {
            name: [format_cell(int(index) % 20 + 1) for index in PERMUTATION],
            "noise": NOISE,
            "target": RANDOM_LABELS,
        }
    )
    for data in frame, write_data_file(frame.to_csv(index=False)):
        assert load_dataset(data).left_out == {name: expected_reason}
    assert load_dataset(frame, categorical=name).matrix.shape[1] == 21


@pytest.mark.parametrize(
    ("values", "target"),
    [
        (np.where(RANDOM_LABELS, "paid", "open"), RANDOM_LABELS),
        (np.where(RANDOM_LABELS, NOISE[::-1], np.nan), RANDOM_LABELS),
        (NOISE[::-1], NOISE[::-1] > 1.1),
        (NOISE[::-1], np.tanh(NOISE[::-1])),
    ],
)
def test_target_leakage_note_names_the_column(values, target):
    leakage_notes = [
        note for note in load_with_noise_column("status", values, target).notes if "leak" in note
    ]
    assert [note.split()[0] for note in leakage_notes] == ["'status'"]


def test_sorted_rows_and_rare_class_are_not_reported_as_leakage():
    assert not load_with_noise_column("c", PERMUTATION % 2, np.arange(ROW_COUNT) < 15).notes
    assert not load_with_noise_column("c", NOISE[::-1], NOISE + NOISE[::-1] > 0).notes


def test_novelty_stores_labels_separately_from_targets(write_data_file):
    dataset = load_dataset(write_data_file("x,label\n1,0\n2,\n9,1\n"), task="novelty")
    assert (dataset.targets, dataset.matrix.shape, dataset.labels.present.tolist()) == (
        None,
        (3, 1),
        [1, 0, 1],
    )


def test_pooling_threshold_increases_if_most_categories_are_rare():
    counts = {"big": 4000, "ten": 10, "nine": 9} | {f"odd{number}": 2 for number in range(500)}
    values = [value for value, count in counts.items() for _ in range(count)]
    assert load_dataset({"c": values}, task="novelty").encoder.features[0].categories == ("big", "ten")


@pytest.mark.parametrize(
    ("name", "step", "format_cell"),
    [
        ("call_duration", 7, lambda seconds: str(timedelta(seconds=seconds))),
        ("c", 450, lambda seconds: str(timedelta(seconds=seconds))),
        ("c", 5003, lambda seconds: str(timedelta(seconds=seconds))),
        ("c", 5003, lambda seconds: f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"),
    ],
)
def test_hms_durations_are_encoded_as_seconds(name, step, format_cell):
    dataset = load_with_noise_column(
        name, [format_cell(seconds) for seconds in (PERMUTATION * step).tolist()]
    )
    np.testing.assert_array_equal(dataset.matrix[:, 0], PERMUTATION * step)


def test_hms_value_in_numeric_column_raises():
    with pytest.raises(InputError, match="'3:04:05' is not a finite number"):
        load_with_noise_column("duration", ["3:04:05", *(str(index % 9) for index in PERMUTATION[1:])])
