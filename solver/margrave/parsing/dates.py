"""Parsing of dates and times in many formats, and conversion to seconds since the Unix epoch.

General-purpose parsers such as dateutil are unsuitable: they accept non-dates such as "41" and "1.2.10", and
ignore unknown time zones.
"""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from functools import lru_cache

SECONDS_PER_DAY = 86_400
SECONDS_PER_YEAR = 365.2425 * SECONDS_PER_DAY
EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = EPOCH.replace(tzinfo=UTC)

# The Unix timestamps of the years 1990 to 2100, by units per second (s, ms, µs, ns).
TIMESTAMP_RANGES = {unit: (6.3e8 * unit, 4.1e9 * unit) for unit in (1, 1e3, 1e6, 1e9)}
YYYYMMDD_RANGE = 1900_01_01, 2100_12_31
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_MAX_TEXT_LENGTH = 80
# Two-digit years are 1969 to 2068 in POSIX.
POSIX_MAX_YEAR = 2068

_MONTH_NAMES = (
    "january januar janvier enero|february februar février febrero|march märz mrz mars marzo|"
    "april avril abril|may mai mayo|june juni juin junio|july juli juillet julio|august août agosto|"
    "september septembre septiembre|october oktober octobre octubre|november novembre noviembre|"
    "december dezember décembre diciembre"
)
_MONTH_NUMBERS = {
    name[:length]: number
    for number, names in enumerate(_MONTH_NAMES.split("|"), 1)
    for name in names.split()
    for length in (3, 4, None)
}
# UTC offsets in hours. Ambiguous abbreviations, such as IST, are rejected.
_UTC_OFFSET_HOURS = {
    "z": 0,
    "utc": 0,
    "gmt": 0,
    "wet": 0,
    "west": 1,
    "cet": 1,
    "cest": 2,
    "eet": 2,
    "eest": 3,
    "jst": 9,
}
_UTC_OFFSET_HOURS |= {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}

_TIME_PATTERN = re.compile(
    r"(?:^|(?<=[\st_])|(?<=\d{4}:))"
    r"(?P<hour>[01]?\d|2[0-4])"
    r"(?:(?:[:h]|\.(?=\d\d\.\d\d$))(?P<minute>[0-5]\d)(?:[:.](?P<second>[0-6]\d(?:[.,]\d+)?))?|(?= ?[ap]\.?m))"
    r"(?: ?(?P<meridiem>[ap])\.?m\b\.?)?"
    r"(?: ?(?P<zone>z|[a-z]{3,4})(?![a-z]))?"
    r"(?: ?(?P<sign>[-+])(?P<offset_hours>\d\d?)(?::?(?P<offset_minutes>\d\d))?"
    r"(?: [a-z]{3,4}$| ?\[.*\]| \(.*\))?)?"
)
_ZONE_NAME_PATTERN = re.compile(
    r"(?<=\d:\d\d)(?:\.\d+)?(?: ?[AP]M)? (?![AP]M\b)([A-Z][a-z]+/[\w/]+|[A-Z]{2,5}\b)"
)
DOTTED_PATTERN = re.compile(r"\d\d?\.\d\d?\.\d\d")
_IGNORED_WORDS_PATTERN = re.compile(
    r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d)(st|nd|rd|th|t$)|\b(of|at|de)\b"
)
_DAY_MONTH_PATTERN = re.compile(
    r"(?<![\d:./-])(\d\d?)([-/.]) ?(\d\d?)\2 ?((?:1[6-9]|2[01]|99)?\d\d)(?![\d./])"
)
_YEAR, _MONTH, _DAY = r"(?P<year>(?:1[6-9]|2[01]|99)\d\d)", r"(?P<month>\d\d?)", r"(?P<day>\d\d?)"
_MONTH_NAME = r"(?P<month>[^\W\d_]{3,10})"
_SHORT_OR_LONG_YEAR = r"(?P<year>\d{4}|\d\d)"
_SEPARATOR = r"[-/., ]+"
_DATE_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"{_YEAR}[-/. 年년]+{_MONTH}[-/. 月월]+{_DAY}[日일]?",
        rf"{_YEAR}(?:[-/m]|[年년] ?){_MONTH}[月월]?",
        rf"{_MONTH}[-/]{_YEAR}",
        rf"{_DAY}[-/. ]*{_MONTH_NAME}[-/., ]*{_SHORT_OR_LONG_YEAR}",
        rf"{_MONTH_NAME}{_SEPARATOR}{_DAY}{_SEPARATOR}{_SHORT_OR_LONG_YEAR}",
        rf"{_MONTH_NAME}(?:[-/., ]*(?=\d{{4}})|-| ?'){_SHORT_OR_LONG_YEAR}",
        rf"{_YEAR}{_SEPARATOR}{_MONTH_NAME}(?:{_SEPARATOR}{_DAY})?",
        rf"{_YEAR}[- ]?q(?P<quarter>[1-4])",
        rf"q(?P<quarter>[1-4])[-/ ]?{_YEAR}",
    )
]


class AmbiguousDateError(ValueError):
    """The day/month order of a date such as 01/02/2024 is unknown."""


