"""The example instance of a served model: a plausible row that equals no training row."""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import date, timedelta, timezone
from itertools import filterfalse, islice
from typing import Any

import numpy as np

from margrave.arrays import Array, Floats, Indices, Matrix, to_dense
from margrave.encoding.features import Feature
from margrave.encoding.layout import FeatureLayout
from margrave.encoding.transforms import sample_row_indices, select_columns
from margrave.parsing.dates import EPOCH, SECONDS_PER_DAY, to_timestamp

# A value that occurs in fewer training rows could identify a person.
MIN_PUBLIC_ROW_COUNT = 5
MAX_PUBLIC_CATEGORY_COUNT = 32
EXAMPLE_TEXT = "Your text here"

_MAX_SAMPLE_VALUES, _MAX_SAMPLE_ROWS = 2**15, 128
_NEIGHBOR_COUNT = 9
_MAX_SPARSE_ENTRIES = 12
_MAX_ATTEMPTS = 60
_NOON_SECONDS = SECONDS_PER_DAY / 2
_PLACEHOLDER_DATE = to_timestamp(date(2000, 1, 1))

ExampleValues = dict[int, float | None]


def find_public_category_columns(nonzero_counts: Floats, layout: FeatureLayout) -> tuple[int, ...]:
    """Return the one-hot columns that may be published. `nonzero_counts` holds a row count per column."""
    return tuple(
        column
        for index, feature in layout.get_features_of_type("category")
        if len(feature.categories) + len(feature.rare) <= MAX_PUBLIC_CATEGORY_COUNT
        for column in range(layout.column_offsets[index], layout.get_column_slice(index).stop)
        if round(nonzero_counts[column]) >= MIN_PUBLIC_ROW_COUNT
    )


