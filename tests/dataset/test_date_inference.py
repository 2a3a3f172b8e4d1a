"""Date columns, checked against the arithmetic of the datetime module."""

import re
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from margrave.dataset.loading import load_dataset
from margrave.encoding import Feature
from margrave.encoding.data_sources import encode_batches
from margrave.errors import InputError, RowError
from margrave.io.options import ReadOptions

START = datetime(2021, 3, 1, 9)
TIMESTAMPS = [START + timedelta(days=5 * step, minutes=137 * step) for step in range(80)]
DATES = [timestamp.replace(hour=0, minute=0) for timestamp in TIMESTAMPS]


def load_date_column(values, name="when", **options):
    return load_dataset(pd.DataFrame({name: values}), task="novelty", **options)


def fit_date_encoder(values, **options):
    dataset = load_date_column(values, **options)
    return dataset.encoder.fit(dataset.matrix)


def to_epoch_seconds(timestamps):
    return [timestamp.replace(tzinfo=UTC).timestamp() for timestamp in timestamps]


@pytest.mark.parametrize(
    ("date_format", "timestamps"),
    [
        *[
            (date_format, DATES)
            for date_format in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d.%m.%y", "%Y%m%d")
        ],
        *[
            (date_format, DATES)
            for date_format in ("%d-%b-%y", "%B %d, %Y", "%Y/%m/%d", "%A, %d %B %Y", "%Y年%m月%d日")
        ],
        *[
            (date_format, TIMESTAMPS)
            for date_format in ("%Y-%m-%dT%H:%M:%S.%fZ", "%a, %d %b %Y %H:%M:%S GMT", "%c")
        ],
        *[
            (date_format, TIMESTAMPS)
            for date_format in ("%m/%d/%Y %I:%M %p", "%d/%b/%Y:%H:%M:%S +0000", "%d-%m-%Y %H:%M")
        ],
        *[
            (date_format, [day.replace(day=1) for day in DATES])
            for date_format in ("%b %Y", "%Y-%m", "%b-%y")
        ],
    ],
)
def test_every_date_format_parses_to_same_timestamps(date_format, timestamps):
    assert load_date_column([f"{timestamp:{date_format}}" for timestamp in timestamps]).matrix[
        :, 0
    ].tolist() == to_epoch_seconds(timestamps)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", TIMESTAMPS),
        ("created_at", to_epoch_seconds(TIMESTAMPS)),
        ("ts", [int(1000 * value) for value in to_epoch_seconds(TIMESTAMPS)]),
        ("x", [value / 86_400 + 25_569 for value in to_epoch_seconds(TIMESTAMPS)]),
    ],
)
def test_datetimes_unix_times_and_serial_dates_are_parsed(name, values):
    dataset = load_date_column(values, name)
    assert dataset.matrix[:, 0].tolist() == to_epoch_seconds(TIMESTAMPS)
    assert dataset.encoder.encode([[values[3]]]).matrix.tolist() == dataset.matrix[3:4].tolist()


@pytest.mark.parametrize("date_format", ["%H:%M", "%H.%M.%S", "%I:%M %p"])
def test_time_of_day_is_encoded_as_sine_and_cosine(date_format):
    angles = (
        np.array([(timestamp.hour * 60 + timestamp.minute) / 1440 for timestamp in TIMESTAMPS]) * 2 * np.pi
    )
    matrix = load_date_column([f"{timestamp:{date_format}}" for timestamp in TIMESTAMPS]).matrix
    np.testing.assert_allclose(matrix, np.column_stack([np.sin(angles), np.cos(angles)]), atol=1e-12)


