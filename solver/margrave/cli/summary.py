"""The model summary, as JSON or as a terminal table."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table

from margrave.cli.terminal import print_json, print_results, to_escaped_text
from margrave.report.model_summary import (
    SummaryLine,
    count_support_vectors,
    describe_model,
    get_kernel_parameters,
)

if TYPE_CHECKING:
    from margrave.model import Model


def _build_summary_json(model: Model) -> dict[str, Any]:
    summary, encoder = model.summary, model.encoder
    json_fields = {
        "task": model.task,
        "formulation": summary.formulation,
        "target": model.target_name,
        "classes": model.classes,
        "multiclass": model.multiclass if len(model.biases) > 1 else None,
        "kernel": model.kernel.name,
        **get_kernel_parameters(model),
        **{name: "inf" if value is None else value for name, value in summary.parameters.items()},
        "rows": summary.rows,
        "features": len(encoder.features),
        "feature_names": [feature.name for feature in encoder.named] or None,
        "columns": encoder.width,
        "scale": model.scaler.method,
        "left_out": summary.left_out,
        "support_vectors": count_support_vectors(model),
        "stored_vectors": model.alphas.shape[1],
        "approximate": summary.approximation is not None,
        "converged": summary.converged,
        "kkt_gap": summary.kkt_gap,
        "margin": summary.margin,
        "probability": model.platt is not None,
        "threshold": model.threshold,
        "positive": model.positive,
        "class_weights": summary.class_weights or None,
        "scores": summary.scores,
        "scored_on": summary.scored_on,
        "beats_guessing": summary.beats_guessing,
        "warnings": summary.warnings,
        "notes": summary.notes,
        "version": model.version,
    }
    optional_fields = {
        "objective": summary.objective,
        "cross_validation": summary.cross_validation,
        "validation": summary.validation,
        "split_reason": summary.split_reason,
        "chosen": summary.chosen or None,
        "relevance": summary.relevance or None,
        "approximation": summary.approximation,
    }
    return json_fields | {
        name: field_value for name, field_value in optional_fields.items() if field_value is not None
    }


def build_summary_table(lines: Iterable[SummaryLine]) -> Table:
    """Build a two-column table of (title, text) `lines`, showing consecutive equal titles once."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    previous_title = None
    for title, text in lines:
        table.add_row(to_escaped_text(title if title != previous_title else ""), to_escaped_text(text))
        previous_title = title
    return table


def print_model_summary(model: Model, *extra_lines: SummaryLine, as_json: bool, **extra_fields: Any) -> None:
    """Print the summary followed by `extra_lines` or, if `as_json`, as JSON merged with `extra_fields`."""
    if as_json:
        print_json(_build_summary_json(model) | extra_fields)
    else:
        print_results([build_summary_table([*describe_model(model), *extra_lines])])


def print_fit_summary(model: Model, fit_seconds: float, *saved_paths: Path | None, as_json: bool) -> None:
    """Print the summary of a new model, with its fit time and the `saved_paths` that are not None."""
    saved_lines = [("Saved", str(path)) for path in saved_paths if path]
    print_model_summary(
        model, ("Fit time", f"{fit_seconds:.2f} s"), *saved_lines, as_json=as_json, fit_seconds=fit_seconds
    )
