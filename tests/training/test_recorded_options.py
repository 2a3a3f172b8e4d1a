"""`train(options_from=...)` and `margrave train --options-from`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec import structs

import margrave
from margrave.cli.app import run_command
from margrave.errors import InputError


def make_customers(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 5)), columns=[*"abcde"])
    frame["spend"] = rng.lognormal(0, 1.5, row_count)
    frame["plan"] = rng.integers(0, 4, row_count)
    frame["importance"] = rng.uniform(0.5, 2, row_count)
    risk = frame.a + np.log(frame.spend) / 2 + (frame.plan == 2) + rng.normal(0, 0.4, row_count)
    return frame.assign(loss=np.exp(risk / 2), churned=np.where(risk > 1.5, "yes", "no"))


CUSTOMERS, NEW_CUSTOMERS = make_customers(), make_customers(seed=1)
CLASSIFICATION = {"target": "churned", "drop": ["loss", "importance"], "categorical": "plan"}
REGRESSION = {"target": "loss", "drop": ["churned", "importance"], "categorical": "plan"}


def assert_same_decisions(actual, expected):
    np.testing.assert_allclose(actual.decision(NEW_CUSTOMERS), expected.decision(NEW_CUSTOMERS), atol=1e-9)
    np.testing.assert_array_equal(actual.predict(NEW_CUSTOMERS), expected.predict(NEW_CUSTOMERS))


def remove_record(model):
    return replace(model, summary=structs.replace(model.summary, options=None))


@pytest.fixture(scope="module")
def tuned_model():
    model = margrave.tune(CUSTOMERS, **CLASSIFICATION, probability=True).model
    assert model.summary.chosen["relevance"]
    assert model.summary.class_weights
    return margrave.Model.from_bytes(model.to_bytes())


def test_a_tuned_classifier_is_reproduced_through_two_refits(tuned_model):
    model = margrave.train(CUSTOMERS, options_from=margrave.train(CUSTOMERS, options_from=tuned_model))
    assert_same_decisions(model, tuned_model)
    np.testing.assert_allclose(model.probabilities(NEW_CUSTOMERS), tuned_model.probabilities(NEW_CUSTOMERS))
    assert model.summary.scores == tuned_model.summary.scores


@pytest.mark.parametrize(
    "options",
    [
        REGRESSION,
        CLASSIFICATION | {"C": [1, 10], "gamma": 0.1, "folds": 3, "metric": "f1", "seed": 4},
        CLASSIFICATION | {"metric": "accuracy", "group": "plan", "categorical": (), "folds": 3},
        {"target": "churned", "task": "novelty", "drop": "loss", "positive": "yes"},
    ],
)
def test_other_searches_are_reproduced(options):
    expected = margrave.tune(CUSTOMERS, **options).model
    assert_same_decisions(margrave.train(CUSTOMERS, options_from=expected), expected)


@pytest.mark.parametrize(
    "options",
    [
        CLASSIFICATION | {"kernel": "poly", "degree": 2, "coef0": 1, "scale": "minmax", "skew": True},
        CLASSIFICATION | {"class_weight": {"yes": 3}, "threshold": 0.3, "positive": "yes", "seed": 7},
        CLASSIFICATION | {"C": np.inf, "gamma": 1, "vectors": 8},
        REGRESSION | {"drop": "churned", "weight": "importance", "nu": 0.4},
    ],
)
def test_a_trained_model_is_reproduced_from_its_file(options, tmp_path):
    expected = margrave.train(CUSTOMERS, **options)
    expected.save(tmp_path / "model.margrave")
    assert margrave.train(CUSTOMERS, options_from=tmp_path / "model.margrave").version == expected.version


def test_new_rows_are_fitted_with_the_same_hyperparameters(tuned_model):
    model = margrave.train(NEW_CUSTOMERS[:200].assign(extra=np.arange(200) % 3), options_from=tuned_model)
    assert (model.kernel, model.summary.parameters) == (tuned_model.kernel, tuned_model.summary.parameters)
    assert model.summary.rows == 200
    assert any("options_from: 'extra'" in note for note in model.summary.notes)


def test_overrides_apply_even_if_they_equal_a_default(tmp_path):
    options = CLASSIFICATION | {"kernel": "laplacian", "C": 5, "probability": True, "threshold": "auto"}
    source_path, data_path, output_path = (tmp_path / name for name in ("a.margrave", "b.csv", "c.margrave"))
    margrave.train(CUSTOMERS, **options).save(source_path)
    overrides = {"C": 1.0, "probability": False, "threshold": None}
    expected = margrave.train(CUSTOMERS, **options | overrides | {"categorical": ()})
    model = margrave.train(CUSTOMERS, options_from=source_path, numeric="plan", **overrides)
    assert_same_decisions(model, expected)

    CUSTOMERS.to_csv(data_path, index=False)
    arguments = ["train", str(data_path), "-o", str(output_path), "--options-from", str(source_path)]
    assert run_command([*arguments, "-C", "1", "--no-probability", "--threshold=none", "--numeric=plan"]) == 0
    assert_same_decisions(margrave.load(output_path), expected)
    assert margrave.load(output_path).platt is None


def test_weights_passed_as_an_array_must_be_passed_again():
    weights = CUSTOMERS.importance.to_numpy()
    source = margrave.train(CUSTOMERS, **CLASSIFICATION, weight=weights)
    with pytest.raises(InputError, match="Pass weight again"):
        margrave.train(CUSTOMERS, options_from=source)
    assert_same_decisions(margrave.train(CUSTOMERS, options_from=source, weight=weights), source)


def test_a_former_weight_column_does_not_become_a_feature():
    source = margrave.train(CUSTOMERS, "loss", drop="churned", weight="importance")
    model = margrave.train(CUSTOMERS, options_from=source, weight=None)
    assert_same_decisions(model, margrave.train(CUSTOMERS, "loss", drop=["churned", "importance"]))


def test_a_file_without_a_header_keeps_its_target(tmp_path):
    CUSTOMERS[["a", "churned", "b"]].to_csv(tmp_path / "rows.csv", index=False, header=False)
    source = margrave.train(tmp_path / "rows.csv", 2)
    assert margrave.train(tmp_path / "rows.csv", options_from=source).version == source.version


def test_options_are_inferred_from_a_model_without_a_record(tuned_model):
    model = margrave.train(CUSTOMERS, options_from=remove_record(tuned_model))
    assert_same_decisions(model, tuned_model)
    assert any("does not record seed" in note for note in model.summary.notes)


def test_an_unrecorded_weight_column_is_named_and_dropped():
    source = remove_record(margrave.train(CUSTOMERS, "loss", drop="churned", weight="importance"))
    model = margrave.train(CUSTOMERS, options_from=source)
    assert "importance" in model.summary.left_out
    assert any("'importance' as its weight or group" in note for note in model.summary.notes)
    assert_same_decisions(margrave.train(CUSTOMERS, options_from=source, weight="importance"), source)


def test_columns_given_as_an_iterator_are_recorded():
    source = margrave.train(CUSTOMERS, "loss", drop=iter(["churned", "a"]))
    model = margrave.train(CUSTOMERS, options_from=source, categorical=iter(["plan"]))
    assert_same_decisions(model, margrave.train(CUSTOMERS, "loss", drop=["churned", "a"], categorical="plan"))


def test_a_missing_model_is_an_input_error():
    with pytest.raises(InputError, match="cannot read the model"):
        margrave.train(CUSTOMERS, options_from=Path("absent.margrave"))
