"""Parsers for the model files of `svm-train` and the range files of `svm-scale`."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from margrave.arrays import Floats, Indices
from margrave.errors import InputError
from margrave.formatting import format_value
from margrave.io.decompression import open_decompressed
from margrave.io.libsvm import LibsvmSource, SparseRows
from margrave.io.text_blocks import TextBlock
from margrave.parsing.normalization import MAX_COLUMNS

_HEADER_FIELDS = {
    "svm_type",
    "kernel_type",
    "degree",
    "gamma",
    "coef0",
    "nr_class",
    "total_sv",
    "rho",
    "label",
    "nr_sv",
    "probA",
    "probB",
    "prob_density_marks",
}
_PREFIX_LENGTH = 4096


class SourceLine(NamedTuple):
    """A line of text, with its file path and 1-based line number for error messages."""

    path: Path
    line_number: int
    text: str

    def make_error(self, reason: str) -> InputError:
        return InputError(f"{self.path}, line {self.line_number}: {reason}. Use the unmodified LIBSVM file.")

    def parse_floats(self, expected_count: int, tokens: list[str] | None = None) -> Floats:
        """Parse exactly `expected_count` finite numbers from `tokens`, which defaults to the whole line."""
        tokens = self.text.split() if tokens is None else tokens
        try:
            values = np.array(tokens, np.float64)
        except ValueError:
            values = np.array([np.nan])
        if len(values) != expected_count or not np.isfinite(values).all():
            expected = "one finite number" if expected_count == 1 else f"{expected_count:,} finite numbers"
            raise self.make_error(f"expected {expected}, not {format_value(' '.join(tokens))}")
        return values


def _read_lines(path: Path, valid_first_tokens: set[str], description: str) -> list[SourceLine]:
    """Return the non-blank lines. The first token is checked before the rest of the file is read."""
    try:
        with (
            path.open("rb") as binary_file,
            io.TextIOWrapper(open_decompressed(binary_file), "utf-8-sig", "replace") as file,
        ):
            text = file.read(_PREFIX_LENGTH)
            has_valid_prefix = not valid_first_tokens.isdisjoint(text.split()[:1])
            text += file.read() if has_valid_prefix else ""
    except Exception as error:  # each decompressor raises its own exception types
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    if not has_valid_prefix:
        raise InputError(f"{path} is not {description}.")
    *complete_lines, unterminated_line = text.split("\n")
    if unterminated_line.strip():
        raise InputError(f"{path} is truncated: it has no final newline. Copy it again, or add the newline.")
    return [
        SourceLine(path, line_number, line)
        for line_number, line in enumerate(complete_lines, 1)
        if line.strip()
    ]


class LibsvmModelFile:
    """A LIBSVM model file: named header fields, then one line per support vector."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        lines = _read_lines(self.path, {"svm_type"}, "a LIBSVM model. Give the file that svm-train wrote")
        self._fields: dict[str, SourceLine] = {}
        for line_index, line in enumerate(lines):
            name = line.text.split(maxsplit=1)[0]
            if name == "SV":
                self._vector_lines = lines[line_index + 1 :]
                return
            if name not in _HEADER_FIELDS or name in self._fields:
                raise line.make_error(f"{format_value(name)} is not expected here")
            self._fields[name] = line._replace(text=line.text.strip().removeprefix(name).strip())
        raise InputError(f"{self.path} is truncated: it has no line SV. Copy it again.")

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def __getitem__(self, name: str) -> SourceLine:
        if name not in self:
            raise InputError(f"{self.path} has no line {name}. Use the unmodified LIBSVM file.")
        return self._fields[name]

    def parse_float(self, name: str) -> float:
        return float(self[name].parse_floats(1)[0])

    def parse_integer(self, name: str) -> int:
        return int(self.parse_integers(name, 1)[0])

    def parse_integers(self, name: str, expected_count: int, min_value: int = 0) -> Indices:
        values = self[name].parse_floats(expected_count)
        if not ((values == values.round()) & (min_value <= values) & (values < 2**31)).all():
            raise self[name].make_error(f"{name} cannot be {format_value(self[name].text)}")
        return values.astype(np.int64)

    def parse_support_vectors(self, coefficient_count: int) -> tuple[Floats, SparseRows]:
        """Return the coefficients, of shape (coefficient_count, vector_count), and the support vectors."""
        lines = self._vector_lines
        expected_count = self.parse_integer("total_sv")
        if len(lines) != expected_count:
            raise InputError(
                f"{self.path} is {'truncated' if len(lines) < expected_count else 'corrupt'}: it has "
                f"{len(lines):,} support vectors, and total_sv is {expected_count:,}. Copy it again."
            )
        coefficients = []
        rows: list[str] = []
        first_line_number = lines[0].line_number if lines else 1
        for line in lines:
            tokens = line.text.split(maxsplit=coefficient_count)
            coefficients.append(line.parse_floats(coefficient_count, tokens[:coefficient_count]))
            # Pad with blank lines, so that parse errors report the original line numbers.
            rows += [""] * (line.line_number - first_line_number - len(rows))
            rows.append(" ".join(["0", *tokens[coefficient_count:]]))
        block = TextBlock("\n".join([*(rows or [""]), ""]).encode(), first_line_number, len(rows) or 1, 1.0)
        vectors = LibsvmSource(iter([block]), str(self.path)).read_all()
        if np.isnan(vectors.values).any():
            raise InputError(
                f"{self.path} has a support vector that contains NaN. Train it again on clean data."
            )
        return np.reshape(coefficients, (expected_count, coefficient_count)).T, vectors


