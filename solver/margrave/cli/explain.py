"""`margrave explain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from margrave.cli.options import DEFAULT_READ_OPTIONS, CliReadOptions, DataFile, ModelFile
from margrave.cli.predict import KeepOption, OutputOption, VerbatimFlag, write_results

if TYPE_CHECKING:
    from margrave.cli.predictions import FileProcessor
    from margrave.model import Model


def explain(
    model: ModelFile,
    data: DataFile,
    /,
    *,
    output: OutputOption = None,
    background: Annotated[Path | None, Parameter(metavar="DATA")] = None,
    top: Annotated[int | None, Parameter(metavar="K")] = None,
    keep: KeepOption = (),
    verbatim: VerbatimFlag = False,
    read_options: CliReadOptions = DEFAULT_READ_OPTIONS,
) -> None:
    """Write each row's prediction, and each feature's exact Shapley value for its decision value.

    Parameters
    ----------
    background
        Use all rows of this file as the background, instead of the summaries that the model stores.
    top
        Write only each row's K largest values, with their feature names.
    """

    def create_explainer(loaded_model: Model) -> FileProcessor:
        from margrave.cli.explanations import FileExplainer, read_background

        return FileExplainer(
            loaded_model, read_background(loaded_model, background, read_options) if background else None, top
        )

    input_paths = [model, data, *([background] if background else [])]
    write_results("Explaining", create_explainer, input_paths, output, keep, verbatim, read_options)
