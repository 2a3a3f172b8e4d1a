"""Split delimited text into records, and detect its separator and quote character."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain
from math import isnan
from typing import NamedTuple

from margrave.errors import InputError
from margrave.parsing.normalization import MISSING_NUMBER_TOKENS, normalize_name
from margrave.parsing.numbers import parse_duration_seconds, parse_with_point_and_comma

# In order of precedence for equal scores: "1,5;2,5" is two numbers, not three.
_SEPARATORS = "\t;|,"
_SEPARATOR_DIRECTIVE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_RULER_OR_FOOTER = re.compile(
    r"(?=.*---)[-+|: ]+|\(\d+ rows?( affected)?\)|\d+ rows? selected\.|Completion time: \S+"
)
_SINGLE_QUOTED = re.compile(r"(?:^|(?<=[,;|\t ]))'(?:[^'\n]|'')*+'(?= *(?:$|[,;|\t])| +['\d])", re.MULTILINE)
_DATETIME_OR_DURATION = re.compile(r"(\S+( days?,?)? \+?\d\d?:\d\d\S*( [A-Z]+)?)?")
# Appended after the last line. If a record includes it, the text ended inside a quoted field.
_SENTINEL_LINE = "\0"


class Record(NamedTuple):
    """The cells of one record, and the numbers of its first and last lines."""

    first_line: int
    last_line: int
    cells: list[str]


class IncompleteRecordError(Exception):
    """The text ends inside a quoted field of the record that starts at `line_number`."""

    def __init__(self, line_number: int) -> None:
        self.line_number = line_number


def build_unclosed_quote_error(origin: str, line_number: int) -> InputError:
    return InputError(
        f'{origin}, line {line_number}: a quote is not closed. Close it, and escape a quote inside a cell as "".'
    )


def iter_records(
    lines: list[str], first_line: int, separator: str, origin: str, quote: str
) -> Iterator[Record]:
    """Yield the nonblank records of `lines`, which must have no line terminators."""
    if separator == " ":
        lines = [line.strip().replace("\t", " ") for line in lines]
    reader = csv.reader(
        chain((line + "\n" for line in lines), [_SENTINEL_LINE]),
        delimiter=separator,
        quotechar=quote,
        skipinitialspace=True,
    )
    start_index = 0
    try:
        for cells in reader:
            if reader.line_num > len(lines):
                if start_index < len(lines):
                    raise IncompleteRecordError(first_line + start_index)
                return
            # Parse a multiline record again strictly, so that an unbalanced quote cannot merge rows.
            if reader.line_num > start_index + 1:
                next(csv.reader(lines[start_index : reader.line_num], reader.dialect, strict=True))
            if "".join(cells).strip():
                yield Record(first_line + start_index, first_line + reader.line_num - 1, cells)
            start_index = reader.line_num
    except csv.Error:
        raise build_unclosed_quote_error(origin, first_line + start_index) from None


def sample_records(lines: list[str], separator: str, max_count: int, quote: str) -> list[Record]:
    """Return up to `max_count` records with stripped cells, skipping comments, rulers and footers."""
    records: list[Record] = []
    # If `separator` is correct and the file does end here, the full read raises the error.
    with suppress(IncompleteRecordError, InputError):
        for record in iter_records(lines, 1, separator, "", quote):
            is_comment = len(record.cells) == 1 and record.cells[0].startswith(("# ", "```"))
            if (
                not is_comment
                and not is_ruler_or_footer(record.cells)
                and not _SEPARATOR_DIRECTIVE.fullmatch(lines[record.first_line - 1])
            ):
                records.append(record._replace(cells=[cell.strip() for cell in record.cells]))
            if len(records) == max_count:
                break
    return records


def is_ruler_or_footer(cells: list[str]) -> bool:
    """Return whether `cells` are a database client's header underline or row-count footer."""
    return bool(_RULER_OR_FOOTER.fullmatch(" ".join(cells).strip()))


