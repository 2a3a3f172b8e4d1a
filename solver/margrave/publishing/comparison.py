"""All checks of a new model against a live model with a compatible schema."""

import math
from typing import TYPE_CHECKING, NamedTuple

from margrave.model import Model
from margrave.publishing import prediction_changes, summary_changes
from margrave.publishing.checks import estimate_standard_errors
from margrave.publishing.label_inversion import find_label_inversions
from margrave.publishing.prediction_changes import PredictionChange
from margrave.publishing.stored_rows import predict_stored_rows
from margrave.publishing.unit_changes import find_unit_changes

if TYPE_CHECKING:
    from margrave.evaluation.evaluator import Evaluation


class Comparison(NamedTuple):
    failures: list[str]
    prediction_change: PredictionChange | None
    standard_errors: dict[str, float]  # of the difference between the models' scores, by metric


def compare_models(
    live: Model, new: Model, live_test: Evaluation | None, new_test: Evaluation | None, max_drop: float
) -> Comparison:
    """Compare the models' training data, and their predictions for the test rows or else for stored rows."""
    stored = predict_stored_rows(live, new)
    # These apply with test rows too, which may come from the same faulty export as the training rows.
    failures = [
        *find_unit_changes(live, new, stored),
        *summary_changes.find_new_leaks(live, new),
        *summary_changes.find_class_losses(live, new),
    ]
    change = stored and prediction_changes.measure_prediction_change(new, stored, "stored")
    # Models with different target columns may skip different unlabeled rows.
    if live_test and new_test and len(live_test.weights) == len(new_test.weights):
        tested = prediction_changes.pair_test_predictions(live, live_test, new_test)
        change = prediction_changes.measure_prediction_change(new, tested, "test")
        if new_test.targets is not None:
            failures += prediction_changes.find_test_regressions(tested, new_test, max_drop)
            return Comparison(
                failures, change, prediction_changes.compute_paired_standard_errors(tested, new_test)
            )
    failures += summary_changes.find_label_rate_changes(live, new)
    if stored:
        failures += [
            *find_label_inversions(new, stored),
            *prediction_changes.find_probability_shifts(new, stored),
        ]
    live_errors = estimate_standard_errors(live)
    standard_errors = {
        metric: math.hypot(error, live_errors.get(metric, 0.0))
        for metric, error in estimate_standard_errors(new).items()
    }
    return Comparison(failures, change, standard_errors)
