"""Find a table's event time or repeating identifier, from its column names and values."""

# ruff: noqa: SIM905

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl

from margrave.arrays import Array, Floats, Indices
from margrave.dataset import excluded_columns
from margrave.dataset.dataset import Dataset
from margrave.dataset.date_inference import BIRTH_DATE_NAME, infer_date_feature, is_date_column
from margrave.dataset.split import Split
from margrave.dataset.type_heuristics import MAX_LOW_CARDINALITY
from margrave.dataset.type_inference import InferredColumn, UnusableColumn
from margrave.errors import InputError
from margrave.io.numeric_columns import factorize, is_missing, sample_non_missing, to_string_series
from margrave.io.table import Table
from margrave.parsing.dates import SECONDS_PER_DAY

# New rows usually come from new instances of these.
_ENTITY_WORDS = frozenset(
    "applicant author borrower client cust customer employee individual machine participant patient person "
    "player respondent serial speaker student subj subject user visitor writer".split()
)
# The same, but these can name a measurement, such as engine or family size, unless an ID suffix follows.
_AMBIGUOUS_ENTITY_WORDS = frozenset(
    "account animal device driver engine family household member sensor session vehicle".split()
)
# New rows usually have the known values of these.
_CATEGORY_WORDS = frozenset(
    "area branch brand campaign category channel city class country currency department dept district item "
    "language level location market model plan product region role segment shop site source state status store "
    "tier type vendor warehouse zone".split()
)
_ID_SUFFIXES = ("id", "uuid", "guid", "identifier", "no", "nr", "nbr", "num", "number", "key", "code", "name")
# These dates describe the row's subject, rather than when the row was recorded.
_ATTRIBUTE_DATE_WORDS = frozenset(
    "built due enrolled enrollment established expiration expires expiry first founded hire hired join joined "
    "joining last manufactured maturity modified next previous registered registration renewal signed signup "
    "since until updated".split()
)
_MIN_GROUPS, _MIN_REPEATED_FRACTION = 5, 0.05
# Intraclass correlations of the target: to count as a group without an entity name, and to outrank a time.
_MIN_CORRELATION, _DOMINANT_CORRELATION = 0.3, 0.5
_MIN_TIME_ROWS, _MIN_DISTINCT_TIMES, _MAX_MISSING_TIME_FRACTION = 30, 6, 0.05
_MIN_SORTED_FRACTION = 0.95
# Unsorted dates whose central 90% span more than this are like birth dates, whatever their name.
_MAX_UNSORTED_SPAN_SECONDS = 25 * 365 * SECONDS_PER_DAY


class Identifier(NamedTuple):
    split: Split
    correlation: float  # the target's intraclass correlation


def _has_entity_name(name: str) -> bool:
    """Return whether `name` is like patient, subject#, userid or customer_no, but not customer_age."""
    words = excluded_columns.tokenize_name(name)
    joined_words = "".join(words)
    stems = [joined_words.removesuffix(suffix) for suffix in _ID_SUFFIXES if joined_words.endswith(suffix)]
    if excluded_columns.is_id_name(name):
        stems += words[-2:]
    return joined_words in _ENTITY_WORDS or not (_ENTITY_WORDS | _AMBIGUOUS_ENTITY_WORDS).isdisjoint(stems)


def _encode_identifier(column: pl.Series) -> Indices:
    """Return group codes. A missing value, or a placeholder in most rows, gives each row its own code."""
    unique_values, codes = factorize(to_string_series(column))
    # Ranks, because the order of `unique_values` is not deterministic.
    ranks = np.append(unique_values.rank("ordinal").to_numpy(), 0).astype(np.int64)
    is_unknown = np.append(is_missing(unique_values).to_numpy(), True)
    is_unknown |= np.bincount(codes, minlength=len(ranks)) > len(codes) / 2
    return np.where(is_unknown[codes], len(ranks) + np.arange(len(codes)), ranks[codes])


def _compute_intraclass_correlation(groups: Indices, targets: Array, is_classification: bool) -> float:
    """Return 1 - (disagreement of targets within a group) / (disagreement overall), for contiguous `groups`."""
    sizes = np.bincount(groups)
    if is_classification:
        pairs, pair_counts = np.unique(targets * len(sizes) + groups, return_counts=True)
        within_sum = len(groups) - (pair_counts**2 / sizes[pairs % len(sizes)]).sum()
        variance = 1 - ((np.bincount(targets) / len(groups)) ** 2).sum()
    else:
        values = targets / (abs(targets).max() or 1.0)
        within_sum = ((values - (np.bincount(groups, values) / sizes)[groups]) ** 2).sum()
        variance = values.var()
    return float(1 - within_sum / (len(groups) - len(sizes)) / variance) if variance > 0 else 0.0


