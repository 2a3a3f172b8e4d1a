"""`margrave evaluate`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import RenderableType
from rich.table import Column, Table

from margrave.cli.options import (
    DEFAULT_READ_OPTIONS,
    CliReadOptions,
    ColumnOption,
    DataFile,
    JsonFlag,
    ModelFile,
    ReportOption,
    to_keywords,
)
from margrave.cli.progress import show_progress
from margrave.cli.summary import build_summary_table
from margrave.cli.terminal import print_json, print_results, to_escaped_text
from margrave.storage.output_paths import check_output_paths

_MAX_CONFUSION_CLASSES = 12


def evaluate(
    model: ModelFile,
    data: DataFile,
    /,
    *,
    target: ColumnOption = None,
    positive: Annotated[str | None, Parameter(metavar="LABEL")] = None,
    report: ReportOption = None,
    as_json: JsonFlag = False,
    read_options: CliReadOptions = DEFAULT_READ_OPTIONS,
) -> None:
    """Evaluate a model on labeled data.

    Parameters
    ----------
    target
        The target column; by default, the one that the model was trained on.
    positive
        The positive class for F1, precision, recall and the curves; by default, the model's.
    """
    check_output_paths({"--report": report}, model, data)
    with show_progress(f"Scoring {data.name}"):
        from margrave import api
        from margrave.evaluation.scores import METRIC_TITLES

        evaluation = api.evaluate(
            model, data, target, positive=positive, report=report, **to_keywords(read_options)
        )
    scores = evaluation.scores
    if as_json:
        print_json(scores | {"notes": evaluation.notes})
        return
    lines = [("Warning", note) for note in evaluation.warnings]
    lines += [("Rows", f"{scores['rows']:,} ({scores['scored_on']})")]
    lines += [("Positive class", str(scores["positive"]))] if "positive" in scores else []
    for metric in dict.fromkeys([evaluation.primary_metric, *METRIC_TITLES]):
        if scores.get(metric) is not None:
            baseline = scores["baseline"].get(metric)
            baseline_text = "" if baseline is None else f"  (baseline: {_format_number(baseline)})"
            lines.append((METRIC_TITLES[metric], _format_number(scores[metric]) + baseline_text))
    lines += [("Notes", note) for note in evaluation.notes[len(evaluation.warnings) :]]
    lines += [("Saved", str(report))] if report else []
    print_results([build_summary_table(lines), *_build_class_tables(scores)])


def _format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:#.5g}".rstrip(".")


def _build_class_tables(scores: Mapping[str, Any]) -> Iterator[RenderableType]:
    if "per_class" not in scores:
        return
    classes = scores["classes"]
    class_rows = [[row[key] for key in ("rows", "precision", "recall", "f1")] for row in scores["per_class"]]
    yield ""
    yield _build_class_table("Class", ["Rows", "Precision", "Recall", "F1"], classes, class_rows)
    yield ""
    if len(classes) > _MAX_CONFUSION_CLASSES:
        yield "The confusion matrix is too wide to print. Use --json or --report to see it."
    else:
        yield _build_class_table("True \\ predicted", classes, classes, scores["confusion_matrix"])


def _build_class_table(
    label_heading: str,
    headings: Sequence[object],
    classes: Sequence[object],
    rows: Sequence[Sequence[float | None]],
) -> Table:
    columns = [Column(to_escaped_text(heading), justify="right", overflow="fold") for heading in headings]
    table = Table(Column(to_escaped_text(label_heading), overflow="fold"), *columns, box=None, pad_edge=False)
    for label, row in zip(classes, rows, strict=True):
        table.add_row(to_escaped_text(label), *map(_format_number, row))
    return table
