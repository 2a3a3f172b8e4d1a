import dataclasses
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import margrave
from margrave import InputError, RefusedError

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "model/format_1"


def make_table(row_count=300, seed=0, noise=0.0):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, row_count))
    label = np.where((a + b > 0) != (rng.random(row_count) < noise), "yes", "no")
    return pl.DataFrame({"a": a, "b": b, "plan": rng.choice(["x", "y"], row_count), "target": label})


@pytest.fixture
def publish(tmp_path):
    return lambda model, **options: margrave.publish(model, tmp_path / "store", name="m", **options)


@pytest.fixture
def publish_expecting_rejection(publish, tmp_path):
    """A function that asserts that publishing is refused and changes no file, and returns the error message."""

    def snapshot_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def get_rejection_message(model, **options):
        before = snapshot_files()
        with pytest.raises(RefusedError) as error_info:
            publish(model, **options)
        assert snapshot_files() == before
        return str(error_info.value)

    return get_rejection_message


@pytest.mark.parametrize(
    ("transform", "expected_text"),
    [
        (lambda rows: rows.with_columns(c=pl.col("a") ** 2), "new field 'c'"),
        (lambda rows: rows.with_columns(b=pl.col("b") > 0), "'b' is a boolean, and was a number"),
        (lambda rows: rows.with_columns(plan=pl.lit("x")), "lacks the field 'plan' (excluded: "),
        (lambda rows: rows.select("b", "a", "plan", "target"), "different order"),
        (lambda rows: rows.with_columns(target=pl.col("a")), "task is regress"),
        (lambda rows: rows.with_columns(pl.col("target").replace("yes", "y")), "lacks the class 'yes'"),
        (lambda rows: rows.with_columns(pl.col("plan") + "_2"), "'plan' has none of the live model's"),
    ],
)
def test_incompatible_schema_is_refused(publish, publish_expecting_rejection, transform, expected_text):
    publish(margrave.train(make_table()))
    changed = margrave.train(transform(make_table(seed=1)))
    assert expected_text in publish_expecting_rejection(changed)
    assert expected_text in publish_expecting_rejection(changed, test=make_table(seed=2))
    assert any(expected_text in violation for violation in publish(changed, force=True).overridden)


def test_new_categories_classes_and_field_case_are_compatible(publish):
    publish(margrave.train(make_table()))
    tail_mask = pl.col("a") > 1
    extended = make_table(seed=1).with_columns(
        plan=pl.when(tail_mask).then(pl.lit("z")).otherwise("plan"),
        target=pl.when(tail_mask).then(pl.lit("very")).otherwise("target"),
    )
    assert publish(margrave.train(extended.rename({"a": "A"})), max_drop=0.2).changed


def test_losing_probabilities_or_changing_label_type_is_refused(publish, publish_expecting_rejection):
    x = make_table().select("a", "b").to_numpy()
    positive_mask = x.sum(axis=1) > 0
    publish(margrave.train(x, positive_mask.astype(int), probability=True))
    assert "no probabilities" in publish_expecting_rejection(margrave.train(x, positive_mask.astype(int)))
    assert "lacks the class" in publish_expecting_rejection(
        margrave.train(x, positive_mask, probability=True)
    )
    assert "rows of 3 numbers" in publish_expecting_rejection(
        margrave.train(x[:, [0, 1, 1]], positive_mask.astype(int))
    )


@pytest.mark.parametrize(
    ("live_format", "candidate_format", "expected_text"),
    [
        ("2024-03-{:02}T09:30:00", "2024-03-{:02}T09:30:00+01:00", "'when' requires a time zone"),
        ("{:02}:30:00", "2024-03-{:02}T09:30:00", "'when' requires a date"),
    ],
)
def test_stricter_date_format_is_refused(
    publish, publish_expecting_rejection, live_format, candidate_format, expected_text
):
    live, candidate = (
        margrave.train(
            make_table().with_columns(when=pl.Series([date_format.format(1 + i % 23) for i in range(300)]))
        )
        for date_format in (live_format, candidate_format)
    )
    row = [0.5, 0.5, "x", live_format.format(12)]
    live.predict([row])
    with pytest.raises(InputError):
        candidate.predict([row])
    publish(live)
    assert expected_text in publish_expecting_rejection(candidate)


def test_losing_missing_value_support_is_refused(publish, publish_expecting_rejection):
    rows = make_table().drop("plan")
    publish(margrave.train(rows))
    pipeline = make_pipeline(StandardScaler(), SVC()).fit(rows.drop("target").to_pandas(), rows["target"])
    assert "'a' accepts no missing values" in publish_expecting_rejection(margrave.from_sklearn(pipeline))


def test_losing_explanation_support_is_refused(publish, publish_expecting_rejection):
    publish(margrave.train(make_table()))
    assert "no explanations" in publish_expecting_rejection(
        margrave.train(make_table(), kernel="poly", degree=1)
    )


