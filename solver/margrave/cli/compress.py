"""`margrave compress`."""

from typing import Annotated

from cyclopts import Parameter

from margrave.cli.options import (
    DEFAULT_READ_OPTIONS,
    CliReadOptions,
    ColumnOption,
    DataFile,
    JsonFlag,
    ModelFile,
    ModelOutput,
    ReportOption,
    to_keywords,
)
from margrave.cli.outputs import save_model
from margrave.cli.progress import show_progress
from margrave.cli.summary import print_fit_summary
from margrave.reduced_set.options import CompressionOptions
from margrave.storage.output_paths import check_output_paths
from margrave.training.fit_options import FitOptions


def compress(
    model: ModelFile,
    data: DataFile,
    /,
    *,
    output: ModelOutput,
    vectors: Annotated[str, Parameter(metavar="N|auto")] = "auto",
    max_loss: float = CompressionOptions.max_loss,
    target: ColumnOption = None,
    weight: ColumnOption = None,
    max_time: float | None = None,
    threads: int | None = None,
    memory: Annotated[str, Parameter(metavar="SIZE")] = str(FitOptions.memory),
    seed: int = FitOptions.seed,
    report: ReportOption = None,
    as_json: JsonFlag = False,
    read_options: CliReadOptions = DEFAULT_READ_OPTIONS,
) -> None:
    """Replace a model's support vectors with a reduced set. DATA is its training data, or similar data.

    Parameters
    ----------
    vectors
        The number of vectors; auto selects the fewest that stay within --max-loss.
    max_loss
        The largest drop in holdout accuracy, ROC AUC or R2 that auto may accept.
    target
        The target column; by default, the one that the model was trained on.
    weight
        A column of row weights.
    max_time
        The time limit in seconds.
    threads
        The number of threads; by default, one per available core.
    memory
        The memory budget for the kernel cache and synthetic rows, such as 500MB or 2GiB.
    seed
        The random seed for the holdout split and the initial vectors.
    """
    check_output_paths({"-o": output, "--report": report}, model, data)
    options = {"vectors": vectors, "max_loss": max_loss, "weight": weight, **to_keywords(read_options)}
    options |= {"max_time": max_time, "threads": threads, "memory": memory, "seed": seed}
    with show_progress(f"Reading {data.name}") as progress:
        from margrave import api

        compressed_model = api.compress(model, data, target, report=report, progress=progress, **options)
    save_model(compressed_model, output)
    print_fit_summary(compressed_model, progress.elapsed_seconds, output, report, as_json=as_json)
