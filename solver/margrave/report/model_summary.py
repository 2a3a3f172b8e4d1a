"""The model summary shared by the CLI and the report, as (title, text) lines."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from margrave.formatting import format_count

if TYPE_CHECKING:
    from margrave.model import Model
    from margrave.model.parts import Approximation

SummaryLine = tuple[str, str]

_MAX_LISTED_ITEMS, _MAX_RELEVANT_FEATURES = 12, 8
_TYPE_TITLES = {
    "number": "Numbers",
    "boolean": "Booleans",
    "category": "Categories",
    "date": "Dates",
    "text": "Texts",
    "vector": "Vectors",
}
_SPLIT_DESCRIPTIONS = {
    "shuffle": "shuffled",
    "group": "grouped",
    "time": "forward in time",
    "custom": "the given folds",
}


def format_truncated_list(items: Sequence[object], max_items: int = _MAX_LISTED_ITEMS) -> str:
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(map(str, items[:max_items])) + suffix


def get_kernel_parameters(model: Model) -> dict[str, float]:
    return {name: getattr(model.kernel, name) for name in model.kernel.kind.options}


def count_support_vectors(model: Model) -> int:
    """Return the fit's support vector count, even if the model stores only the primal weight vectors."""
    summary = model.summary
    recorded_count = sum(summary.free_vectors) + sum(summary.bound_vectors)
    return recorded_count if summary.weight_vectors and recorded_count else model.alphas.shape[1]


def _describe_task(model: Model) -> Iterator[SummaryLine]:
    task = " ".join(filter(None, [model.task, model.target_name if model.task != "novelty" else None]))
    classes = (
        f": {len(model.classes):,} classes ({format_truncated_list(model.classes)})" if model.classes else ""
    )
    yield "Task", task + classes
    if model.positive is not None:
        yield "Positive class", str(model.positive)


def _describe_formulation(model: Model) -> Iterator[SummaryLine]:
    summary = model.summary
    parameter_texts = [
        f"{name}={value:.6g}" if value is not None else f"{name}=inf (hard margin)"
        for name, value in (get_kernel_parameters(model) | summary.parameters).items()
        if name != "tol"
    ]
    parts = [summary.formulation, f"{model.kernel.name} kernel", *parameter_texts]
    if (subproblem_count := len(model.biases)) > 1:
        parts.append(
            f"one-vs-{'one' if model.multiclass == 'ovo' else 'rest'} ({subproblem_count:,} subproblems)"
        )
    yield "Model", ", ".join(filter(None, parts))
    if summary.class_weights:
        weights = zip(model.classes or (), summary.class_weights, strict=False)
        yield "Class weights", format_truncated_list([f"{label}={weight:.3g}" for label, weight in weights])
    if summary.chosen:
        yield (
            "Chosen",
            ", ".join(f"{name}={format_option_value(value)}" for name, value in summary.chosen.items()),
        )


def format_option_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _describe_features(model: Model) -> Iterator[SummaryLine]:
    encoder, summary = model.encoder, model.summary
    size_text = format_count(len(encoder.features), "feature")
    if len(encoder.features) != encoder.width:
        size_text += f", encoded as {encoder.width:,} columns"
    if encoder.sparse and not encoder.named:
        size_text += f", sparse, indexed from {encoder.index_base}"
    yield "Data", f"{format_count(summary.rows, 'row')}, {size_text}" if summary.rows else size_text
    for feature_type, title in _TYPE_TITLES.items():
        names = [
            f"{feature.name} ({feature.width:,})"
            if feature_type in ("category", "text", "vector")
            else feature.name
            for feature in encoder.named
            if feature.type == feature_type
        ]
        if names:
            yield title, format_truncated_list(names)
    yield from (("Left out", f"{name}: {reason}") for name, reason in summary.left_out.items())
    if summary.relevance:
        top_features = sorted(summary.relevance.items(), key=lambda item: -item[1])[:_MAX_RELEVANT_FEATURES]
        yield "Most relevant", ", ".join(f"{name} ({weight:.2g})" for name, weight in top_features)


def _describe_scaling(model: Model) -> str:
    scaler, column_count = model.scaler, model.encoder.width
    if model.summary.approximation:
        return f"{scaler.method}, then optimized with the reduced set"
    if model.summary.chosen.get("relevance"):
        return f"{scaler.method}, then each feature weighted by its relevance"
    if scaler.method == "none":
        return "none: the values are unscaled"
    if scaler.method == "minmax":
        return "minmax: each column is scaled by its range"
    if (scaled_count := int((scaler.scale != 1).sum())) == column_count:
        return "standard: every column is standardized"
    return (
        f"standard: {scaled_count:,} of {column_count:,} columns standardized; "
        "the others are binary or need no scaling"
    )


