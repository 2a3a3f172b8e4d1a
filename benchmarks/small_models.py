"""Benchmark reduced-set models: `python -m benchmarks.small_models DATA [PART or CASE]...`.

The parts are auto (the RBF cases of cases.toml), flights, scaling and plot.
"""

import logging
import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

import cyclopts
import numpy as np
import polars as pl

import margrave
from benchmarks.cases import Case, SyntheticData, TrainTestSplit, generate_split, load_split, load_suites
from benchmarks.fitting.implementations import IMPLEMENTATIONS, compute_density
from benchmarks.fitting.measurement import measure_min_time, read_peak_memory, reset_peak_memory, time_call
from benchmarks.fitting.results import MARGRAVE
from benchmarks.fitting.verification import Solution
from margrave.model.parts import Task

PARTS = "auto", "flights", "scaling", "plot"
PREDICTION_ROWS = 10_000
FLIGHTS_TRAINING_ROWS, FLIGHTS_VECTOR_COUNTS, NYSTROEM_COMPONENTS = 262_000, (100, 200), (300, 1000)
SCALING_ROW_COUNTS, SCALING_VECTOR_COUNT, ROWS_PER_FILE = (100_000, 1_000_000, 10_000_000), 100, 500_000
PLOT_CASES, PLOT_VECTOR_COUNTS = ("ijcnn1", "letter", "cadata"), (4, 16, 64, 256)
TASK_BY_ESTIMATOR: dict[str, Task] = {"SVR": "regress", "NuSVR": "regress", "OneClassSVM": "novelty"}


def print_table_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_table_header(title: str, *cells: str) -> None:
    print(f"\n{title}:\n")
    print_table_row(*cells)
    print_table_row(*["---"] * len(cells))


def load_rbf_cases() -> dict[str, Case]:
    return {name: case for name, case in load_suites()["public"].items() if "kernel" not in case.options}


def fit_exact_model(case: Case, split: TrainTestSplit) -> tuple[margrave.Model, Any]:
    """Return the exact model, and the targets to pass to `compress`."""
    task = TASK_BY_ESTIMATOR.get(case.estimator, "classify")
    targets = None if task == "novelty" else split.y_train
    return margrave.train(split.X_train, targets, task=task, scale="none", **case.options), targets


def compute_test_score(model: margrave.Model, exact_model: margrave.Model, split: TrainTestSplit) -> float:
    """Return accuracy or R² on the test rows or, for novelty detection, agreement with `exact_model`."""
    y_pred = model.predict(split.X_test)
    if model.task == "regress":
        return float(1 - np.square(y_pred - split.y_test).mean() / split.y_test.var())
    return float(
        (y_pred == (exact_model.predict(split.X_test) if model.task == "novelty" else split.y_test)).mean()
    )


def measure_seconds_per_row(predict: Any, rows: Any, budget_seconds: float) -> float:
    predict(rows[:100])
    return measure_min_time(partial(predict, rows), budget_seconds) / rows.shape[0]


def time_fastest_peer(case: Case, split: TrainTestSplit) -> tuple[float, str]:
    """Return the fastest peer's seconds per row and its name.

    The peers predict with Margrave's exact solution, using the faster of dense and CSR input.
    """
    margrave_estimator = IMPLEMENTATIONS[MARGRAVE].fit(case, split.X_train, split.y_train)
    solution, timings = Solution.from_estimator(margrave_estimator, case.options["gamma"], "float64"), []
    containers = ["dense", "csr"] if compute_density(split.X_train) < 0.5 else ["dense"]
    for name, peer in IMPLEMENTATIONS.items():
        if name == MARGRAVE or not (peer.is_installed and peer.has_estimator(case)):
            continue
        for container in containers if peer.can_fit else ["dense"]:
            X_train = peer.convert_rows(split.X_train, container)
            # intelex uses its own multiclass prediction code only after its own fit.
            if peer.package == "sklearnex" and len(solution.intercept) > 1:
                estimator = peer.fit(case, X_train, split.y_train)
            else:
                estimator = peer.import_solution(case, solution, X_train, split.y_train)
            rows = peer.convert_rows(split.X_test[:PREDICTION_ROWS], container)
            seconds = measure_seconds_per_row(estimator.predict, rows[:100], 0)
            batch_size = max(100, int(0.4 / seconds))
            timings.append(
                (min(seconds, measure_seconds_per_row(estimator.predict, rows[:batch_size], 0.2)), name)
            )
    return min(timings)


