"""Shapley value panels: feature importance, per-feature effects, and attributions for the worst errors."""

from collections import Counter

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Indices, Matrix, to_dense
from margrave.encoding import EncodedRows, Feature
from margrave.evaluation.evaluator import Evaluation
from margrave.formatting import format_count
from margrave.kernels.row_hashes import hash_rows
from margrave.model import Explanation, Model, can_explain, get_decision_rule, get_explainer
from margrave.report.features import (
    configure_axis,
    decode_interval_days,
    format_feature_value,
    get_feature_coordinates,
    get_levels,
    get_missing_mask,
    is_plottable,
    set_original_unit_ticks,
)
from margrave.report.formatting import format_number, format_target_name, sanitize_text
from margrave.report.plotting import (
    BLUE,
    LIGHT_GRAY,
    ORANGE,
    PALETTE,
    SMALL_SIZE,
    Panel,
    add_legend,
    create_figure,
    create_legend_handle,
    draw_scatter,
    get_colors,
)
from margrave.report.sampling import get_imputed_rows, sample_evaluation_rows
from margrave.report.tables import Table

_EXPLAIN_BUDGET_SECONDS, _ROW_COUNT_RANGE, _MAX_ERROR_CANDIDATES = 1.0, (20, 300), 100
_MAX_BARS, _MAX_EFFECT_PLOTS, _MAX_LISTED_ERRORS, _MAX_LISTED_CONTRIBUTIONS = 12, 3, 8, 3


def _explain_rows(model: Model, matrix: Matrix) -> Explanation:
    return model.explain(EncodedRows(matrix, {}, {}))


def _get_sign_convention(model: Model) -> tuple[int, str]:
    """Return the sign applied to displayed Shapley values, and a description of the positive direction."""
    if model.classes is None:
        return (1, f"a higher {format_target_name(model)}") if model.task == "regress" else (-1, "novel")
    if len(model.classes) > 2:
        return 1, "the predicted class, over the runner-up"
    positive_index = get_decision_rule(model).positive_index
    return 2 * positive_index - 1, f"“{sanitize_text(model.classes[positive_index], 24)}”"


def _plot_bars(title: str, caption: str, values_by_label: dict[str, float], axis_label: str) -> Panel:
    figure, axes = create_figure(axis_label, size=(SMALL_SIZE[0], 0.9 + 0.21 * max(len(values_by_label), 4)))
    positions, values = np.arange(len(values_by_label)), np.array([*values_by_label.values()])
    axes.barh(positions, values, color=np.where(values < 0, ORANGE, BLUE))
    axes.set_yticks(positions, [sanitize_text(name, 24) for name in values_by_label])
    axes.invert_yaxis()
    return Panel(title, caption, figure)


def _plot_categorical_effect(
    title: str, caption: str, levels: tuple[object, ...], coordinates: Floats, values: Floats
) -> Panel:
    codes = np.nan_to_num(coordinates, nan=len(levels)).round().astype(np.int64)
    counts, names = np.bincount(codes), (*levels, "other or missing")
    most_frequent_codes = [code for code in np.argsort(-counts, kind="stable")[:_MAX_BARS] if counts[code]]
    means = {str(names[code]): float(values[codes == code].mean()) for code in most_frequent_codes}
    caption += (
        " Only the most frequent values are shown."
        if len(most_frequent_codes) < np.count_nonzero(counts)
        else ""
    )
    return _plot_bars(
        title, caption, dict(sorted(means.items(), key=lambda item: -item[1])), "Mean contribution"
    )


