"""Benchmark case definitions, and loading of their training and test data."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from scipy.sparse import csr_array, issparse

from margrave.arrays import Array, Matrix
from margrave.errors import InputError

GENERATED_TEST_ROWS = 10_000


class SyntheticData(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Parameters of generated data: overlapping Gaussian clusters, three per class."""

    columns: int = 20
    classes: int = 2
    minority_fraction: float | None = None  # The fraction of rows in the first class.


class Case(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    source: str | SyntheticData  # A subdirectory of the data directory, or generated data.
    estimator: Literal["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"] = "SVC"
    options: dict[str, Any] = {}
    grid: dict[str, list[float]] = {}  # Searched with five-fold cross-validation.
    rows: int | None = None  # Use only the first `rows` training rows.
    standardize: bool = False  # Uses training statistics, and includes a regression target.
    divisor: float = 1.0
    positive_labels: tuple[int, ...] = ()  # Binarize: these labels against the rest.
    cores: int | None = None
    avx2: bool = False  # Restrict the implementations to AVX2.
    peer_cache_mb: int = 200
    # Peers that are never the fastest on this case. They are fitted only when requested by name.
    slow_peers: tuple[str, ...] = ()

    @property
    def is_regression(self) -> bool:
        return self.estimator.endswith("SVR")


class TrainTestSplit(NamedTuple):
    X_train: Matrix
    y_train: Array
    X_test: Matrix
    y_test: Array


def load_suites() -> dict[str, dict[str, Case]]:
    text = Path(__file__).with_name("cases.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, dict[str, Case]])


def _find_data_file(directory: Path, split_name: str) -> Path:
    for extension in "svm", "svm.gz", "csv", "csv.gz":
        if (path := directory / f"{split_name}.{extension}").is_file():
            return path
    raise InputError(
        f"{directory} has no {split_name}.svm or {split_name}.csv; benchmarks/README.md gives the layout"
    )


def find_data_files(case: Case, data_directory: Path) -> list[Path]:
    return [
        _find_data_file(data_directory / case.source, part)
        for part in ("train", "test")
        if isinstance(case.source, str)
    ]


def _read_split(paths: list[Path]) -> TrainTestSplit:
    if ".svm" in paths[0].suffixes:
        from sklearn.datasets import load_svmlight_files

        X_train, y_train, X_test, y_test = load_svmlight_files(paths)
        return TrainTestSplit(csr_array(X_train), y_train, csr_array(X_test), y_test)
    import polars as pl

    arrays = []
    for path in paths:
        table = pl.read_csv(path, infer_schema_length=None, glob=False)
        arrays += [table.drop("target").cast(pl.Float64).to_numpy(order="c"), table["target"].to_numpy()]
    return TrainTestSplit(*arrays)


def generate_split(spec: SyntheticData, row_count: int) -> TrainTestSplit:
    """Generate `row_count` training rows. The clusters and the test rows do not depend on `row_count`."""
    rng = np.random.default_rng(0)
    center_std = 2.5 * np.log2(spec.classes) ** 0.5 / spec.columns**0.4
    centers = rng.normal(scale=center_std, size=(spec.classes, 3, spec.columns))
    class_fractions = None
    if spec.minority_fraction:
        class_fractions = [
            spec.minority_fraction,
            *[(1 - spec.minority_fraction) / (spec.classes - 1)] * (spec.classes - 1),
        ]

    def sample_rows(sample_count: int) -> tuple[Array, Array]:
        labels = rng.choice(spec.classes, sample_count, p=class_fractions)
        row_centers = centers[labels, rng.integers(3, size=sample_count)]
        return row_centers + rng.normal(size=(sample_count, spec.columns)), labels

    test_data = sample_rows(GENERATED_TEST_ROWS)
    return TrainTestSplit(*sample_rows(row_count), *test_data)


def _standardize(train_values: Array, test_values: Array) -> tuple[Array, Array]:
    mean, std = train_values.mean(axis=0), train_values.std(axis=0)
    std = np.where(std > 0, std, 1.0)
    return (train_values - mean) / std, (test_values - mean) / std


def to_dense(matrix: Any) -> Array:
    return matrix.toarray() if issparse(matrix) else matrix


def load_split(case: Case, data_directory: Path) -> TrainTestSplit:
    """Return the preprocessed data that every implementation receives. Classes are numbered from 0."""
    if isinstance(case.source, SyntheticData):
        return generate_split(case.source, case.rows or 10_000)
    X_train, y_train, X_test, y_test = _read_split(find_data_files(case, data_directory))
    X_train = X_train[: case.rows] / case.divisor
    y_train = y_train[: case.rows]
    X_test = X_test / case.divisor
    if case.standardize:
        X_train, X_test = _standardize(to_dense(X_train), to_dense(X_test))
    if case.is_regression:
        y_train, y_test = _standardize(y_train, y_test) if case.standardize else (y_train, y_test)
    elif case.positive_labels:
        y_train, y_test = (np.isin(labels, case.positive_labels).astype(int) for labels in (y_train, y_test))
    else:
        class_indices = np.unique(np.concatenate([y_train, y_test]), return_inverse=True)[1]
        y_train, y_test = np.split(class_indices, [len(y_train)])
    return TrainTestSplit(X_train, y_train, X_test, y_test)
