"""User-facing exceptions. Each message gives the cause and the fix."""

from margrave.formatting import format_value


class InputError(ValueError):
    """Invalid data or options."""


class RowError(InputError):
    """A row that cannot be scored. `row` is zero-based; `field` is None if no single field is the cause."""

    def __init__(self, row: int, field: str | None, problem: str) -> None:
        super().__init__(row, field, problem)
        self.row, self.field, self.problem = row, field, problem

    def __str__(self) -> str:
        field_text = "" if self.field is None else f", field {format_value(self.field)}:"
        return f"Row {self.row}{field_text} {self.problem}."

    def offset_row(self, offset: int) -> RowError:
        """Return a copy of this error with `offset` added to its row index."""
        return RowError(self.row + offset, self.field, self.problem)


class ModelFileError(InputError):
    """A model file that is missing, corrupt, not a Margrave model, or in a newer format."""


class RefusedError(RuntimeError):
    """A model failed a publish check. The live model is unchanged."""


class NotConvergedError(RuntimeError):
    """A fit timed out or stalled before its KKT gap reached the tolerance."""