@np.errstate(all="ignore")  # Constant columns divide by zero, and huge ones overflow.
def synthesize_example(
    matrix: Matrix,
    weights: Floats,
    layout: FeatureLayout,
    nonzero_counts: Floats,
    public_columns: Sequence[int],
    sparse: bool,
) -> ExampleValues:
    """Return the example's nonzero parsed values by feature index, with None for a missing value.

    `nonzero_counts` holds a row count per encoded column. Texts and vectors are never copied from rows; a
    vector feature has an entry only if its mean may not be published.
    """
    feature_indices = (
        _find_most_frequent_columns(nonzero_counts, int(np.count_nonzero(weights)))
        if sparse
        else np.arange(layout.feature_count)
    )
    row_indices = sample_row_indices(
        weights, max(2 * _NEIGHBOR_COUNT, min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // len(feature_indices)))
    )
    sample = _decode_rows(matrix[row_indices], layout, feature_indices, public_columns)
    numeric_mask = np.ones(len(feature_indices), dtype=bool)
    numeric_mask[[index for index, _ in layout.categorical_features]] = False
    # Zeros are absent entries in sparse data, and the example should have some entries.
    if sparse:
        sample = np.where((sample == 0) & sample.any(axis=0), np.nan, sample)
    redacted_mask = _redact_low_count_columns(sample, layout, sparse)
    representative = _compute_representative_row(sample, numeric_mask)
    steps = _compute_rounding_steps(sample, representative)
    for index, feature in layout.get_features_of_type("date"):
        steps[index] = SECONDS_PER_DAY if "hour" not in feature.parts else 60
    identifying_mask = numeric_mask & ~redacted_mask & _is_rare(representative, sample)
    representative[identifying_mask] = _anonymize_values(
        representative[identifying_mask], sample[:, identifying_mask], steps[identifying_mask]
    )

    matches_training_row = _make_training_row_predicate(
        matrix, weights, layout, feature_indices, np.isnan(representative)
    )
    candidates = islice(_generate_candidates(representative, sample, steps, numeric_mask), _MAX_ATTEMPTS)
    parsed_values = next(filterfalse(matches_training_row, candidates), None)
    if parsed_values is None:  # Every candidate equals a training row.
        parsed_values = representative
        # A missing value distinguishes the example from every row, unless the column is constant and
        # imputation would restore that value.
        is_constant = numeric_mask[0] and (sparse or (sample[:, 0] == parsed_values[0]).all())
        if not layout.block_features and not np.isnan(parsed_values).any():
            parsed_values[0] = parsed_values[0] + steps[0] if is_constant else np.nan
    nonzero_indices = np.flatnonzero(parsed_values)
    pairs = zip(
        feature_indices[nonzero_indices].tolist(), parsed_values[nonzero_indices].tolist(), strict=True
    )
    return {index: None if math.isnan(value) else value for index, value in pairs}


def to_json_value(feature: Feature, parsed_value: float | None) -> Any:
    """Convert a `parsed_value` of `feature` to its JSON input form."""
    if feature.type == "text":
        return EXAMPLE_TEXT
    if parsed_value is None:
        return None
    if feature.type == "date":
        return _format_date(feature, parsed_value)
    if feature.type == "number":
        return int(parsed_value) if parsed_value % 1 == 0 and abs(parsed_value) < 2**53 else parsed_value
    return (feature.categories or (False, True))[int(parsed_value)]


def _format_date(feature: Feature, seconds: float) -> str:
    value = EPOCH + timedelta(seconds=seconds)
    if feature.utc_offset is not None:
        value = value.replace(tzinfo=timezone(timedelta(seconds=feature.utc_offset)))
    if "trend" not in feature.parts:
        return value.timetz().isoformat()
    is_date_only = value.tzinfo is None and not seconds % SECONDS_PER_DAY and "hour" not in feature.parts
    return (value.date() if is_date_only else value).isoformat()


def _find_most_frequent_columns(nonzero_counts: Floats, row_count: int) -> Indices:
    entry_count = min(
        _MAX_SPARSE_ENTRIES, max(1, math.ceil(round(nonzero_counts.sum() / max(row_count, 1), 9)))
    )
    eligible_columns = np.flatnonzero(nonzero_counts.round() >= MIN_PUBLIC_ROW_COUNT)
    most_frequent = eligible_columns[
        np.argsort(-nonzero_counts[eligible_columns].round(), kind="stable")[:entry_count]
    ]
    return np.sort(most_frequent) if len(eligible_columns) else np.zeros(1, np.int64)


def _redact_low_count_columns(sample: Floats, layout: FeatureLayout, sparse: bool) -> Array:
    """Overwrite the columns of `sample` with so few values that their mean could disclose a row.

    Return the mask of those columns.
    """
    low_count_mask = np.count_nonzero(~np.isnan(sample), axis=0) < MIN_PUBLIC_ROW_COUNT
    low_count_mask[layout.one_hot_indices] = False  # `sample` contains only public categories.
    placeholders = np.ones(sample.shape[1])
    placeholders[[index for index, _ in layout.get_features_of_type("date")]] = _PLACEHOLDER_DATE
    is_mostly_missing = len(sample) >= MIN_PUBLIC_ROW_COUNT and not sparse
    sample[:, low_count_mask] = np.nan if is_mostly_missing else placeholders[low_count_mask]
    return low_count_mask


def _is_rare(values: Floats, sample: Floats) -> Array:
    """Return, per column, whether its value occurs in `sample`, but in under `MIN_PUBLIC_ROW_COUNT` rows."""
    counts = (sample == values).sum(axis=0)
    return (counts > 0) & (counts < MIN_PUBLIC_ROW_COUNT)


def _anonymize_values(values: Floats, sample: Floats, steps: Floats) -> Floats:
    """Replace each value by the rounded mean of its nearest values in `sample`, incremented while it is rare.

    Rounding alone would leave a date or an integer unchanged.
    """
    sorted_by_distance = np.take_along_axis(sample, abs(sample / 2 - values / 2).argsort(axis=0), axis=0)
    values = _round_to_steps(
        (sorted_by_distance[:MIN_PUBLIC_ROW_COUNT] / MIN_PUBLIC_ROW_COUNT).sum(axis=0), steps
    )
    for _ in sample:
        if not (rare_mask := _is_rare(values, sample)).any():
            break
        values = _round_to_steps(values + steps * rare_mask, steps)
    return values


def _decode_rows(
    rows: Matrix, layout: FeatureLayout, feature_indices: Indices, public_columns: Sequence[int]
) -> Floats:
    """Convert encoded `rows` back to parsed values, with NaN for a private category."""
    parsed_values = to_dense(
        select_columns(rows, feature_indices if layout.is_one_to_one else layout.column_offsets[:-1])
    )
    for index, _ in layout.block_features:
        parsed_values[~np.isnan(parsed_values[:, index]), index] = 0
    for index, feature in layout.get_features_of_type("date"):
        if "trend" not in feature.parts:
            parsed_values[:, index] = _NOON_SECONDS
    if len(layout.one_hot_indices):
        parsed_values[:, layout.one_hot_indices] = np.nan
        public_indices = np.array(public_columns, dtype=np.int64)
        row_indices, match_indices = np.nonzero(to_dense(select_columns(rows, public_indices)) == 1)
        category_features = (
            layout.column_offsets.searchsorted(public_indices[match_indices], side="right") - 1
        )
        parsed_values[row_indices, category_features] = (
            public_indices[match_indices] - layout.column_offsets[category_features]
        )
    return parsed_values


def _compute_lower_medians(parsed_values: Floats) -> Floats:
    """Return each column's lower median, ignoring NaN."""
    present_counts = np.count_nonzero(~np.isnan(parsed_values), axis=0)
    return np.sort(parsed_values, axis=0)[
        np.maximum(present_counts - 1, 0) // 2, np.arange(parsed_values.shape[1])
    ]


def _compute_representative_row(sample: Floats, numeric_mask: Array) -> Floats:
    """Return the medians of the rows nearest the most central row of `sample`.

    Unlike the medians of all rows, these preserve the dependencies between features.
    """
    medians = _compute_lower_medians(sample)
    value_ranges = np.fmax.reduce(sample) - np.fmin.reduce(sample)

    def compute_distances(parsed_values: Floats) -> Floats:
        differences = np.where(
            numeric_mask, abs(sample - parsed_values) / value_ranges, sample != parsed_values
        )
        return np.where(sample == parsed_values, 0, np.fmin(differences, 1)).sum(axis=1)

    central_row = sample[compute_distances(medians).argmin()]
    neighbors = sample[np.argsort(compute_distances(central_row), kind="stable")[:_NEIGHBOR_COUNT]]
    representative = np.where(numeric_mask, _compute_lower_medians(neighbors), central_row)
    return np.where(np.isnan(representative), medians, representative)


def _compute_rounding_steps(sample: Floats, representative: Floats) -> Floats:
    """Return a power of ten per column: about 1% of its range, and no finer than its values' precision."""
    half_range = np.fmax.reduce(sample) / 2 - np.fmin.reduce(sample) / 2
    half_range = np.where(half_range > 0, half_range, abs(representative))
    exponents = np.floor(np.log10(np.where(half_range > 0, half_range, 1) / 25)).clip(-300, 300)
    for decimals in 2, 1, 0:
        is_rounded = ~(abs(sample.round(decimals) - sample) > 0).any(axis=0)
        exponents = np.where(is_rounded, np.maximum(exponents, -decimals), exponents)
    return 10.0**exponents


def _round_to_steps(values: Floats, steps: Floats) -> Floats:
    """Round `values` to multiples of `steps`, avoiding the floating-point error of multiplying by 0.1."""
    multiples = np.round(values / steps)
    rounded = np.where(steps < 1, multiples / np.round(1 / steps), multiples * steps)
    return np.where(np.isinf(rounded), values, rounded)


def _generate_candidates(
    representative: Floats, sample: Floats, steps: Floats, numeric_mask: Array
) -> Iterator[Floats]:
    """Yield `representative`, then copies with one value changed, highest-cardinality columns first."""
    yield representative
    distinct_counts = np.count_nonzero(np.diff(np.sort(sample, axis=0), axis=0) > 0, axis=0)
    for index in np.argsort(-distinct_counts, kind="stable").tolist():
        values, counts = np.unique(sample[:, index][~np.isnan(sample[:, index])], return_counts=True)
        alternatives = values[counts >= MIN_PUBLIC_ROW_COUNT] if numeric_mask[index] else values
        if numeric_mask[index] and len(alternatives) < len(values):
            nearby_values = _round_to_steps(
                representative[index] + steps[index] * np.array([1, -1, 2, -2, 3, -3]), steps[index]
            )
            valid_mask = (
                (values[0] <= nearby_values) & (nearby_values <= values[-1]) & ~np.isin(nearby_values, values)
            )
            alternatives = np.append(nearby_values[valid_mask], alternatives)
        for value in alternatives[:8]:
            yield np.where(np.arange(len(representative)) == index, value, representative)


def _make_training_row_predicate(
    matrix: Matrix, weights: Floats, layout: FeatureLayout, feature_indices: Indices, missing_mask: Array
) -> Callable[[Floats], bool]:
    """Return a predicate that tests whether a row of parsed values equals a training row.

    It compares one projection per row, to avoid a pass over `matrix` for each candidate.
    """
    columns = feature_indices if layout.is_one_to_one else np.arange(layout.width)
    direction = np.zeros(layout.width)
    direction[columns] = np.sin(columns + 1.0) / len(columns)
    # Ignore missing, text and vector features, which cannot distinguish the example from a training row.
    for index in [*feature_indices[missing_mask], *(index for index, _ in layout.block_features)]:
        direction[slice(*layout.column_offsets[index : index + 2])] = 0
    projections, direction = (matrix @ direction)[weights > 0], direction[columns]

    def is_training_row(parsed_values: Floats) -> bool:
        row = np.nan_to_num(to_dense(layout.expand(parsed_values[None]))[0])
        return bool((abs(projections - row @ direction) <= 1e-13 * (abs(row) @ abs(direction))).any())

    return is_training_row