def _describe_approximation(vector_count: int, approximation: Approximation) -> Iterator[SummaryLine]:
    exact_model_text = (
        ""
        if approximation.exact_vectors is None
        else f" instead of {approximation.exact_vectors:,} support vectors"
    )
    sample_text = (
        f" of an exact fit to {approximation.exact_rows:,} rows"
        if approximation.exact_rows and exact_model_text
        else ""
    )
    yield (
        "Approximate",
        f"reduced set of {format_count(vector_count, 'vector')}{exact_model_text}{sample_text}",
    )
    if approximation.score is None:
        return
    row_count_text = format_count(approximation.held_out_rows, "held-out row")
    parts = [f"{approximation.metric} {approximation.score:.4f} on {row_count_text}"]
    if approximation.loss is not None:
        parts.append(f"loss {approximation.loss:.4f} against the exact model")
    if approximation.agreement is not None:
        parts.append(f"agreement {approximation.agreement:.1%}")
    yield "Approximate", ", ".join(parts)


def _describe_solution(model: Model) -> Iterator[SummaryLine]:
    summary, vector_count = model.summary, count_support_vectors(model)
    if summary.approximation:
        yield from _describe_approximation(vector_count, summary.approximation)
    elif summary.weight_vectors and not summary.free_vectors:
        yield "Weight vectors", f"{vector_count:,}"
    else:
        fraction_text = f" ({vector_count / summary.rows:.1%} of the rows)" if summary.rows else ""
        bounded_text = f", {sum(summary.bound_vectors):,} at the bound" if summary.bound_vectors else ""
        storage_text = (
            f"; stored as {format_count(len(model.biases), 'weight vector')}"
            if summary.weight_vectors
            else ""
        )
        yield "Support vectors", f"{vector_count:,}{fraction_text}{bounded_text}{storage_text}"
    if summary.margin is not None:
        suffix = ", the minimum over the subproblems" if len(model.biases) > 1 else ""
        yield "Margin 1/||w||", f"{summary.margin:.6g}{suffix}"
    if summary.kkt_gap is not None:
        status = "converged" if summary.converged else "not converged"
        tol = summary.parameters.get("tol")
        yield "KKT gap", f"{summary.kkt_gap:.3g}, {status}" + (f" (tol {tol:g})" if tol else "")
    if summary.objective is not None:
        yield "Objective", f"{summary.objective:.10g}"
    if model.platt is not None:
        yield "Probabilities", f"Platt scaling{_format_threshold(model)}"


def _format_threshold(model: Model) -> str:
    # Imported lazily: --help loads this module, and must not load numba.
    from margrave.model import get_decision_rule

    if not (model.classes and model.threshold):
        return ""
    return f"; threshold {model.threshold:g} for {model.classes[get_decision_rule(model).positive_index]}"


def _describe_validation(model: Model) -> Iterator[SummaryLine]:
    if (validation := model.summary.validation) is None:
        return
    column_text = "" if validation.column is None else f" by {validation.column}"
    reason_text = f" ({model.summary.split_reason})" if model.summary.split_reason else ""
    yield "Validation", _SPLIT_DESCRIPTIONS[validation.split] + column_text + reason_text


def _describe_scores(model: Model) -> Iterator[SummaryLine]:
    summary = model.summary
    if cross_validation := summary.cross_validation:
        std_text = f"std {cross_validation.spread:.2g} over {cross_validation.folds} folds"
        recorded_score = summary.scores.get(cross_validation.metric)
        baseline_text = (
            f"; baseline: {recorded_score.baseline:.4g}"
            if recorded_score and recorded_score.baseline is not None
            else ""
        )
        yield (
            "Cross-validation",
            f"{cross_validation.metric} {cross_validation.score:.4f} ({std_text}{baseline_text})",
        )
    for name, score in summary.scores.items():
        if score.value is not None:
            baseline_text = "" if score.baseline is None else f" (baseline: {score.baseline:.4g})"
            yield f"Scores, {summary.scored_on}", f"{name} {score.value:#.4g}".rstrip(".") + baseline_text


def describe_model(model: Model) -> Iterator[SummaryLine]:
    yield from (("Warning", warning) for warning in model.summary.warnings)
    yield from _describe_task(model)
    yield from _describe_formulation(model)
    yield from _describe_features(model)
    yield "Scaling", _describe_scaling(model)
    yield from _describe_solution(model)
    yield from _describe_validation(model)
    yield from _describe_scores(model)
    yield from (("Notes", note) for note in model.summary.notes)
