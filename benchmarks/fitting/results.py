"""The stored results of a run, which are the only input of the tables and the chart."""

from pathlib import Path
from typing import Any

import msgspec

from margrave.storage.atomic_write import write_atomically

MARGRAVE = "margrave"


class TrialResult(msgspec.Struct, omit_defaults=True):
    """The measurements of one implementation on one case."""

    fit_seconds: float | None = None
    timed_out: bool = False  # The fit timed out, so `fit_seconds` is a lower bound.
    peak_bytes: int | None = None
    container: str | None = None
    support_vectors: int | None = None
    score: float | None = None
    kkt_gap: float | None = None
    best_params: dict[str, Any] | None = None  # The best parameters of a grid search.
    predict_seconds: float | None = None
    decision_seconds: float | None = None
    single_row_seconds: float | None = None
    # If below `BATCH_ROWS`, the batch times are extrapolated from this many rows.
    timed_rows: int | None = None
    differing_labels: int | None = None
    uses_imported_solution: bool = False  # Predicted with Margrave's solution instead of its own.
    note: str | None = None


class Table(msgspec.Struct):
    title: str
    header: list[str]
    rows: list[list[str]]


class BenchmarkRun(msgspec.Struct):
    machine: str
    # Keyed by suite, case and implementation.
    suites: dict[str, dict[str, dict[str, TrialResult]]] = {}
    extras: dict[str, Table] = {}

    def save(self, path: Path) -> None:
        with write_atomically(path) as file:
            file.write(msgspec.json.format(msgspec.json.encode(self), indent=1))


def read_run(path: Path) -> BenchmarkRun:
    return msgspec.json.decode(path.read_bytes(), type=BenchmarkRun)