def _plot_feature_effect(
    model: Model, feature_index: int, matrix: Matrix, explanation: Explanation
) -> Panel | None:
    """Plot one feature's Shapley values against its values, or return None if it cannot be plotted."""
    feature, (sign, positive_direction) = model.encoder.features[feature_index], _get_sign_convention(model)
    title = f"Effect of {sanitize_text(feature.name, 40)}"
    caption = f"A positive contribution is towards {positive_direction}."
    if feature.type == "text":
        totals: Counter[str] = Counter()
        for word_contributions in explanation.words or ():
            totals.update(word_contributions.get(feature.name, {}))
        top_words = sorted(totals, key=lambda word: -abs(totals[word]))[:_MAX_BARS]
        top_words.sort(key=lambda word: -sign * totals[word])
        mean_contributions = {word: sign * totals[word] / matrix.shape[0] for word in top_words}
        caption = f"The words with the largest contributions. {caption}"
        return _plot_bars(title, caption, mean_contributions, "Mean contribution") if top_words else None
    if not is_plottable(feature):
        return None
    coordinates = get_feature_coordinates(model.encoder, feature_index, matrix)
    values = sign * to_dense(explanation.values[:, [feature_index]])[:, 0]
    if levels := get_levels(feature):
        return _plot_categorical_effect(title, caption, levels, coordinates, values)
    caption += " Vertical dispersion comes from interactions with other features."
    # Omit missing values, which would appear at the imputed value.
    if (missing_mask := get_missing_mask(model.encoder, feature_index, matrix)).any():
        mean_text = format_number(values[missing_mask].mean(), 3)
        caption += f" Rows with a missing value are not plotted; their mean contribution is {mean_text}."
    is_interval = feature.reference is not None
    if is_interval:  # Plot against the interval only if it explains the contributions better than the date.
        days = decode_interval_days(model.encoder, feature_index, matrix)
        is_interval = _compute_roughness(days, values) < _compute_roughness(coordinates, values)
        if is_interval:
            coordinates, feature = days, Feature(f"{feature.name} - {feature.reference} (days)")
    figure, axes = create_figure(y_label="Contribution")
    axes.axhline(0, color=LIGHT_GRAY, linewidth=1, zorder=0)
    point_colors: Array | str = BLUE
    if 2 < len(classes := model.classes or ()) <= len(PALETTE):
        point_colors = get_colors(len(classes))[
            [classes.index(label) for label in explanation.predictions[~missing_mask].tolist()]
        ]
        add_legend(
            figure,
            [(label, create_legend_handle(color)) for label, color in zip(classes, PALETTE, strict=False)],
        )
    draw_scatter(axes, coordinates[~missing_mask], values[~missing_mask], c=point_colors, alpha=0.6, s=14)
    limits = configure_axis(axes.xaxis, feature, coordinates)
    if not is_interval:
        set_original_unit_ticks(axes.xaxis, model.encoder, feature_index, limits)
    return Panel(title, caption, figure)


def _compute_roughness(x: Floats, y: Floats) -> float:
    """Return the total variation of `y` in the order of `x`."""
    return float(np.abs(np.diff(y[np.argsort(x, kind="stable")])).sum())


def _find_worst_rows(model: Model, evaluation: Evaluation) -> Indices:
    """Return the indices of the distinct rows with the largest errors or, without targets, the most novel."""
    targets, predictions = evaluation.targets, evaluation.answers
    if targets is None:
        severity, error_mask = -predictions.decisions, predictions.outcomes < 0
    elif model.task == "novelty":
        severity, error_mask = np.abs(predictions.decisions), (predictions.outcomes < 0) != targets
    elif model.task == "regress":
        severity, error_mask = np.abs(targets - predictions.outcomes), targets != predictions.outcomes
    else:
        severity, error_mask = -np.nan_to_num(predictions.margins), targets != predictions.outcomes
    if not len(row_indices := np.flatnonzero(error_mask)):
        return row_indices
    row_indices = row_indices[np.argsort(-severity[row_indices], kind="stable")[:_MAX_ERROR_CANDIDATES]]
    matrix = get_imputed_rows(model, evaluation, row_indices)
    unique_indices = np.sort(np.unique(hash_rows(matrix), return_index=True)[1])
    if evaluation.origin == "out-of-fold" and model.classes:
        # The attributions come from the final model, so keep only the errors that it reproduces.
        fold_predictions = np.array(evaluation.classes)[predictions.outcomes[row_indices]]
        unique_indices = unique_indices[
            (model.score(EncodedRows(matrix, {}, {})).arrays[0] == fold_predictions)[unique_indices]
        ]
    return row_indices[unique_indices[:_MAX_LISTED_ERRORS]]


