"""Parse one string as a number, duration or list. Does not import polars, so that the server can use it."""

import re
import unicodedata
from contextlib import suppress
from math import isnan, nan

import msgspec

from margrave.parsing.normalization import MISSING_NUMBER_TOKENS

INVALID_NUMBER_MESSAGE = "is not a valid number. Use a number, or null for a missing value"
# H:MM:SS, which may be either a duration or a time of day.
HMS_PATTERN = r"^\s*[0-9]+:[0-5][0-9]:[0-5][0-9](?:\.[0-9]+)?\s*$"
# The pandas and Python format, "2 days 03:04:05", or ISO 8601, "P2DT3H4M5S".
_DURATION = re.compile(
    r"(-?[0-9]+) days?(?:,? \+?([0-9]+):([0-9]{2}):([0-9]{2}(?:\.[0-9]+)?))?"
    r"|P(?:([0-9]+)D)?T(?:([0-9]+)H)?(?:([0-9]+)M)?(?:([0-9]+(?:\.[0-9]+)?)S)?"
)
# A NaN in JSON indicates a failed computation and is rejected, so the string "nan" is rejected too.
_REQUEST_MISSING_TOKENS = MISSING_NUMBER_TOKENS - {"nan", "-nan"}
_JSON_LIST_DECODER = msgspec.json.Decoder(list[float | None])
_NUMPY_SCALAR = re.compile(r"np\.(?:float|u?int)\d+\(([^()]*)\)")
_SECONDS_PER_UNIT = (86_400, 3600, 60, 1) * 2
# Scans up to the end of Unicode's Currency Symbols block, U+20CF.
_CURRENCY_SYMBOLS = "".join(sign for sign in map(chr, range(0x20D0)) if unicodedata.category(sign) == "Sc")
_CURRENCY = re.compile(rf"[{_CURRENCY_SYMBOLS}]\s*")


def _compile_number_pattern(decimal_separator: str, thousands_separator: str) -> re.Pattern[str]:
    """Compile a pattern for numbers with no digit grouping, groups of three, or Indian grouping (12,34,567)."""
    group_separator = f"[{thousands_separator} ']"
    integer_part = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:{group_separator}[0-9]{{3}})+"
    if thousands_separator == ",":
        integer_part += rf"|[1-9][0-9]?(?:,[0-9]{{2}})+{group_separator}[0-9]{{3}}"
    return re.compile(
        rf"[-+]?(?:(?:{integer_part})(?:[{decimal_separator}][0-9]*)?|[{decimal_separator}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    )


_DECIMAL_POINT_NUMBER = _compile_number_pattern(".", ",")
_DECIMAL_COMMA_NUMBER = _compile_number_pattern(",", ".")
_PUNCTUATION_TO_ASCII = str.maketrans("\u2212\u2013\u2019", "--'")


def parse_with_point_and_comma(text: str) -> tuple[float, float]:
    """Parse `text` with "." and then "," as the decimal separator. Each result is NaN if that parse fails."""
    if not text.isascii():
        # NFKC would convert 10² to 102.
        if any(character.isdigit() and not character.isdecimal() for character in text):
            return nan, nan
        text = unicodedata.normalize("NFKC", text).translate(_PUNCTUATION_TO_ASCII)
    text = _CURRENCY.sub("", text, count=1).strip()
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    if text.endswith("%"):
        text = text[:-1].rstrip() + "e-2"
    digits = text.replace(" ", "").replace("'", "")
    point_value = float(digits.replace(",", "")) if _DECIMAL_POINT_NUMBER.fullmatch(text) else nan
    is_comma_number = _DECIMAL_COMMA_NUMBER.fullmatch(text)
    return point_value, float(digits.replace(".", "").replace(",", ".")) if is_comma_number else nan


def parse_duration_seconds(text: str, allows_hms: bool = True) -> float:
    """Return the duration in seconds, or NaN if `text` is not a duration."""
    text = text.strip()
    match = _DURATION.fullmatch(f"0 days {text}" if allows_hms and re.match(HMS_PATTERN, text) else text)
    if match is None or not any(match.groups()):
        return nan
    return sum(
        float(part or 0) * unit_seconds
        for part, unit_seconds in zip(match.groups(), _SECONDS_PER_UNIT, strict=True)
    )


def parse_number(text: str, thousands_separator: str | None) -> float:
    """Parse a single value of a column that used `thousands_separator` in training.

    Return NaN for a missing value. Raise ValueError if `text` is ambiguous or not a number.
    """
    if text.strip().lower() in _REQUEST_MISSING_TOKENS:
        return nan
    point_value, comma_value = parse_with_point_and_comma(text)
    # A client may format any number with a decimal point, so "1.234" is never parsed as 1234.
    if (abs(point_value) > abs(comma_value) and thousands_separator != ",") or (
        abs(point_value) < abs(comma_value) and thousands_separator == "."
    ):
        raise ValueError(f"could be {comma_value:g} or {point_value:g}. Pass a number instead of a string")
    for number in point_value, comma_value, parse_duration_seconds(text):
        if not isnan(number):
            return number
    raise ValueError(INVALID_NUMBER_MESSAGE)


def parse_number_list(text: str) -> list[float | None] | str | None:
    """Parse "[0.1, 0.2]", numpy's "[0.1 0.2]" and "[np.float32(0.1)]", or PostgreSQL's "{0.1,0.2}".

    Return None for a missing value, and `text` itself if it is not a list of numbers.
    """
    stripped = text.strip()
    if stripped.lower() in MISSING_NUMBER_TOKENS:
        return None
    if stripped[0] + stripped[-1] in ("[]", "{}"):
        with suppress(msgspec.DecodeError):
            return _JSON_LIST_DECODER.decode(stripped)
        with suppress(ValueError):
            return [
                float(token) for token in _NUMPY_SCALAR.sub(r"\1", stripped[1:-1]).replace(",", " ").split()
            ]
    return text