def test_trend_is_clipped_and_cyclic_parts_continue_beyond_training_range():
    encoder = fit_date_encoder(TIMESTAMPS)
    assert encoder.features[0].parts == ("trend", "season", "weekday", "hour")
    last_timestamp = TIMESTAMPS[-1]
    rows = encoder.encode(
        [[timestamp] for timestamp in (START - timedelta(9), last_timestamp, last_timestamp + timedelta(7))]
    ).matrix
    assert rows[:, 0].tolist() == [0, 1, 1]
    np.testing.assert_allclose(rows[1, 3:], rows[2, 3:], atol=1e-12)
    phase_difference = np.arctan2(*rows[2, 1:3]) - np.arctan2(*rows[1, 1:3])
    assert phase_difference % (2 * np.pi) == pytest.approx(2 * np.pi * 7 / 365.2425)
    assert encoder.inverse_transform_column(0, rows[1:2, 0]).tolist() == to_epoch_seconds([last_timestamp])


@pytest.mark.parametrize(
    ("values", "expected_parts"),
    [
        (DATES[:20], ("trend", "weekday")),
        (pd.date_range("2020", periods=30, freq="MS"), ("trend", "season")),
        (pd.date_range("2020", periods=100, freq="h"), ("trend", "hour")),
        (pd.date_range("2020", periods=400, freq="D", tz="Europe/London"), ("trend", "season", "weekday")),
    ],
)
def test_only_cycles_covered_by_training_dates_are_encoded(values, expected_parts):
    assert load_date_column(values).encoder.features[0].parts == expected_parts


def test_local_midnight_keeps_its_weekday_across_dst():
    days = pd.date_range("2020", periods=400, freq="D")
    np.testing.assert_array_equal(
        load_date_column(days.tz_localize("Europe/London")).matrix[:, 1:],
        load_date_column(days).matrix[:, 1:],
    )


def test_same_instant_encodes_identically_in_any_zone_and_container():
    local_times = pd.Series(TIMESTAMPS).dt.tz_localize("UTC").dt.tz_convert("America/New_York")
    encoder = fit_date_encoder(local_times)
    expected = encoder.encode(pd.DataFrame({"when": local_times})).matrix
    tokyo_times = [timestamp.astimezone(timezone(timedelta(hours=9))) for timestamp in local_times]
    for rows in (
        [[timestamp.isoformat()] for timestamp in tokyo_times],
        [{"when": timestamp} for timestamp in local_times],
        [[f"{timestamp:%Y-%m-%d %H:%M} UTC"] for timestamp in TIMESTAMPS],
        pl.DataFrame({"when": TIMESTAMPS}).with_columns(pl.col("when").dt.convert_time_zone("Asia/Kolkata")),
    ):
        np.testing.assert_array_equal(encoder.encode(rows).matrix, expected)
    with pytest.raises(RowError, match="no time zone"):
        encoder.encode([["2021-05-01T10:00"]])


def test_ambiguous_day_month_order_requires_day_first():
    values = ["01/02/2024", "03/04/2024", "05/05/2024"]
    with pytest.raises(InputError, match=r"'01/02/2024' could have .* --day-first"):
        load_date_column(values)
    for day_first, expected in (True, datetime(2024, 2, 1)), (False, datetime(2024, 1, 2)):
        assert (
            load_date_column(values, reading=ReadOptions(day_first=day_first)).matrix[0, 0]
            == to_epoch_seconds([expected])[0]
        )
    with pytest.raises(InputError, match=r"'02/25/2024' has a different day/month order"):
        load_date_column(["25/02/2024", *values, "02/25/2024"])
    for invalid_date in "45/02/2024", "20/02/2024 - 28/02/2024":
        with pytest.raises(InputError, match="is not a date or time"):
            load_date_column(["25/02/2024", *values, *values, invalid_date])


def test_scoring_uses_training_day_order_unless_file_is_unambiguous(write_data_file, small_blocks):
    encoder = fit_date_encoder([f"{day:%d/%m/%Y}" for day in DATES])
    for text, expected_date in ("04/06/2021\n", "2021-06-04"), ("04/06/2021\n04/30/2021\n", "2021-04-06"):
        assert (
            encoder.encode(write_data_file("when\n" + text)).matrix[0].tolist()
            == encoder.encode([[expected_date]]).matrix[0].tolist()
        )
    with pytest.raises(InputError, match="different day/month order"):
        list(encode_batches(encoder, write_data_file("when\n" + "04/06/2021\n" * 200 + "04/30/2021\n")))