def test_sparse_models_may_change_column_count(publish):
    x = make_table().select("a", "b").to_numpy()
    for columns in [0, 1], [0, 1, 1]:
        assert publish(margrave.train(csr_array(x[:, columns]), x.sum(axis=1) > 0)).changed


def test_large_row_count_drop_is_refused_with_both_summaries(
    publish, publish_expecting_rejection, model_factory
):
    live, candidate = model_factory(row_count=3000, accuracy=0.87), model_factory(row_count=10, accuracy=1.0)
    publish(live)
    message = publish_expecting_rejection(candidate)
    for expected_text in ("10 rows", "3,000 rows", "0.8700", "1.0000", live.version, candidate.version):
        assert expected_text in message


def test_cumulative_row_count_drop_is_refused(publish, publish_expecting_rejection, model_factory):
    for row_count in range(1000, 499, -40):  # more versions than the store retains
        publish(model_factory(row_count=row_count))
    assert "an earlier version's 1,000" in publish_expecting_rejection(model_factory(row_count=480))
    publish(model_factory(row_count=480), force=True)
    assert publish(model_factory(row_count=440)).changed


def test_cumulative_score_drop_is_refused(publish, publish_expecting_rejection, model_factory):
    for accuracy in (0.9, 0.88, 0.865, 0.85):
        publish(model_factory(10**6, accuracy=accuracy))
    assert "an earlier version's 0.9000" in publish_expecting_rejection(model_factory(10**6, accuracy=0.835))


@pytest.mark.parametrize(
    ("live", "candidate", "expected"),
    [
        ({}, {"accuracy": 0.84}, "refused"),
        ({}, {"accuracy": 0.87}, ""),
        ({"row_count": 50_000}, {"row_count": 50_000, "accuracy": 0.87}, "refused"),
        ({"split": "training"}, {"split": "training", "accuracy": 0.84}, "refused"),
        ({}, {"split": "training", "accuracy": 0.84}, "refused"),
        ({}, {"split": "held-out", "accuracy": 0.84}, "refused"),
        ({"roc_auc": 0.9, "accuracy": 0.9}, {"accuracy": 0.95, "roc_auc": 0.8}, "refused"),
        ({"roc_auc": 0.9, "accuracy": 0.95}, {"roc_auc": 0.9, "accuracy": 0.8}, ""),
        ({}, {"split": "training", "accuracy": 1.0}, "is optimistic"),
        ({"split": "training", "accuracy": 1.0}, {}, "not compared"),
        ({}, {"roc_auc": 0.6}, "different metrics"),
        ({"split": None}, {"accuracy": 0.6}, "the live model records none"),
        ({}, {"split": None}, "the new model records none"),
    ],
)
def test_recorded_scores_are_compared_when_comparable(
    publish, publish_expecting_rejection, model_factory, live, candidate, expected
):
    publish(model_factory(**live))
    if expected == "refused":
        assert "The score drop exceeds --max-drop" in publish_expecting_rejection(model_factory(**candidate))
    else:
        notes = publish(model_factory(**candidate)).notes
        assert expected in notes[0] if expected else not notes


def test_undersampled_class_is_refused_despite_higher_accuracy(publish, publish_expecting_rejection):
    rows = make_table(1000, seed=1, noise=0.15)
    undersampled = rows.filter((pl.col("target") == "no") | (pl.int_range(pl.len()) < 150))
    live, candidate = margrave.train(make_table(1000, noise=0.15)), margrave.train(undersampled)
    assert candidate.summary.scores["accuracy"].value > live.summary.scores["accuracy"].value
    publish(live)
    assert "The score drop exceeds --max-drop" in publish_expecting_rejection(candidate)


def test_first_model_must_beat_baseline(publish_expecting_rejection, tmp_path):
    rng = np.random.default_rng(0)
    noise_model = margrave.train(rng.normal(size=(600, 1)), rng.random(600) < 0.5, kernel="linear")
    assert "does not beat the baseline" in publish_expecting_rejection(noise_model)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("imbalanced", [False, True])
def test_compressed_noise_model_is_refused_like_exact_model(publish_expecting_rejection, imbalanced):
    """The compressed model's score is above the baseline, but by less than the significance margin."""
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(400, 3)), rng.random(400) < (0.25 if imbalanced else 0.5)
    exact = margrave.train(x, labels)
    compressed = margrave.compress(exact, x, labels, vectors=2)
    (score,) = compressed.summary.scores.values()
    assert score.value > score.baseline
    for model in exact, compressed:
        assert "does not beat the baseline" in publish_expecting_rejection(model)


