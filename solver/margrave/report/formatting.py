"""Formatting of user-supplied names and of numbers for the report."""

import unicodedata
from numbers import Real

from margrave.model import Model

MISSING_PLACEHOLDER = "\N{EN DASH}"
_BIDI_CONTROL_CLASSES = ("LRE", "RLE", "LRO", "RLO", "LRI", "RLI", "FSI")


def sanitize_text(value: object, max_length: int = 60) -> str:
    """Truncate `value` to `max_length` characters, and replace control and bidirectional characters.

    They would make the SVG's XML invalid, or reorder the surrounding text.
    """
    text = str(value)
    if len(text) > max_length:  # Keep the suffix, since long names often differ only there.
        text = (
            text[: max_length - max_length // 3 - 1] + "\N{HORIZONTAL ELLIPSIS}" + text[-(max_length // 3) :]
        )
    return "".join(map(_sanitize_character, text))


def _sanitize_character(character: str) -> str:
    if character.isspace():
        return " "
    is_unprintable = unicodedata.category(character) in ("Cc", "Cs") or character in "\ufffe\uffff"
    is_bidi_control = unicodedata.bidirectional(character) in _BIDI_CONTROL_CLASSES
    return "\N{REPLACEMENT CHARACTER}" if is_unprintable or is_bidi_control else character


def format_number(value: object, digits: int = 4) -> str:
    if value is None:
        return MISSING_PLACEHOLDER
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, Real):
        return sanitize_text(value)
    return f"{float(value):,.0f}" if 1000 <= abs(float(value)) < 1e12 else f"{float(value):.{digits}g}"


def format_percent(value: float | None) -> str:
    """Format a fraction as a percentage, never rounding to 0% or 100%."""
    if value is None:
        return MISSING_PLACEHOLDER
    return f"{min(max(value, 0.001), 0.999):.1%}" if 0 < value < 1 else f"{value:.0%}"


def format_score(value: float | None) -> str:
    return f"{value:.3f}" if value is not None and abs(value) < 1000 else format_number(value)


def format_target_name(model: Model) -> str:
    return sanitize_text(model.target_name or "target")


def get_vector_kind(model: Model) -> str:
    """Return "support", "weight" or "reduced-set". Only support vectors are training rows."""
    if model.summary.approximation:
        return "reduced-set"
    return "weight" if model.summary.weight_vectors else "support"
