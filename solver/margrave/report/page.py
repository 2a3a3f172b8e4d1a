"""Assembly of the report's tables and plots into one self-contained HTML page without scripts."""

import os
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from margrave.evaluation.evaluator import Evaluation
from margrave.formatting import format_count
from margrave.model import Model
from margrave.parsing.normalization import DEFAULT_TARGET_NAMES, normalize_name
from margrave.report import curves, error_plots, support_plots, tables
from margrave.report.attributions import build_attribution_section
from margrave.report.boundary import plot_boundary
from margrave.report.formatting import format_number, format_target_name, get_vector_kind, sanitize_text
from margrave.report.heat_map import plot_heat_maps
from margrave.report.plotting import Panel, use_report_style
from margrave.report.tables import Table
from margrave.storage.atomic_write import write_atomically
from margrave.tuning.search import SearchResult

_ORIGIN_NOTES = {
    "held-out": "These rows are assumed not to be in the training data.",
    "training": "The model was trained on these rows, so the scores are optimistic.",
    "out-of-fold": "Each row was scored by a model fitted without it. The same folds selected the "
    "hyperparameters, so the scores are slightly optimistic.",
}


def _format_title(model: Model) -> str:
    if model.task == "novelty":
        return "Novelty detection"
    if model.target_name is None or normalize_name(model.target_name) in DEFAULT_TARGET_NAMES:
        return "Classification" if model.classes else "Regression"
    return f"Predicting {format_target_name(model)}"


def _build_prediction_section(model: Model, evaluation: Evaluation) -> list[Panel | Table]:
    if model.task == "regress":
        return [*error_plots.plot_residuals(model, evaluation)]
    parts: list[Panel | Table] = []
    if evaluation.classes:
        fits_in_table = len(evaluation.classes) <= tables.MAX_CONFUSION_TABLE_CLASSES
        parts.append(
            tables.build_confusion_table(evaluation)
            if fits_in_table
            else error_plots.plot_confusion_matrix(evaluation)
        )
        parts.append(tables.build_per_class_table(evaluation))
    if evaluation.targets is not None:
        parts += [*curves.plot_ranking_curves(evaluation), curves.plot_calibration(evaluation)]
    return [*parts, error_plots.plot_margins(evaluation)]


def _collect_warnings_and_notes(
    model: Model, evaluation: Evaluation, search: SearchResult | None
) -> tuple[list[str], list[str]]:
    """Return the warnings and notes. The baseline warning comes from `evaluation`, not from the model."""
    model_warnings = model.summary.warnings[1 if model.summary.beats_guessing is False else 0 :]
    warnings = [*evaluation.warnings, *model_warnings]
    notes = list(evaluation.notes[len(evaluation.warnings) :])
    if model.summary.converged is False:
        warnings.append("The fit did not converge.")
    if search and model.summary.approximation:
        notes.append(
            "The out-of-fold scores are the exact model's. For the reduced set's, see “Score by vector count”."
        )
    if search and evaluation.targets is not None:
        notes.append(
            f"The search's {search.metric}, {format_number(search.best_score)}, is the mean of the per-fold "
            "scores. The scores above pool all held-out rows, so they differ slightly: they rank predictions "
            "from different models, and normalize errors over all rows rather than per fold."
        )
    notes += search.notes if search else ()
    return warnings, notes


def render_report(model: Model, evaluation: Evaluation, search: SearchResult | None = None) -> str:
    package_directory = files(__package__)
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((package_directory / "page.html").read_text("utf-8"))
    warnings, notes = _collect_warnings_and_notes(model, evaluation, search)
    positive_label = evaluation.scores.get("positive")
    sections: dict[str, list[Panel | Table]] = {}
    with use_report_style():
        if search:
            sections["Search"] = [*plot_heat_maps(search), tables.build_best_candidates_table(search)]
        sections[f"Predictions on {evaluation.origin} rows"] = _build_prediction_section(model, evaluation)
        sections["Feature attributions"] = build_attribution_section(model, evaluation)
        sections["Model structure"] = [
            plot_boundary(model, evaluation),
            *support_plots.build_vector_panels(model),
            support_plots.plot_kernel_matrix(model, evaluation),
        ]
        return template.render(
            style=(package_directory / "page.css").read_text("utf-8"),
            title=_format_title(model),
            model_type=tables.format_model_type(model),
            vector_count_text=format_count(model.alphas.shape[1], f"{get_vector_kind(model)} vector"),
            shows_support_vectors=get_vector_kind(model) == "support",
            positive_label=None if positive_label is None else sanitize_text(positive_label),
            warnings=[sanitize_text(warning, 600) for warning in warnings],
            origin=evaluation.origin,
            origin_note=_ORIGIN_NOTES[evaluation.origin],
            row_count_text=format_count(evaluation.scores["rows"], "row"),
            headline_scores=tables.build_headline_scores(evaluation),
            notes=[sanitize_text(note, 600) for note in notes],
            sections=sections,
            model_details=tables.collect_model_details(model, [*warnings, *notes, *model.summary.warnings]),
        )


def write_report(
    path: str | os.PathLike[str], model: Model, evaluation: Evaluation, search: SearchResult | None = None
) -> None:
    page = render_report(model, evaluation, search).encode()
    with write_atomically(path) as file:
        file.write(page)