def detect_quote_character(lines: list[str]) -> str:
    """Return a single quote if single quotes are balanced and no field is double-quoted; else a double quote."""
    text = "\n".join(line for line in lines[:100] if not line.startswith("#"))
    if "'" not in text or re.search(r'(?:^|[,;|\t]) *"', text, re.MULTILINE):
        return '"'
    unquoted_text, match_count = _SINGLE_QUOTED.subn("", text)
    is_frequent = match_count >= max(2, text.count("\n") / 2) or (match_count and _SINGLE_QUOTED.match(text))
    return "'" if is_frequent and not re.search(r"(?:^|[,;|\t]) *'", unquoted_text, re.MULTILINE) else '"'


def detect_separator(lines: list[str], expected_names: Collection[str], quote: str) -> str:
    """Return the field separator of `lines`. `expected_names` are column names that the header may contain."""
    if directive := _SEPARATOR_DIRECTIVE.fullmatch(lines[0]):
        return directive[1]
    sample_lines = [line for line in lines[:100] if not line.startswith("#")] or lines
    text = "".join(sample_lines)
    scores = {
        separator: _score_separator(sample_lines, separator, quote) if separator in text else 0
        for separator in _SEPARATORS
    }
    best_separator = max(scores, key=scores.__getitem__)
    # If the header is a single name, "New York" is one field.
    has_single_name = normalize_name(sample_lines[0].strip(quote)) in map(normalize_name, expected_names)
    has_single_name |= len(sample_lines[0].split()) == 1 and all(
        map(_DATETIME_OR_DURATION.fullmatch, sample_lines[1:])
    )
    if (
        scores[best_separator] < 0.6
        and not has_single_name
        and _score_separator(sample_lines, " ", quote) > max(scores[best_separator], 0.7)
    ):
        return " "
    if (
        scores[best_separator] < 0.9
        and (has_single_name or not scores[best_separator])
        and re.search("[a-z] [a-z]", text)
    ):
        return _choose_single_column_separator(sample_lines, quote)
    if best_separator == "\t" and _has_aligned_numbers(sample_lines):
        return " "
    if best_separator == "," and _is_single_numeric_column(sample_lines, has_single_name):
        return ";"
    if scores[best_separator]:
        return best_separator
    # A single column, whose values may contain decimal commas.
    return "," if "," in sample_lines[0] else ";"


def _choose_single_column_separator(lines: list[str], quote: str) -> str:
    """Return a separator that does not split a single text column, whose values may have unquoted commas."""
    if all(len(record.cells) == 1 for record in sample_records(lines, ",", len(lines), quote)):
        return ","
    return "\t"


def _has_aligned_numbers(lines: list[str]) -> bool:
    """Return whether some tab-separated column contains several numbers aligned with runs of spaces."""
    rows = [line.split("\t") for line in lines[1:] if line.strip()]
    for cells in zip(*rows, strict=False):
        token_counts = {len(cell.split()) for cell in cells}
        is_numeric = all(re.fullmatch(r"[-+.\deE? ]+", cell) for cell in cells)
        if is_numeric and min(token_counts) > 1 and any("  " in cell.strip() for cell in cells):
            return True
    return False


def _is_single_numeric_column(lines: list[str], has_single_name: bool) -> bool:
    has_header = "," not in lines[0] and (has_single_name or len(lines[0].split()) == 1)
    return has_header and all(map(_is_number_or_missing, lines[1:]))


def _is_number_or_missing(cell: str) -> bool:
    numbers = (*parse_with_point_and_comma(cell), parse_duration_seconds(cell))
    return cell.strip().lower() in MISSING_NUMBER_TOKENS or not all(map(isnan, numbers))


def _score_separator(lines: list[str], separator: str, quote: str) -> float:
    """Return the fraction of records with the most common field count above 1, or 0 if too few are split."""
    field_counts = [len(record.cells) for record in sample_records(lines, separator, len(lines), quote)]
    multi_field_counts = Counter(field_count for field_count in field_counts if field_count > 1)
    if not multi_field_counts or field_counts[-1] + multi_field_counts.total() <= 1 + len(field_counts) / 3:
        return 0
    return max(multi_field_counts.values()) / len(field_counts)