class SplitColumnFinder:
    """Searches the columns in `columns`, in which None is a column that was dropped without being parsed."""

    def __init__(
        self,
        table: Table,
        columns: Mapping[str, InferredColumn | UnusableColumn | None],
        type_overrides: Mapping[str, str],
        dataset: Dataset,
        day_first: bool | None,
    ) -> None:
        self._table, self._columns, self._type_overrides = table, columns, type_overrides
        self._dataset, self._day_first = dataset, day_first
        self._rows = np.flatnonzero(dataset.get_sample_weights())

    def find_split(self, kind: str) -> Split | None:
        """Return the best split by a column, of `kind` unless that is "auto", or None if there is none."""
        identifiers = [] if kind == "time" else filter(None, map(self._check_identifier, self._columns))
        identifier = max(identifiers, key=lambda candidate: candidate.correlation, default=None)
        if identifier and identifier.correlation >= _DOMINANT_CORRELATION:
            return identifier.split
        time_split = None if kind == "group" else self._find_time_split()
        return time_split or (identifier.split if identifier else None)

    def _check_identifier(self, name: str) -> Identifier | None:
        column, cells = self._columns[name], self._table.get_column(name)
        has_entity_name = _has_entity_name(name)
        has_id_name = excluded_columns.is_id_name(name) and _CATEGORY_WORDS.isdisjoint(
            excluded_columns.tokenize_name(name)
        )
        if column is None:
            is_personal = cells.dtype == pl.String and excluded_columns.detect_pii(cells) is not None
        else:
            is_personal = column.exclusion_reason in excluded_columns.PII_PATTERNS
        if not has_entity_name and (name in self._type_overrides or not (has_id_name or is_personal)):
            return None
        if isinstance(column, InferredColumn) and (
            column.feature.type not in ("number", "category") or (column.cells % 1 > 0).any()
        ):
            return None
        if not _is_scalar_column(cells):
            return None
        all_groups = _encode_identifier(cells)
        _, groups, sizes = np.unique(all_groups[self._rows], return_inverse=True, return_counts=True)
        repeated_sizes, classes = sizes[sizes > 1], self._dataset.classes
        # A few words, such as a subject of "art" or "law", or a device of "phone", are categories.
        is_code = has_id_name or sample_non_missing(cells).str.contains(r"\d").all()
        min_groups = _MIN_GROUPS if has_entity_name and is_code else MAX_LOW_CARDINALITY + 1
        if (
            len(repeated_sizes) < min_groups
            or repeated_sizes.sum() < _MIN_REPEATED_FRACTION * len(groups)
            or len(sizes) < 2 * len(classes or ())  # a class in one group could never be predicted
        ):
            return None
        targets = self._dataset.targets
        correlation = (
            0.0
            if targets is None
            else _compute_intraclass_correlation(groups, targets[self._rows], bool(classes))
        )
        if not (is_personal or (has_entity_name and is_code)) and correlation < _MIN_CORRELATION:
            return None
        reason = f"a repeating identifier, with {len(sizes):,} values in {len(groups):,} rows"
        return Identifier(Split("group", name, reason, groups=all_groups), correlation)

    def _iterate_dates(self) -> Iterator[tuple[str, Floats]]:
        """Yield the name and timestamps of each date column, other than birth dates and times of day."""
        for name, column in self._columns.items():
            if BIRTH_DATE_NAME.search(name):
                continue
            if column is None and _is_scalar_column(cells := self._table.get_column(name)):
                with suppress(InputError):
                    if not cells.dtype.is_numeric() and is_date_column(cells):
                        column = InferredColumn(
                            *infer_date_feature(self._table, name, self._day_first, self._rows)
                        )
            if isinstance(column, InferredColumn) and "trend" in column.feature.parts:
                yield name, column.cells

    def _find_time_split(self) -> Split | None:
        """Return a split by the first date that the rows are sorted by, else by the first other event time."""
        unsorted_split = None
        for name, all_times in self._iterate_dates():
            times = all_times[self._rows]
            times = times[~np.isnan(times)]
            if len(times) < max(_MIN_TIME_ROWS, (1 - _MAX_MISSING_TIME_FRACTION) * len(self._rows)):
                continue
            counts = np.unique(times, return_counts=True)[1]
            if len(counts) < _MIN_DISTINCT_TIMES or counts.max() > len(times) / 2:
                continue
            # Rows without a time are never validated.
            all_times = np.nan_to_num(all_times, nan=times.min())
            steps = np.diff(times)
            if max((steps > 0).sum(), (steps < 0).sum()) >= _MIN_SORTED_FRACTION * np.count_nonzero(steps):
                return Split("time", name, "an event time that orders the rows", times=all_times)
            if (
                unsorted_split is None
                and _ATTRIBUTE_DATE_WORDS.isdisjoint(excluded_columns.tokenize_name(name))
                and np.ptp(np.quantile(times, [0.05, 0.95])) <= _MAX_UNSORTED_SPAN_SECONDS
            ):
                unsorted_split = Split("time", name, "an event time", times=all_times)
        return unsorted_split


def _is_scalar_column(cells: pl.Series) -> bool:
    return not (cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object, pl.Null, pl.Duration))
