import dataclasses
import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

import margrave
from margrave import RefusedError
from margrave.model.parts import Score, Validation
from margrave.publishing.checks import estimate_standard_errors

TARGET = pl.col("target")


def make_loans(seed, row_count=800):
    """Return applicants, of whom about 35% are declined."""
    rng = np.random.default_rng(seed)
    income, debt, noise = rng.normal(size=(3, row_count))
    return pl.DataFrame(
        {
            "income": 50 + 10 * income,
            "debt": np.exp(debt),
            "balance": rng.normal(size=row_count),
            "target": np.where(debt - income + noise > 0.67, "decline", "approve"),
        }
    )


def make_prices(seed, row_count=300):
    rows = make_loans(seed, row_count)
    return rows.with_columns(
        target=pl.col("income") + np.random.default_rng(seed + 99).normal(0, 4, row_count)
    )


def make_messages(seed, class_count):
    rng = np.random.default_rng(seed)
    topics = rng.integers(class_count, size=250 * class_count)
    texts = [
        " ".join(
            [
                *(f"topic{topic}word{i}" for i in rng.integers(10, size=3)),
                *(f"common{i}" for i in rng.integers(12, size=6)),
            ]
        )
        for topic in topics
    ]
    return pl.DataFrame({"text": texts, "target": [f"c{topic}" for topic in topics]})


@pytest.fixture
def replace_model(tmp_path_factory):
    """A function that publishes `live` and then `new` to an empty store."""

    def publish_both(live, new, **options):
        store = tmp_path_factory.mktemp("store")
        margrave.publish(live, store, name="m")
        return margrave.publish(new, store, name="m", **options)

    return publish_both


@pytest.fixture(scope="module")
def live_classifier():
    return margrave.train(make_loans(0), probability=True)


@pytest.mark.parametrize("options", [{}, {"kernel": "linear"}, {"skew": True}])
@pytest.mark.parametrize(
    ("conversion", "expected_text"),
    [
        (TARGET * 100, r"predictions mostly range .* a factor of (9\d|10\d)"),
        (TARGET / 2.2, "Check the target's unit"),
        (pl.col("debt") * 100, "feature 'debt' mostly ranges"),
        (pl.col("balance") / 1000, r"feature 'balance' .* a factor of 0\.00"),
        (pl.col("income") * 1.8 + 32, "feature 'income'"),
        (pl.col("income") + 273, "feature 'income'"),
    ],
)
def test_unit_change_is_refused(replace_model, conversion, expected_text, options):
    live = margrave.train(make_prices(0), **options)
    new = margrave.train(make_prices(1).with_columns(conversion), **options)
    for test in None, make_prices(2).with_columns(conversion):
        with pytest.raises(RefusedError, match=expected_text):
            replace_model(live, new, test=test)


def test_unstable_imputed_mean_is_no_unit_change(replace_model):
    index = pl.int_range(pl.len())
    live, new = (
        margrave.train(
            make_prices(seed).with_columns(
                debt=pl.when(index == 0).then(outlier).when(index % 2 == 1).then("debt")
            )
        )
        for seed, outlier in ((0, 300.0), (1, 3000.0))
    )
    assert replace_model(live, new).changed


def test_advancing_dates_and_counters_and_modest_drift_pass(replace_model):
    def train_period(index):
        day = pl.int_range(pl.len()) // 3 + 100 * index
        rows = make_prices(index).with_columns(
            TARGET * (1 + 0.1 * index),
            pl.col("balance") + 0.7 * index,
            pl.col("debt") * (1 + 0.2 * index),
            day=day,
            date=(day + 19_000).cast(pl.Date),
            refund=pl.col("debt") * (pl.int_range(pl.len()) % 10 <= 2 * index),
        )
        return margrave.train(rows, "target")

    assert replace_model(train_period(0), train_period(1)).changed


@pytest.mark.parametrize("class_count", [2, 4])
def test_swapped_labels_of_linear_text_model_are_refused(replace_model, class_count):
    rows = make_messages(1, class_count)
    swapped_rows = rows.with_columns(TARGET.replace({"c0": "c1", "c1": "c0"}))
    live, honest, swapped = (
        margrave.train(table, text="text", kernel="linear", multiclass="ovr")
        for table in (make_messages(0, class_count), rows, swapped_rows)
    )
    assert live.summary.weight_vectors
    assert replace_model(live, honest).prediction_change is None
    with pytest.raises(RefusedError, match=r"swaps the live model's classes 'c0'.*'c1'.* correlation -[01]"):
        replace_model(live, swapped)


def test_only_a_newly_suspected_leak_is_refused(replace_model, live_classifier):
    first, second = (
        margrave.train(
            make_loans(seed).with_columns(pl.col("balance") / 9 + (TARGET == "decline")), probability=True
        )
        for seed in (1, 2)
    )
    with pytest.raises(RefusedError, match="leakage: 'balance' alone"):
        replace_model(live_classifier, first)
    assert replace_model(first, second).changed
    format_2_note = "'balance' alone all but decides the target, so it may be a leak."
    assert replace_model(
        dataclasses.replace(first, summary=replace(first.summary, notes=(format_2_note,))), second
    ).changed