def _format_top_contributions(model: Model, matrix: Matrix, explanation: Explanation, row_index: int) -> str:
    """Format the largest contributions in favor of the row's prediction. A text contributes by word."""
    values = csr_array(explanation.values[[row_index]])
    words = explanation.words[row_index] if explanation.words else {}
    decision = explanation.base_values[row_index] + values.data.sum()
    direction = np.sign(values.data.sum() if model.task == "regress" else decision)
    direction = 1 if explanation.runners_up is not None else direction
    contributions = {
        f"“{sanitize_text(word, 24)}”": contribution
        for word_contributions in words.values()
        for word, contribution in word_contributions.items()
    }
    entry_indices = np.argsort(-direction * values.data, kind="stable")
    for entry_index in entry_indices[: _MAX_LISTED_CONTRIBUTIONS + len(words)]:
        feature_index = int(values.indices[entry_index])
        if not words.get(name := explanation.feature_names[feature_index]):
            # an extra last index represents unknown columns
            is_known = feature_index < len(model.encoder.features)
            value = (
                format_feature_value(model.encoder, feature_index, matrix[[row_index]]) if is_known else None
            )
            label = sanitize_text(name, 32) + (f" = {value}" if value else "")
            contributions[label] = values.data[entry_index]
    supporting_names = sorted(
        (name for name in contributions if direction * contributions[name] > 0),
        key=lambda name: -abs(contributions[name]),
    )
    sign = _get_sign_convention(model)[0]
    texts = [
        f"{name} ({'+' * bool(sign * contributions[name] > 0)}{format_number(sign * contributions[name], 3)})"
        for name in supporting_names
    ]
    return "; ".join(texts[:_MAX_LISTED_CONTRIBUTIONS]) or "none"


def _build_worst_errors_table(model: Model, evaluation: Evaluation) -> list[Table]:
    if not len(row_indices := _find_worst_rows(model, evaluation)):
        return []
    matrix = get_imputed_rows(model, evaluation, row_indices)
    targets = evaluation.targets
    predictions = evaluation.answers
    explanation = _explain_rows(model, matrix)
    title, caption = "Worst errors", f"A positive contribution is towards {_get_sign_convention(model)[1]}."
    if model.task == "novelty":
        table_columns = {"Decision": [format_number(value) for value in predictions.decisions[row_indices]]}
        if targets is None:
            title = "Most novel rows"
        else:
            table_columns = {
                "True": ["anomaly" if is_anomaly else "normal" for is_anomaly in targets[row_indices]],
                **table_columns,
            }
    else:
        raw_columns = {
            "True": np.asarray(targets)[row_indices],
            "Predicted": predictions.outcomes[row_indices],
        }
        table_columns = {
            name: [
                sanitize_text(evaluation.classes[value], 24) if model.classes else format_number(value)
                for value in column
            ]
            for name, column in raw_columns.items()
        }
    table_columns["Top contributions"] = [
        _format_top_contributions(model, matrix, explanation, row_index)
        for row_index in range(len(row_indices))
    ]
    if evaluation.origin == "out-of-fold":
        caption += " The predictions are out-of-fold; the contributions are the final model's."
    rows = [*zip(*table_columns.values(), strict=True)]
    return [Table(title, caption, [*table_columns], rows, is_wide=True, is_prose=True)]


def build_attribution_section(model: Model, evaluation: Evaluation) -> list[Panel | Table]:
    if not can_explain(model):
        reason = f"Not plotted: the {model.kernel.kind.title} kernel has no exact Shapley values."
        return [Panel("Importance", reason, None)]
    row_budget = _EXPLAIN_BUDGET_SECONDS / (get_explainer(model).row_seconds + 1e-9)
    matrix = sample_evaluation_rows(model, evaluation, int(np.clip(row_budget, *_ROW_COUNT_RANGE))).matrix
    explanation = _explain_rows(model, matrix)
    importance = np.ravel(abs(explanation.values).mean(axis=0))
    ranked_indices = [
        feature_index
        for feature_index in np.argsort(-importance, kind="stable")[:_MAX_BARS].tolist()
        if importance[feature_index] > 0
    ]
    if not ranked_indices:
        return []
    unit = (
        f"the units of {format_target_name(model)}"
        if model.task == "regress"
        else "the decision value's units"
    )
    row_count_text = format_count(matrix.shape[0], "row")
    caption = f"Each feature's mean absolute Shapley value over {row_count_text}, in {unit}."
    caption += "".join(f" {sanitize_text(note, 300)}" for note in explanation.notes)
    importance_by_name = {
        explanation.feature_names[feature_index]: float(importance[feature_index])
        for feature_index in ranked_indices
    }
    known_indices = [
        feature_index for feature_index in ranked_indices if feature_index < len(model.encoder.features)
    ]
    effect_panels = [
        panel
        for feature_index in known_indices[:_MAX_EFFECT_PLOTS]
        if (panel := _plot_feature_effect(model, feature_index, matrix, explanation))
    ]
    importance_panel = _plot_bars("Importance", caption, importance_by_name, "Mean absolute contribution")
    return [
        *([importance_panel] if len(importance) > 1 else []),
        *effect_panels,
        *_build_worst_errors_table(model, evaluation),
    ]
