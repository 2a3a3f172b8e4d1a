"""Run one implementation on one case in a subprocess: `python -m benchmarks.fitting.trial DIRECTORY`."""

import pickle
import sys
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from benchmarks.cases import Case, TrainTestSplit
from benchmarks.fitting.implementations import IMPLEMENTATIONS, Implementation, compute_density
from benchmarks.fitting.measurement import (
    kill_on_timeout,
    measure_min_time,
    read_peak_memory,
    reset_peak_memory,
    time_call,
)
from benchmarks.fitting.results import MARGRAVE, TrialResult
from benchmarks.fitting.verification import Solution
from margrave.arrays import Array

BATCH_ROWS = 10_000
_FIT_BUDGET_SECONDS, _BATCH_BUDGET_SECONDS, _ROW_BUDGET_SECONDS = 0.8, 0.2, 0.05
_MIN_TIMED_SECONDS = 0.15
_MAX_CSR_DENSITY = 0.35
_WARM_UP_WORK, _WARM_UP_ROWS = 1e9, 2500  # Upper bounds on rows² * columns, and on rows.


@dataclass(frozen=True)
class TrialConfig:
    case: Case
    implementation: str
    timeout: float | None = None
    should_predict: bool = True
    imported_solution: Solution | None = None  # If set, skip the fit and predict with this solution.
    container: str | None = None


class TrialOutput(NamedTuple):
    result: TrialResult
    solution: Solution | None = None
    predictions: Array | None = None


def get_batch_indices(test_count: int) -> Array:
    """Return the indices of the first `BATCH_ROWS` test rows, cycling if `test_count` is smaller."""
    return np.arange(BATCH_ROWS) % test_count


def _list_containers(split: TrainTestSplit) -> list[str]:
    return ["dense", "csr"] if compute_density(split.X_train) < _MAX_CSR_DENSITY else ["dense"]


def _warm_up(implementation: Implementation, case: Case, split: TrainTestSplit) -> tuple[str, Any]:
    """Fit a sample to load the library's code. Return the faster container and a fitted estimator."""
    row_count = min(int((_WARM_UP_WORK / split.X_train.shape[1]) ** 0.5), _WARM_UP_ROWS)
    containers = _list_containers(split)
    if len(containers) == 1:
        row_count = min(row_count, 500)
    # Include enough rows of every class for each fold.
    class_row_indices = (
        []
        if case.is_regression
        else [np.flatnonzero(split.y_train == label)[:10] for label in set(split.y_train)]
    )
    row_indices = np.unique(
        np.concatenate([np.arange(min(row_count, len(split.y_train))), *class_row_indices])
    )
    reduced_case = msgspec.structs.replace(
        case, grid={name: values[:2] for name, values in case.grid.items()}
    )
    seconds = {}
    for container in containers:
        fit = partial(
            implementation.fit,
            reduced_case,
            implementation.convert_rows(split.X_train[row_indices], container),
            split.y_train[row_indices],
        )
        first_seconds, estimator = time_call(fit)
        seconds[container] = min(first_seconds, time_call(fit)[0]) if len(containers) > 1 else first_seconds
    return min(seconds, key=seconds.__getitem__), estimator


