"""Row-by-row comparison of the labels, probabilities and scores of the live and the new model."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import msgspec
import numpy as np

from margrave.arrays import Floats
from margrave.evaluation.predictions import Predictions, expand_class_columns
from margrave.formatting import format_value
from margrave.metrics.predictions import LabeledPredictions
from margrave.model import Model
from margrave.publishing.checks import NOISE_MULTIPLIER
from margrave.publishing.stored_rows import PairedPredictions

if TYPE_CHECKING:
    from margrave.evaluation.evaluator import Evaluation

# A regression value has changed if it moves by this fraction of the live predictions' standard deviation.
_REGRESSION_TOLERANCE = 0.25
_MAX_RECALL_RATIO, _MIN_RECALL_DROP, _MIN_Z_SCORE = 0.6, 0.15, 3
_MAX_MEAN_PROBABILITY_CHANGE = 0.25


class PredictionChange(msgspec.Struct, frozen=True, kw_only=True):
    """The fraction of `rows` rows for which the new model's prediction differs from the live model's."""

    fraction: float
    rows: int
    source: Literal["test", "stored"]
    tolerance: float | None = None  # for regression, the largest difference that is no change

    def format_summary(self) -> str:
        tolerance_text = "" if self.tolerance is None else f" by over {self.tolerance:.3g}"
        source_text = (
            "test rows" if self.source == "test" else "rows that the live model stores (a rough estimate)"
        )
        return f"{self.fraction:.1%} of predictions change{tolerance_text}, on {self.rows:,} {source_text}"


def measure_prediction_change(
    model: Model, paired: PairedPredictions, source: Literal["test", "stored"]
) -> PredictionChange | None:
    """Return None for generated documents, which say little about the distribution of real ones."""
    if paired.has_generated_text:
        return None
    live, new = paired.live.outcomes, paired.new.outcomes
    tolerance = _REGRESSION_TOLERANCE * float(live.std()) if model.task == "regress" else None
    fraction = float(np.mean(abs(new - live) > (tolerance or 0)))
    return PredictionChange(fraction=fraction, rows=len(live), source=source, tolerance=tolerance)


def pair_test_predictions(live_model: Model, live: Evaluation, new: Evaluation) -> PairedPredictions:
    """Return both evaluations' predictions, with the live model's class indices mapped to the new model's."""
    predictions = live.answers
    if live_model.classes:
        class_indices = np.array([new.classes.index(label) for label in live_model.classes])
        class_count, probabilities = new.answers.decisions.shape[1], predictions.probabilities
        predictions = predictions._replace(
            outcomes=class_indices[predictions.outcomes],
            decisions=expand_class_columns(predictions.decisions, class_indices, class_count),
            probabilities=None
            if probabilities is None
            else expand_class_columns(probabilities, class_indices, class_count, 0.0),
        )
    return PairedPredictions(predictions, new.answers)


def compute_paired_standard_errors(paired: PairedPredictions, test: Evaluation) -> dict[str, float]:
    """Return the standard error of the difference between the two test scores, by metric."""
    if test.targets is None:
        return {}
    y_true, task = test.targets, test.scores["task"]
    metrics = {"classify": ["accuracy", "balanced_accuracy"], "regress": ["r2"], "novelty": []}[task]
    if task == "novelty" or len(test.classes) == 2:
        metrics += ["roc_auc"] if np.ptp(y_true.astype(int)) else []

    def compute_influences(predictions: Predictions, metric: str) -> Floats:
        decisions = predictions.decisions[:, -1] if task == "classify" else -predictions.decisions
        return LabeledPredictions(y_true, predictions.outcomes, test.weights, decisions).compute_influences(
            metric
        )

    return {
        metric: float(
            np.linalg.norm(compute_influences(paired.live, metric) - compute_influences(paired.new, metric))
        )
        for metric in metrics
    }


def _compute_standard_error(values: Floats) -> float:
    return float(values.std() / math.sqrt(len(values)))


def find_test_regressions(paired: PairedPredictions, test: Evaluation, max_drop: float) -> Iterator[str]:
    """Yield the losses of recall and of probability accuracy, which a ranking metric does not show."""
    if test.targets is None or not test.classes:
        return
    y_true = test.targets
    min_z_score = math.sqrt(_MIN_Z_SCORE**2 + 2 * math.log(len(test.classes) / 2))
    for class_index in np.unique(y_true):
        live_mask, new_mask = paired.live.outcomes == class_index, paired.new.outcomes == class_index
        live_hits, new_hits = live_mask[y_true == class_index], new_mask[y_true == class_index]
        live_recall, recall = live_hits.mean(), new_hits.mean()
        if (
            recall < min(_MAX_RECALL_RATIO * live_recall, live_recall - max(_MIN_RECALL_DROP, max_drop))
            # McNemar's test
            and live_hits.sum() - new_hits.sum() > min_z_score * math.sqrt((live_hits != new_hits).sum())
        ):
            yield (
                f"The recall of {format_value(test.classes[class_index])} on the test rows is {recall:.1%}, against "
                f"the live model's {live_recall:.1%}. It is predicted for {new_mask.mean():.1%} of the rows, against "
                f"{live_mask.mean():.1%}. Check --threshold, the class weights and the training data."
            )
    if paired.live.probabilities is None or paired.new.probabilities is None:
        return
    live_losses, losses = (
        np.square(probabilities - (y_true[:, None] == np.arange(probabilities.shape[1]))).sum(axis=1) / 2
        for probabilities in (paired.live.probabilities, paired.new.probabilities)
    )
    noise = NOISE_MULTIPLIER * _compute_standard_error(losses - live_losses)
    if losses.mean() - live_losses.mean() > max_drop + noise:
        yield (
            f"The probabilities are worse by more than --max-drop {max_drop:g} plus {noise:.4f} for noise: Brier "
            f"score {losses.mean():.4f} on the test rows, against the live model's {live_losses.mean():.4f}."
        )


def find_probability_shifts(new: Model, paired: PairedPredictions) -> Iterator[str]:
    """Yield a message if a class's mean probability on the stored rows differs greatly between the models."""
    if paired.live.probabilities is None or paired.new.probabilities is None or paired.has_generated_text:
        return
    live_means, means = paired.live.probabilities.mean(axis=0), paired.new.probabilities.mean(axis=0)
    class_index = (live_means - means).argmax()
    if new.classes and live_means[class_index] - means[class_index] > _MAX_MEAN_PROBABILITY_CHANGE:
        yield (
            f"The mean probability of {format_value(new.classes[class_index])} is {means[class_index]:.2f}, against "
            f"the live model's {live_means[class_index]:.2f}. Check the training data, or score both with --test."
        )