@dataclass(frozen=True)
class ScaleRanges:
    """A parsed range file. svm-scale maps v to (v - offset) * scale, and drops columns not in `indices`."""

    indices: Indices
    offsets: Floats
    scales: Floats
    target_scaling: tuple[float, float] | None  # (offset, scale); None without -y


def _compute_offsets_and_scales(
    limits_line: SourceLine, source_lines: list[SourceLine], bounds: Floats
) -> tuple[Floats, Floats]:
    """Return the offsets and scales that map each (min, max) row of `bounds` to the limits in `limits_line`.

    `source_lines` holds the line that each row was read from, for error messages.
    """
    lower, upper = limits_line.parse_floats(2)
    if not lower < upper:
        raise limits_line.make_error("the lower limit is not below the upper one")
    if (invalid_mask := bounds[:, 0] >= bounds[:, 1]).any():
        raise source_lines[invalid_mask.argmax()].make_error("the minimum is not below the maximum")
    inverse_scales = (bounds[:, 1] - bounds[:, 0]) / (upper - lower)
    return bounds[:, 0] - lower * inverse_scales, 1 / inverse_scales


def read_ranges(path: str | os.PathLike[str]) -> ScaleRanges:
    lines = _read_lines(Path(path), {"x", "y"}, "a range file. Give the file that `svm-scale -s` wrote")
    target_scaling = None
    if lines[0].text.strip() == "y" and len(lines) >= 3:
        offset, scale = _compute_offsets_and_scales(lines[1], lines[2:3], lines[2].parse_floats(2)[None])
        target_scaling = float(offset[0]), float(scale[0])
        lines = lines[3:]
    if len(lines) < 2 or lines[0].text.strip() != "x":
        raise InputError(
            f"{path} is truncated: it has no section x. Give the file that `svm-scale -s` wrote."
        )
    table = np.reshape([line.parse_floats(3) for line in lines[2:]], (-1, 3))
    indices = table[:, 0]
    invalid_mask = (
        (indices != indices.round()) | (np.diff(indices, prepend=-1) <= 0) | (indices > MAX_COLUMNS)
    )
    if invalid_mask.any():
        raise lines[2 + invalid_mask.argmax()].make_error(
            f"indices must be increasing integers, at most {MAX_COLUMNS:,}"
        )
    non_constant_mask = table[:, 1] != table[:, 2]
    source_lines = [
        line for line, is_non_constant in zip(lines[2:], non_constant_mask, strict=True) if is_non_constant
    ]
    return ScaleRanges(
        indices[non_constant_mask].astype(np.int64),
        *_compute_offsets_and_scales(lines[1], source_lines, table[non_constant_mask, 1:]),
        target_scaling,
    )
