"""`margrave predict`."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from margrave.cli.options import DEFAULT_READ_OPTIONS, CliReadOptions, ColumnList, DataFile, ModelFile
from margrave.cli.outputs import open_final_output
from margrave.cli.progress import show_progress
from margrave.cli.terminal import print_messages
from margrave.formatting import format_count
from margrave.storage.output_paths import check_output_paths

if TYPE_CHECKING:
    from margrave.cli.predictions import FileProcessor
    from margrave.model import Model

OutputOption = Annotated[
    Path | None,
    Parameter(
        alias="-o",
        help="A .csv, .tsv or .parquet file; add .gz, .zst, .xz or .bz2 to compress text. "
        "By default, CSV on stdout.",
    ),
]
KeepOption = Annotated[
    ColumnList, Parameter(help="Copy this input column, such as an ID, to the output; repeatable.")
]
VerbatimFlag = Annotated[
    bool, Parameter(help="Do not escape text that a spreadsheet would evaluate as a formula.")
]


def predict(
    model: ModelFile,
    data: DataFile,
    /,
    *,
    output: OutputOption = None,
    decision: bool = False,
    probability: bool = False,
    keep: KeepOption = (),
    verbatim: VerbatimFlag = False,
    read_options: CliReadOptions = DEFAULT_READ_OPTIONS,
) -> None:
    """Write one prediction for each row of a file, in order.

    Parameters
    ----------
    decision
        Add the decision value or, with more than two classes, one score per class.
    probability
        Add each class's probability.
    """

    def create_predictor(loaded_model: Model) -> FileProcessor:
        from margrave.cli.predictions import FilePredictor

        return FilePredictor(loaded_model, decision=decision, probability=probability)

    write_results("Scoring", create_predictor, [model, data], output, keep, verbatim, read_options)


def write_results(
    stage_name: str,
    create_processor: Callable[[Model], FileProcessor],
    input_paths: list[Path],
    output: Path | None,
    keep_columns: ColumnList,
    verbatim: bool,
    read_options: CliReadOptions,
) -> None:
    """Process a data file in batches, and write the results to `output` or stdout.

    `input_paths` holds the model, the data, and any other file that must not be overwritten.
    """
    model_path, data_path, *_ = input_paths
    output = None if str(output) in ("-", "/dev/stdout") else output
    check_output_paths({"-o": output}, *input_paths)
    with show_progress(
        f"{stage_name} {data_path.name}", visible=bool(output) or not sys.stdout.isatty()
    ) as progress:
        from margrave.io.writers import FrameWriter
        from margrave.model import load

        writer, processor = FrameWriter(output, verbatim=verbatim), create_processor(load(model_path))
        with open_final_output(output) if output else nullcontext(sys.stdout.buffer) as file:
            writer.write(
                processor.iterate_frames(data_path, keep_columns, read_options, progress.update), file
            )
            file.flush()
    print_messages(*processor.get_notes(), *writer.get_notes())
    if output:
        print_messages(f"Wrote {format_count(processor.row_count, 'row')} to {output}.")