def _time_predictions(
    implementation: Implementation, estimator: Any, X_test: Any, result: TrialResult
) -> Array:
    """Store the prediction times in `result`, and return the predictions.

    A slow predictor is timed on part of the batch. Only its time beyond that of one row is extrapolated.
    """
    batch = implementation.convert_rows(
        X_test[get_batch_indices(X_test.shape[0])], result.container or "dense"
    )
    single_rows = [batch[:1]]
    if result.container != "dense":
        # intelex fails on a single empty row.
        single_row = batch[[np.diff(batch.indptr).nonzero()[0][0]]]
        single_rows = [single_row, single_row.toarray()]
    for rows in *single_rows, batch[:64]:
        estimator.predict(rows)
    single_row_seconds = [
        measure_min_time(partial(estimator.predict, row), _ROW_BUDGET_SECONDS) for row in single_rows
    ]
    result.single_row_seconds = min(single_row_seconds)
    row_count = BATCH_ROWS if implementation.package == MARGRAVE else 80
    while True:
        seconds, predictions = time_call(partial(estimator.predict, batch[:row_count]))
        if row_count == BATCH_ROWS or seconds > _MIN_TIMED_SECONDS:
            break
        row_count = min(5 * row_count, BATCH_ROWS)

    def time_full_batch(method: Any) -> float:
        function = partial(method, batch[:row_count])
        # Margrave's first call may include compilation. A fast peer is repeated within the budget anyway.
        first_seconds = (
            seconds
            if method == estimator.predict and implementation.package != MARGRAVE
            else time_call(function)[0]
        )
        min_seconds = measure_min_time(function, _BATCH_BUDGET_SECONDS, first_seconds)
        return min_seconds + max(min_seconds - single_row_seconds[0], 0.0) * (BATCH_ROWS / row_count - 1)

    result.timed_rows, result.predict_seconds = row_count, time_full_batch(estimator.predict)
    if implementation.precision == "float64":
        has_decision_function = hasattr(estimator, "decision_function")
        result.decision_seconds = (
            time_full_batch(estimator.decision_function) if has_decision_function else result.predict_seconds
        )
    return np.ravel(predictions)


def _resolve_gamma(case: Case, split: TrainTestSplit) -> float:
    if "gamma" in case.options:
        return float(case.options["gamma"])
    variance = (split.X_train * split.X_train).mean() - split.X_train.mean() ** 2
    return float(1 / (split.X_train.shape[1] * variance))


def _load_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def run_trial(config: TrialConfig, work_directory: Path) -> TrialOutput:
    implementation, case = IMPLEMENTATIONS[config.implementation], config.case
    split: TrainTestSplit = _load_pickle(work_directory / "split")
    if case.avx2:
        implementation.restrict_to_avx2()
    if not implementation.has_estimator(case):
        return TrialOutput(TrialResult(note=f"has no {case.estimator}: falls back to scikit-learn"))
    if config.imported_solution:
        result = TrialResult(container=config.container or "dense", uses_imported_solution=True)
        rows = implementation.convert_rows(split.X_train, result.container or "dense")
        estimator = implementation.import_solution(case, config.imported_solution, rows, split.y_train)
        predictions = _time_predictions(implementation, estimator, split.X_test, result)
        result.note = "predicts through scikit-learn" if implementation.has_fallen_back(estimator) else None
        return TrialOutput(result, None, predictions)

    with kill_on_timeout(config.timeout and 60 + config.timeout):
        container, warm_up_estimator = _warm_up(implementation, case, split)
    if implementation.has_fallen_back(warm_up_estimator):
        return TrialOutput(TrialResult(note="falls back to scikit-learn"))
    gamma, result = _resolve_gamma(case, split), TrialResult(container=container)
    fit = partial(
        implementation.fit, case, implementation.convert_rows(split.X_train, container), split.y_train
    )
    # Only the implementation's own copy of the data counts toward peak memory.
    del split, warm_up_estimator
    if implementation.package == MARGRAVE:
        fit()  # The warm-up sample does not trigger all JIT compilation.
    (work_directory / "started").write_text(container)
    reset_peak_memory()
    with kill_on_timeout(config.timeout):
        seconds, fit_result = time_call(fit)
    result.peak_bytes = read_peak_memory()
    result.fit_seconds = measure_min_time(fit, _FIT_BUDGET_SECONDS, seconds)

    if case.grid:
        is_margrave = implementation.package == MARGRAVE
        best_parameters, score = (
            (fit_result.best, fit_result.best_score)
            if is_margrave
            else (fit_result.best_params_, fit_result.best_score_)
        )
        result.best_params = {name: float(best_parameters[name]) for name in case.grid}
        result.score = float(score)
        return TrialOutput(result)
    result.support_vectors = len(fit_result.support_)
    if not config.should_predict:
        return TrialOutput(result)
    predictions = _time_predictions(
        implementation, fit_result, _load_pickle(work_directory / "split").X_test, result
    )
    return TrialOutput(
        result, Solution.from_estimator(fit_result, gamma, implementation.precision), predictions
    )


def main(work_directory: Path) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    (work_directory / "output").write_bytes(
        pickle.dumps(tuple(run_trial(_load_pickle(work_directory / "config"), work_directory)))
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