def parse_datetime(
    text: str, day_first: bool | None = None, max_year: int = POSIX_MAX_YEAR
) -> datetime | time:
    """Parse a date, a time of day, or both. Raise ValueError for any other `text`.

    A two-digit year is in the 100 years that end with `max_year`.
    """
    if text.replace(".", "", 1).isdecimal():
        return parse_numeric_date(float(text))
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if len(text) > _MAX_TEXT_LENGTH:
            raise
    text = " ".join(text.lower().split())
    if DOTTED_PATTERN.fullmatch(text):
        return _parse_dotted(text, day_first, max_year)
    time_match = _TIME_PATTERN.search(text)
    if time_match is None:
        return _parse_date(text, day_first, max_year)
    date_text = f"{text[: time_match.start()]} {text[time_match.end() :]}".strip(" ,_:")
    midnight = _parse_date(date_text, day_first, max_year) if date_text else EPOCH
    parsed = midnight.replace(tzinfo=_parse_timezone(time_match)) + _parse_time_of_day(time_match)
    return parsed if date_text else parsed.timetz()


def find_unknown_zone(text: str) -> str | None:
    """Return the time zone's name if that is all that prevents parsing `text`."""
    match = _ZONE_NAME_PATTERN.search(text)
    if match is None or match[1].lower() in _UTC_OFFSET_HOURS:
        return None
    try:
        parse_datetime(
            f"{text[: match.start(1)]}{text[match.end(1) :]}".strip(), detect_day_first(text) is not False
        )
    except ValueError, OverflowError:
        return None
    return match[1]


def _parse_dotted(text: str, day_first: bool | None, max_year: int) -> datetime | time:
    """Parse 18.03.24 as a date and 18.00.00 as a time. Reject a version number such as 1.2.10."""
    if len(text) < len("dd.mm.yy"):
        raise ValueError(text)
    with suppress(ValueError):
        return _parse_date(text, day_first, max_year)
    return time.fromisoformat(text.replace(".", ":"))


def parse_numeric_date(number: float) -> datetime:
    """Parse a year, a spreadsheet serial date, YYYYMMDD or a Unix timestamp. Their ranges are disjoint."""
    if 1600 <= number <= 2200 and not number % 1:
        return datetime(int(number), 1, 1)
    if 2200 < number < 110_000:
        return _SPREADSHEET_EPOCH + timedelta(seconds=round(number * SECONDS_PER_DAY))
    if YYYYMMDD_RANGE[0] <= number <= YYYYMMDD_RANGE[1]:
        return datetime.fromisoformat(str(int(number)))
    for units_per_second, (_, max_timestamp) in TIMESTAMP_RANGES.items():
        if max_timestamp / 100 < number <= max_timestamp:
            return _UTC_EPOCH + timedelta(seconds=number / units_per_second)
    raise ValueError(number)


def detect_day_first(text: str) -> bool | None:
    """Return whether the day precedes the month, or None if `text` does not determine the order."""
    match = None if text[:4].isdecimal() else _DAY_MONTH_PATTERN.search(text)
    if match is None or (int(match[1]) > 12) == (int(match[3]) > 12):
        return None
    return int(match[1]) > 12


def has_day_month_order(text: str) -> bool:
    """Return whether the day and the month are both numeric and precede the year."""
    return not text[:4].isdecimal() and _DAY_MONTH_PATTERN.search(text) is not None


def to_timestamp(value: date | time) -> float:
    """Return seconds since the Unix epoch. A naive `value` is UTC, and a time of day is on 1970-01-01."""
    if isinstance(value, time):
        value = datetime.combine(EPOCH, value)
    elif not isinstance(value, datetime):
        value = datetime.combine(value, time())
    elif type(value) is not datetime:  # pandas.Timestamp overrides datetime arithmetic.
        value = datetime.combine(value.date(), value.timetz())
    return (value - (EPOCH if value.tzinfo is None else _UTC_EPOCH)).total_seconds()


@lru_cache(maxsize=4096)
def _parse_date(text: str, day_first: bool | None, max_year: int) -> datetime:
    text = _IGNORED_WORDS_PATTERN.sub("", text).strip(" ,.")
    if match := _DAY_MONTH_PATTERN.fullmatch(text):
        first, second = int(match[1]), int(match[3])
        if day_first is None:
            day_first = detect_day_first(text)
        if day_first is None and first != second and match[2] != "." and 0 < first * second <= 144:
            raise AmbiguousDateError(text)
        day, month = (second, first) if day_first is False else (first, second)
        return datetime(_parse_year(match[4], max_year), month, day)
    for pattern in _DATE_PATTERNS:
        if match := pattern.fullmatch(text):
            groups = match.groupdict()
            month_text = groups.get("month") or str(3 * int(groups["quarter"]) - 2)
            year = _parse_year(groups["year"], max_year)
            return datetime(
                year, _MONTH_NUMBERS.get(month_text) or int(month_text), int(groups.get("day") or 1)
            )
    raise ValueError(text)


def _parse_year(digits: str, max_year: int) -> int:
    return int(digits) if len(digits) == 4 else max_year - (max_year - int(digits)) % 100


def _parse_time_of_day(time_match: re.Match[str]) -> timedelta:
    hour = int(time_match["hour"])
    if time_match["meridiem"]:
        hour = hour % 12 + 12 * (time_match["meridiem"] == "p")
    seconds = float((time_match["second"] or "0").replace(",", "."))
    return timedelta(hours=hour, minutes=int(time_match["minute"] or 0), seconds=seconds)


def _parse_timezone(time_match: re.Match[str]) -> timezone | None:
    if time_match["sign"]:
        offset = timedelta(
            hours=int(time_match["offset_hours"]), minutes=int(time_match["offset_minutes"] or 0)
        )
        return timezone(-offset if time_match["sign"] == "-" else offset)
    if time_match["zone"] is None:
        return None
    if time_match["zone"] not in _UTC_OFFSET_HOURS:
        raise ValueError(time_match["zone"])
    return timezone(timedelta(hours=_UTC_OFFSET_HOURS[time_match["zone"]]))
