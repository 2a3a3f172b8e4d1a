"""Parsing of open-ended ranges (bands) in numeric columns, such as `<1`, `under18` and `65plus`."""

import math
import re
from contextlib import suppress

from margrave.parsing.numbers import parse_number

_BOUND_PATTERN = r"[\s_]*([^\w\s<>=]{0,2}\d[\d.,]*%?)[\s_]*"
_PATTERN_BY_SIGN = {
    -1: re.compile(
        rf"(?:<=?|≤|under|below|less(?:[ _]?than)?|up[ _]?to|lt){_BOUND_PATTERN}"
        rf"|{_BOUND_PATTERN}(?:or|and|&)[ _]?(?:under|below|less|fewer|younger)"
    ),
    1: re.compile(
        rf"(?:>=?|≥|over|above|more(?:[ _]?than)?|gt){_BOUND_PATTERN}"
        rf"|{_BOUND_PATTERN}(?:\+|plus|(?:or|and|&)[ _]?(?:over|above|more|up|older))"
    ),
}


def parse_band(text: str, step: float, grouping: str | None = None) -> float:
    """Return the number `step` beyond the band's bound, or NaN if `text` is not an open-ended band."""
    for sign, pattern in _PATTERN_BY_SIGN.items():
        if match := pattern.fullmatch(text.strip().lower()):
            with suppress(ValueError):
                return parse_number(match[1] or match[2], grouping) + sign * step
    return math.nan
