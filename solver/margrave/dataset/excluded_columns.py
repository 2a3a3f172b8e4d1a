"""Heuristics that exclude columns from training, and the exclusion reasons shown in a model's summary."""

import re

import numpy as np
import polars as pl

from margrave.arrays import Array, Floats, Indices
from margrave.io.numeric_columns import sample_non_missing
from margrave.parsing.dates import SECONDS_PER_DAY, TIMESTAMP_RANGES, YYYYMMDD_RANGE

DROPPED = "dropped on request"
EMPTY = "empty"
CONSTANT = "constant"
IDENTIFIER = "identifier"
ROW_NUMBER = "row number"
HIGH_CARDINALITY_TEXT = "free text or identifier"
NESTED = "lists or binary data"
TRUNCATED_VECTORS = "vectors truncated with '...'; export every element, as array.tolist() does"
MALFORMED_VECTORS = "lists of numbers that are not vectors; write each as [0.1, 0.2], all of one length"

_NUMBER = r"(?:np\.\w+\()?[-+]?\d*\.?\d+\.?(?:[eE][-+]?\d+)?\)?"
# Two numbers after an opening bracket, as in "tensor([1, 2", or three decimal numbers without one.
_NUMBER_LIST = (
    rf"^[\w.]*[\[({{][\[\s]*{_NUMBER}[\s,;]+{_NUMBER}"
    r"|^(?:-?\d+\.\d+(?:[eE][-+]?\d+)?(?:[\s,;|]+|$)){3}"
)

PII_PATTERNS = {
    "e-mail addresses": r"^([^@]*<|mailto:)?[^@\s]+@[^@\s]+\.\p{L}{2,}>?$",
    "UUIDs or hashes": r"^(urn:uuid:|\{)?([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(0x)?[0-9a-f]{24,})\}?$",
    "network addresses": (
        r"^((\d{1,3}\.){3}\d{1,3}([:/]\d+)?|([0-9a-f]{2}[:-]){5}[0-9a-f]{2}|[0-9a-f:]*::[0-9a-f:]+"
        r"|([0-9a-f]{1,4}:){7}[0-9a-f]{1,4})$"
    ),
    "phone or account numbers": (
        r"^(\+\d[-\d ()./]{7,}|\(\d{2,5}\)[-\d .]{6,}|0\d{1,4}[- /][-\d ]{6,}|0\d{9,}|\d{3}[-.]\d{2,3}[-.]\d{4}"
        r"|(1-|001-)\d{3}-\d{3}-\d{4}|\d{3} \d{3} \d{4}|\d{3}-\d{4}"
        r"|\d{4}([- ]\d{4,6}){2,3}|[a-z]{2}\d\d( ?[a-z\d]{4}){3,7} ?[a-z\d]{0,3})"
        r"( ?(x|ext\.? ?)\d+)?$"
    ),
    "street addresses": (
        r"^\d+[a-z]?,? (\S+ ){1,4}"
        r"(st|street|rd|road|ave|avenue|blvd|boulevard|ln|lane|dr|drive|way|ct|court|pl|place)\b"
        r"|^\S*(stra(ss|ß)e|str\.|weg|gasse|platz|allee|straat|gatan) \d+|^\d+,? (rue|avenue|boulevard) "
    ),
}
_PII_WORDS = {"phone", "telephone", "tel", "mobile", "fax", "msisdn", "ssn", "iban", "card", "account"}
_NUMBER_WORDS = {"no", "nr", "num", "number"}
_NAME_WORDS = {
    "name",
    "names",
    "surname",
    "firstname",
    "lastname",
    "fullname",
    "username",
    "address",
    "street",
}
# After one of these words, "name" denotes a product title rather than a person's name.
_PRODUCT_WORDS = {"product", "item", "article", "listing", "course", "recipe", "dish"}
_ID_WORDS = {"id", "uuid", "guid", "identifier"}
# Column names that always denote a row index, even if the rows were shuffled later.
_ROW_INDEX_NAME = re.compile(r"index|idx|level0|row(names?|no|nr|num|number|index|idx)?")
_COUNTER_WORDS = {"idx", "row", "rownum", "rownames", "rownumber", "key", "serial", *_NUMBER_WORDS}
# A name that ends in "id", such as CUSTOMERID, is an identifier unless it ends in one of these.
_NON_ID_SUFFIXES = (
    "paid",
    "acid",
    "bid",
    "lipid",
    "fluid",
    "solid",
    "liquid",
    "grid",
    "valid",
    "humid",
    "oid",
)
_TIME_WORDS = {"date", "time", "timestamp", "datetime", "ts", "epoch", "created", "updated", "at", "day"}
_DURATION_WORDS = {"duration", "elapsed", "runtime", "length", "spent"}
_SERIAL_DATE_RANGE = (20_000, 73_000)
# Salaries also fall in _SERIAL_DATE_RANGE, so the column name must indicate a date.
_DATE_WORDS = {"date", "datetime", "timestamp", "datum", "fecha", "dob", "birthday"}
_EVENT_WORDS = {
    "at",
    "on",
    "since",
    "until",
    "created",
    "updated",
    "modified",
    "joined",
    "hired",
    "born",
    "signup",
}
# A column with few unique URLs, such as landing pages, is an ordinary categorical column.
_MAX_URL_CATEGORIES = 32
_MIN_ROWS = 5
_MIN_SEQUENCE_ROWS = 10


