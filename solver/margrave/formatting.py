"""Formatting users' values for messages and terminals."""

import re
from collections.abc import Sequence

# Control characters, line separators and bidirectional marks. The pattern adds surrogates, which represent
# undecodable bytes.
CONTROL_CHARACTERS = "\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069"
_UNSAFE_PATTERN = re.compile(f"[{CONTROL_CHARACTERS}\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace the characters that a terminal would interpret with backslash escapes."""
    return _UNSAFE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def format_value(value: object) -> str:
    """Format `value` for an error message: quoted if a string, and truncated to 60 characters."""
    if isinstance(value, list | tuple | dict):
        return "an object" if isinstance(value, dict) else "a list"
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge integer"
    text = repr(value[:60]) if isinstance(value, str) else str(value)
    return text if len(text) <= 60 else text[:57] + "..."


def format_list(values: Sequence[object], max_count: int = 12) -> str:
    suffix = f" and {len(values) - max_count} more" if len(values) > max_count else ""
    return ", ".join(map(format_value, values[:max_count])) + suffix


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
