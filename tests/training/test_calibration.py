import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.datasets import load_iris

from fit_helpers import fit_unscaled, make_column, make_noisy_problem
from margrave import InputError
from margrave.model.probabilities import compute_class_probabilities
from margrave.training.calibration import fit_platt


def test_platt_scaling_recovers_sigmoid_parameters():
    rng = np.random.default_rng(0)
    margins = rng.normal(3, 2, 100_000)
    positive_mask = rng.random(len(margins)) < expit(0.7 * margins - 1.5)
    assert fit_platt(margins, positive_mask, np.ones(len(margins))) == pytest.approx((0.7, -1.5), abs=0.04)


def test_pairwise_coupling_recovers_softmax():
    scores, (first, second) = np.random.default_rng(1).normal(size=(20, 6)), np.triu_indices(6, 1)
    coupled = compute_class_probabilities(
        scores[:, first] - scores[:, second], np.tile([1.0, 0.0], (15, 1)), 6, True
    )
    np.testing.assert_allclose(coupled, softmax(scores, axis=1), atol=1e-10)


@pytest.mark.parametrize("row_count", [2, 4, 6, 30])
def test_probabilities_increase_with_decision_value(row_count):
    rows = make_column(*range(0, 10 * row_count, 10))
    model = fit_unscaled(rows, np.arange(row_count) % 2, probability=True, gamma=1).model
    order = np.argsort(model.decision(rows))
    assert model.probabilities(rows)[order[0], 1] < model.probabilities(rows)[order[-1], 1]


@pytest.mark.parametrize("row_count", [600, 3000])
@pytest.mark.parametrize("options", [{"class_weight": "balanced"}, {"nu": 0.15}])
def test_calibration_does_not_change_decisions(row_count, options):
    rows, signal = make_noisy_problem(2, row_count, 4, "regress")
    labels = signal > np.quantile(signal, 0.9)
    uncalibrated, calibrated = (
        fit_unscaled(rows, labels, probability=probability, **options).model for probability in (False, True)
    )
    assert (uncalibrated.decision(rows) == calibrated.decision(rows)).all()
    assert (uncalibrated.predict(rows) == calibrated.predict(rows)).all()
    assert calibrated.probabilities(rows)[:, 1].mean() == pytest.approx(0.1, abs=0.03)


def test_overfitted_noise_yields_probabilities_near_half():
    rng = np.random.default_rng(3)
    rows, labels = rng.normal(size=(400, 20)), rng.integers(0, 2, 400)
    model = fit_unscaled(rows, labels, C=100, probability=True).model
    assert (model.predict(rows) == labels).all()
    assert np.abs(model.probabilities(rows) - 0.5).max() < 0.15


@pytest.mark.parametrize("options", [{"gamma": 100}, {"C": 1e-7}])
def test_near_constant_margins_yield_class_prior(options):
    rows = np.random.default_rng(0).normal(size=(200, 10))
    model = fit_unscaled(rows[:100], np.arange(100) % 5 == 0, probability=True, **options).model
    assert model.probabilities(rows)[:, 1] == pytest.approx(0.2, abs=0.1)


def test_threshold_applies_to_probability():
    rows, labels = make_noisy_problem(4, 300, 3)
    model = fit_unscaled(rows, labels, threshold=0.9).model
    assert (model.predict(rows) == (model.probabilities(rows)[:, 1] >= 0.9)).all()
    assert model.predict(rows).sum() < (model.decision(rows) > 0).sum()


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_multiclass_probabilities_sum_to_one_with_low_log_loss(multiclass):
    rows, labels = load_iris(return_X_y=True)
    probabilities = fit_unscaled(rows, labels, probability=True, multiclass=multiclass).model.probabilities(
        rows
    )
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert -np.log(probabilities[np.arange(150), labels]).mean() < 0.2


def test_uncalibrated_model_error_names_probability_option():
    with pytest.raises(InputError, match="--probability"):
        fit_unscaled(make_column(0, 1), [0, 1]).model.probabilities(make_column(0))
