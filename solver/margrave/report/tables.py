"""The report's headline scores and tables, as plain text that the template escapes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from margrave.evaluation.evaluator import Evaluation
from margrave.evaluation.scores import METRIC_TITLES
from margrave.model import Model
from margrave.report.error_plots import normalize_confusion_matrix
from margrave.report.formatting import format_number, format_percent, format_score, sanitize_text
from margrave.report.heat_map import CandidateRecord, find_varied_options
from margrave.report.model_summary import describe_model
from margrave.tuning.search import SearchResult

MAX_CONFUSION_TABLE_CLASSES = 26
_MAX_CLASS_ROWS, _MAX_LISTED_CANDIDATES, _MAX_LINES_PER_TITLE = 12, 8, 40
_HALF_PAGE_CHARACTERS = 44

_METRIC_FORMATTERS: dict[str, Callable[[float], str]] = {
    **dict.fromkeys(
        ["accuracy", "balanced_accuracy", "flagged_share", "precision", "recall"], format_percent
    ),
    **dict.fromkeys(["rmse", "mae"], format_number),
}


class HeadlineScore(NamedTuple):
    title: str
    value: str
    baseline: str | None


class Table(NamedTuple):
    """A table whose first column holds row headers. `shades`, from 0 to 1, color the other cells."""

    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    shades: Sequence[Sequence[float]] = ()
    is_wide: bool = False
    is_prose: bool = False  # whether the last column holds sentences


def build_headline_scores(evaluation: Evaluation) -> list[HeadlineScore]:
    scores, headline_scores = evaluation.scores, []
    for metric in dict.fromkeys([evaluation.primary_metric, *METRIC_TITLES]):
        if scores.get(metric) is not None and not (metric == "f1_macro" and "positive" in scores):
            format_metric = _METRIC_FORMATTERS.get(metric, format_score)
            baseline = scores["baseline"].get(metric)
            headline_scores.append(
                HeadlineScore(
                    METRIC_TITLES[metric],
                    format_metric(scores[metric]),
                    None if baseline is None else format_metric(baseline),
                )
            )
    return headline_scores


def _needs_full_width(evaluation: Evaluation) -> bool:
    return sum(len(str(label)) + 5 for label in evaluation.classes) > _HALF_PAGE_CHARACTERS


def build_confusion_table(evaluation: Evaluation) -> Table:
    names = [sanitize_text(label, 32) for label in evaluation.classes]
    counts = evaluation.scores["confusion_matrix"]
    return Table(
        "Confusion matrix",
        "Rows are true classes and columns are predicted classes. Shading is normalized by true class.",
        ["", *names],
        [[name, *map(format_number, row)] for name, row in zip(names, counts, strict=True)],
        np.sqrt(normalize_confusion_matrix(evaluation)).round(2).tolist(),
        is_wide=_needs_full_width(evaluation),
    )


def build_per_class_table(evaluation: Evaluation) -> Table:
    class_scores = evaluation.scores["per_class"]
    caption = "One-vs-rest scores of each class."
    if len(class_scores) > _MAX_CLASS_ROWS:
        caption = f"The {_MAX_CLASS_ROWS} classes of {len(class_scores):,} with the lowest F1."
        class_scores = sorted(class_scores, key=lambda row: (row["f1"] is None, row["f1"] or 0))
    rows = [
        [
            sanitize_text(row["class"]),
            format_number(row["rows"]),
            format_percent(row["precision"]),
            format_percent(row["recall"]),
            format_score(row["f1"]),
            format_score(row["roc_auc"]),
        ]
        for row in class_scores[:_MAX_CLASS_ROWS]
    ]
    columns = ["Class", "Rows", "Precision", "Recall", "F1", "ROC AUC"]
    return Table("Scores by class", caption, columns, rows, is_wide=_needs_full_width(evaluation))


def build_best_candidates_table(search: SearchResult) -> Table:
    def format_status(candidate: CandidateRecord) -> str:
        if "rows" in candidate:
            return "subsample"
        return "selected" if candidate is search.cells[0] else sanitize_text(candidate["status"])

    options = find_varied_options(search.cells) or list(search.best)
    rows = [
        [
            *(format_number(candidate.get(key)) for key in ("score", *options, "spread", "support_vectors")),
            format_status(candidate),
        ]
        for candidate in search.cells[:_MAX_LISTED_CANDIDATES]
    ]
    columns = [sanitize_text(search.metric), *options, "Std", "Support vectors", "Status"]
    caption = (
        "Std is the standard deviation across folds. Prediction time grows with the support vector count."
    )
    return Table("Best candidates", caption, columns, rows, is_wide=True)


def format_model_type(model: Model) -> str:
    formulation = (
        model.summary.formulation or {"classify": "SVC", "regress": "SVR", "novelty": "one-class"}[model.task]
    )
    if model.summary.approximation:
        formulation = "Reduced-set approximation"
    return f"{sanitize_text(formulation)} with the {model.kernel.kind.title} kernel"


def collect_model_details(model: Model, excluded_texts: Sequence[str]) -> dict[str, list[str]]:
    """Group the model summary's lines by title, omitting the scores and `excluded_texts`."""
    details: dict[str, list[str]] = {}
    for title, text in (*describe_model(model), ("Version", model.version)):
        is_new = text not in excluded_texts and not title.startswith("Scores")
        if is_new and len(details.setdefault(title, [])) < _MAX_LINES_PER_TITLE:
            details[title].append(sanitize_text(text, 800))
    return details
