"""Additional benchmarks: scaling with rows and threads, probability overhead and kernel efficiency."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from benchmarks.cases import Case, SyntheticData, TrainTestSplit, generate_split, load_split, load_suites
from benchmarks.fitting.comparison import run_trial_process, stage_split
from benchmarks.fitting.measurement import measure_min_time, time_call
from benchmarks.fitting.results import MARGRAVE, Table, TrialResult
from benchmarks.fitting.tables import format_duration, format_megabytes
from benchmarks.fitting.trial import TrialConfig

_PRIMAL_TOLERANCE = 1e-3
_COVTYPE_ROWS = 464_810


def _run_fits(split: TrainTestSplit, *cases: Case) -> list[TrialResult]:
    with stage_split(split) as work_directory:
        results = [
            run_trial_process(TrialConfig(case, MARGRAVE, should_predict=False), work_directory).result
            for case in cases
        ]
    if failures := [result.note for result in results if result.note]:
        raise RuntimeError(failures[0])
    return results


def _time_variants(
    case_names: list[str],
    data_directory: Path,
    first_overrides: dict[str, Any],
    second_overrides: dict[str, Any],
) -> dict[str, Any]:
    """Return, by public case, the fit seconds with `first_overrides` and with `second_overrides`."""
    seconds = {}
    for name in case_names:
        case = load_suites()["public"][name]
        variants = (
            replace(case, options=case.options | overrides.get("options", {}), cores=overrides.get("cores"))
            for overrides in (first_overrides, second_overrides)
        )
        seconds[name] = [
            result.fit_seconds for result in _run_fits(load_split(case, data_directory), *variants)
        ]
    return seconds


def measure_probability_overhead(data_directory: Path, max_rows: int) -> Table:
    seconds = _time_variants(
        ["magic", "ijcnn1", "a9a", "letter"], data_directory, {}, {"options": {"probability": True}}
    )
    rows = [
        [
            name,
            format_duration(plain_seconds),
            format_duration(calibrated_seconds),
            f"{calibrated_seconds / plain_seconds:.2f}x",
        ]
        for name, (plain_seconds, calibrated_seconds) in seconds.items()
    ]
    return Table(
        "Overhead of probability calibration", ["case", "plain fit", "with probabilities", "ratio"], rows
    )


def measure_thread_speedup(data_directory: Path, max_rows: int) -> Table:
    seconds = _time_variants(
        ["a9a", "w8a", "covtype-binary", "fashion"], data_directory, {"cores": 1}, {"cores": 2}
    )
    rows = [
        [
            name,
            format_duration(one_thread_seconds),
            format_duration(two_thread_seconds),
            f"{one_thread_seconds / two_thread_seconds:.2f}x",
        ]
        for name, (one_thread_seconds, two_thread_seconds) in seconds.items()
    ]
    return Table("Speedup of two threads", ["case", "one thread", "two threads", "speedup"], rows)


def _format_scaling_exponent(seconds: list[float], row_ratio: float) -> str:
    return f"{math.log(seconds[-1] / seconds[-2], row_ratio):.2f}" if len(seconds) > 1 else ""


def measure_rbf_scaling(data_directory: Path, max_rows: int) -> Table:
    table = Table("RBF fits by row count", ["rows", "vectors", "fit", "exponent", "peak memory", "data"], [])
    seconds = []
    for row_count in (min(max_rows, 500_000) >> halvings for halvings in range(4, -1, -1)):
        split = generate_split(SyntheticData(), row_count)
        (result,) = _run_fits(split, Case(SyntheticData()))
        seconds.append(result.fit_seconds or math.nan)
        sizes = format_megabytes(result.peak_bytes), format_megabytes(split.X_train.nbytes)
        table.rows.append(
            [
                f"{row_count:,}",
                f"{result.support_vectors:,}",
                format_duration(result.fit_seconds),
                _format_scaling_exponent(seconds, 2),
                *sizes,
            ]
        )
    return table


def measure_covtype(data_directory: Path, max_rows: int) -> Table:
    """Run the standard large benchmark: class 2 against the rest, with the columns scaled to [0, 1]."""
    import polars as pl

    from margrave import SVC

    table, row_count = pl.read_csv(data_directory / "large" / "covtype.csv.gz"), min(max_rows, _COVTYPE_ROWS)
    rows, labels = table.drop("target").cast(pl.Float64).to_numpy(order="c"), table["target"].to_numpy() == 2
    rows = (rows - rows[:row_count].min(axis=0)) / np.ptp(rows[:row_count], axis=0).clip(min=1)
    X_test, y_test = rows[_COVTYPE_ROWS:], labels[_COVTYPE_ROWS:]
    # Warm up, to exclude compilation time.
    SVC(C=32, gamma=32).fit(rows[:9000], labels[:9000]).predict(X_test[:1000])
    fit_seconds, estimator = time_call(partial(SVC(C=32, gamma=32).fit, rows[:row_count], labels[:row_count]))
    predict_seconds, y_pred = time_call(partial(estimator.predict, X_test))
    header = ["rows", "fit", "vectors", "KKT gap", f"labels for {len(X_test):,} rows", "accuracy"]
    kkt_gap, accuracy = estimator.model_.summary.kkt_gap, np.mean(y_pred == y_test)
    cells = (
        f"{row_count:,}",
        format_duration(fit_seconds),
        f"{len(estimator.support_):,}",
        f"{kkt_gap:.1e}",
        format_duration(predict_seconds),
        f"{accuracy:.4f}",
    )
    return Table("All of covtype", header, [list(cells)])


def _compute_primal_objective(estimator: Any, split: TrainTestSplit) -> float:
    weights = estimator.coef_[0]
    margins = (2 * split.y_train - 1) * (split.X_train @ weights + estimator.intercept_[0])
    return float(weights @ weights / 2 + estimator.C * np.maximum(1 - margins, 0).sum())


def _time_liblinear(split: TrainTestSplit, objective: float) -> tuple[float, bool]:
    """Return LinearSVC's time to come within `_PRIMAL_TOLERANCE` of `objective`, and whether it did."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.svm import LinearSVC

    # Vary `max_iter`, because `tol` may never be reached. Small increments limit the overshoot.
    for max_iterations in np.unique(np.geomspace(1, 20_000, 30).astype(int)).tolist():
        peer = LinearSVC(loss="hinge", tol=1e-6, max_iter=max_iterations, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            seconds, _ = time_call(partial(peer.fit, split.X_train, split.y_train))
        if _compute_primal_objective(peer, split) <= objective * (1 + _PRIMAL_TOLERANCE):
            return seconds, True
        if seconds > 10:
            break
    return seconds, False


def measure_linear_scaling(data_directory: Path, max_rows: int) -> Table:
    from margrave import SVC

    header = ["rows", "Margrave", "exponent", "LinearSVC to within 0.1% of the primal objective", "speedup"]
    table, seconds = Table("Linear fits by row count", header, []), []
    for row_count in (min(max_rows, 1_000_000) // 4**steps for steps in range(3, -1, -1)):
        split = generate_split(SyntheticData(), row_count)
        fit = partial(SVC(kernel="linear").fit, split.X_train, split.y_train)
        objective = _compute_primal_objective(fit(), split)
        seconds.append(measure_min_time(fit, 1.0))
        peer_seconds, has_converged = _time_liblinear(split, objective)
        peer_cells = (
            "> " * (not has_converged) + format_duration(peer_seconds),
            f"{'≥ ' * (not has_converged)}{peer_seconds / seconds[-1]:.2f}x",
        )
        table.rows.append(
            [
                f"{row_count:,}",
                format_duration(seconds[-1]),
                _format_scaling_exponent(seconds, 4),
                *peer_cells,
            ]
        )
    return table


def measure_kernel_efficiency(data_directory: Path, max_rows: int) -> Table:
    from benchmarks.fitting.kernel_efficiency import measure_peak_fraction

    return measure_peak_fraction()


EXTRAS: dict[str, Callable[[Path, int], Table]] = {
    "linear": measure_linear_scaling,
    "probabilities": measure_probability_overhead,
    "threads": measure_thread_speedup,
    "scaling": measure_rbf_scaling,
    "covtype": measure_covtype,
    "efficiency": measure_kernel_efficiency,
}