def tokenize_name(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()) or [""]


def is_id_name(name: str) -> bool:
    words = tokenize_name(name)
    return words[0] in _ID_WORDS or words[-1] in _ID_WORDS


def _is_date_name(words: list[str]) -> bool:
    return (
        not _DATE_WORDS.isdisjoint(words)
        or words[-1] in _EVENT_WORDS
        or words[-1].endswith(("date", "datum"))
        or words in (["day"], ["when"])
    )


def is_name_or_address_field(name: str) -> bool:
    words = tokenize_name(name)
    is_product_name = words[-1] == "name" and len(words) > 1 and words[-2] in _PRODUCT_WORDS
    return not _NAME_WORDS.isdisjoint(words) and not is_product_name


def is_duration_name(name: str) -> bool:
    return not _DURATION_WORDS.isdisjoint(tokenize_name(name))


def detect_pii(column: pl.Series) -> str | None:
    """Return the exclusion reason if the cells identify people or devices, which a model would memorize."""
    sample = sample_non_missing(column).str.to_lowercase()
    if not sample.str.contains(r"[\d@/.]").any():
        return None
    if sample.filter(sample.str.contains(r"^(https?://|www\.)\S+$")).n_unique() > _MAX_URL_CATEGORIES:
        return "network addresses"
    # A decimal number with a plus sign must not match the phone number pattern.
    sample = sample.str.replace(r"^\+\d+\.\d+$", "0")
    return next(
        (
            reason
            for reason, pattern in PII_PATTERNS.items()
            if sample.str.contains(pattern).sum() > len(sample) / 2
        ),
        None,
    )


def diagnose_malformed_vectors(column: pl.Series) -> str | None:
    """Return the exclusion reason if most cells are lists of numbers, given that they do not parse as vectors."""
    sample = sample_non_missing(column)
    is_mostly_digits = sample.str.count_matches(r"\d") > sample.str.count_matches(r"\p{L}") / 2
    lists = sample.filter(sample.str.contains(_NUMBER_LIST) & is_mostly_digits)
    if len(lists) <= len(sample) / 2:
        return None
    return TRUNCATED_VECTORS if lists.str.contains(r"\.\.\.|…").any() else MALFORMED_VECTORS


def has_high_cardinality(counts: Array) -> bool:
    """Return whether values rarely repeat. `counts` has the row count of each unique value."""
    unique_count, cell_count = np.count_nonzero(counts), counts.sum()
    return bool(unique_count == cell_count >= _MIN_ROWS or unique_count > max(20, cell_count / 2))


def is_numeric_date_column(name: str, values: Floats) -> bool:
    """Return whether `values` are Unix timestamps, spreadsheet serial dates, or YYYYMMDD integers."""
    min_value, max_value = np.fmin.reduce(values), np.fmax.reduce(values)
    if not min_value >= _SERIAL_DATE_RANGE[0] or is_id_name(name):
        return False
    words = tokenize_name(name)
    if any(
        range_start <= min_value and max_value <= range_end
        for range_start, range_end in TIMESTAMP_RANGES.values()
    ):
        return not _TIME_WORDS.isdisjoint(words)
    if max_value <= _SERIAL_DATE_RANGE[1]:
        return _is_date_name(words) or _has_time_of_day_fractions(values[~np.isnan(values)])
    return (
        YYYYMMDD_RANGE[0] <= min_value
        and max_value <= YYYYMMDD_RANGE[1]
        and _is_yyyymmdd(values[~np.isnan(values)])
    )


