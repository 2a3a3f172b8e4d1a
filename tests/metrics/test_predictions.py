import numpy as np
import pytest

from margrave.metrics.predictions import LabeledPredictions


def sample_predictions(metric, rng, row_count=500):
    """Return the predictions of two correlated models on a new sample of weighted rows."""
    signal, weights = rng.normal(size=row_count), rng.uniform(0.5, 2, row_count)
    targets = signal + 0.7 * rng.normal(size=row_count)
    outputs = signal, np.round(signal + 0.3 * rng.normal(size=row_count), 1)  # rounding adds ties
    if metric == "r2":
        return [LabeledPredictions(targets, y_pred, weights) for y_pred in outputs]
    y_true = (targets > 0.6).astype(int)
    return [LabeledPredictions(y_true, (values > 0.4).astype(int), weights, values, 2) for values in outputs]


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "roc_auc", "r2"])
def test_influences_give_standard_error_of_paired_difference(metric):
    rng = np.random.default_rng(0)
    pairs = [sample_predictions(metric, rng) for _ in range(400)]
    differences = [first.compute_score(metric) - second.compute_score(metric) for first, second in pairs]
    standard_errors = [
        np.linalg.norm(first.compute_influences(metric) - second.compute_influences(metric))
        for first, second in pairs
    ]
    assert np.mean(standard_errors) == pytest.approx(np.std(differences), rel=0.12)