def measure_auto_compression(data_directory: Path, cases: dict[str, Case], include_peers: bool) -> None:
    titles = (
        "vectors",
        "exact",
        "compression",
        "loss, test",
        "loss, reported",
        "compress",
        "CPU",
        "label speedup",
    )
    print_table_header("`compress --vectors auto`, given the training rows", "case", *titles)
    compression_ratios, losses, speedups = [], [], []
    for name, case in cases.items():
        split = load_split(case, data_directory)
        exact_model, targets = fit_exact_model(case, split)
        margrave.compress(
            exact_model, split.X_train[:200], None if targets is None else targets[:200], vectors=8
        )
        start = time.process_time()
        seconds, compressed_model = time_call(partial(margrave.compress, exact_model, split.X_train, targets))
        time_cells = (f"{seconds:.1f} s", f"{time.process_time() - start:.1f} s")
        approximation = compressed_model.summary.approximation
        vector_counts = [model.alphas.shape[1] for model in (compressed_model, exact_model)]
        compression_ratios.append(vector_counts[1] / vector_counts[0])
        losses.append(
            compute_test_score(exact_model, exact_model, split)
            - compute_test_score(compressed_model, exact_model, split)
        )
        reported_loss = (
            f"{approximation.loss:.4f} ({approximation.metric})" if approximation else "kept exact"
        )
        speedup_cell = "-"
        if include_peers:
            peer_seconds, peer_name = time_fastest_peer(case, split)
            speedups.append(
                peer_seconds
                / measure_seconds_per_row(compressed_model.predict, split.X_test[:PREDICTION_ROWS], 0.2)
            )
            speedup_cell = f"{speedups[-1]:,.0f}x ({peer_name})"
        print_table_row(
            name,
            *(f"{count:,}" for count in vector_counts),
            f"{compression_ratios[-1]:,.0f}x",
            f"{losses[-1]:.4f}",
            reported_loss,
            *time_cells,
            speedup_cell,
        )
    print(f"\nGeometric mean: {geometric_mean(compression_ratios):.0f}x fewer vectors", end="")
    print(f", labels {geometric_mean(speedups):.0f}x as fast." if include_peers else ".", end=" ")
    print(f"Loss: {mean(losses):.4f} on average, {max(losses):.4f} at worst.")


def measure_flights(data_directory: Path, include_peers: bool) -> None:
    from sklearn.kernel_approximation import Nystroem
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    table = pl.read_csv(data_directory / "large" / "flights.csv.gz", infer_schema_length=None)
    train, test = table[:FLIGHTS_TRAINING_ROWS], table[FLIGHTS_TRAINING_ROWS:]
    y_test = test["target"].to_numpy()
    margrave.train(train[:45_000], vectors=4)  # Warm up, to exclude compilation time.
    print_table_header(f"flights, {len(train):,} rows", "method", "vectors", "fit", "accuracy")
    for vector_count in (*FLIGHTS_VECTOR_COUNTS, *[None] * include_peers):
        seconds, model = time_call(partial(margrave.train, train, vectors=vector_count))
        method, accuracy = "`--vectors`" if vector_count else "exact", (model.predict(test) == y_test).mean()
        print_table_row(method, f"{model.alphas.shape[1]:,}", f"{seconds:.1f} s", f"{accuracy:.4f}")
    if not include_peers:
        return
    offset, scale = model.scaler.offset, model.scaler.scale
    X_train, X_test = (
        ((model.encoder.encode(part).matrix - offset) * scale).astype(np.float32) for part in (train, test)
    )
    for component_count in NYSTROEM_COMPONENTS:
        feature_map = Nystroem(gamma=model.kernel.gamma, n_components=component_count, random_state=0)
        peer = make_pipeline(feature_map, LinearSVC(dual=False, tol=1e-2))
        seconds, _ = time_call(partial(peer.fit, X_train, train["target"].to_numpy()))
        print_table_row(
            "Nystroem, LinearSVC",
            f"{component_count:,}",
            f"{seconds:.1f} s",
            f"{peer.score(X_test, y_test):.4f}",
        )