def get_numeric_exclusion_reason(
    name: str, values: Floats, row_numbers: Indices, is_unnamed: bool
) -> str | None:
    """Return why a numeric column is excluded, or None. `row_numbers` are source positions and may skip rows."""
    min_value, max_value = np.fmin.reduce(values), np.fmax.reduce(values)
    if np.isnan(min_value):
        return EMPTY
    if min_value == max_value:
        return CONSTANT
    if min_value % 1 or max_value % 1:
        return None
    # Hashes, and -1 for "unknown", can be negative.
    if is_id_name(name) and not (values % 1 > 0).any():
        return IDENTIFIER
    return None if min_value < 0 else _get_integer_exclusion_reason(name, values, row_numbers, is_unnamed)


def _get_integer_exclusion_reason(
    name: str, values: Floats, row_numbers: Indices, is_unnamed: bool
) -> str | None:
    words = ["unnamed"] if is_unnamed else tokenize_name(name)
    min_value, max_value = np.nanmin(values), np.nanmax(values)
    stem = words[:-1] if words[-1] in _NUMBER_WORDS and len(words) > 1 else words
    has_pii_name = stem[-1] in _PII_WORDS and (stem[-1] not in ("card", "account") or stem is not words)
    if has_pii_name and min_value >= 10**6 and not (values % 1 > 0).any():
        return "phone or account numbers"
    is_unnamed = words[0] == "unnamed" or name == "#" or name.startswith("__index_level")
    # The index of concatenated frames restarts with each frame.
    is_index = is_unnamed and name != "#" and min_value <= 1
    if is_index and len(np.unique(values)) > _MIN_SEQUENCE_ROWS and not (values % 1).any():
        return ROW_NUMBER
    if len(values) < _MIN_ROWS or max_value - min_value < len(values) - 1:
        return None
    if len(values) >= _MIN_SEQUENCE_ROWS and values[0] == min_value and values[-1] == max_value:
        steps = np.diff(values)
        if (
            min_value <= row_numbers[0] + 1
            and ((steps >= 1) & (steps <= np.diff(row_numbers)) & (steps % 1 == 0)).all()
        ):
            return ROW_NUMBER
    has_row_index_name = is_unnamed or _ROW_INDEX_NAME.fullmatch("".join(words))
    has_counter_name = words[-1] in _COUNTER_WORDS
    has_id_suffix = words[-1].endswith("id") and not words[-1].endswith(_NON_ID_SUFFIXES)
    if (
        not (has_counter_name or has_row_index_name or has_id_suffix)
        or (values % 1).any()
        or len(np.unique(values)) < len(values)
    ):
        return None
    if has_row_index_name:
        return ROW_NUMBER
    return IDENTIFIER if has_id_suffix or (np.diff(values) > 0).all() else None


def is_possible_id_column(values: Floats) -> bool:
    """Return whether `values` are large, mostly unique integers. Prices are too, so this only warrants a note."""
    return bool(
        len(values) >= _MIN_SEQUENCE_ROWS
        and values.min() >= 10_000
        and not (values % 1).any()
        and len(np.unique(values)) > 0.9 * len(values)
    )


def _is_yyyymmdd(values: Floats) -> bool:
    month, day = values // 100 % 100, values % 100
    if (values % 1).any():
        return False
    return len(values) >= _MIN_ROWS and bool(((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)).all())


def _has_time_of_day_fractions(days: Floats) -> bool:
    """Return whether `days` have long fractions that are all multiples of one second, as serial dates do."""
    seconds = days * SECONDS_PER_DAY
    long_fraction_mask = abs(days - days.round(4)) > 1e-7
    return len(np.unique((days[long_fraction_mask] % 1).round(6))) >= _MIN_SEQUENCE_ROWS and bool(
        (abs(seconds - seconds.round()) < 0.05).all()
    )
