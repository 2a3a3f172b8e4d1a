"""A training set that is stored as a directory of Parquet files, and may exceed memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from margrave.dataset.column_roles import find_target_column
from margrave.dataset.dataset import Dataset
from margrave.dataset.evaluation_data import EvaluationData, load_evaluation_data
from margrave.dataset.loading import load_dataset
from margrave.dataset.options import is_column_selector
from margrave.dataset.out_of_core import get_max_sample_rows, map_in_order
from margrave.encoding import Encoder
from margrave.errors import InputError
from margrave.formatting import format_count
from margrave.io.options import ReadOptions
from margrave.io.parquet_directory import ParquetChunk, index_parquet_directory, wrap_read_errors
from margrave.io.source import open_data
from margrave.io.table import TableSource
from margrave.model.parts import Label
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.runner import Runner
from margrave.progress import Progress

_COPIES_PER_CHUNK = 6  # made by decoding and encoding
_MAX_CLASSES = 10_000


class _SamplingOptions(NamedTuple):
    fraction: float
    seed: int
    target: str | None


def _sample_chunk(
    options: _SamplingOptions, chunk: ParquetChunk, _: ResourceLimits
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return a random sample of the chunk's rows, and one row per label so that no class is omitted."""
    frame, rng = chunk.read_frame(), np.random.default_rng([options.seed, chunk.chunk_index])
    sample = frame.filter(rng.random(frame.height) < options.fraction)
    if options.target is None or frame[options.target].n_unique() > min(_MAX_CLASSES, frame.height // 2 + 1):
        return sample, frame.clear()
    return sample, frame.unique(options.target, keep="first", maintain_order=True)


@dataclass(frozen=True)
class ParquetDataset:
    path: Path
    chunks: list[ParquetChunk]
    row_bytes: int
    target: Any
    weight: Any
    read_options: ReadOptions | None

    @classmethod
    def from_directory(
        cls, path: Path, target: Any, load_options: dict[str, Any], memory: int
    ) -> ParquetDataset:
        """Index the Parquet files under `path`. `load_options` are keywords of `load_dataset`."""
        path, weight = path.expanduser().resolve(), load_options.get("weight")
        if not all(column is None or is_column_selector(column) for column in (target, weight)):
            raise InputError("With a Parquet directory, target and weight must name columns of its files.")
        return cls(path, *index_parquet_directory(path, memory), target, weight, load_options.get("reading"))

    @cached_property
    def row_count(self) -> int:
        return sum(chunk.row_count for chunk in self.chunks)

    @property
    def chunk_bytes(self) -> int:
        return _COPIES_PER_CHUNK * self.row_bytes * max(chunk.row_count for chunk in self.chunks)

    def can_load_fully(self, memory: int) -> bool:
        return self.row_count <= get_max_sample_rows(self.row_bytes, memory)

    def _resolve_target_name(self) -> str | None:
        """Return the target's column name as stored in the files."""
        first_row = self.chunks[0]._replace(row_count=1).read_frame()
        with open_data(first_row, self.read_options) as source:
            assert isinstance(source, TableSource)
            name = find_target_column(source, self.target)
            return name and first_row.columns[source.names.index(name)]

    def load_sample(
        self,
        load_options: dict[str, Any],
        runner: Runner,
        limits: ResourceLimits,
        seed: int,
        progress: Progress,
    ) -> Dataset:
        """Return a uniform sample of all files, within `limits.memory`, and fit the encoder to it."""
        progress.start_stage(f"Sampling {format_count(self.row_count, 'row')}")
        with wrap_read_errors(self.path):
            target = (
                None if load_options.get("task") in ("novelty", "regress") else self._resolve_target_name()
            )
        sampling = _SamplingOptions(
            get_max_sample_rows(self.row_bytes, limits.memory) / self.row_count, seed, target
        )
        samples: list[pl.DataFrame] = []
        row_by_label: dict[Any, pl.DataFrame] = {}

        def on_result(frames: tuple[pl.DataFrame, pl.DataFrame]) -> None:
            samples.append(frames[0])
            if target and len(row_by_label) <= _MAX_CLASSES:
                for row, label in enumerate(frames[1][target]):
                    if label not in row_by_label:
                        row_by_label[label] = frames[1][[row]]

        map_in_order(
            runner, _sample_chunk, sampling, self.chunks, limits, on_result, self.chunk_bytes, progress
        )
        if target and len(row_by_label) <= _MAX_CLASSES:
            sampled_labels = {label for sample in samples for label in sample[target].unique()}
            # label == label is false only for NaN.
            samples += [
                row for label, row in row_by_label.items() if label not in sampled_labels and label == label
            ]
        with wrap_read_errors(self.path):
            frame = pl.concat(
                [sample.select(samples[0].columns) for sample in samples], how="vertical_relaxed"
            )
            samples.clear()
            dataset = load_dataset(frame, self.target, **load_options)
        if self.can_load_fully(limits.memory):
            return dataset
        note = (
            f"Column types, imputed values and any counts above are from a sample of {frame.height:,} rows."
        )
        return replace(dataset, notes=(*dataset.notes, note))

    def read_chunk(
        self, chunk: ParquetChunk, encoder: Encoder, classes: tuple[Label, ...] | None
    ) -> EvaluationData | None:
        """Read and encode `chunk`, or return None if no row has a target. `classes` are the sample's."""
        frame = chunk.read_frame()
        with wrap_read_errors(chunk):
            if (target := encoder.source_target) in frame.columns:
                column = frame[target].fill_nan(None) if frame[target].dtype.is_float() else frame[target]
                if column.is_null().all():
                    return None
            return load_evaluation_data(
                encoder, frame, None, classes, weight=self.weight, reading=self.read_options
            )
