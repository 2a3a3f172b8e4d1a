"""Detect date columns in training data, and select the date parts to encode."""

import re
from contextlib import suppress
from datetime import date, datetime, time
from statistics import mode

import numpy as np
import polars as pl
from msgspec.structs import replace

from margrave.arrays import Array, Floats
from margrave.encoding import Feature
from margrave.encoding.features import DatePart
from margrave.encoding.table_columns import DateReader, factorize_date_column, infer_day_first
from margrave.encoding.transforms import sample_row_indices
from margrave.io.numeric_columns import sample_evenly, sample_non_missing
from margrave.io.table import Table
from margrave.parsing import dates
from margrave.parsing.dates import SECONDS_PER_DAY
from margrave.parsing.normalization import MISSING_DATE_TOKENS

# Over a shorter span, a cyclic feature duplicates the trend and puts later rows outside the training
# distribution.
_MIN_SEASON_SPAN_DAYS, _MIN_WEEKDAY_SPAN_DAYS = 330, 13
_SECONDS_PER_HOUR = 3600
_LINK_SAMPLE_ROWS, _MAX_CANDIDATES = 4096, 32
# Two-digit years may be in the future if the first and the last are at most this many years from now.
_MAX_YEARS_TO_FIRST, _MAX_YEARS_TO_LAST = 10, 50
# No four-digit year is in this century, so parsing into it identifies the two-digit years.
_SENTINEL_YEARS = range(2400, 2500)
BIRTH_DATE_NAME = re.compile(r"(?i:birth|geburt|naissance|nacimiento|(?<![a-z])(dob|born)(?![a-z]))|DOB|Dob")
# Spreadsheets and databases store a time of day as a timestamp on one of these dates.
_TIME_ONLY_EPOCH_DAYS = {
    dates.to_timestamp(datetime(*day)) // SECONDS_PER_DAY
    for day in [(1899, 12, 30), (1899, 12, 31), (1900, 1, 1), (1970, 1, 1)]
}


def _parse_valid_datetimes(texts: list[str], max_year: int = dates.POSIX_MAX_YEAR) -> list[datetime | time]:
    """Parse `texts`, day-first unless a text is unambiguously month-first. Skip those that do not parse."""
    datetimes = []
    for text in texts:
        with suppress(ValueError, OverflowError):
            datetimes.append(
                dates.parse_datetime(text.strip(), dates.detect_day_first(text) is not False, max_year)
            )
    return datetimes


def is_date_column(column: pl.Series) -> bool:
    """Return whether a non-numeric column is temporal, or over 80% of a sample parses as dates or times."""
    if column.dtype.is_temporal():
        return column.dtype != pl.Duration
    sample = sample_non_missing(column, MISSING_DATE_TOKENS)
    candidates = sample.filter(sample.str.contains(r"\d") & sample.cast(pl.Float64, strict=False).is_null())
    return len(candidates) > 0.8 * len(sample) and len(
        _parse_valid_datetimes(candidates.to_list())
    ) > 0.8 * len(sample)


def find_unknown_zone(column: pl.Series) -> str | None:
    """Return the most frequent unknown time zone, if such zones are why `is_date_column` is false."""
    sample = sample_non_missing(column, MISSING_DATE_TOKENS)
    texts = sample.filter(sample.str.contains(r"\d:\d\d")).to_list()
    zones = [zone for text in texts if (zone := dates.find_unknown_zone(text))]
    return (
        mode(zones) if zones and len(zones) + len(_parse_valid_datetimes(texts)) > 0.8 * len(sample) else None
    )


def infer_max_year(texts: list[str], is_birth_date: bool, current_year: int) -> int:
    """Return the last year of the 100-year window for two-digit years, centered on the years of `texts`."""
    datetimes = _parse_valid_datetimes(texts, _SENTINEL_YEARS[-1])
    years = np.array([value.year for value in datetimes if isinstance(value, datetime)])
    if not len(years):
        return dates.POSIX_MAX_YEAR
    if (two_digit_mask := np.isin(years, _SENTINEL_YEARS)).any():
        years = np.unique(current_year - (current_year - years[two_digit_mask]) % 100)
        # Modulo 100, the years form one range that starts after the largest difference. It may extend into
        # the future.
        last_year = years[np.diff(years, prepend=years[-1] - 100).argmax() - 1]
        shifted = np.where(years <= last_year, years + 100, years)
        is_near_future = (
            shifted.min() <= current_year + _MAX_YEARS_TO_FIRST
            and shifted.max() <= current_year + _MAX_YEARS_TO_LAST
        )
        years = shifted if is_near_future and not is_birth_date else years
        middle_year = (years.min() + years.max()) // 2
    else:
        middle_year = min(
            np.median(years), dates.POSIX_MAX_YEAR
        )  # The median can be a placeholder such as 9999.
    max_year = max(current_year, int(middle_year) + 50)
    return min(max_year, current_year + _MAX_YEARS_TO_FIRST) if is_birth_date else max_year


