"""Score and row-count checks that a model must pass to replace the live model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import msgspec
from msgspec.structs import force_setattr

from margrave.errors import InputError
from margrave.evaluation.scores import METRIC_TITLES
from margrave.formatting import format_count, format_value
from margrave.model import Model
from margrave.model.parts import Validation, normalize_split_name

DEFAULT_MAX_DROP = 0.02
MIN_ROW_FRACTION = 0.5
# The maximum of many noisy scores is biased upward, so the allowed drop from the peak is a multiple of
# `max_drop`.
PEAK_DROP_MULTIPLIER = 3
# A score drop fails only if it exceeds its limit by this many standard errors.
NOISE_MULTIPLIER = 2
TEST_SPLIT = "test"
# The variance of a squared residual relative to its squared mean: 2 if normal, and more for heavy tails.
_SQUARED_RESIDUAL_VARIANCE = 6
# Metrics in which higher is better and differences have comparable scales.
_COMPARABLE_METRICS = ("accuracy", "balanced_accuracy", "roc_auc", "r2")
_SPLIT_DESCRIPTIONS = {
    "training": "on training rows",
    "out-of-fold": "out of fold",
    "held-out": "on held-out rows",
    TEST_SPLIT: "on the test rows",
}


class Scores(msgspec.Struct, frozen=True):
    """A model's scores and baseline scores on one data split, by metric. The primary metric is first."""

    split: str = msgspec.field(name="on")
    values: dict[str, float]
    baselines: dict[str, float] = msgspec.field(default={}, name="guessing")
    beats_baseline: bool = msgspec.field(default=True, name="beats_guessing")
    # How rows were assigned to validation folds, such as "time split on 'date'". None is a shuffle.
    validation: str | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "split", normalize_split_name(self.split))

    @property
    def peak_key(self) -> str:
        """The key in `Peak.scores`."""
        return normalize_split_name(f"{self.split} {self.validation}") if self.validation else self.split

    def format_split(self) -> str:
        return _SPLIT_DESCRIPTIONS[self.split] + (f" ({self.validation})" if self.validation else "")

    @classmethod
    def from_metrics(
        cls,
        split: str,
        values: dict[str, Any],
        baseline_values: dict[str, Any],
        beats_baseline: bool,
        validation: str | None = None,
    ) -> Self | None:
        """Keep the comparable metrics of `values`, or return None if there are none."""
        metrics = [
            metric for metric, value in values.items() if metric in _COMPARABLE_METRICS and value is not None
        ]
        if not metrics:
            return None
        baselines = {
            metric: baseline_values[metric] for metric in metrics if baseline_values.get(metric) is not None
        }
        return cls(
            split, {metric: values[metric] for metric in metrics}, baselines, beats_baseline, validation
        )

    def format_score(self, metric: str | None = None) -> str:
        """Format the score for `metric`, by default the primary metric."""
        metric = metric or next(iter(self.values))
        return f"{METRIC_TITLES[metric]} {self.values[metric]:.4f} {self.format_split()}"


def _describe_validation(validation: Validation | None) -> str | None:
    if validation is None or validation.split == "shuffle":
        return None
    return f"{validation.split} split" + (
        f" on {format_value(validation.column)}" if validation.column else ""
    )


def get_recorded_scores(model: Model) -> Scores | None:
    """Return the scores in the model's summary. File format 1 has a score only for a tuned model."""
    summary = model.summary
    if summary.scored_on:
        values = {name: score.value for name, score in summary.scores.items()}
        baselines = {name: score.baseline for name, score in summary.scores.items()}
        validation = _describe_validation(summary.validation) if summary.scored_on != "training" else None
        beats_baseline = summary.beats_guessing is not False
        return Scores.from_metrics(summary.scored_on, values, baselines, beats_baseline, validation)
    cross_validation = summary.cross_validation
    return (
        Scores.from_metrics("out-of-fold", {cross_validation.metric: cross_validation.score}, {}, True)
        if cross_validation
        else None
    )


