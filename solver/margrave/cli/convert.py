"""`margrave convert`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from margrave.cli.options import JsonFlag, ModelOutput
from margrave.cli.outputs import save_model
from margrave.cli.progress import show_progress
from margrave.cli.summary import print_model_summary
from margrave.storage.output_paths import check_output_paths


def convert(
    libsvm_model: Path,
    /,
    *,
    output: ModelOutput,
    range_file: Annotated[Path | None, Parameter(name="--range")] = None,
    columns: int | None = None,
    index_base: int | None = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert a LIBSVM model to a Margrave model with the same decision function.

    Parameters
    ----------
    libsvm_model
        A model file written by svm-train.
    range_file
        The file written by `svm-scale -s` for the training data. The model then accepts unscaled rows.
    columns
        The data's column count, if it exceeds the largest index in the files. Needed only for dense rows.
    index_base
        The index of the data's first column; by default 1, or 0 if the model uses index 0.
    """
    check_output_paths({"-o": output}, libsvm_model, range_file)
    with show_progress(f"Converting {libsvm_model.name}"):
        from margrave.importing.from_libsvm import from_libsvm

        model = from_libsvm(libsvm_model, range_file, columns=columns, index_base=index_base)
    save_model(model, output)
    print_model_summary(model, ("Saved", str(output)), as_json=as_json)
