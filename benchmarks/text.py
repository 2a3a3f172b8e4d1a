"""Compare text classification, from file to model, with unigram and bigram TF-IDF and LinearSVC.

    python -m benchmarks.text DIRECTORY [NAME ...]

DIRECTORY holds NAME-train.csv.gz and NAME-test.csv.gz, each with the columns `text` and `target`. "Warm" is
the fastest of several runs in one process. "Whole process" includes startup, imports and saving the model.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

RUN_COUNT = 3


def fit_margrave(path: str) -> Any:
    import margrave

    return margrave.train(path)


def fit_sklearn(path: str) -> Any:
    import pandas as pd
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import LinearSVC

    table = pd.read_csv(path)
    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LinearSVC())
    return pipeline.fit(table["text"], table["target"])


IMPLEMENTATIONS = {"Margrave": fit_margrave, "TF-IDF + LinearSVC": fit_sklearn}


def fit_and_save(implementation: str, path: str) -> None:
    with tempfile.TemporaryFile() as file:
        pickle.dump(IMPLEMENTATIONS[implementation](path), file)


def measure_min_time(function: Callable[[], object]) -> float:
    seconds = []
    for _ in range(RUN_COUNT):
        start_time = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start_time)
    return min(seconds)


def evaluate_implementation(implementation: str, directory: Path, name: str) -> str:
    import pandas as pd

    fit, path = IMPLEMENTATIONS[implementation], str(directory / f"{name}-train.csv.gz")
    test = pd.read_csv(directory / f"{name}-test.csv.gz")
    accuracy = (fit(path).predict(test["text"].tolist()) == test["target"]).mean()
    script = f"from benchmarks.text import fit_and_save; fit_and_save({implementation!r}, {path!r})"
    warm_seconds = measure_min_time(lambda: fit(path))
    process_seconds = measure_min_time(lambda: subprocess.run([sys.executable, "-c", script], check=True))
    return f"| {name} | {implementation} | {accuracy:.4f} | {warm_seconds:.2f} | {process_seconds:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    available_names = sorted(
        path.name.removesuffix("-train.csv.gz") for path in arguments.directory.glob("*-train.csv.gz")
    )
    print("| set | model | test accuracy | warm, s | whole process, s |\n|---|---|---|---|---|")
    for name in arguments.names or available_names:
        for implementation in IMPLEMENTATIONS:
            print(evaluate_implementation(implementation, arguments.directory, name), flush=True)


if __name__ == "__main__":
    main()