def estimate_standard_errors(model: Model) -> dict[str, float]:
    """Approximate the standard error of each recorded score from its value and the summary's row counts."""
    summary, scores = model.summary, get_recorded_scores(model)
    if scores is None or not summary.rows:
        return {}
    row_count = summary.rows
    if scores.split == "held-out" and summary.approximation:
        row_count = summary.approximation.held_out_rows or row_count
    # The accuracy baseline is the majority class's fraction. The other classes are taken to be equal in size.
    class_count = max(len(model.classes or ()), 2)
    majority_count = row_count * scores.baselines.get("accuracy", 1 / class_count)
    minority_count = max((row_count - majority_count) / (class_count - 1), 1)
    balanced_row_count = class_count**2 / (1 / majority_count + (class_count - 1) / minority_count)
    errors = {}
    for metric, value in scores.values.items():
        if metric == "r2":
            errors[metric] = (1 - value) * math.sqrt(_SQUARED_RESIDUAL_VARIANCE / row_count)
        else:
            effective_row_count = row_count if metric == "accuracy" else balanced_row_count
            errors[metric] = math.sqrt(max(value * (1 - value), 0) / effective_row_count)
    # Periods and groups differ by more than sampling noise, which the scores of the folds show.
    if scores.validation and (folds := summary.cross_validation) and folds.metric in errors:
        errors[folds.metric] = max(errors[folds.metric], folds.spread / math.sqrt(folds.folds))
    return errors


class ModelStats(NamedTuple):
    """A model's training row count, the scores in its summary, and its scores on the test data."""

    row_count: int | None
    recorded_scores: Scores | None
    test_scores: Scores | None = None

    def format_summary(self) -> str:
        rows = [] if self.row_count is None else [format_count(self.row_count, "row")]
        scores = [scores.format_score() for scores in (self.recorded_scores, self.test_scores) if scores]
        return ", ".join(rows + (scores or ["no recorded score"]))


class Peak(msgspec.Struct, frozen=True):
    """The maximum row count and scores over a chain of versions, each checked against its predecessor."""

    row_count: int = msgspec.field(default=0, name="rows")
    scores: dict[str, dict[str, float]] = {}  # by `Scores.peak_key`, then by metric

    def __post_init__(self) -> None:
        scores = {normalize_split_name(split): values for split, values in self.scores.items()}
        force_setattr(self, "scores", scores)

    def merge_stats(self, stats: ModelStats) -> Peak:
        """Return a new peak that also covers `stats`."""
        best_scores = dict(self.scores)
        for scores in filter(None, (stats.recorded_scores, stats.test_scores)):
            previous_best = best_scores.get(scores.peak_key, {})
            best_scores[scores.peak_key] = {
                metric: max(value, previous_best.get(metric, value))
                for metric, value in scores.values.items()
            }
        return Peak(max(self.row_count, stats.row_count or 0), best_scores)


@dataclass(frozen=True)
class PublishThresholds:
    min_score: float | None = None
    max_drop: float = DEFAULT_MAX_DROP

    def __post_init__(self) -> None:
        if not self.max_drop >= 0:
            raise InputError(f"--max-drop must be at least 0, not {self.max_drop}.")
        if self.min_score is not None and not -math.inf < self.min_score <= 1:
            raise InputError(f"--min-score must be at most 1 (for example 0.85), not {self.min_score}.")