def infer_date_feature(
    table: Table, name: str, day_first: bool | None, weighted_rows: Array | slice
) -> tuple[Feature, Floats]:
    """Return the column's date feature and its values in seconds since the epoch.

    The feature's `parts` are inferred from `weighted_rows`, and are empty if those dates are all equal.
    """
    column = table.get_column(name)
    texts = factorize_date_column(sample_evenly(column.drop_nulls(), 500))[0]
    sample = _parse_valid_datetimes(texts)
    if day_first is None and any(map(dates.has_day_month_order, texts)):
        day_first = infer_day_first(factorize_date_column(column)[0])
    # An unambiguous time such as 18.00.00 implies that 18.03.24 in the same column is also a time.
    time_only_mask = [isinstance(value, time) for value in sample]
    feature = Feature(
        name,
        "date",
        parts=("hour",) if sum(time_only_mask) > len(time_only_mask) / 5 else ("trend",),
        day_first=day_first,
        utc_offset=_infer_utc_offset(sample),
        has_zones=any(value.tzinfo is not None for value in sample),
        max_year=infer_max_year(texts, bool(BIRTH_DATE_NAME.search(name)), date.today().year),
        numeric=all(
            text.replace(".", "", 1).isdecimal() or text.lower() in MISSING_DATE_TOKENS for text in texts
        ),
    )
    seconds = DateReader(feature, day_first).read_timestamps(table, name)
    return replace(
        feature, parts=_select_date_parts(np.unique(seconds[weighted_rows]), feature.utc_offset is not None)
    ), seconds


def assign_reference_dates(
    features: tuple[Feature, ...], cells: Floats, weights: Array | None
) -> tuple[Feature, ...]:
    """Give each date but the first a `reference`: the preceding date whose interval to it varies least.

    Trends are clipped beyond the training range, so for later rows their difference is not the interval.
    """
    indices = [index for index, feature in enumerate(features) if "trend" in feature.parts]
    if len(indices) < 2:
        return features
    row_indices = sample_row_indices(np.ones(len(cells)) if weights is None else weights, _LINK_SAMPLE_ROWS)
    sample, updated_features = cells[np.ix_(row_indices, indices)].T, list(features)
    for position, index in enumerate(indices[1:], 1):
        first_candidate = max(0, position - _MAX_CANDIDATES)
        intervals = [
            seconds[~np.isnan(seconds)] for seconds in sample[position] - sample[first_candidate:position]
        ]
        # Skip candidates that are often missing, because the interval would be missing too.
        min_count = max(2, 0.9 * max(map(len, intervals)))
        deviations = {
            candidate: abs(seconds - np.median(seconds)).mean()
            for candidate, seconds in zip(indices[first_candidate:position], intervals, strict=True)
            if len(seconds) >= min_count
        }
        if deviations:
            reference = min(deviations, key=deviations.__getitem__)
            updated_features[index] = replace(features[index], reference=features[reference].name)
    return tuple(updated_features)


def _infer_utc_offset(datetimes: list[datetime | time]) -> int | None:
    """Return the most frequent UTC offset in seconds, or its DST variant if present, or None if all are 0.

    With the DST offset, local midnight maps to the correct date all year.
    """
    offsets = [
        int(offset.total_seconds()) for value in datetimes if (offset := value.utcoffset()) is not None
    ]
    if not any(offsets):
        return None
    modal_offset = mode(offsets)
    return modal_offset + _SECONDS_PER_HOUR if modal_offset + _SECONDS_PER_HOUR in offsets else modal_offset


def _select_date_parts(seconds: Floats, has_zones: bool) -> tuple[DatePart, ...]:
    """Return the date parts that vary enough to encode. `seconds` must be unique and sorted."""
    seconds = seconds[~np.isnan(seconds)]
    if len(seconds) < 2:
        return ()
    days = np.unique(seconds // SECONDS_PER_DAY)
    # Times of day span over 24 hours only with time zones. Spreadsheet durations also do, and 30:00 must not
    # wrap to 6:00.
    if seconds[-1] - seconds[0] <= (
        3 * SECONDS_PER_DAY if has_zones else SECONDS_PER_DAY
    ) and not _TIME_ONLY_EPOCH_DAYS.isdisjoint(days):
        return ("hour",)
    span_days, min_step_days = days[-1] - days[0], np.diff(days).min(initial=np.inf)
    times_of_day = seconds % SECONDS_PER_DAY
    # Under DST, local midnight has two times of day, which does not justify an hour feature.
    has_hours = len(np.unique(times_of_day)) > 2 or (
        len(seconds) > len(days) and times_of_day.min() < times_of_day.max()
    )
    enabled_by_part: dict[DatePart, bool | np.bool] = {
        "trend": True,
        "season": span_days >= _MIN_SEASON_SPAN_DAYS and min_step_days < 365,
        "weekday": span_days >= _MIN_WEEKDAY_SPAN_DAYS and min_step_days < 7,
        "hour": has_hours and seconds[-1] - seconds[0] >= 0.9 * SECONDS_PER_DAY,
    }
    return tuple(part for part, is_enabled in enabled_by_part.items() if is_enabled)
