"""Batch explanation of a data file, producing data frames of Shapley values."""

from pathlib import Path

import numpy as np
import polars as pl

from margrave.arrays import Array, stack_rows, to_dense
from margrave.cli.predictions import FileProcessor
from margrave.encoding.data_sources import encode_batches
from margrave.errors import InputError
from margrave.io.options import ReadOptions
from margrave.model import EncodedRows, Explanation, Model, get_explainer
from margrave.model.explain.explainer import UNKNOWN_COLUMNS_NAME

_MAX_SPARSE_COLUMNS, _DEFAULT_SPARSE_TOP = 1000, 10


def read_background(model: Model, path: Path, read_options: ReadOptions) -> EncodedRows:
    batches = encode_batches(model.encoder, path, read_options=read_options)
    return EncodedRows(stack_rows([batch.encoded.matrix for batch in batches]), {}, {})


class FileExplainer(FileProcessor):
    def __init__(self, model: Model, background: EncodedRows | None, top: int | None) -> None:
        if top is not None and top < 1:
            raise InputError(f"--top must be at least 1, not {top}.")
        self._explainer, encoder = get_explainer(model, background), model.encoder
        super().__init__(model, self._explainer.row_seconds, 32 * encoder.layout.stored_width)
        self._notes += self._explainer.notes
        # Any batch of a sparse file may contain columns that were absent in training.
        self._may_have_unknown_columns = encoder.sparse and not encoder.named
        feature_count = encoder.layout.feature_count + self._may_have_unknown_columns
        if top is None and self._may_have_unknown_columns and feature_count > _MAX_SPARSE_COLUMNS:
            top = _DEFAULT_SPARSE_TOP
            self._notes.append(
                f"The model has {feature_count - 1:,} features, so only each row's top {top} are written. "
                "Use --top to change that."
            )
        self._top_count = top and min(top, feature_count)

    def _process_batch(self, encoded_rows: EncodedRows) -> list[pl.Series]:
        explanation = self._explainer.explain(encoded_rows)
        self._warnings.add_batch(explanation)
        result_columns = [self._build_label_column("prediction", explanation.predictions)]
        if explanation.runners_up is not None:
            result_columns.append(self._build_label_column("runner_up", explanation.runners_up))
        result_columns.append(pl.Series("base", explanation.base_values))
        word_columns = [
            pl.Series(
                f"words_{feature.name}",
                [_format_word_contributions(row[feature.name]) for row in explanation.words or ()],
                pl.String,
            )
            for _, feature in self._model.encoder.layout.get_features_of_type("text")
        ]
        if self._top_count:
            return [*result_columns, *_build_ranked_columns(explanation, self._top_count), *word_columns]
        reserved_names = {column.name for column in result_columns + word_columns}
        return [*result_columns, *self._build_feature_columns(explanation, reserved_names), *word_columns]

    def _build_label_column(self, name: str, labels: Array) -> pl.Series:
        return pl.Series(name, labels.tolist(), pl.Series(self._model.classes or labels[:0]).dtype)

    def _build_feature_columns(self, explanation: Explanation, reserved_names: set[str]) -> list[pl.Series]:
        """Return one column of Shapley values per feature, prefixing any name that is in `reserved_names`."""
        columns = dict(zip(explanation.feature_names, to_dense(explanation.values).T, strict=True))
        if self._may_have_unknown_columns:
            columns.setdefault(UNKNOWN_COLUMNS_NAME, np.zeros(len(explanation.base_values)))

        def make_unique_name(name: str) -> str:
            return make_unique_name(f"feature_{name}") if name in reserved_names or name in columns else name

        return [
            pl.Series(make_unique_name(name) if name in reserved_names else name, values)
            for name, values in columns.items()
        ]


def _build_ranked_columns(explanation: Explanation, top_count: int) -> list[pl.Series]:
    """Return a feature column and a value column per rank, then the sum of the remaining values."""
    rows = explanation.contributions(top_count)
    padded_rows = [[*row.items(), *[(None, None)] * (top_count - len(row))] for row in rows]
    columns = [
        pl.Series(f"{title}_{rank + 1}", [row[rank][item_index] for row in padded_rows], dtype)
        for rank in range(top_count)
        for item_index, (title, dtype) in enumerate([("feature", pl.String), ("value", pl.Float64)])
    ]
    return [
        *columns,
        pl.Series("others", explanation.values.sum(axis=1) - [sum(row.values()) for row in rows]),
    ]


def _format_word_contributions(words: dict[str, float]) -> str:
    return "; ".join(f"{word} {value:+.3g}" for word, value in words.items())
