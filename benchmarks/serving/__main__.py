import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Literal, get_args

import cyclopts

from benchmarks.serving import measurements
from benchmarks.serving.feature_types import measure_feature_types
from benchmarks.serving.harness import CLIENT_CORE, CONNECTION_COUNT, SERVER_CORE
from benchmarks.serving.implementations import ServerFactory
from benchmarks.serving.memory_limit import measure_peak_memory

BenchmarkName = Literal["throughput", "named", "binary", "start", "memory", "limits", "features"]
Peer = Literal["onnx", "intelex", "scikit-learn", "mlserver"]
MULTI_VALUE = cyclopts.Parameter(consume_multiple=True)


def main(
    data: Path,
    *,
    only: Annotated[tuple[BenchmarkName, ...], MULTI_VALUE] = get_args(BenchmarkName),
    peers: Annotated[tuple[Peer, ...], MULTI_VALUE] = get_args(Peer),
    seconds: int = 5,
    requests: int = 1_000_000,
    environments: Path = Path(".venv-peers"),
) -> None:
    """Serve the ijcnn1 model on one core, load it with wrk from another, and print Markdown tables.

    Parameters
    ----------
    data
        The directory with ijcnn1/train.svm.gz and ijcnn1/test.svm.gz; for `features`, tables/ and text/.
    only
        The benchmarks to run.
    peers
        The servers to compare with.
    seconds
        Duration of each measurement.
    requests
        Number of requests in the memory benchmark.
    environments
        The directory in which the peers are installed on first use.
    """
    if SERVER_CORE == CLIENT_CORE or not (shutil.which("wrk") and shutil.which("taskset")):
        raise SystemExit("This benchmark needs two cores, wrk and taskset.")
    with tempfile.TemporaryDirectory() as work_directory:
        servers = ServerFactory(data, Path(work_directory), environments)
        vector_count = servers.model.support_vectors.shape[0]
        print(f"ijcnn1, {vector_count:,} support vectors; one core;", end=" ")
        print(f"{CONNECTION_COUNT} connections; {seconds} s per case")
        tables = {
            "throughput": measurements.measure_throughput(servers, list(peers), seconds),
            "named": measurements.measure_named_rows(servers, seconds),
            "binary": measurements.measure_binary_tensors(servers, seconds),
            "start": measurements.measure_startup(servers),
            "memory": measurements.measure_memory_growth(servers, requests),
            "limits": measure_peak_memory(Path(work_directory)),
            "features": measure_feature_types(data, Path(work_directory), max(1, seconds // 2)),
        }
        for benchmark_name in only:
            header, *rows = tables[benchmark_name]
            lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
            print("", *lines, sep="\n", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