def test_overfitted_noise_is_usually_refused(publish):
    """The check is a significance test, so noise occasionally passes."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 40))
    labels = x[:, 0] > 1
    publish(margrave.train(x, labels))
    refusals = []
    for _ in range(10):
        try:
            publish(margrave.train(x, rng.permutation(labels)))
        except RefusedError as error:
            refusals.append(str(error))
    assert sum("does not beat the baseline" in message for message in refusals) >= 7


def test_refusal_reports_test_scores_of_both_models(publish, publish_expecting_rejection):
    rows = make_table(seed=2)
    live, swapped = margrave.train(make_table()), margrave.train(make_table(seed=1, noise=1.0))
    publish(live)
    message = publish_expecting_rejection(swapped, test=rows)
    for model in live, swapped:
        accuracy = np.mean(model.predict(rows) == rows["target"].to_numpy())
        assert f"Accuracy {accuracy:.4f} on the test rows" in message


def make_multi_target_table(seed):
    """Return a table whose categories, medians and vocabulary depend on `seed`, so that the encoders differ."""
    rows = make_table(400, seed)
    total, extra = pl.col("a") + pl.col("b"), pl.when(pl.col("a") > 1.5).then(pl.lit(f"new{seed}"))
    return rows.with_columns(
        b=(2 * pl.col("b")).exp(),
        plan=extra.otherwise("plan"),
        amount=total,
        grade=pl.lit("g") + total.clip(-2, 1.9).floor().cast(pl.Int8).cast(pl.String),
        note=pl.format("it was a {} day in town w{}", pl.col("target"), pl.int_range(pl.len()) % (50 + seed)),
    )


@pytest.mark.parametrize(
    ("target", "columns", "options"),
    [
        ("target", ["a", "b", "plan"], {"skew": True}),
        ("target", ["a", "plan"], {"kernel": "linear"}),
        ("target", ["a", "b"], {"vectors": 4}),
        ("target", ["note"], {"text": "note", "kernel": "rbf"}),
        ("grade", ["a", "b", "plan"], {"skew": True}),
        ("amount", ["a", "b", "plan"], {"skew": True}),
    ],
)
def test_inverted_targets_are_refused_without_test_rows(
    publish, publish_expecting_rejection, target, columns, options
):
    def train_model(rows):
        return margrave.train(rows.select(*columns, target), target, **options)

    swaps = {"yes": "no", "no": "yes", "g0": "g1", "g1": "g0"}
    swapped = make_multi_target_table(2).with_columns(
        -pl.col("amount"), pl.col("target", "grade").replace(swaps)
    )
    publish(train_model(make_multi_target_table(0)))
    assert publish(train_model(make_multi_target_table(1)), max_drop=1).changed
    assert "Check the data's targets" in publish_expecting_rejection(train_model(swapped), max_drop=1)
    assert publish(train_model(swapped), test=swapped.select(*columns, target)).changed


def test_test_rows_override_recorded_scores(publish, publish_expecting_rejection):
    publish(margrave.train(make_table()))
    noisy = margrave.train(make_table(row_count=600, seed=1, noise=0.1), kernel="linear")
    assert "The score drop exceeds --max-drop" in publish_expecting_rejection(noisy, max_drop=0.05)
    assert publish(noisy, test=make_table(seed=2), max_drop=0.05).live.tested.values["accuracy"] > 0.9


def test_format_2_split_name_is_read_hyphenated(publish, tmp_path):
    path = FORMAT_1_DIRECTORY.with_name("format_2") / "placed.margrave"
    assert b"held out" in path.read_bytes()
    model = margrave.load(path)
    assert model.summary.scored_on == publish(model).live.recorded.split == "held-out"
    assert (tmp_path / "store/m.margrave").read_bytes() == path.read_bytes()


def test_min_score_is_enforced(publish, publish_expecting_rejection, model_factory):
    assert "below --min-score 0.95" in publish_expecting_rejection(model_factory(), min_score=0.95)
    assert "no score" in publish_expecting_rejection(model_factory(split=None), min_score=0.5)
    assert publish(model_factory(), min_score=0.9).changed


@pytest.mark.parametrize("name", ["binary", "regress", "novelty", "sparse"])
def test_format_1_model_is_published_unchanged_and_row_check_applies(
    publish, publish_expecting_rejection, tmp_path, name
):
    path = FORMAT_1_DIRECTORY / f"{name}.margrave"
    publish(path)
    assert (tmp_path / "store/m.margrave").read_bytes() == path.read_bytes()
    old = margrave.load(path)
    assert "2 rows" in publish_expecting_rejection(
        dataclasses.replace(old, summary=type(old.summary)(rows=2))
    )


@pytest.mark.parametrize(
    "options",
    [{"max_drop": -1}, {"max_drop": np.nan}, {"min_score": 85}, {"target": "y"}, {"test": "absent.csv"}],
)
def test_force_does_not_bypass_option_validation(publish, model_factory, options):
    with pytest.raises(InputError):
        publish(model_factory(), force=True, **options)
