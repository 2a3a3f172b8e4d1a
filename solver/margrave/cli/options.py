"""Option types and groups that several commands share."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from cyclopts import Group, Parameter

from margrave.choices import SplitChoice
from margrave.io.options import ReadOptions
from margrave.kernels.registry import KernelName
from margrave.reduced_set.options import CompressionOptions
from margrave.training.fit_options import FitOptions

COLUMNS_GROUP, FITTING_GROUP, READING_GROUP = (
    Group.create_ordered(name) for name in ("Columns", "Fitting", "Reading")
)

ModelFile = Annotated[Path, Parameter(help="A Margrave model file.")]
DataFile = Annotated[
    Path,
    Parameter(
        help="A data file, such as CSV, TSV, Parquet, xlsx or LIBSVM, optionally compressed; - is stdin.",
        converter=lambda _, tokens: Path(
            "/dev/stdin" if tokens[0].value == "-" else tokens[0].value
        ).expanduser(),
    ),
]
ModelOutput = Annotated[Path, Parameter(name=["--output", "-o"], help="The model file to write.")]
ReportOption = Annotated[Path | None, Parameter(help="Also write an HTML report to this file.")]
JsonFlag = Annotated[bool, Parameter(name="--json", help="Print one JSON object instead of the summary.")]
SchedulerOption = Annotated[
    str | None,
    Parameter(metavar="ADDRESS", help="Distribute the work over the cluster of this Dask scheduler."),
]
VectorsOption = Annotated[
    str | None,
    Parameter(
        metavar="N|auto",
        help="Fit a reduced-set model with N vectors; auto selects the fewest within --max-loss.",
    ),
]
MaxLossOption = Annotated[
    float | None,
    Parameter(
        help="The largest drop in the holdout score that --vectors auto accepts; "
        f"by default {CompressionOptions.max_loss}."
    ),
]
ColumnOption = Annotated[str | None, Parameter(metavar="COLUMN")]
ColumnList = Annotated[tuple[str, ...], Parameter(metavar="COLUMN", show_default=False, json_list=False)]


def to_keywords(options: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `options` as keyword arguments."""
    return {option.name: getattr(options, option.name) for option in fields(options)}


class OptionGroup:
    """A dataclass of options that remembers which were on the command line, even with a default value."""

    specified_options: dict[str, Any]

    def __new__(cls, **options: Any) -> Self:
        group = super().__new__(cls)
        vars(group)["specified_options"] = options
        return group


@Parameter(name="*", group=READING_GROUP)
@dataclass(frozen=True, kw_only=True)
class CliReadOptions(ReadOptions, OptionGroup):
    header: Annotated[bool | None, Parameter(negative="--no-header")] = None
    day_first: Annotated[bool | None, Parameter(negative="--month-first")] = None


@Parameter(name="*", group=FITTING_GROUP)
@dataclass(frozen=True, kw_only=True)
class CliFitOptions(FitOptions, OptionGroup):
    # These fields are redeclared with the types and flags that the command line parses.
    kernel: KernelName | None = None  # type: ignore[assignment]
    gamma: Annotated[float | str, Parameter(metavar="FLOAT|scale|auto")] = FitOptions.gamma  # type: ignore[assignment]
    threshold: Annotated[float | str | None, Parameter(metavar="FLOAT|auto")] = None  # type: ignore[assignment]
    C: Annotated[float, Parameter(name=["-C", "--C"])] = FitOptions.C
    class_weight: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    skew: Annotated[bool | None, Parameter(negative="--no-skew")] = None
    probability: Annotated[bool, Parameter(negative="--no-probability")] = FitOptions.probability
    positive: Annotated[str | None, Parameter(metavar="LABEL", allow_leading_hyphen=True)] = None
    memory: Annotated[str, Parameter(metavar="SIZE")] = str(FitOptions.memory)

    def __post_init__(self) -> None:
        """Skip validation: the API validates these values, as it does Python keyword arguments."""


@Parameter(name="*", group=COLUMNS_GROUP)
@dataclass(frozen=True, kw_only=True)
class CliColumnOptions(OptionGroup):
    target: ColumnOption = None
    """The target column: a name, a 1-based index, or last. By default, target, label or class."""
    task: Literal["classify", "regress", "novelty"] | None = None
    """By default, inferred from the target."""
    weight: ColumnOption = None
    """A column of row weights."""
    split: SplitChoice = "auto"
    """How rows are assigned to folds; auto detects copied rows, a repeating identifier or an event time."""
    group: ColumnOption = None
    """Rows with equal values in this column share a fold. It is not a feature."""
    time: ColumnOption = None
    """Validate on rows that are later, in this column, than the training rows. It stays a feature."""
    drop: ColumnList = ()
    """Exclude this column; repeatable."""
    categorical: ColumnList = ()
    """Treat this column as categorical; repeatable."""
    numeric: ColumnList = ()
    """Treat this column as numeric, even if it looks like an ID; repeatable."""
    text: ColumnList = ()
    """Treat this column as text, encoded by TF-IDF; repeatable."""
    date: ColumnList = ()
    """Treat this column as dates or times; repeatable."""


DEFAULT_READ_OPTIONS = CliReadOptions()
DEFAULT_FIT_OPTIONS = CliFitOptions()
DEFAULT_COLUMN_OPTIONS = CliColumnOptions()