def test_mistyped_threshold_is_refused(replace_model, live_classifier):
    new = margrave.train(make_loans(1), probability=True, threshold=0.05, positive="decline")
    test = make_loans(2)
    with pytest.raises(RefusedError, match=r"predicts 'approve' for about \d+% of rows"):
        replace_model(live_classifier, new)
    recall = np.mean(new.predict(test.filter(TARGET == "approve")) == "approve")
    with pytest.raises(RefusedError, match=f"recall of 'approve' on the test rows is {recall:.1%}"):
        replace_model(live_classifier, new, test=test)


def test_export_that_lost_most_of_a_class_is_refused(replace_model, live_classifier):
    rows = make_loans(1).filter((TARGET == "approve") | (pl.int_range(pl.len()) % 4 == 0))
    new = margrave.train(rows, probability=True)
    with pytest.raises(
        RefusedError, match=f"'decline' has {(rows['target'] == 'decline').sum()} training rows"
    ):
        replace_model(live_classifier, new)
    # Older files record no class sizes.
    old = dataclasses.replace(live_classifier, summary=replace(live_classifier.summary, class_rows=None))
    with pytest.raises(RefusedError, match="recall of 'decline'"):
        replace_model(old, new, test=make_loans(2))


@pytest.mark.parametrize(
    ("test", "expected_text"), [(make_loans(2), "Brier score"), (None, "mean probability")]
)
def test_miscalibrated_probabilities_are_refused(replace_model, live_classifier, test, expected_text):
    new = dataclasses.replace(live_classifier, platt=live_classifier.platt + np.array([0, 3]))
    with pytest.raises(RefusedError, match=expected_text):
        replace_model(live_classifier, new, test=test)


@pytest.mark.parametrize("make_rows", [make_loans, make_prices])
def test_honest_retrains_on_small_tables_pass(replace_model, make_rows):
    live = margrave.train(make_rows(0, 250))
    for seed in range(1, 13):
        new = margrave.train(make_rows(seed, 250))
        for test in None, make_rows(100 + seed, 200):
            assert replace_model(live, new, test=test).changed


def test_standard_error_approximates_the_variation_between_samples():
    models = [margrave.train(make_loans(seed, 200), kernel="linear") for seed in range(40)]
    for metric in "accuracy", "balanced_accuracy":
        expected = np.std([model.summary.scores[metric].value for model in models])
        assert estimate_standard_errors(models[0])[metric] == pytest.approx(expected, rel=0.4)


def test_scores_are_compared_only_within_one_validation_split(tmp_path, model_factory):
    def publish_score(value, validation):
        model = model_factory(row_count=100_000)
        summary = replace(model.summary, scores={"r2": Score(value)}, validation=validation)
        return margrave.publish(dataclasses.replace(model, summary=summary), tmp_path, name="m")

    forward = Validation("time", "order date", 5)
    publish_score(0.92, None)
    with pytest.raises(RefusedError, match="score drop"):
        publish_score(0.3, Validation("shuffle", None, 5))
    assert "not compared" in publish_score(0.3, forward).notes[0]
    for value in 0.285, 0.27, 0.255, 0.24:  # the peak of the shuffled scores does not apply
        publish_score(value, forward)
    with pytest.raises(RefusedError, match=r"time split on 'order date'.* earlier version's 0\.3000"):
        publish_score(0.22, forward)


def test_prediction_change_is_the_fraction_of_differing_test_labels(replace_model, live_classifier):
    new, test = margrave.train(make_loans(1), probability=True), make_loans(2)
    change = replace_model(live_classifier, new, test=test).prediction_change
    assert change.fraction == np.mean(live_classifier.predict(test) != new.predict(test)) > 0
    assert (change.rows, change.source) == (len(test), "test")
    with pytest.raises(RefusedError, match=f"{change.fraction:.1%} of predictions change"):
        replace_model(live_classifier, new, test=test, min_score=1)


def test_command_reports_prediction_change_without_training_libraries(tmp_path, live_classifier):
    margrave.publish(live_classifier, tmp_path / "store", name="m")
    code = "import sys, runpy; sys.modules.update(polars=None, sklearn=None); "
    code += "runpy.run_module('margrave', run_name='__main__')"

    def publish_retrain(seed, *options):
        margrave.train(make_loans(seed), probability=True).save(tmp_path / "m.margrave")
        command = [sys.executable, "-c", code, "publish", "m.margrave", "store", *options]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    assert "of predictions change" in publish_retrain(1)
    change = json.loads(publish_retrain(2, "--json"))["prediction_change"]
    assert change["source"] == "stored"
    assert 0 < change["fraction"] < 0.3


@pytest.mark.parametrize("seed", range(3))
def test_seasons_and_counters_of_a_dated_table_are_no_unit_change(replace_model, seed):
    rng, index = np.random.default_rng(seed), np.arange(273)
    signal, label_noise, temperature_noise = rng.normal(size=(3, len(index)))
    rows = pl.DataFrame(
        {
            "date": np.datetime64("2024-01-01") + index // 3,
            "signal": signal,
            "temperature": 12 - 10 * np.cos(index / 174) + 2 * temperature_noise,
            "odometer": rng.uniform(0, 20, len(index)).cumsum(),
            "target": np.where(signal + 0.3 * label_noise > 0, "a", "b"),
        }
    )
    live = margrave.train(rows[:180])
    with pytest.raises(RefusedError, match=r"'odometer'.*Check its unit"):
        replace_model(live, margrave.train(rows.with_columns(pl.col("odometer") * 1000)))
    assert replace_model(live, margrave.train(rows)).changed
