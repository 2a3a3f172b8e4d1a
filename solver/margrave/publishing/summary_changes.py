"""Checks of what two model files record about their training data: leaks, class sizes and label rates."""

import math
import re
from collections.abc import Iterator

import numpy as np

from margrave.formatting import format_value
from margrave.model import Model, get_decision_rule
from margrave.parsing.normalization import normalize_name
from margrave.publishing.checks import get_recorded_scores

# Matches the notes of `dataset.target_leakage`, in the wording of formats 3 and 2.
_LEAK_NOTE_PATTERN = re.compile(
    r"(.+) alone (?:predicts the target almost perfectly|all but decides the target)"
)
_MAX_COUNT_RATIO, _MAX_ODDS_RATIO, _MIN_Z_SCORE = 0.6, 0.5, 3.5
_MAX_RATE_RATIO, _MIN_RATE_DROP = 0.4, 0.2


def _get_suspected_leaks(model: Model) -> dict[str, str]:
    """Return the quoted name of each column that the summary suspects of leakage, by normalized name."""
    matches = filter(None, map(_LEAK_NOTE_PATTERN.match, model.summary.notes))
    return {normalize_name(match[1]): match[1] for match in matches}


def find_new_leaks(live: Model, new: Model) -> Iterator[str]:
    """Yield a message for each column that only the summary of `new` suspects of target leakage."""
    new_scores, live_scores = get_recorded_scores(new), get_recorded_scores(live)
    figures = ""
    if new_scores and live_scores and (metric := next(iter(new_scores.values))) in live_scores.values:
        # A strong feature can cross the detection threshold by chance, but does not then halve the error.
        # Training scores are too optimistic to show that.
        live_error, error = 1 - live_scores.values[metric], 1 - new_scores.values[metric]
        if live_scores.peak_key == new_scores.peak_key != "training" and 0 < live_error < 2 * error:
            return
        figures = f" {new_scores.format_score()}, against the live model's {live_scores.values[metric]:.4f}."
    live_leaks = _get_suspected_leaks(live)
    for key, name in _get_suspected_leaks(new).items():
        if key not in live_leaks:
            yield (
                f"Possible target leakage: {name} alone predicts the target almost perfectly, and did not for "
                f"the live model.{figures} Check that its values are known at prediction time."
            )


def find_class_losses(live: Model, new: Model) -> Iterator[str]:
    """Yield a message for each class whose training rows fell both in number and relative to the others."""
    if not (live.classes and new.classes and live.summary.class_rows and new.summary.class_rows):
        return
    new_counts = dict(zip(new.classes, new.summary.class_rows, strict=True))
    live_total, new_total = sum(live.summary.class_rows), sum(new_counts[label] for label in live.classes)
    min_z_score = math.sqrt(_MIN_Z_SCORE**2 + 2 * math.log(len(live.classes) / 2))
    for label, live_count in zip(live.classes, live.summary.class_rows, strict=True):
        count = new_counts[label]
        pooled_fraction = (count + live_count) / (new_total + live_total)
        standard_error = math.sqrt(pooled_fraction * (1 - pooled_fraction) * (1 / new_total + 1 / live_total))
        if (
            count < _MAX_COUNT_RATIO * live_count
            and count * (live_total - live_count) < _MAX_ODDS_RATIO * live_count * (new_total - count)
            and live_count / live_total - count / new_total > min_z_score * standard_error
        ):
            yield (
                f"The class {format_value(label)} has {count:,} training rows ({count / new_total:.1%}), against "
                f"the live model's {live_count:,} ({live_count / live_total:.1%}). "
                "Check that the training data is complete."
            )


def _estimate_label_rates(model: Model) -> tuple[float, float] | None:
    """Return the fraction of rows for which a binary classifier predicts each class, from its margin CDF."""
    distributions = model.distributions
    if len(model.classes or ()) != 2 or distributions is None or not len(distributions.margin_edges):
        return None
    edges, cdf = (
        distributions.margin_edges[0],
        (distributions.least_shares[0] + distributions.most_shares[0]) / 2,
    )
    margins = np.linspace(edges[:-1], edges[1:], 32, axis=1).ravel()
    # The margins beyond the outer edges take those edges' labels.
    masses = np.diff(np.interp(margins[:-1], edges, cdf), prepend=0, append=1)
    second_rate = float(masses @ get_decision_rule(model).compute_outcomes(margins[:, None]))
    return 1 - second_rate, second_rate


def find_label_rate_changes(live: Model, new: Model) -> Iterator[str]:
    """Yield a message if `new` predicts one of two classes far less often, as after a mistyped threshold."""
    live_rates, new_rates = _estimate_label_rates(live), _estimate_label_rates(new)
    if not (live_rates and new_rates and live.classes and new.classes):
        return
    for label, live_rate in zip(live.classes, live_rates, strict=True):
        rate = new_rates[new.classes.index(label)]
        if rate < min(_MAX_RATE_RATIO * live_rate, live_rate - _MIN_RATE_DROP):
            yield (
                f"The new model predicts {format_value(label)} for about {abs(rate):.0%} of rows, against the live "
                f"model's {live_rate:.0%}. Check --threshold and the class weights, or score both with --test."
            )
