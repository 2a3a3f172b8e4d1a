"""Input feature definitions, and the parsing of their values.

A *parsed value* is one float per row and feature: the number itself, 0 or 1 for a boolean, a category's
index, or a date's seconds since the Unix epoch. NaN is a missing value. For texts and vectors it is 0 if
present and NaN if missing, and a separate *block* holds the term counts or vector components.
"""

import re
from datetime import date, datetime, time
from functools import cached_property
from numbers import Real
from typing import Any, Literal, get_args

import msgspec
import numpy as np

from margrave.encoding.text import Tfidf
from margrave.parsing import dates
from margrave.parsing.normalization import (
    BOOLEAN_LITERALS,
    MISSING_CATEGORY_TOKENS,
    MISSING_DATE_TOKENS,
    MISSING_NUMBER_TOKENS,
    MISSING_TEXT_TOKENS,
    compute_turkish_key,
    is_null_value,
    normalize_category,
)

FeatureType = Literal["number", "boolean", "category", "date", "text", "vector"]
DatePart = Literal["trend", "season", "weekday", "hour"]
# Codes of the categories that have no one-hot column.
UNSEEN_CODE, RARE_CODE = -1.0, -2.0


class Feature(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """One input feature: its name, type and parsing parameters. The field names are model-file keys."""

    name: str
    type: FeatureType = "number"
    categories: tuple[str, ...] = ()
    # Whether a missing-indicator column follows the value's columns.
    indicator: bool = False
    # Infrequent training categories. Like unseen ones, they encode as all zeros.
    rare: tuple[str, ...] = ()
    # The category substituted for a rare, missing or unseen value; None encodes it as all zeros.
    rare_as: str | None = None
    missing_as: str | None = None
    unseen_as: str | None = None
    # For imported models: whether categories match without normalization, and whether a missing value is an
    # error.
    exact: bool = False
    required: bool = False
    # The training data's decimal separator (None if all numbers were in plain notation) and thousands
    # separator.
    decimal: str | None = None
    grouping: str | None = None
    parts: tuple[DatePart, ...] = ()
    # The training dates' format: whether 01/02/2024 is day-first, and whether they were numbers.
    day_first: bool | None = None
    numeric: bool = False
    # The UTC offset in seconds that all dates are converted to; None if the training dates were naive or UTC.
    utc_offset: int | None = None
    terms: tuple[str, ...] = ()
    tfidf: Tfidf = Tfidf()
    # A vector's length.
    size: int = 0
    # Whether categories also match under the Turkish case mapping. False in formats 1 and 2.
    turkish_case: bool = False
    # The distance from its bound at which an open-ended band such as `<1` or `65plus` is encoded. 0 rejects
    # bands.
    band_step: float = 0.0
    # Whether the training dates had time zones; None in models of formats 1 and 2, which did not record it.
    has_zones: bool | None = None
    # A two-digit year is in the 100 years that end with this one.
    max_year: int = dates.POSIX_MAX_YEAR
    # The name of another date. A final column, after the indicator, then holds the interval since that date.
    reference: str | None = None

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        width_by_type = {
            "category": len(self.categories),
            "date": 2 * len(self.parts) - self.parts.count("trend"),
            "text": len(self.terms),
            "vector": self.size,
        }
        return width_by_type.get(self.type, 1) + self.extra_width

    @property
    def extra_width(self) -> int:
        """The number of columns after those of the value itself: the indicator and the interval."""
        return self.indicator + (self.reference is not None)

    @property
    def is_consistent(self) -> bool:
        """Whether the fields that `type` requires are set, and those of other types are not."""
        field_by_type = {
            "category": self.categories,
            "date": self.parts,
            "text": self.terms,
            "vector": self.size,
        }
        is_ordered = self.parts == tuple(part for part in get_args(DatePart) if part in self.parts)
        return (
            is_ordered
            and self.size >= 0
            and {self.decimal, self.grouping} <= {None, ".", ","}
            and all(
                bool(field_value) == (self.type == feature_type)
                for feature_type, field_value in field_by_type.items()
            )
        )

    @property
    def column_names(self) -> list[str]:
        name = self.name
        if self.type == "category":
            names = [f"{name}={category}" for category in self.categories]
        elif self.type == "date":
            suffixes = {part: [""] if part == "trend" else [" sin", " cos"] for part in self.parts}
            names = [f"{name}:{part}{suffix}" for part in self.parts for suffix in suffixes[part]]
        elif self.type == "text":
            names = [f"{name}:{term}" for term in self.terms]
        else:
            names = [f"{name}[{index}]" for index in range(self.size)] or [name]
        names += [f"{name}:missing"] * self.indicator
        return names if self.reference is None else [*names, f"{name}:since {self.reference}"]

    @cached_property
    def term_columns(self) -> dict[str, int]:
        return dict(zip(self.terms, range(len(self.terms)), strict=True))

    @cached_property
    def codes(self) -> dict[Any, float]:
        """The code of each category or boolean, keyed by both its exact and its normalized forms."""
        if self.type == "boolean":
            booleans = BOOLEAN_LITERALS | {
                "1": True,
                "0": False,
                "yes": True,
                "no": False,
                True: True,
                False: False,
            }
            return dict.fromkeys(MISSING_NUMBER_TOKENS, np.nan) | {
                key: float(value) for key, value in booleans.items()
            }
        category_codes = dict.fromkeys(self.rare, self.get_category_index(self.rare_as, RARE_CODE))
        category_codes |= {name: float(index) for index, name in enumerate(self.categories)}
        if self.exact:
            return (
                {None: np.nan}
                | {_compute_exact_key(name): code for name, code in category_codes.items()}
                | category_codes
            )
        codes: dict[Any, float] = dict.fromkeys(
            [None, *MISSING_TEXT_TOKENS, *map(normalize_category, MISSING_CATEGORY_TOKENS)], np.nan
        )
        codes |= {normalize_category(name): code for name, code in category_codes.items()}
        if self.turkish_case:
            codes |= {compute_turkish_key(name): code for name, code in category_codes.items()}
        codes |= category_codes
        for name, code in category_codes.items():
            # Format 1 kept single quotes as part of the cell.
            if name.startswith("'") and name.endswith("'"):
                codes.setdefault(normalize_category(name[1:-1]), code)
            # A postal code that was parsed as a number has lost its leading zeros.
            elif name.isdecimal():
                unpadded_code = codes.setdefault(name.lstrip("0") or "0", code)
                if len(name) < 19:
                    codes[int(name)] = unpadded_code
        return codes

    def get_code(self, value: object) -> float:
        """Return the code of a boolean or category `value`: NaN if missing, `UNSEEN_CODE` if unknown."""
        if isinstance(value, str) and value in self.codes:
            return self.codes[value]
        if is_null_value(value):
            return np.nan
        if self.turkish_case and (key := compute_turkish_key(value)) in self.codes:
            return self.codes[key]
        return self.codes.get(
            _compute_exact_key(str(value)) if self.exact else normalize_category(value), UNSEEN_CODE
        )

    def get_category_index(self, category: str | None, default: float = UNSEEN_CODE) -> float:
        return float(self.categories.index(category)) if category in self.categories else default

    def parse_timestamp(self, value: Any, day_first: bool | None = None) -> float:
        """Return a date's seconds since the Unix epoch, shifted by `utc_offset`, or NaN if `value` is missing.

        Raise ValueError with a user-facing description of the error and its fix.
        """
        try:
            parsed = self._parse_datetime(value, self.day_first if day_first is None else day_first)
        except dates.AmbiguousDateError:
            raise ValueError("could have the day or the month first. Write it as 2024-01-31") from None
        except ValueError, OverflowError:
            if isinstance(value, str) and (zone := dates.find_unknown_zone(value)):
                raise ValueError(
                    f"has the ambiguous or unknown time zone {zone!r}. Write it as a UTC offset, such as +05:30"
                ) from None
            example_format = "2024-01-31 or 2024-01-31T09:30:00Z" if "trend" in self.parts else "09:30:00"
            raise ValueError(f"is not a date or time. Write it as {example_format}") from None
        if parsed is None:
            return np.nan
        if isinstance(parsed, time) and "trend" in self.parts:
            raise ValueError("is a time without a date. Write it as 2024-01-31T09:30:00Z")
        if self.utc_offset is not None and getattr(parsed, "tzinfo", None) is None:
            raise ValueError("has no time zone, but the training dates had one. Add one, such as Z or +01:00")
        if self.has_zones is False and isinstance(parsed, datetime | time) and parsed.utcoffset():
            raise ValueError(
                "has a UTC offset, but the training dates had no time zone. "
                "Write it in their local time, without an offset"
            )
        return dates.to_timestamp(parsed) + (self.utc_offset or 0)

    def _parse_datetime(self, value: Any, day_first: bool | None) -> date | time | None:
        if isinstance(value, bytes | np.datetime64):
            value = value.decode() if isinstance(value, bytes) else str(value)
        if isinstance(value, str):
            text = value.strip()
            # In a time-only feature, 10.11.12 is a time.
            if "trend" not in self.parts and dates.DOTTED_PATTERN.fullmatch(text):
                text = text.replace(".", ":")
            return (
                None
                if text.lower() in MISSING_DATE_TOKENS
                else dates.parse_datetime(text, day_first, self.max_year)
            )
        if is_null_value(value):
            return None
        # pandas.Period has `start_time`.
        if isinstance(value := getattr(value, "start_time", value), date | time):
            return value
        if self.numeric and isinstance(value, Real):
            return dates.parse_numeric_date(float(value))
        raise ValueError(value)


def _compute_exact_key(text: str) -> str:
    """Return `text` unchanged, except that "3.0" and "True" get the keys of "3" and "true"."""
    return normalize_category(text) if re.fullmatch(r"-?\d+\.0+|True|False", text) else text
