"""`margrave tune`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter
from rich.table import Table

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
    to_keywords,
)
from margrave.cli.outputs import save_model
from margrave.cli.progress import show_progress
from margrave.cli.summary import print_model_summary
from margrave.cli.terminal import print_results, to_escaped_text
from margrave.formatting import format_count
from margrave.report.model_summary import format_option_value
from margrave.storage.output_paths import check_output_paths

if TYPE_CHECKING:
    from margrave.api import Tuning

GRID_GROUP = Group.create_ordered("Grid (comma-separated lists)")
VALIDATION_GROUP = Group.create_ordered("Cross-validation")
_MAX_LISTED_CANDIDATES = 8

CommaList = Annotated[str | None, Parameter(metavar="LIST", allow_leading_hyphen=True)]


@Parameter(name="*", group=GRID_GROUP)
@dataclass(frozen=True, kw_only=True)
class GridOptions:
    C: Annotated[CommaList, Parameter(name=["-C", "--C"])] = None
    """Penalties on margin violations, such as 0.1,1,10. By default, derived from the data."""
    gamma: CommaList = None
    """Kernel coefficients: numbers, scale or auto. By default, derived from the data."""
    kernel: CommaList = None
    """Kernels, as in train. By default, searched if -C and --gamma are also omitted, and otherwise rbf."""
    degree: CommaList = None
    """Degrees of the polynomial kernel; 3 by default."""
    coef0: CommaList = None
    """Constant terms of the polynomial and sigmoid kernels; 0 by default."""
    nu: CommaList = None
    """Use nu-SVC or nu-SVR, with these upper bounds on the fraction of margin errors."""
    epsilon: CommaList = None
    """Half-widths of the regression tube, in the target's standard deviations; searched, or 0.1 in a grid."""


@Parameter(name="*", group=VALIDATION_GROUP)
@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    folds: int = 5
    """The number of folds; see --split."""
    metric: Annotated[str | None, Parameter(metavar="NAME")] = None
    """A scikit-learn scorer, such as f1_macro or neg_mean_absolute_error. The default depends on the task."""
    max_time: float | None = None
    """The time limit of the search, in seconds. The best completed candidate is then fitted."""


_DEFAULT_GRID, _DEFAULT_VALIDATION = GridOptions(), ValidationOptions()
# Matches the options of `train` that the groups above do not replace.
_INHERITED_OPTIONS_PATTERN = f"^(?!({'|'.join(to_keywords(_DEFAULT_GRID))}|max_time)$)"


def _parse_grid_value(text: str) -> Any:
    """Parse an int or a float. Return other text stripped, for the option's own validation."""
    for number_type in int, float:
        try:
            return number_type(text)
        except ValueError:
            pass
    return text.strip()


def _build_best_candidates_table(result: Tuning, option_names: Sequence[str]) -> Table:
    successful_candidates = [candidate for candidate in result.cells if candidate["status"] == "ok"]
    candidates = [
        candidate
        for candidate in successful_candidates
        if candidate.get("rows") == successful_candidates[0].get("rows")
    ][:_MAX_LISTED_CANDIDATES]
    option_names = [name for name in option_names if any(name in candidate for candidate in candidates)]
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for title in (*option_names, result.metric, "std", "support vectors"):
        table.add_column(to_escaped_text(title), justify="right")
    for candidate in candidates:
        formatted_values = (
            f"{candidate['score']:#.5g}",
            f"{candidate['spread']:#.2g}",
            f"{candidate['support_vectors']:,}",
        )
        table.add_row(
            *(to_escaped_text(format_option_value(candidate.get(name, ""))) for name in option_names),
            *formatted_values,
        )
    return table


def _encode_infinite_c(options: dict[str, Any]) -> dict[str, Any]:
    """Replace an infinite C with "inf", which -C accepts, because JSON has no infinity."""
    return options | ({"C": "inf"} if options.get("C") == float("inf") else {})


def tune(
    data: DataFile,
    /,
    *,
    output: ModelOutput,
    report: ReportOption = None,
    as_json: JsonFlag = False,
    vectors: VectorsOption = None,
    max_loss: MaxLossOption = None,
    scheduler: SchedulerOption = None,
    grid: GridOptions = _DEFAULT_GRID,
    validation: ValidationOptions = _DEFAULT_VALIDATION,
    column_options: CliColumnOptions = DEFAULT_COLUMN_OPTIONS,
    fit_options: Annotated[CliFitOptions, Parameter(parse=_INHERITED_OPTIONS_PATTERN)] = DEFAULT_FIT_OPTIONS,
    read_options: CliReadOptions = DEFAULT_READ_OPTIONS,
) -> None:
    check_output_paths({"-o": output, "--report": report}, data)
    grid_texts = {name: text.split(",") for name, text in to_keywords(grid).items() if text is not None}
    options = {
        name: value for name, value in to_keywords(fit_options).items() if name not in to_keywords(grid)
    }
    options |= {
        name: [*map(_parse_grid_value, texts)] if texts[1:] else _parse_grid_value(*texts)
        for name, texts in grid_texts.items()
    }
    with show_progress(f"Reading {data.name}") as progress:
        from margrave import api

        options |= to_keywords(validation) | to_keywords(column_options) | to_keywords(read_options)
        options |= {"vectors": vectors, "max_loss": max_loss}
        result = api.tune(data, scheduler=scheduler, report=report, progress=progress, **options)
    seconds = progress.elapsed_seconds
    candidate_count_text = format_count(len(result.cells), "candidate")
    save_model(result.model, output)
    if not as_json:
        print_results([_build_best_candidates_table(result, [*to_keywords(grid), "skew", "relevance"]), ""])
    print_model_summary(
        result.model,
        ("Search time", f"{seconds:.2f} s for {candidate_count_text} and the final fit"),
        *(("Saved", str(path)) for path in (output, report) if path),
        as_json=as_json,
        best=_encode_infinite_c(result.best),
        best_score=result.best_score,
        metric=result.metric,
        cells=list(map(_encode_infinite_c, result.cells)),
        search_seconds=seconds,
    )