@pytest.mark.parametrize(
    "value", ["soon", "2021-02-30", "10:30", "2021-03-01 10:00 IST", 20210301, True, [1]]
)
def test_invalid_date_error_states_row_and_field(value):
    with pytest.raises(RowError) as exc_info:
        fit_date_encoder(DATES).encode([["2021-03-01"], [value]])
    assert (exc_info.value.row, exc_info.value.field) == (1, "when")


def test_missing_and_sentinel_dates_do_not_affect_trend_range():
    encoder = fit_date_encoder(
        [*(f"{day:%F}" for day in DATES), "9999-12-31", *[None, "0000-00-00", "NaT"] * 2]
    )
    matrix, imputed_counts, _, _ = encoder.encode([[DATES[-1]], [DATES[40]], [None]])
    assert (matrix[:, -1].tolist(), imputed_counts) == ([0, 0, 1], {"when": 1})
    assert matrix[0, 0] == 1
    assert matrix[1:, 0] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    "values",
    [
        ["1.2.10", "1.3.11", "2.1.12"],
        ["10-19", "20-29"],
        ["1/2", "3/4"],
        ["1-2-1001", "3-14-1002"],
        ["may", "jun"],
    ],
)
def test_versions_ranges_and_fractions_are_categories(values):
    assert load_date_column(values * 5).encoder.features[0].type == "category"


@given(
    st.lists(
        st.sampled_from([*"0123456789-/.:TZ+ ,", "2024", "12", "Jan", "pm", "Q1", "²", "٣"]), max_size=12
    )
)
def test_arbitrary_text_parses_or_raises_value_error(tokens):
    try:
        epoch_seconds = Feature("when", "date", parts=("trend",)).parse_timestamp("".join(tokens))
    except ValueError as error:
        assert "Write it as" in str(error)
    else:
        assert not abs(epoch_seconds) > 3e11


@pytest.mark.parametrize(
    "placeholder", ["1753-01-01", "1899-12-30", "1900-01-01", "1970-01-01", "2099-12-31"]
)
def test_placeholder_date_does_not_affect_trend_range(placeholder):
    encoder = fit_date_encoder([*(f"{day:%F}" for day in DATES), placeholder])
    assert encoder.encode([[DATES[0]], [DATES[-1]]]).matrix[:, 0].tolist() == [0, 1]


def test_unix_epoch_is_not_a_placeholder_among_adjacent_dates():
    encoder = fit_date_encoder([f"{year}-01-01" for year in range(1970, 1981)])
    assert encoder.encode([["1971-01-01"]]).matrix[0, 0] == pytest.approx(0.1, abs=0.001)


@pytest.mark.parametrize("frequency", ["Y", "Q", "M", "D", "h"])
def test_parquet_periods_are_read_as_start_times(tmp_path, frequency):
    pytest.importorskip("pyarrow")
    periods = pd.Series(
        [*pd.period_range("1968", periods=40, freq=frequency), None], dtype=f"period[{frequency}]"
    )
    pd.DataFrame({"when": periods}).to_parquet(tmp_path / "periods.parquet")
    matrix = load_dataset(tmp_path / "periods.parquet", task="novelty").matrix
    np.testing.assert_array_equal(matrix, load_date_column(periods.dt.start_time).matrix)


def test_period_in_row_is_read_as_start_time():
    encoder = fit_date_encoder(DATES)
    actual, expected = (encoder.encode([[day]]).matrix for day in (pd.Period("2024-03", "M"), "2024-03-01"))
    np.testing.assert_array_equal(actual, expected)


