"""Normalization of column names, categories and missing-value tokens."""

import re
import unicodedata
from collections.abc import Sequence
from numbers import Real

MAX_COLUMNS = 2**24

MISSING_TEXT_TOKENS = frozenset({"", "?", "n/a", "#n/a"})
_MISSING_WORDS = {"na", "nan", "-nan", "null", "none", "<na>", "\\n"}
MISSING_NUMBER_TOKENS = MISSING_TEXT_TOKENS | _MISSING_WORDS | {".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}
MISSING_DATE_TOKENS = MISSING_NUMBER_TOKENS | {"nat", "0000-00-00", "0000-00-00 00:00:00"}
# The strings that pandas reads as missing. Case-sensitive, because "none" and "Na" can be valid categories.
MISSING_CATEGORY_TOKENS = frozenset({"NA", "NULL", "null", "None", "NaN", "nan", "<NA>", "#NA"})
DEFAULT_TARGET_NAMES = ("target", "label", "class")
BOOLEAN_LITERALS = {"true": True, "false": False}

DOTLESS_I, DOTTED_CAPITAL_I = "\u0131", "\u0130"

_INTEGRAL_FLOAT = re.compile(r"-?\d+\.0+")


def normalize_whitespace(text: str) -> str:
    """Apply NFC, strip `text`, and collapse each run of whitespace to one space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def normalize_name(name: object) -> str:
    """Return a comparison key that ignores case, extra whitespace and Unicode normalization form."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def normalize_category(value: object) -> str:
    """Return `normalize_name(value)` without a trailing period ("male.") or zero fraction ("3.0").

    A single missing value can convert a column of integer codes to floats.
    """
    key = normalize_name(value)
    if key.endswith(".") and key[-2:-1].isalpha():
        return key[:-1]
    return key.partition(".")[0] if _INTEGRAL_FLOAT.fullmatch(key) else key


def compute_turkish_key(value: object) -> str:
    """Return `normalize_category(value)` under the Turkish case mapping, where dotted and dotless i differ."""
    text = unicodedata.normalize("NFKC", str(value))
    return normalize_category(text.replace("I", DOTLESS_I).replace(DOTTED_CAPITAL_I, "i"))


def fold_turkish_i(casefolded: str) -> str:
    """Map the dotless i and the case-folded dotted capital I to the ASCII i."""
    return casefolded.replace(DOTLESS_I, "i").replace("i\N{COMBINING DOT ABOVE}", "i")


def compute_category_keys(texts: Sequence[str]) -> list[str]:
    """Return a key for each text. Texts with equal keys are spellings of one category.

    The Turkish case mapping applies only to words that some text spells with a Turkish i, so that
    INDIA and India still match in a column that also has Turkish words.
    """
    keys = [normalize_category(text) for text in texts]
    turkish_words = {folded for key in keys if (folded := fold_turkish_i(key)) != key}
    return [
        compute_turkish_key(text) if fold_turkish_i(key) in turkish_words else key
        for text, key in zip(texts, keys, strict=True)
    ]


def cell_to_string(cell: object) -> str | None:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return None if cell is None else str(cell)


def is_null_value(value: object) -> bool:
    """Return whether `value` is None, NaN, or pandas' NA or NaT."""
    return (
        value is None
        or type(value).__name__ in ("NAType", "NaTType")
        or (isinstance(value, Real) and value != value)
    )