def measure_streaming_fit(
    parquet_directory: Path, X_test: Any, y_test: Any
) -> tuple[float, int | None, float]:
    """Return the fit seconds, peak bytes and accuracy. Run in a new process to isolate peak memory."""
    margrave.train(np.tile(X_test, (5, 1)), np.tile(y_test, 5), vectors=4)
    reset_peak_memory()
    seconds, model = time_call(partial(margrave.train, parquet_directory, vectors=SCALING_VECTOR_COUNT))
    return seconds, read_peak_memory(), float((model.predict(X_test) == y_test).mean())


def measure_row_scaling(max_rows: int) -> None:
    print_table_header(
        f"Parquet files of 20 columns, `--vectors {SCALING_VECTOR_COUNT}`",
        "rows",
        "fit",
        "peak memory",
        "accuracy",
    )
    for row_count in [row_count for row_count in SCALING_ROW_COUNTS if row_count <= max_rows]:
        split = generate_split(SyntheticData(), row_count)
        with tempfile.TemporaryDirectory() as work_directory:
            for start in range(0, row_count, ROWS_PER_FILE):
                frame = pl.DataFrame(split.X_train[start : start + ROWS_PER_FILE])
                frame.with_columns(target=split.y_train[start : start + ROWS_PER_FILE]).write_parquet(
                    f"{work_directory}/{start}.parquet"
                )
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                seconds, peak_bytes, accuracy = executor.submit(
                    measure_streaming_fit, Path(work_directory), split.X_test, split.y_test
                ).result()
        print_table_row(
            f"{row_count:,}",
            f"{seconds:.1f} s",
            f"{peak_bytes / 1e6:,.0f} MB" if peak_bytes else "-",
            f"{accuracy:.4f}",
        )


def plot_score_by_vector_count(data_directory: Path, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(PLOT_CASES)), PLOT_CASES, strict=True):
        split = load_split(load_rbf_cases()[name], data_directory)
        exact_model, targets = fit_exact_model(load_rbf_cases()[name], split)
        models = (
            margrave.compress(exact_model, split.X_train, targets, vectors=vector_count)
            for vector_count in PLOT_VECTOR_COUNTS
        )
        axes.plot(
            PLOT_VECTOR_COUNTS,
            [compute_test_score(model, exact_model, split) for model in models],
            "o-",
            label="reduced set",
        )
        exact_score = compute_test_score(exact_model, exact_model, split)
        axes.axhline(exact_score, color="#999999", linewidth=0.8, zorder=0)
        axes.plot(exact_model.alphas.shape[1], exact_score, "s", color="#c05621", label="exact")
        axes.set(
            xscale="log",
            xlabel="vectors",
            ylabel="test R²" if exact_model.task == "regress" else "test accuracy",
        )
        axes.set_title(name, loc="left", fontsize=10)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def main(
    data: Path,
    /,
    *names: str,
    peers: bool = True,
    max_rows: int = SCALING_ROW_COUNTS[-1],
    image: Path = Path("build/small-models.png"),
) -> None:
    """Benchmark reduced-set models.

    Parameters
    ----------
    data
        The directory of public data sets.
    names
        Parts (auto, flights, scaling, plot) or cases of auto; all the parts by default.
    peers
        Also time the peers, and the exact fit of flights.
    max_rows
        Maximum number of rows for scaling.
    image
        Output path for plot.
    """
    if unknown_names := set(names) - {*PARTS, *load_rbf_cases()}:
        raise SystemExit(
            f"Unknown part or case {min(unknown_names)}. Choose from {', '.join([*PARTS, *load_rbf_cases()])}."
        )
    names = names or PARTS
    warnings.simplefilter("ignore", FutureWarning)  # Emitted by the peers.
    # The warm-up fits log accuracy warnings.
    logging.getLogger("margrave").setLevel(logging.ERROR)
    if cases := {name: case for name, case in load_rbf_cases().items() if name in names or "auto" in names}:
        measure_auto_compression(data, cases, peers)
    if "flights" in names:
        measure_flights(data, peers)
    if "scaling" in names:
        measure_row_scaling(max_rows)
    if "plot" in names:
        plot_score_by_vector_count(data, image)


if __name__ == "__main__":
    cyclopts.run(main)