def test_spreadsheet_durations_do_not_wrap_at_24_hours():
    dataset = load_date_column(["1899-12-31 01:00:00", "1899-12-31 06:00:00", "1900-01-01 06:00:00"])
    assert np.diff(dataset.matrix[:, 0]).tolist() == [5 * 3600, 24 * 3600]


@pytest.mark.parametrize("values", [TIMESTAMPS, [f"{timestamp:%H:%M}" for timestamp in TIMESTAMPS]])
def test_model_trained_on_naive_datetimes_rejects_utc_offset(values, write_data_file):
    encoder = fit_date_encoder(values)
    text = "2021-05-01T06:00:00-07:00"
    timestamp = datetime.fromisoformat(text)
    frames = pd.DataFrame({"when": [timestamp]}), pl.DataFrame({"when": [text]})
    for rows in [[text]], [{"when": timestamp}], write_data_file(f"when\n{text}\n"), *frames:
        with pytest.raises(InputError, match="training dates had no time zone"):
            encoder.encode(rows)
    naive, utc = encoder.encode([["2021-05-01T06:00:00"], ["2021-05-01T06:00:00Z"]]).matrix
    np.testing.assert_array_equal(naive, utc)


@pytest.mark.parametrize(
    "values", [[f"{timestamp:%FT%T}Z" for timestamp in TIMESTAMPS], to_epoch_seconds(TIMESTAMPS)]
)
def test_model_trained_in_utc_converts_utc_offset(values):
    encoder = fit_date_encoder(values, name="created_at")
    local, utc = encoder.encode([["2021-05-01T06:00:00-07:00"], ["2021-05-01T13:00:00Z"]]).matrix
    np.testing.assert_array_equal(local, utc)


@pytest.mark.parametrize("date_format", ["%d/%m/%y", "%d-%b-%y", "%d.%m.%y", "%d/%m/%Y"])
@pytest.mark.parametrize(
    ("name", "first_offset", "last_offset"),
    [
        ("date_of_birth", -82, -28),
        ("date_of_birth", -99, -1),
        ("customerDOB", -95, -70),
        ("hired", -82, -28),
        ("hired", -90, -5),
        ("sold", -4, 0),
        ("expires", -3, 30),
        ("matures", 2, 45),
    ],
)
def test_century_of_two_digit_years_is_inferred_per_column(name, first_offset, last_offset, date_format):
    current_year = datetime.now().year
    days = [datetime(current_year + offset, 5, 20) for offset in range(first_offset, last_offset + 1)]
    dataset = load_date_column([f"{day:{date_format}}" for day in days], name)
    assert dataset.matrix[:, 0].tolist() == to_epoch_seconds(days)
    texts = [f"{day:%d/%m/%y}" for day in (days[0], days[-1])]
    for rows in [[text] for text in texts], pl.DataFrame({name: texts}):
        assert dataset.encoder.encode(rows).matrix[:, 0].tolist() == to_epoch_seconds([days[0], days[-1]])


@pytest.mark.parametrize(
    ("date_format", "zone"),
    [("%F %T IST", "IST"), ("%a %b %d %T AEST %Y", "AEST"), ("%F %I:%M %p Asia/Kolkata", "Asia/Kolkata")],
)
def test_unknown_time_zone_error_states_zone_and_hint(date_format, zone):
    texts = [f"{timestamp:{date_format}}" for timestamp in TIMESTAMPS]
    message = f"time zone '{zone}'.* UTC offset"
    frame = pl.DataFrame({"when": texts, "x": np.sin(np.arange(len(texts)))})
    assert re.search(message, load_dataset(frame, task="novelty").left_out["when"])
    with pytest.raises(InputError, match=message):
        load_date_column(texts, date=["when"])
    for rows in [[texts[0]]], frame:
        with pytest.raises(InputError, match=message):
            fit_date_encoder(TIMESTAMPS).encode(rows)
