"""Measure single-core serving throughput by model size: `python -m benchmarks.sizing`."""

import shutil
import sys
import tempfile
from itertools import product
from pathlib import Path

import cyclopts
import numpy as np
from scipy.sparse import csr_array

from benchmarks.serving.harness import (
    CLIENT_CORE,
    SERVER_CORE,
    Request,
    encode_compact_json,
    find_free_port,
    run_server_process,
)
from margrave.model import Encoder, Kernel, Model, Scaler

SUPPORT_VECTOR_COUNTS = (300, 3_000, 30_000)
COLUMN_COUNTS = (10, 100, 1_000)
BATCH_SIZES = (1, 64)


def build_random_model(support_vector_count: int, column_count: int, rng: np.random.Generator) -> Model:
    """Build a model of an exact size, unlike a fit. Scoring cost barely depends on the coefficients."""
    return Model(
        task="classify",
        classes=(0, 1),
        kernel=Kernel("rbf", gamma=1 / column_count),
        encoder=Encoder.create_numeric(column_count),
        scaler=Scaler.make_identity(column_count),
        support_vectors=rng.normal(size=(support_vector_count, column_count)),
        alphas=csr_array(rng.uniform(-1, 1, size=(1, support_vector_count))),
        biases=np.zeros(1),
    )


def measure_throughput(
    support_vector_count: int, column_count: int, seconds: int, work_directory: Path
) -> list[str]:
    rng, port, path = np.random.default_rng(0), find_free_port(), work_directory / "sized.margrave"
    build_random_model(support_vector_count, column_count, rng).save(path)
    command = [sys.executable, "-m", "margrave", "serve", path, "--host=127.0.0.1", f"--port={port}"]
    cells = [f"{support_vector_count:,}", f"{column_count:,}"]
    with run_server_process(command, port, "/readyz", work_directory) as server:
        for batch_size in BATCH_SIZES:
            body = encode_compact_json(
                {"instances": rng.normal(size=(batch_size, column_count)).round(4).tolist()}
            )
            rate = server.run_load_test(Request("/predict", body), seconds).requests_per_second
            cells.append(f"{float(f'{rate:.3g}'):,g}")
        return [*cells, f"{server.read_resident_mb():,.0f}"]


def main(*, seconds: int = 3) -> None:
    """Serve two-class RBF models on one core, load them with wrk from another, and print a Markdown table.

    Parameters
    ----------
    seconds
        Duration of each measurement.
    """
    if SERVER_CORE == CLIENT_CORE or not (shutil.which("wrk") and shutil.which("taskset")):
        raise SystemExit("This benchmark needs two cores, wrk and taskset.")
    header = [
        "support vectors",
        "columns",
        *(f"{batch_size}-row requests/s" for batch_size in BATCH_SIZES),
        "resident MB",
    ]
    print(f"| {' | '.join(header)} |\n|{' ---: |' * len(header)}")
    with tempfile.TemporaryDirectory() as work_directory:
        for support_vector_count, column_count in product(SUPPORT_VECTOR_COUNTS, COLUMN_COUNTS):
            cells = measure_throughput(support_vector_count, column_count, seconds, Path(work_directory))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
