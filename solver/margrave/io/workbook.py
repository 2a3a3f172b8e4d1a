"""Spreadsheet reader. A sheet has at most about a million rows, so it is loaded in full."""

import io
import re
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import fastexcel
import numpy as np
import polars as pl

from margrave.errors import InputError
from margrave.formatting import format_list, format_value
from margrave.io.frames import FrameSource
from margrave.io.header import SchemaHints, detect_header
from margrave.io.options import ReadOptions
from margrave.io.table import Table, drop_blank_rows, escape_column_name, make_unique_names
from margrave.parsing.dates import SECONDS_PER_DAY
from margrave.parsing.normalization import normalize_name

MAX_UNCOMPRESSED_BYTES = 2**31
_SAMPLE_ROW_COUNT = 100
_ERROR_TYPE_ATTRIBUTE = b' t="e"'
# A formula with no cached value, as libraries write it. A formula whose value is the empty string has
# t="str".
_FORMULA_WITHOUT_VALUE = re.compile(
    rb'<c( r="\w+")?(?![^<>]*t="str")[^<>]*+><f(?: [^<>]*?)?(?:/>|>[^<]*+</f>)(?:<v ?/>|<v></v>)?</c>'
)
# fastexcel formats a duration as a date counted from 1900 or 1904. Later dates than 1969 are never durations.
_POSSIBLE_DURATION = r"^(?:18[0-9]{2}|19[0-6][0-9])-[0-9]{2}-[0-9]{2} [0-9]{2}:"
_NO_VALUE_SENTINEL = "=(no saved value)"
_SENTINEL_CELL_XML = rb'<c\1 t="str"><v>%b</v></c>' % _NO_VALUE_SENTINEL.encode()


class _Sheet(NamedTuple):
    name: str
    frame: pl.DataFrame
    rank: tuple[bool, bool, int]


class WorkbookSource(FrameSource):
    has_types = False
    uses_decimal_point = True

    def __init__(self, content: bytes, origin: str, options: ReadOptions, hints: SchemaHints) -> None:
        table, notes = _read_sheet(content, origin, options.sheet, hints.names)
        rows = [[(cell or "").strip() for cell in row] for row in table.frame.head(_SAMPLE_ROW_COUNT).rows()]
        layout = detect_header(rows, hints, options.header)
        header = [] if layout.header_index is None else rows[layout.header_index]
        table.frame.columns = list(
            map(escape_column_name, make_unique_names(header or [""] * table.frame.width))
        )
        super().__init__(table.slice_rows(layout.data_index, len(table)), options)
        self.notes += notes
        self.apply_header_layout(layout, table.row_numbers[:_SAMPLE_ROW_COUNT].tolist(), "row")
        self.header_cells = set(header)
        self.table = self.drop_totals_row(self.table)
        start_row_number = table.row_numbers[layout.data_index - 1 if self.has_header else layout.data_index]
        self.empty_row_numbers = np.setdiff1d(
            np.arange(start_row_number, table.row_numbers[-1]), table.row_numbers
        )

    def iter_batches(self, string_columns: Collection[str] = ()) -> Iterator[Table]:
        for name in self.names:
            row_indices = (self.table.get_column(name) == _NO_VALUE_SENTINEL).arg_true()
            if len(row_indices) and name not in self.unused_columns:
                raise InputError(
                    f"{self.origin}, row {self.table.row_numbers[row_indices[0]]}, column {format_value(name)}: "
                    "the formulas were saved without their values. "
                    "Open the workbook in Excel or LibreOffice and save it again."
                )
        return super().iter_batches(string_columns)


def _read_sheet(
    content: bytes, origin: str, requested_sheet: str | None, expected_names: Collection[str]
) -> tuple[Table, list[str]]:
    """Return the nonempty rows and columns as strings, and a note if the sheet was selected automatically."""
    try:
        workbook = fastexcel.read_excel(_convert_error_cells_to_strings(content, origin))
        sheet_name, frame = _select_sheet(workbook, origin, requested_sheet, expected_names)
        frame = _convert_durations_to_seconds(
            _restore_float_precision(frame, workbook, sheet_name), workbook, sheet_name
        )
    except InputError:
        raise
    # zipfile raises ValueError and RuntimeError.
    except (fastexcel.FastExcelError, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{origin} cannot be read as a workbook ({cause}). Save it again as xlsx or CSV."
        ) from error
    table = drop_blank_rows(Table(frame, np.arange(frame.height) + 1, origin, "row"))
    if not len(table):
        raise InputError(
            f"{origin} has an empty sheet {format_value(sheet_name)}. Choose another with --sheet."
        )
    notes = []
    if len(workbook.sheet_names) > 1 and requested_sheet is None:
        notes.append(
            f"Read the sheet {format_value(sheet_name)} of {format_list(workbook.sheet_names)}; "
            "--sheet selects another."
        )
    return replace(table, frame=pl.DataFrame([column for column in table.frame if column.count()])), notes


