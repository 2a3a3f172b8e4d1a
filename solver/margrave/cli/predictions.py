"""Batch scoring of a data file, producing data frames of predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import polars as pl

from margrave.arrays import Floats
from margrave.encoding.data_sources import encode_batches
from margrave.errors import InputError, RowError
from margrave.formatting import format_count
from margrave.io.options import ReadOptions
from margrave.model import EncodedRows, InputWarnings, Model, Output, get_decision_rule, get_scorer

_BATCH_BYTES, _BATCH_SECONDS = 2**25, 0.5
_MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 256, 2**16


class FileProcessor(ABC):
    """Applies a model to a data file in batches, accumulating the row count and input warnings."""

    def __init__(self, model: Model, seconds_per_row: float, bytes_per_row: int) -> None:
        self._model = model
        row_budget = min(_BATCH_BYTES // bytes_per_row, int(_BATCH_SECONDS / max(seconds_per_row, 1e-9)))
        self._batch_size = min(max(row_budget, _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)
        self._warnings = InputWarnings(encoder=model.encoder)
        self._notes: list[str] = []
        self.row_count = 0

    def iterate_frames(
        self,
        data_path: Path,
        keep_columns: Sequence[str],
        read_options: ReadOptions,
        on_progress: Callable[[float, str], None],
    ) -> Iterator[pl.DataFrame]:
        """Yield one or more frames with the same schema: `keep_columns`, then the result columns."""
        for batch in encode_batches(
            self._model.encoder,
            data_path,
            keep_columns,
            read_options=read_options,
            max_rows=self._batch_size,
            notes=self._notes,
        ):
            try:
                result_columns = self._process_batch(batch.encoded)
            except RowError as error:
                # Report a one-based row number within the file, as the readers do.
                message = str(error.offset_row(self.row_count + 1)).removeprefix("Row")
                raise InputError(f"{data_path}, data row{message}") from error
            self.row_count += len(result_columns[0])
            on_progress(batch.progress, format_count(self.row_count, "row"))
            yield _join_columns(batch.passthrough_columns, result_columns)

    def get_notes(self) -> list[str]:
        return [*self._notes, *self._warnings.format_totals()]

    @abstractmethod
    def _process_batch(self, encoded_rows: EncodedRows) -> list[pl.Series]: ...


class FilePredictor(FileProcessor):
    def __init__(self, model: Model, *, decision: bool, probability: bool) -> None:
        super().__init__(model, get_scorer(model).row_seconds, get_scorer(model).row_bytes)
        is_requested: dict[Output, bool] = {
            "predict": True,
            "decision": decision,
            "probabilities": probability,
        }
        self._outputs = tuple(output for output in is_requested if is_requested[output])
        get_decision_rule(model).check_outputs(self._outputs)

    def _process_batch(self, encoded_rows: EncodedRows) -> list[pl.Series]:
        score_result, classes = self._model.score(encoded_rows, self._outputs), self._model.classes
        self._warnings.add_batch(score_result)
        outcomes = pl.Series(score_result.outcomes)
        result_columns = [(pl.Series(classes).gather(outcomes) if classes else outcomes).alias("prediction")]
        for output, values in zip(self._outputs[1:], score_result.arrays[1:], strict=True):
            result_columns += self._build_columns(
                "probability" if output == "probabilities" else output, values
            )
        return result_columns

    def _build_columns(self, name: str, values: Floats) -> list[pl.Series]:
        if values.ndim == 1:
            return [pl.Series(name, values)]
        labels = pl.Series(self._model.classes).cast(pl.String)
        return [pl.Series(f"{name}_{label}", column) for label, column in zip(labels, values.T, strict=True)]


def _join_columns(input_columns: pl.DataFrame, result_columns: list[pl.Series]) -> pl.DataFrame:
    """Join input and result columns, prefixing an input column's name with "input_" if it collides."""
    result_names = {result.name for result in result_columns}
    used_names = result_names.union(input_columns.columns)

    def make_unique_name(name: str) -> str:
        return make_unique_name(f"input_{name}") if name in used_names else name

    columns = [
        column.alias(make_unique_name(column.name)) if column.name in result_names else column
        for column in input_columns
    ]
    return pl.DataFrame([*columns, *result_columns])
