"""User overrides for file format detection."""

from dataclasses import dataclass

from margrave.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Options for reading a data file. An option left as None is detected from the file.

    Parameters
    ----------
    separator
        The field separator. A space matches any run of spaces and tabs.
    decimal
        The decimal separator: "." or ",".
    header
        Whether the table has a header row.
    day_first
        Whether 01/02/2024 is 1 February rather than January 2.
    sheet
        The name of the workbook sheet to read.
    index_base
        The first column index of a LIBSVM file: 0 or 1.
    encoding
        The character encoding of a text file, such as utf-8, cp1252 or shift_jis.
    """

    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    day_first: bool | None = None
    sheet: str | None = None
    index_base: int | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.separator in ("\\t", "tab"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and (len(self.separator.encode()) != 1 or self.separator in '"\r\n'):
            raise InputError(
                f"separator={self.separator!r} is invalid. Use one ASCII character other than a quote or newline."
            )
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal={self.decimal!r} is invalid. Use '.' or ','.")
        if self.index_base not in (None, 0, 1):
            raise InputError(f"index_base={self.index_base!r} is invalid. Use 0 or 1.")
        if self.encoding is not None:
            try:
                "\n".encode(self.encoding)
            except LookupError, TypeError, ValueError:
                raise InputError(
                    f"encoding={self.encoding!r} is not a known character encoding. "
                    "Use a Python codec name, such as utf-8, cp1252 or shift_jis."
                ) from None
