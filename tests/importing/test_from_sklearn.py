import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.sparse import csr_matrix
from sklearn import svm
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import margrave
from importing.libsvm_reference import make_dataset
from margrave import InputError, from_sklearn
from margrave.model import get_fields

KERNELS = ["linear", "poly", "rbf", "sigmoid"]
ESTIMATOR_CASES = [
    ("SVC", ["yes", "no"]),
    ("SVC", [4, 9, -1, 2]),
    ("NuSVC", [True, False]),
    ("NuSVC", ["b", "007", "a"]),
    ("SVR", None),
    ("NuSVR", None),
    ("OneClassSVM", None),
]
X, Y = make_dataset([0, 1])


def build_estimator(package, name, kernel):
    tie_options = {"break_ties": True} if name.endswith("SVC") else {}
    return getattr(package, name)(kernel=kernel, coef0=0.3, **tie_options)


def assert_matches_sklearn(model, source, rows):
    decision_function = getattr(source, "decision_function", source.predict)
    np.testing.assert_allclose(model.decision(rows), decision_function(rows), rtol=0, atol=1e-9)
    if model.task != "regress":
        assert model.predict(rows).tolist() == source.predict(rows).tolist()
        assert model.predict(rows).dtype.kind == source.predict(rows).dtype.kind


@pytest.mark.parametrize("to_matrix", [np.asarray, csr_matrix])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("name", "labels"), ESTIMATOR_CASES)
def test_outputs_match_sklearn_after_saving(name, labels, kernel, to_matrix, tmp_path):
    x, y = make_dataset(labels)
    source = build_estimator(svm, name, kernel).fit(to_matrix(x), y)
    from_sklearn(source).save(tmp_path / "saved")
    assert_matches_sklearn(
        margrave.load(tmp_path / "saved"), source, to_matrix(make_dataset(labels, seed=1)[0])
    )


@given(
    package=st.sampled_from([svm, margrave]),
    case=st.sampled_from(ESTIMATOR_CASES),
    kernel=st.sampled_from(KERNELS),
    scalers=st.lists(
        st.builds(StandardScaler, with_mean=st.booleans())
        | st.builds(MinMaxScaler, st.sampled_from([(0, 1), (-1, 2)])),
        min_size=1,
        max_size=2,
    ),
    seed=st.integers(0, 99),
)
def test_scalers_are_merged_into_model(package, case, kernel, scalers, seed):
    name, labels = case
    # This combination often has a zero margin.
    assume((name, kernel) != ("NuSVC", "sigmoid"))
    x, y = make_dataset(labels, row_count=80, seed=seed)
    x = np.c_[x * [1, 1e4, 1e-3, 5, 1] + [0, 0, 0, 10, -1], np.full(80, 2.0)]
    source = make_pipeline(*scalers, build_estimator(package, name, kernel).set_params(gamma=0.05))
    try:
        source.fit(x[:50], y[:50])
    except margrave.InputError as error:
        assume("no margin" not in str(error))  # a NuSVC on overlapping classes
        raise
    assert_matches_sklearn(from_sklearn(source), source, x[50:] + np.eye(6)[5])


@pytest.mark.parametrize("package", [svm, margrave])
def test_scale_only_sparse_and_center_only_dense_scalers(package):
    sparse_pipeline = make_pipeline(StandardScaler(with_mean=False), package.SVC()).fit(csr_matrix(X), Y)
    assert_matches_sklearn(from_sklearn(sparse_pipeline), sparse_pipeline, csr_matrix(X))
    assert from_sklearn(sparse_pipeline).support_vectors.nnz == sparse_pipeline[-1].support_vectors_.nnz
    centered_pipeline = make_pipeline(StandardScaler(with_std=False), package.SVC(kernel="poly")).fit(X, Y)
    assert_matches_sklearn(from_sklearn(centered_pipeline), centered_pipeline, X)


@pytest.mark.parametrize("package", [svm, margrave])
@pytest.mark.parametrize("kernel", KERNELS)
def test_standardized_columns_with_large_offset(package, kernel):
    source = make_pipeline(StandardScaler(), package.SVC(kernel=kernel)).fit(X + 1.7e9, Y)
    assert_matches_sklearn(from_sklearn(source), source, X + 1.7e9)


