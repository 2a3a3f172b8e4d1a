"""Serialization of fitted estimators with pickle, skops and MLflow."""

import pickle
import pickletools

import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array, issparse
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fit_helpers import make_noisy_problem
from margrave import SVC, SVR, ModelFileError, NuSVC, NuSVR, OneClassSVM

ROWS, LABELS = make_noisy_problem(3, 90, 4)
FRAME = pd.DataFrame(ROWS, columns=list("abcd"))
STRING_LABELS = np.array(["ash", "elm", "oak"], object)[np.arange(90) % 3]
PREDICTION_METHODS = "predict", "decision_function", "predict_proba"
ATTRIBUTES = "support_", "support_vectors_", "dual_coef_", "intercept_", "coef_", "n_support_", "classes_"


def to_dense(values):
    return values.toarray() if issparse(values) else values


@pytest.mark.parametrize(
    ("estimator", "rows", "targets"),
    [
        (SVC(probability=True, class_weight={"ash": 2}), FRAME, STRING_LABELS),
        (SVC(kernel="linear"), ROWS, STRING_LABELS),
        (SVC(kernel="precomputed"), ROWS @ ROWS.T, LABELS),
        (SVC(kernel=rbf_kernel), ROWS, LABELS),
        (NuSVC(kernel="laplacian"), csr_array(ROWS), LABELS),
        (SVR(kernel="linear"), csr_array(ROWS), ROWS[:, 0]),
        (NuSVR(kernel="poly"), ROWS, ROWS[:, 0]),
        (OneClassSVM(), FRAME, None),
    ],
)
def test_skops_requires_trusting_only_estimator_class(estimator, rows, targets):
    serialized = skops.io.dumps(estimator.fit(rows, targets))
    untrusted = skops.io.get_untrusted_types(data=serialized)
    estimator_class = type(estimator)
    assert [name for name in untrusted if "rbf_kernel" not in name] == [
        f"{estimator_class.__module__}.{estimator_class.__name__}"
    ]
    copy = skops.io.loads(serialized, trusted=untrusted)
    for name in filter(lambda name: hasattr(estimator, name), PREDICTION_METHODS):
        assert_array_equal(getattr(copy, name)(rows[:40]), getattr(estimator, name)(rows[:40]), strict=True)
    for name in filter(lambda name: hasattr(estimator, name), ATTRIBUTES):
        assert_array_equal(to_dense(getattr(copy, name)), to_dense(getattr(estimator, name)), strict=True)


def test_pickle_references_only_estimator_module():
    opcode_arguments = [value for _, value, _ in pickletools.genops(pickle.dumps(SVC().fit(ROWS, LABELS)))]
    assert [argument for argument in opcode_arguments if str(argument).startswith("margrave")] == [
        SVC.__module__
    ]


def test_pickle_supports_surrogate_labels():
    labels = np.array(["a\udc80", "b"])[LABELS % 2]
    estimator = SVC().fit(ROWS, labels)
    assert_array_equal(pickle.loads(pickle.dumps(estimator)).predict(ROWS), estimator.predict(ROWS))


def test_corrupt_model_in_pickle_raises():
    serialized = pickle.dumps(SVC().fit(ROWS, LABELS))
    with pytest.raises(ModelFileError, match="damaged"):
        pickle.loads(serialized.replace(b"C-SVC", b"D-SVC"))


@pytest.mark.filterwarnings("ignore")
def test_mlflow_round_trips_pipeline(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    monkeypatch.chdir(tmp_path)
    import mlflow.pyfunc
    import mlflow.sklearn

    pipeline = make_pipeline(StandardScaler(), SVC(probability=True)).fit(FRAME, STRING_LABELS)
    mlflow.sklearn.save_model(
        pipeline,
        "stored",
        serialization_format="skops",
        skops_trusted_types=["margrave.estimators.classifiers.SVC"],
        pip_requirements=[],  # Otherwise MLflow infers them in a subprocess.
    )
    assert_array_equal(
        mlflow.sklearn.load_model("stored").predict_proba(FRAME), pipeline.predict_proba(FRAME)
    )
    assert_array_equal(mlflow.pyfunc.load_model("stored").predict(FRAME), pipeline.predict(FRAME))
