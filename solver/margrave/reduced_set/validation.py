"""Compare a reduced-set model with the exact model on validation rows that neither was fitted to."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import structs

from margrave.encoding import EncodedRows
from margrave.metrics.baseline import compute_forward_scores, format_baseline_warning, is_better_than_baseline
from margrave.metrics.predictions import LabeledPredictions
from margrave.metrics.scorers import get_default_metric
from margrave.model import Model, Output
from margrave.model.parts import Approximation
from margrave.reduced_set.labeled_rows import LabeledRows

_VALIDATION_FRACTION, _MAX_VALIDATION_ROWS = 0.2, 20_000
# a few minority rows change balanced accuracy far more than the other scores
_BALANCED_LOSS_DIVISOR = 20


def get_validation_row_count(row_count: int) -> int:
    return min(_MAX_VALIDATION_ROWS, max(1, round(_VALIDATION_FRACTION * row_count)))


class _Comparison(NamedTuple):
    score: float
    loss: float
    loss_bound: float  # the loss plus one standard error, or plus two if one exceeds `max_loss`


class ValidationResult(NamedTuple):
    vector_count: int
    score: float
    loss: float
    agreement: float
    loss_bound: float  # upper confidence bound on the loss
    predictions: LabeledPredictions


@dataclass(frozen=True)
class Validator:
    """Scores reduced-set models on `rows`, and bounds their loss relative to `exact_model`."""

    exact_model: Model
    rows: LabeledRows
    threads: int | None
    max_loss: float
    # For a regression with a time split: the mean target of the earlier rows, which the baseline predicts.
    forward_baselines: list[float] | None = None
    results: list[ValidationResult] = field(default_factory=list)

    @cached_property
    def metric(self) -> str:
        task, classes = self.exact_model.task, self.exact_model.classes
        class_totals = (
            np.bincount(self.rows.y_true, self.rows.weights, len(classes)) if classes else np.zeros(0)
        )
        return "agreement" if task == "novelty" else get_default_metric(task, class_totals)

    def _predict(self, model: Model) -> LabeledPredictions:
        outputs: tuple[Output, ...] = ("predict", "decision") if self.metric == "roc_auc" else ("predict",)
        score_result = model.score(
            EncodedRows(self.rows.matrix, {}, {}), outputs, self.threads, count_out_of_support=False
        )
        return LabeledPredictions(
            self.rows.y_true,
            np.asarray(score_result.outcomes),
            self.rows.weights,
            score_result.arrays[-1],
            len(model.classes or ()),
        )

    @cached_property
    def _exact_predictions(self) -> LabeledPredictions:
        return self._predict(self.exact_model)

    def _compare_with_exact(self, metric: str, reduced: LabeledPredictions) -> _Comparison:
        """Compare on `metric`. "agreement" takes the exact model's predictions as the targets."""
        exact = self._exact_predictions
        if metric == "agreement":
            metric = "r2" if self.exact_model.task == "regress" else "accuracy"
            exact, reduced = exact._replace(y_true=exact.y_pred), reduced._replace(y_true=exact.y_pred)
        score = reduced.compute_score(metric)
        loss = exact.compute_score(metric) - score
        influences = exact.compute_influences(metric) - reduced.compute_influences(metric)
        # The floor is for few rows, on which the models may agree entirely by chance.
        standard_error = max(float(np.linalg.norm(influences)), 1 / self.rows.row_count)
        return _Comparison(score, loss, loss + standard_error * (1 if standard_error <= self.max_loss else 2))

    def validate(self, reduced_model: Model) -> ValidationResult:
        """Score `reduced_model` on the validation rows, and append the result to `results`."""
        predictions = self._predict(reduced_model)
        score, loss, loss_bound = self._compare_with_exact(self.metric, predictions)
        # These metrics can stay constant while accuracy drops.
        if self.metric in ("roc_auc", "balanced_accuracy"):
            loss_bound = max(loss_bound, self._compare_with_exact("accuracy", predictions).loss_bound)
        # Accuracy cannot detect the loss of a class rarer than max_loss.
        if self.metric == "roc_auc":
            balanced_loss = self._compare_with_exact("balanced_accuracy", predictions).loss
            loss_bound = max(loss_bound, balanced_loss / _BALANCED_LOSS_DIVISOR)
        agreement = self._compare_with_exact("agreement", predictions).score
        vector_count = reduced_model.alphas.shape[1]
        self.results.append(ValidationResult(vector_count, score, loss, agreement, loss_bound, predictions))
        return self.results[-1]

    def attach_summary(
        self, reduced_model: Model, exact_vector_count: int, exact_row_count: int | None
    ) -> Model:
        """Return `reduced_model` with validation results in place of the exact fit's summary fields."""
        result = next(
            entry for entry in self.results[::-1] if entry.vector_count == reduced_model.alphas.shape[1]
        )
        approximation = Approximation(
            metric=self.metric,
            held_out_rows=self.rows.row_count,
            score=result.score,
            exact_vectors=exact_vector_count,
            exact_rows=exact_row_count,
            loss=result.loss,
            agreement=result.agreement,
            curve=tuple(sorted({entry.vector_count: entry.score for entry in self.results}.items())),
        )
        summary = structs.replace(
            reduced_model.summary,
            formulation="placed vectors",
            converged=None,
            kkt_gap=None,
            objective=None,
            margin=None,
            tube=None,
            free_vectors=(),
            bound_vectors=(),
            scores={},
            scored_on=None,
            beats_guessing=None,
            warnings=(),
            approximation=approximation,
        )
        if reduced_model.task != "novelty" and not self.rows.has_constant_target:
            metrics = [self.metric, "balanced_accuracy"] if reduced_model.classes else [self.metric]
            scores = result.predictions.compute_summary_scores(metrics)
            if self.forward_baselines:
                scores = compute_forward_scores(
                    self.rows.y_true,
                    result.predictions.y_pred,
                    self.rows.weights,
                    [self.rows.row_count],
                    self.forward_baselines,
                )
            beats_baseline = is_better_than_baseline(self.metric, scores, self.rows.y_true)
            summary = structs.replace(
                summary,
                scores={self.metric: scores[self.metric]},
                scored_on="held-out",
                beats_guessing=beats_baseline,
                warnings=() if beats_baseline else (format_baseline_warning(reduced_model.task, "held-out"),),
            )
        return replace(reduced_model, summary=summary)
