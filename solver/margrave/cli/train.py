"""`margrave train`."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from margrave.cli.options import (
    DEFAULT_COLUMN_OPTIONS,
    DEFAULT_FIT_OPTIONS,
    DEFAULT_READ_OPTIONS,
    CliColumnOptions,
    CliFitOptions,
    CliReadOptions,
    DataFile,
    JsonFlag,
    MaxLossOption,
    ModelOutput,
    ReportOption,
    SchedulerOption,
    VectorsOption,
)
from margrave.cli.outputs import save_model
from margrave.cli.progress import show_progress
from margrave.cli.summary import print_fit_summary, print_model_summary
from margrave.errors import NotConvergedError
from margrave.storage.output_paths import check_output_paths


def train(
    data: DataFile,
    /,
    *,
    output: ModelOutput,
    options_from: Annotated[
        Path | None,
        Parameter(
            metavar="MODEL", help="Refit with this model's training options; other options override them."
        ),
    ] = None,
    report: ReportOption = None,
    as_json: JsonFlag = False,
    vectors: VectorsOption = None,
    max_loss: MaxLossOption = None,
    scheduler: SchedulerOption = None,
    column_options: CliColumnOptions = DEFAULT_COLUMN_OPTIONS,
    fit_options: CliFitOptions = DEFAULT_FIT_OPTIONS,
    read_options: CliReadOptions = DEFAULT_READ_OPTIONS,
) -> None:
    check_output_paths({"-o": output, "--report": report}, data)
    # Only the options on the command line are passed, so that the others can come from `options_from`.
    optional_options = {"options_from": options_from, "vectors": vectors, "max_loss": max_loss}
    options: dict[str, Any] = {name: value for name, value in optional_options.items() if value is not None}
    for group in fit_options, column_options, read_options:
        options |= group.specified_options
    options |= {name: None for name in ("threshold", "vectors") if options.get(name) == "none"}
    try:
        with show_progress(f"Reading {data.name}") as progress:
            from margrave import api

            model = api.train(data, scheduler=scheduler, report=report, progress=progress, **options)
    except NotConvergedError as error:
        if as_json and (unconverged_model := getattr(error, "model", None)):
            print_model_summary(unconverged_model, as_json=True, fit_seconds=progress.elapsed_seconds)
        raise
    save_model(model, output)
    print_fit_summary(model, progress.elapsed_seconds, output, report, as_json=as_json)
