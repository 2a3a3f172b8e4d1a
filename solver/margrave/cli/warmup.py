"""Small warm-up workloads that together call every JIT function. `WarmupPool` runs them by name.

The scoring workloads import only modules that the service imports.
"""

import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Floats, Matrix
from margrave.drift.monitor import DriftMonitor
from margrave.encoding.features import Feature
from margrave.encoding.layout import FeatureLayout
from margrave.kernels.expansion.evaluator import KernelExpansion
from margrave.kernels.registry import KERNELS
from margrave.model import Encoder, Kernel, Model, Scaler, can_explain, get_scorer
from margrave.parallel.compilation import listen_for_compilation
from margrave.training.data_profile import attach_data_profile


def _generate_dense_rows(row_count: int, column_count: int = 4) -> Floats:
    return np.random.default_rng(0).normal(size=(row_count, column_count))


def _generate_sparse_rows(row_count: int, column_count: int = 600) -> csr_array:
    rows = _generate_dense_rows(row_count, column_count)
    return csr_array(rows * (rows > 2))


def _generate_expansions() -> Iterator[tuple[KernelExpansion, Matrix]]:
    for rows in _generate_dense_rows(100), _generate_dense_rows(100, 150), _generate_sparse_rows(100):
        _, offset, scale = Scaler.make_identity(rows.shape[1])
        for name in KERNELS:
            yield KernelExpansion(Kernel(name), rows, csr_array(np.ones((1, 100))), offset, scale), rows


def warm_exact_scoring() -> None:
    for expansion, rows in _generate_expansions():
        expansion.evaluate(rows)
        expansion.evaluate(rows[:1], is_small_batch=True)


def warm_estimated_scoring() -> None:
    for expansion, rows in _generate_expansions():
        expansion.float32_evaluator.estimate(rows)
        expansion.float32_evaluator.estimate(rows[:1], is_small_batch=True)


def warm_serving() -> None:
    for rows in _generate_dense_rows(100), _generate_sparse_rows(100):
        for name in KERNELS:
            model = Model(
                task="classify",
                classes=(0, 1, 2),
                kernel=Kernel(name),
                encoder=Encoder.create_numeric(rows.shape[1], sparse=isinstance(rows, csr_array)),
                scaler=Scaler.make_identity(rows.shape[1]),
                support_vectors=rows,
                alphas=csr_array(np.ones((3, 100))),
                biases=np.zeros(3),
            )
            loaded_model = Model.from_bytes(attach_data_profile(model, rows).to_bytes())
            get_scorer(loaded_model).warm_up()
            if can_explain(loaded_model):
                loaded_model.explain([loaded_model.encoder.get_example()])
            if monitor := DriftMonitor.from_model(loaded_model):
                monitor.add_rows(rows)
                monitor.get_scores()


def warm_encoding() -> None:
    """Encode rows with text (sparse) and without (dense), and impute with int32 and int64 indices."""
    number_feature = Feature("number", indicator=True)
    text_feature = Feature("text", "text", terms=("a", "b"))
    for features, row in ((number_feature,), [1.0]), ((number_feature, text_feature), [1.0, "a b"]):
        idf: dict[int, tuple[float, ...]] = {2: (1.0, 1.0)} if text_feature in features else {}
        encoder = Encoder(FeatureLayout(features).width, features, skewed={0: (0.0, 1.0)}, idf=idf)
        matrix = csr_array(encoder.encode([row]).matrix)
        for index_dtype in np.int32, np.int64:
            matrix.indices = matrix.indices.astype(index_dtype)
            matrix.indptr = matrix.indptr.astype(index_dtype)
            encoder.transform(matrix)


def _train_model(rows: Matrix, class_count: int = 2, **options: Any) -> Model:
    from margrave.api import train

    direction = np.random.default_rng(1).normal(size=rows.shape[1])
    return train(rows, np.argsort(np.argsort(rows @ direction)) * class_count // rows.shape[0], **options)


def warm_block_solver() -> None:
    _train_model(_generate_dense_rows(4000), threads=2)


def warm_block_solver_float64() -> None:
    _train_model(
        _generate_dense_rows(4000) * 1e12,
        kernel="poly",
        degree=2,
        coef0=1e24,
        gamma=1,
        C=1e-48,
        scale="none",
        threads=2,
    )


def warm_small_problems() -> None:
    _train_model(_generate_dense_rows(90), class_count=3, probability=True)
    _train_model(_generate_dense_rows(1200), class_count=3)  # enough rows to start in float32
    _train_model(_generate_dense_rows(90), nu=0.5, kernel="laplacian")


def warm_special_problems() -> None:
    """Cover duplicate rows, regions, wide rows, and both solvers for the linear kernel."""
    _train_model(np.tile(_generate_dense_rows(600), (4, 1)))
    planar_rows = np.random.default_rng(0).uniform(0, 6, (4100, 2))
    _train_model(planar_rows, gamma=50, scale="none").predict(planar_rows[:200])
    _train_model(_generate_dense_rows(300, 150)).predict(_generate_dense_rows(200, 150))
    _train_model(_generate_dense_rows(6000), kernel="linear")
    _train_model(_generate_sparse_rows(4100), kernel="linear")
    _train_model(_generate_dense_rows(300), task="regress", C=1e4)


def warm_tuning_and_compression() -> None:
    from margrave.api import tune

    rows = _generate_dense_rows(90)
    tune(rows, rows[:, 0] > 0, folds=2)
    for kernel in "rbf", "laplacian":
        _train_model(_generate_dense_rows(300), kernel=kernel, vectors=4)


def _exit_when_stdin_closes() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    compiled: list[None] = []
    with listen_for_compilation(lambda: compiled.append(None)):
        globals()[sys.argv[1]]()
    print(len(compiled))