@dataclass
class CheckResults:
    """Failures block publishing. Notes describe checks that were skipped or are weak evidence."""

    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def check_absolute_score(self, model: Model, stats: ModelStats, thresholds: PublishThresholds) -> None:
        """Check the score against the baseline and `thresholds.min_score`."""
        scores = stats.test_scores or stats.recorded_scores
        if scores and not scores.beats_baseline:
            # Training may have used more than the recorded scores for the baseline test; its first warning
            # has the details.
            evidence: Sequence[str] = () if stats.test_scores else model.summary.warnings[:1]
            evidence = evidence or _format_baseline_comparisons(scores)
            self.failures.append(" ".join(["The new model does not beat the baseline.", *evidence]))
        if thresholds.min_score is None:
            return
        if scores is None:
            self.failures.append(
                "The new model has no score to compare with --min-score. Pass labeled rows with --test."
            )
        elif next(iter(scores.values.values())) < thresholds.min_score:
            self.failures.append(f"{scores.format_score()} is below --min-score {thresholds.min_score:g}.")

    def check_row_count(self, new: ModelStats, live: ModelStats, peak: Peak) -> None:
        """Check that the training row count is at least `MIN_ROW_FRACTION` of the peak."""
        if new.row_count is None or not peak.row_count:
            self.notes.append("The training row counts were not compared: one is not recorded.")
        elif new.row_count < MIN_ROW_FRACTION * peak.row_count:
            reference_name = (
                "the live model's" if peak.row_count == live.row_count else "an earlier version's"
            )
            self.failures.append(
                f"The new model was trained on {format_count(new.row_count, 'row')}, less than "
                f"{MIN_ROW_FRACTION:.0%} of {reference_name} {peak.row_count:,}. "
                "Check that the training data is complete."
            )

    def check_score_drop(
        self,
        new: ModelStats,
        live: ModelStats,
        peak: Peak,
        thresholds: PublishThresholds,
        standard_errors: Mapping[str, float],
    ) -> None:
        """Check the drop from the live model's score, and the cumulative drop from `peak`.

        `standard_errors` holds the standard error of the difference between the two scores, by metric.
        """
        new_scores, live_scores = new.test_scores, live.test_scores
        if not (new_scores and live_scores):
            new_scores, live_scores = new.recorded_scores, live.recorded_scores
        if not (new_scores and live_scores):
            self._add_skipped_comparison_note(
                "the live model records none" if new_scores else "the new model records none"
            )
            return
        metric = _choose_comparison_metric(new_scores.values, live_scores.values)
        if metric is None:
            self._add_skipped_comparison_note("the two models record different metrics")
            return
        score = new_scores.values[metric]
        peak_score = peak.scores.get(new_scores.peak_key, {}).get(metric, -math.inf)
        drop = round(live_scores.values[metric] - score, 12)
        noise = NOISE_MULTIPLIER * standard_errors.get(metric, 0.0)
        noise_text = f"plus {noise:.4f} for noise: {new_scores.format_score(metric)}"
        # Training scores are optimistic: a low one shows that the new model is worse, but the live model's is
        # no valid reference for a score on unseen rows.
        if new_scores.split != "training" and (
            live_scores.split == "training" or live_scores.validation != new_scores.validation
        ):
            self._add_skipped_comparison_note(
                f"the live model's is {live_scores.format_split()} and the new one's {new_scores.format_split()}"
            )
        elif drop > thresholds.max_drop + noise:
            self.failures.append(
                f"The score drop exceeds --max-drop {thresholds.max_drop:g} {noise_text}, "
                f"against the live model's {live_scores.values[metric]:.4f}."
            )
        elif drop > 0 and peak_score - score > PEAK_DROP_MULTIPLIER * thresholds.max_drop + noise:
            self.failures.append(
                f"The cumulative score drop exceeds {PEAK_DROP_MULTIPLIER} times --max-drop {noise_text}, "
                f"against an earlier version's {peak_score:.4f}."
            )
        elif new_scores.split == "training":
            self.notes.append("A score on training rows is optimistic. Use --test for a reliable check.")

    def _add_skipped_comparison_note(self, reason: str) -> None:
        self.notes.append(f"The scores were not compared: {reason}. --test scores both on the same rows.")


def _choose_comparison_metric(new: dict[str, float], live: dict[str, float]) -> str | None:
    """Return the live model's primary metric, unless the new model has a different one.

    In that case the class distribution has changed, and accuracy rises when a class nearly vanishes. So
    return the metric with the largest drop among both primary metrics and balanced accuracy, which does not
    depend on the class distribution. Return None if the models share no metric.
    """
    shared_metrics = [metric for metric in live if metric in new]
    candidate_metrics = shared_metrics[:1]
    if (new_primary_metric := next(iter(new))) != next(iter(live)):
        candidate_metrics += [
            metric for metric in shared_metrics if metric in (new_primary_metric, "balanced_accuracy")
        ]
    return max(candidate_metrics, key=lambda metric: live[metric] - new[metric], default=None)


def _format_baseline_comparisons(scores: Scores) -> list[str]:
    return [
        f"{scores.format_score(metric)}; the baseline is {baseline:.4f}."
        for metric, baseline in scores.baselines.items()
    ]
