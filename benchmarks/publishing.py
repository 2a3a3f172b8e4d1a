"""Measure how often `publish` refuses honest retrains and passes faulty ones, on directories of tables.

A directory holds NAME-train.csv.gz and NAME-test.csv.gz, with the column `target`. Without a directory, time
`publish` and `rollback` through the Python API and the CLI.
"""

import argparse
import dataclasses
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count, permutations
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

import margrave

DATA_SHAPES = {"small": (1_000, 10), "large": (20_000, 200)}
TEST_ROWS = 2_000
TRAINING_ROW_COUNTS, MAX_CHECK_ROWS, HONEST_MODEL_COUNT = (300, 1_000), 1_000, 3


def generate_table(row_count: int, column_count: int, seed: int) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count))
    return pl.DataFrame(X).with_columns(target=X[:, :5].sum(axis=1) + rng.normal(size=row_count) > 0)


def run_cli(*arguments: object) -> None:
    subprocess.run(
        [sys.executable, "-m", "margrave", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )


def time_operations(
    model: margrave.Model, test_path: Path, work_directory: Path, repeat_count: int
) -> Iterator[float]:
    """Yield the median seconds of each operation. Every run uses a new version, so that none is a no-op."""
    store, model_path, version_counter = work_directory / "store", work_directory / "m.margrave", count()

    def time_operation(operation: Callable[[], object], should_publish_first: bool) -> float:
        summary = msgspec.structs.replace(model.summary, notes=(str(next(version_counter)),))
        dataclasses.replace(model, summary=summary).save(model_path)
        if should_publish_first:
            margrave.publish(model_path, store)
        start = time.perf_counter()
        operation()
        return time.perf_counter() - start

    time_operation(lambda: margrave.publish(model_path, store, test=test_path), False)
    for operation, should_publish_first in (
        (lambda: margrave.publish(model_path, store), False),
        (lambda: run_cli("publish", model_path, store), False),
        (lambda: margrave.publish(model_path, store, test=test_path), False),
        (lambda: run_cli("publish", model_path, store, "--test", test_path), False),
        (lambda: margrave.rollback(store, "m"), True),
        (lambda: run_cli("rollback", store, "m"), True),
    ):
        yield statistics.median(time_operation(operation, should_publish_first) for _ in range(repeat_count))


def generate_alterations(
    rows: pl.DataFrame, live: margrave.Model, rng: np.random.Generator
) -> Iterator[tuple[str, pl.Expr]]:
    """Yield the name and the replacement column of each applicable drift or fault. A null target drops a row."""
    target = pl.col("target")
    numeric_names = [
        feature.name
        for feature in live.encoder.named
        if feature.type == "number"
        and rows[feature.name].dtype.is_numeric()
        and rows[feature.name].n_unique() > 10
    ]
    if numeric_names:
        feature = pl.col(str(rng.choice(numeric_names)))
        yield "honest: a feature drifts", feature * 1.1 + 0.25 * feature.std()
        yield "faulty: a feature times 100", feature * 100.0
        yield "faulty: a feature times 2.2", feature * 2.2
        target_ranks = target.rank("dense") / target.n_unique() - 0.5
        yield "faulty: a feature leaks the target", feature.mean() + feature.std() * target_ranks
    if live.task == "regress":
        yield "honest: the target drifts", target * 1.1
        yield "faulty: the target times 100", target * 100.0
        yield "faulty: the target times 2.2", target * 2.2
        return
    first, second = rows["target"].value_counts().sort("count", "target", descending=True)["target"][:2]
    yield "faulty: two labels swapped", target.replace({first: second, second: first})
    for case, fraction in ("honest: a class shrinks by 20%", 0.2), ("faulty: a class loses 75%", 0.75):
        yield case, pl.when((target != second) | pl.Series(rng.random(len(rows)) > fraction)).then(target)


def generate_cases(
    table: pl.DataFrame, test: pl.DataFrame, row_count: int
) -> Iterator[tuple[str, margrave.Model, margrave.Model, pl.DataFrame]]:
    """Yield (case, live model, new model, test rows). The models are trained on independent samples of `table`."""
    rng = np.random.default_rng(row_count)
    samples = [table[rng.permutation(len(table))[:row_count]] for _ in range(HONEST_MODEL_COUNT)]
    # A column that is constant in one sample is no field of its model, so the schema check would decide.
    constant_names = {column.name for rows in samples for column in rows if column.n_unique() == 1}
    samples = [rows.drop(constant_names) for rows in samples]
    task = margrave.train(samples[0], "target").task

    def train_model(rows: pl.DataFrame) -> margrave.Model:
        return margrave.train(rows, "target", task=task, probability=task == "classify")

    models = [train_model(rows) for rows in samples]
    if not all(model.summary.beats_guessing for model in models):
        return
    for live, new in permutations(models, 2):
        yield "honest: a new sample", live, new, test
    live, new = models[:2]
    # Drift affects the test rows too, and a fault only the training rows.
    for case, column in generate_alterations(samples[1], live, rng):
        altered_model = train_model(samples[1].with_columns(column).drop_nulls("target"))
        yield case, live, altered_model, test.with_columns(column) if case.endswith("drifts") else test
    if len(new.classes or ()) == 2:
        probabilities = new.probabilities(test)
        index = int(probabilities.mean(axis=0).argmin())
        threshold = float(np.quantile(probabilities[:, index], 0.06))
        yield (
            "faulty: a mistyped threshold",
            live,
            dataclasses.replace(new, threshold=threshold, positive=new.classes[index]),
            test,
        )


def get_rejection_reason(live: margrave.Model, new: margrave.Model, test: pl.DataFrame | None) -> str | None:
    with tempfile.TemporaryDirectory() as store:
        margrave.publish(live, store, name="m", force=True)
        try:
            margrave.publish(new, store, name="m", test=test)
        except margrave.RefusedError as error:
            return str(error)
    return None


def print_error_rates(directory: Path) -> None:
    """Print a table of error counts, and each error to stderr."""
    errors: dict[str, dict[bool, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for path in sorted(directory.glob("*-train.csv.gz")):
        table, test = (
            pl.read_csv(file, infer_schema_length=None, null_values=["NA", ""])
            for file in (path, path.with_name(path.name.replace("-train", "-test")))
        )
        test = test.head(MAX_CHECK_ROWS)
        # At most two thirds of the table, so that the samples differ.
        for row_count in sorted({min(size, 2 * len(table) // 3) for size in TRAINING_ROW_COUNTS}):
            for case, live, new, test_rows in generate_cases(table, test, row_count):
                for has_test in False, True:
                    rejection_reason = get_rejection_reason(live, new, test_rows if has_test else None)
                    is_error = bool(rejection_reason) == case.startswith("honest")
                    for key in case, f"{case.split(':')[0]}: total":
                        errors[key][has_test].append(is_error)
                    if is_error:
                        reasons = (rejection_reason or "").split("\nNew:")[0].splitlines()[1:]
                        print(path.name, row_count, f"test={has_test}", case, *reasons, file=sys.stderr)
    print(f"| {directory.name}: errors | without --test | with --test |\n| --- | ---: | ---: |")
    for case, results in sorted(errors.items()):
        print(f"| {case} |", *(f"{sum(values)} of {len(values)} |" for values in results.values()))


def print_timings(repeat_count: int) -> None:
    print(f"Seconds, Python API / CLI. --test has {TEST_ROWS:,} rows.\n")
    print("| model | file MB | publish | publish --test | rollback |\n| --- | ---: | ---: | ---: | ---: |")
    for name, (row_count, column_count) in DATA_SHAPES.items():
        with tempfile.TemporaryDirectory() as work_directory:
            model = margrave.train(generate_table(row_count, column_count, seed=0))
            test_path = Path(work_directory, "test.csv")
            generate_table(TEST_ROWS, column_count, seed=1).write_csv(test_path)
            seconds = [
                f"{value:.3f}"
                for value in time_operations(model, test_path, Path(work_directory), repeat_count)
            ]
        pairs = " | ".join(map(" / ".join, zip(seconds[::2], seconds[1::2], strict=True)))
        print(f"| {name} | {len(model.to_bytes()) / 1e6:.2f} | {pairs} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="*")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    for directory in arguments.directories:
        print_error_rates(directory)
    if not arguments.directories:
        print_timings(arguments.repeats)


if __name__ == "__main__":
    main()