def test_searches_and_nested_pipelines_are_unwrapped_with_feature_names():
    frame = pd.DataFrame(X, columns=list("abcde"))
    inner = Pipeline([("skip", "passthrough"), ("svm", GridSearchCV(svm.SVC(), {"C": [1, 9]}, cv=2))])
    pipeline = Pipeline([("scale", FrozenEstimator(StandardScaler().fit(frame))), ("inner", inner)])
    source = RandomizedSearchCV(pipeline, {"inner__svm__cv": [2]}, n_iter=1, cv=2).fit(frame, Y)
    model = from_sklearn(source)
    reordered_records = frame[list("ecabd")].to_dict("records")
    np.testing.assert_allclose(model.decision(reordered_records), source.decision_function(frame), atol=1e-9)
    assert set(model.encoder.get_example()) == set("abcde")
    with pytest.raises(InputError, match="missing"):
        model.predict([reordered_records[0] | {"a": None}])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.skipif("probability" not in svm.SVC().get_params(), reason="scikit-learn has dropped the option")
@pytest.mark.parametrize("labels", [[0, 0, 1], [1, 1, 0], [5, 3, 4]])
def test_probabilities(labels):
    x, y = make_dataset(labels)
    source = svm.SVC(probability=True, random_state=0).fit(x, y)
    # scikit-learn stops pairwise coupling early, even with two classes.
    np.testing.assert_allclose(from_sklearn(source).probabilities(x), source.predict_proba(x), atol=6e-3)


@pytest.mark.parametrize("name", ["SVC", "SVR", "OneClassSVM"])
def test_zero_sample_weights(name):
    source = getattr(svm, name)().fit(X, Y, sample_weight=np.arange(60) % 3)
    assert_matches_sklearn(from_sklearn(source), source, X)


def test_margrave_estimator_returns_its_fitted_model():
    source = margrave.SVC().fit(X, Y)
    assert from_sklearn(source) is source.model_


def test_margin_is_inverse_weight_norm():
    source = svm.SVC(kernel="linear").fit(X, Y)
    assert from_sklearn(source).summary.margin == pytest.approx(1 / np.linalg.norm(source.coef_))


@pytest.mark.parametrize("to_matrix", [np.asarray, csr_matrix])
def test_regression_without_support_vectors(to_matrix):
    model = from_sklearn(svm.SVR().fit(to_matrix(X), np.full(len(X), 4.0)))
    assert model.predict(X[:1]) == pytest.approx([4])


def test_model_copies_estimator_arrays():
    source = svm.SVR().fit(X, Y)
    model, expected = from_sklearn(source), source.predict(X)
    for array in source.support_vectors_, source.dual_coef_, source.intercept_:
        array[...] = 0
    model = margrave.Model(**get_fields(model))
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-9)


class ShiftedSVR(svm.SVR):
    def predict(self, X):
        return super().predict(X) + 1


@pytest.mark.parametrize(
    ("build_source", "expected_message"),
    [
        (lambda: OneVsRestClassifier(svm.SVC()).fit(X, Y), "OneVsRestClassifier"),
        (lambda: ShiftedSVR().fit(X, Y), "Shifted"),
        (lambda: make_pipeline(PCA(), svm.SVC()).fit(X, Y), "PCA"),
        (lambda: make_pipeline(MinMaxScaler(clip=True), svm.SVC()).fit(X, Y), "clip=True"),
        (lambda: svm.SVC(kernel="precomputed").fit(X @ X.T, Y), "precomputed"),
        (lambda: svm.SVC(kernel=lambda a, b: a @ b.T).fit(X, Y), "callable"),
        (lambda: margrave.SVC(kernel="precomputed").fit(X @ X.T, Y), "precomputed"),
        (lambda: GridSearchCV(svm.SVC(), {"C": [1]}, cv=2, refit=False).fit(X, Y), "refit=True"),
        (lambda: svm.SVC().fit(X, np.arange(60) % 3, sample_weight=np.arange(60) % 3), "zero weights"),
        (svm.SVC, "SVC is not fitted"),
        (margrave.SVR, "SVR is not fitted"),
        (lambda: "model.pkl", "str"),
    ],
)
def test_unsupported_estimator_error_names_it(build_source, expected_message):
    source = build_source()
    with pytest.raises(InputError, match=expected_message):
        from_sklearn(source)