def _convert_error_cells_to_strings(content: bytes, origin: str) -> bytes:
    """Rewrite error cells, and formulas with no cached value, as string cells so that they are rejected.

    fastexcel reads #DIV/0! as an empty cell, which would be imputed silently.
    """
    if not content.startswith(b"PK"):
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
            raise InputError(
                f"{origin} exceeds {MAX_UNCOMPRESSED_BYTES >> 30} GB uncompressed. Save it as CSV or Parquet."
            )
        sheet_paths = {name for name in archive.namelist() if re.fullmatch(r"xl/worksheets/.*\.xml", name)}
        if not any(
            _ERROR_TYPE_ATTRIBUTE in (member_content := archive.read(name))
            or _FORMULA_WITHOUT_VALUE.search(member_content)
            for name in sheet_paths
        ):
            return content
        with zipfile.ZipFile(output := io.BytesIO(), "w") as output_archive:
            for name in archive.namelist():
                member_content = archive.read(name)
                if name in sheet_paths:
                    member_content = _FORMULA_WITHOUT_VALUE.sub(
                        _SENTINEL_CELL_XML, member_content.replace(_ERROR_TYPE_ATTRIBUTE, b' t="str"')
                    )
                output_archive.writestr(name, member_content)
    return output.getvalue()


def _select_sheet(
    workbook: fastexcel.ExcelReader, origin: str, requested_sheet: str | None, expected_names: Collection[str]
) -> tuple[str, pl.DataFrame]:
    """Return the requested sheet, or the best by visibility, presence of an expected name, and cell count."""
    names = [
        name
        for name in workbook.sheet_names
        if requested_sheet is None or normalize_name(name) == normalize_name(requested_sheet)
    ]
    if not names:
        raise InputError(
            f"{origin} has no sheet {format_value(requested_sheet)}. "
            f"Its sheets are {format_list(workbook.sheet_names)}."
        )
    expected_keys = set(map(normalize_name, expected_names))

    def load_sheet(name: str) -> _Sheet:
        sheet = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        frame = sheet.to_polars()
        has_expected_name = any(
            normalize_name(cell) in expected_keys for row in frame.head(20).rows() for cell in row if cell
        )
        return _Sheet(
            name, frame, (sheet.visible == "visible", has_expected_name, sum(map(pl.Series.count, frame)))
        )

    best = max(map(load_sheet, names), key=attrgetter("rank"))
    return best.name, best.frame


def _restore_float_precision(
    frame: pl.DataFrame, workbook: fastexcel.ExcelReader, sheet_name: str
) -> pl.DataFrame:
    """Restore the numbers that lost precision when fastexcel formatted them with nine decimals."""
    float_frame = workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes="float").to_polars()
    columns = []
    for text, numbers in zip(frame, float_frame, strict=True):
        rounded_mask = (
            (text.cast(pl.Float64, strict=False) - numbers).abs().is_between(0, 1e-8, closed="right")
        )
        columns.append(text.zip_with(~rounded_mask.fill_null(False), numbers.cast(pl.String)))
    return pl.DataFrame(columns)


def _convert_durations_to_seconds(
    frame: pl.DataFrame, workbook: fastexcel.ExcelReader, sheet_name: str
) -> pl.DataFrame:
    """Replace the cells of columns with an elapsed-time format, such as [h]:mm:ss, by their seconds."""

    @cache
    def load_durations() -> pl.DataFrame:
        return workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes="duration").to_polars()

    @cache
    def load_cell_types(row_index: int) -> list[pl.DataType]:
        return (
            workbook.load_sheet(sheet_name, header_row=None, skip_rows=row_index, n_rows=1).to_polars().dtypes
        )

    columns = frame.get_columns()
    for index, text in enumerate(columns):
        mask = text.str.contains(_POSSIBLE_DURATION).fill_null(False)
        if not mask.any():
            continue
        seconds = load_durations().to_series(index).dt.total_milliseconds() / 1000
        mask &= seconds.is_not_null()
        # Excel applies an elapsed-time format automatically only to entries of 24 hours or more.
        row_indices = pl.concat([(mask & (seconds >= SECONDS_PER_DAY)).arg_true(), mask.arg_true()])
        if len(row_indices) and load_cell_types(row_indices[0])[index] == pl.Duration:
            columns[index] = text.zip_with(~mask, seconds.cast(pl.String))
    return pl.DataFrame(columns)
