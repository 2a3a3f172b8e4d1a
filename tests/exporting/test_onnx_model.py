"""Exported models under ONNX Runtime, compared with the source model's outputs on unseen rows."""

import json
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import margrave
from margrave import InputError
from margrave.cli import main
from margrave.kernels.registry import KERNELS
from margrave.model import get_decision_rule
from onnx_sessions import create_session, import_onnxruntime


def assert_onnx_matches(model, rows, feed=None):
    session = create_session(model)
    output_arrays = session.run(None, feed or {"input": rows})
    outputs_by_name = dict(zip([output.name for output in session.get_outputs()], output_arrays, strict=True))
    assert list(outputs_by_name) == [name for name in get_decision_rule(model).outputs if name != "pairwise"]
    for name, actual in outputs_by_name.items():
        expected = getattr(model, name)(rows)
        if name == "predict" and model.task != "regress":
            assert [(type(label), label) for label in actual.tolist()] == [
                (type(expected_label), expected_label) for expected_label in expected.tolist()
            ]
        else:
            assert_allclose(actual, expected, rtol=0, atol=1e-9, strict=True)


def make_numeric_data(seed, column_count=4, row_count=80):
    """Return training rows, their regression targets, and test rows."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(2 * row_count, column_count))
    targets = rows[:, 0] + rng.normal(0, 0.5, 2 * row_count)
    rows = rows * 10.0 ** np.arange(column_count) + 7
    return rows[:row_count], targets[:row_count], rows[row_count:]


ROWS, REGRESSION_TARGETS, NEW_ROWS = make_numeric_data(0)
FOUR_CLASS_LABELS = np.digitize(REGRESSION_TARGETS, [-0.7, 0, 0.7])
TASKS = {
    "words": (np.where(REGRESSION_TARGETS > 0, "ja", "nej ø"), {"probability": True}),
    "booleans": (REGRESSION_TARGETS > 0, {"nu": 0.8}),
    "threshold": (
        np.where(REGRESSION_TARGETS > 0, 2.5, -1.5),
        {"task": "classify", "threshold": 0.3, "positive": -1.5},
    ),
    "pairs": (FOUR_CLASS_LABELS * 3 - 2, {"probability": True}),
    "one against the rest": (FOUR_CLASS_LABELS, {"multiclass": "ovr", "probability": True}),
    "regression": (REGRESSION_TARGETS * 100, {}),
    "novelty": (None, {"task": "novelty", "nu": 0.3}),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("task", TASKS)
def test_every_task_and_kernel(task, kernel):
    targets, options = TASKS[task]
    model = margrave.train(ROWS, targets, kernel=kernel, coef0=0.2, gamma=0.13, **options)
    assert_onnx_matches(model, NEW_ROWS)
    assert_onnx_matches(model, NEW_ROWS[:1])


@given(
    seed=st.integers(0, 99),
    column_count=st.integers(1, 3),
    kernel=st.sampled_from(["linear", "rbf", "laplacian"]),
    offset=st.sampled_from([0, 1.7e9]),
    scale=st.sampled_from(["standard", "minmax", "none"]),
    gamma=st.sampled_from(["scale", 1e4]),
    skew=st.booleans(),
)
def test_missing_values_skew_large_gamma_and_large_offsets(
    seed, column_count, kernel, offset, scale, gamma, skew
):
    rows, targets, new_rows = make_numeric_data(seed, column_count, 40)
    rows, new_rows = (np.exp(part % 4) * 30 + offset for part in (rows, new_rows))
    rows[:3, 0] = new_rows[:3, -1] = np.nan
    model = margrave.train(rows, targets, kernel=kernel, scale=scale, gamma=gamma, skew=skew)
    assert_onnx_matches(model, np.vstack([new_rows, rows + 0.003]))


def test_twenty_classes_with_probabilities():
    assert_onnx_matches(
        margrave.train(ROWS, REGRESSION_TARGETS.argsort().argsort() // 4, task="classify", probability=True),
        NEW_ROWS,
    )


def test_sparse_model_and_model_without_support_vectors():
    assert_onnx_matches(margrave.train(csr_array(ROWS * (ROWS > 7)), FOUR_CLASS_LABELS), NEW_ROWS)
    assert_onnx_matches(margrave.from_sklearn(svm.SVR().fit(ROWS, np.ones(len(ROWS)))), NEW_ROWS)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_empty_input(kernel):
    labels, decisions = create_session(margrave.train(ROWS, FOUR_CLASS_LABELS, kernel=kernel)).run(
        None, {"input": ROWS[:0]}
    )
    assert (labels.shape, decisions.shape) == ((0,), (0, 4))


def make_table(seed, first_day, regions):
    rng = np.random.default_rng(seed)

    def insert_missing_values(values):
        return [None if rng.random() < 0.1 else value for value in values]

    return pd.DataFrame(
        {
            "amount": insert_missing_values(rng.lognormal(3, 1.5, 120)),
            "region": insert_missing_values(rng.choice(regions, 120)),
            "member": insert_missing_values((rng.random(120) < 0.4).tolist()),
            "when": pd.Series(
                insert_missing_values(
                    pd.Timestamp(first_day) + pd.to_timedelta(rng.integers(0, 9e7, 120), "s")
                )
            ),
            "decision": insert_missing_values(rng.normal(size=(120, 3)).tolist()),
        }
    )


def test_table_with_every_exportable_feature_type():
    rows = make_table(0, "1969-01-01", ["Süd", "north", "East"])
    rows.loc[:2, "region"] = ["tiny", "small", "slight"]
    model = margrave.train(rows, np.arange(120) % 2, skew=True)
    features = model.encoder.features
    assert [feature.type for feature in features] == ["number", "category", "boolean", "date", "vector"]
    assert model.encoder.skewed and features[0].indicator and features[1].rare and len(features[3].parts) == 4
    new_rows = make_table(1, "1970-06-01", ["Süd", "SÜD", "North", "east", "tiny", "Mars", "NA", "?"])
    feed = {
        "amount": new_rows["amount"].to_numpy(float),
        "region": new_rows["region"].fillna("").to_numpy(object),
        "member": new_rows["member"].to_numpy(float),
        "when": (new_rows["when"] - pd.Timestamp(0)).dt.total_seconds().to_numpy(),
        "decision_": np.array([vector or [np.nan] * 3 for vector in new_rows["decision"]]),
    }
    assert_onnx_matches(model, new_rows, feed)


@pytest.mark.parametrize("towns", [["Le Mans  ", " Le Mans", "Nice ", "Nice", " "], ["", "  "]])
def test_padded_categories_match_and_blank_ones_are_missing(towns):
    rows = [{"town": town} for town in ["Le Mans  ", "Nice ", "Nice ", "Metz"] * 20]
    model = margrave.train(rows, [0.1, 0.5, 0.6, 0.9] * 20)
    assert_onnx_matches(model, [{"town": town} for town in towns], {"town": np.array(towns, object)})


def test_timezone_aware_dates_use_utc_timestamps():
    timestamps = pd.Timestamp("2024-01-01T00:00+05:30") + pd.to_timedelta(np.arange(80) * 41_000, "s")
    rows = [{"when": timestamp.isoformat()} for timestamp in timestamps]
    model = margrave.train(rows, FOUR_CLASS_LABELS)
    assert model.encoder.features[0].utc_offset
    assert_onnx_matches(model, rows, {"when": np.array([timestamp.timestamp() for timestamp in timestamps])})


def test_numeric_columns_with_missing_indicators_use_one_input():
    rows = pd.DataFrame(np.where(ROWS % 1 < [0, 0.2, 0, 0.2], np.nan, ROWS), columns=list("abcd"))
    model = margrave.train(rows, FOUR_CLASS_LABELS)
    assert model.encoder.width == 6
    assert_onnx_matches(model, rows, {"input": rows.to_numpy()})


@pytest.mark.parametrize("estimator", [svm.SVC(), svm.LinearSVC()])
@pytest.mark.parametrize("class_count", [2, 3])
def test_imported_pipeline(estimator, class_count):
    rows = make_table(0, "2024-01-01", ["a", "A", "b", "b", "b", "NA"])[["amount", "region"]].fillna(np.nan)
    one_hot = OneHotEncoder(drop="first", max_categories=3, handle_unknown="infrequent_if_exist")
    steps = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["amount"]),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), one_hot), ["region"]),
    )
    source = make_pipeline(steps, CalibratedClassifierCV(estimator, ensemble=False, cv=2))
    model = margrave.from_sklearn(source.fit(rows, np.arange(120) % class_count))
    new_rows = make_table(1, "2024-01-01", ["a", "A", "B", "b", "NA", "c"])[["amount", "region"]]
    feed = {
        "amount": new_rows["amount"].to_numpy(float),
        "region": new_rows["region"].fillna("").to_numpy(object),
    }
    assert_onnx_matches(model, new_rows, feed)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_invalid_input_value_fails_inference(value):
    session = create_session(margrave.SVC().fit(ROWS, FOUR_CLASS_LABELS).model_)
    with pytest.raises(Exception, match="infinite, or missing"):
        session.run(None, {"input": np.array([[1, 2, value, 4]])})


def test_unsupported_model_error_states_cause(tmp_path):
    text_model = margrave.train(
        [{"review": f"so {word}"} for word in ["good", "bad"] * 5], [0, 1] * 5, text="review"
    )
    hashed_model = margrave.train(csr_array(([1.0, 2.0], ([0, 1], [5, 2**23]))), [0, 1])
    small_model = margrave.SVC().fit(csr_array(([1.0, 2.0], ([0, 1], [5, 2**17]))), [0, 1]).model_
    large_model = replace(
        small_model,
        support_vectors=small_model.support_vectors[[0] * 2000],
        alphas=csr_array(np.ones((1, 2000))),
    )
    callable_kernel_model = (
        margrave.SVC(kernel=lambda a, b: a @ b.T / 1e6).fit(ROWS, FOUR_CLASS_LABELS).model_
    )
    for model, expected_message in (
        (text_model, "'review'"),
        (hashed_model, "8,388,609"),
        (large_model, r"shape \(2,000, "),
        (callable_kernel_model, "callable"),
    ):
        with pytest.raises(InputError, match=expected_message):
            margrave.export(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_command_matches_python_api(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = margrave.train(ROWS, FOUR_CLASS_LABELS)
    model.save("m.margrave")
    margrave.export("m.margrave", "python.onnx")
    assert main(["export", "m.margrave", "-o", "command.onnx"]) == 0
    assert "double [rows, 4]" in capsys.readouterr().out
    assert (tmp_path / "command.onnx").read_bytes() == (tmp_path / "python.onnx").read_bytes()
    metadata = import_onnxruntime().InferenceSession("command.onnx").get_modelmeta().custom_metadata_map
    assert (metadata["version"], json.loads(metadata["classes"])) == (model.version, [0, 1, 2, 3])
    assert main(["export", "m.margrave", "-o", "m.margrave"]) == 2

    monkeypatch.setitem(sys.modules, "onnx", None)
    assert main(["export", "m.margrave", "-o", "other.onnx"]) == 2
    assert 'pip install "margrave[onnx]' in capsys.readouterr().err
