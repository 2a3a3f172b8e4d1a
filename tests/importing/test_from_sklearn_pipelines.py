"""Imported pipelines over raw tables and texts, compared with scikit-learn's outputs on unseen rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import (
    CountVectorizer,
    HashingVectorizer,
    TfidfTransformer,
    TfidfVectorizer,
)
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
)

import margrave
from margrave import InputError, from_sklearn

pytestmark = [
    pytest.mark.filterwarnings("ignore:Found unknown categories"),
    pytest.mark.filterwarnings("ignore:Skipping features without"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
VOCABULARY_TEXT = (
    "the and Café cafe naïve Straße great GREAT poor late, refund! x 42 e-mail don't 東京 ΣΟΦΟΣ İstanbul NA"
)
WORDS = VOCABULARY_TEXT.split()
NUMERIC_COLUMNS, CATEGORICAL_COLUMNS = ["age", "income"], ["region", "plan", "member"]


def make_table(seed, row_count=90, extra_regions=()):
    rng = np.random.default_rng(seed)
    regions = ["eu", "EU", "EU", "EU", "NA", "NA", "NA", "?", "Asia", "Asia", "Asia", np.nan, *extra_regions]
    rows = pd.DataFrame(
        {
            "id": [f"c{index}" for index in range(row_count)],
            "region": pd.Series(rng.choice(np.array(regions, object), row_count), dtype=object),
            "age": np.where(rng.random(row_count) < 0.15, np.nan, rng.uniform(18, 80, row_count)),
            "note": [" ".join(rng.choice(WORDS, rng.integers(1, 9))) for _ in range(row_count)],
            "plan": rng.choice([1.0, 2.0, 2.0, 3.5, np.nan], row_count),
            "income": rng.lognormal(10, 1, row_count),
            "member": rng.random(row_count) < 0.4,
            "empty": np.nan,
        }
    )
    return rows, np.log(rows["income"]) + rows["member"] + rng.normal(0, 0.5, row_count)


ROWS, REGRESSION_TARGETS = make_table(0)
NEW_ROWS = make_table(1, 40, ["Mars", "asia", "EU "])[0]
BINARY_LABELS = np.where(REGRESSION_TARGETS > 10.5, "yes", "no")
THREE_CLASS_LABELS = np.digitize(REGRESSION_TARGETS, [9.9, 10.9])


def to_records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def assert_matches_sklearn(source, rows, *other_formats):
    """Import and serialize `source`, then compare its outputs on `rows` and on each of `other_formats`."""
    model = margrave.Model.from_bytes(from_sklearn(source).to_bytes())
    for model_input in rows, *other_formats:
        if hasattr(source, "predict_proba"):
            assert_allclose(model.probabilities(model_input), source.predict_proba(rows), rtol=0, atol=1e-9)
        else:
            decision_function = getattr(source, "decision_function", source.predict)
            assert_allclose(model.decision(model_input), decision_function(rows), rtol=0, atol=1e-9)
        if model.task != "regress":
            assert model.predict(model_input).tolist() == source.predict(rows).tolist()
    assert len(model.predict([model.encoder.build_public_schema(model.support_vectors).example])) == 1
    return model


def build_default_transformer(*extra_transformers, **options):
    return ColumnTransformer(
        [
            ("numbers", make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), NUMERIC_COLUMNS),
            ("categories", OneHotEncoder(handle_unknown="ignore"), CATEGORICAL_COLUMNS),
            *extra_transformers,
        ],
        **options,
    )


@pytest.mark.parametrize("with_text", [False, True])
@pytest.mark.parametrize(
    ("estimator", "targets"),
    [
        (svm.SVC(), BINARY_LABELS),
        (svm.SVC(kernel="linear", break_ties=True), THREE_CLASS_LABELS),
        (svm.NuSVR(kernel="poly"), REGRESSION_TARGETS),
        (svm.OneClassSVM(), None),
        (svm.LinearSVC(), BINARY_LABELS),
        (svm.LinearSVC(fit_intercept=False), THREE_CLASS_LABELS),
        (svm.LinearSVC(multi_class="crammer_singer"), THREE_CLASS_LABELS),
        (svm.LinearSVR(), REGRESSION_TARGETS),
        (margrave.SVC(kernel="laplacian"), THREE_CLASS_LABELS),
        (margrave.SVR(kernel="linear"), REGRESSION_TARGETS),
        (CalibratedClassifierCV(svm.SVC(), ensemble=False), BINARY_LABELS),
        (CalibratedClassifierCV(svm.SVC(), ensemble=False), THREE_CLASS_LABELS),
        (CalibratedClassifierCV(svm.LinearSVC(), ensemble=False), THREE_CLASS_LABELS),
        (CalibratedClassifierCV(margrave.SVC(), ensemble=False), THREE_CLASS_LABELS),
    ],
)
def test_each_estimator_with_default_preprocessing(estimator, targets, with_text, tmp_path):
    steps = build_default_transformer(*[("words", TfidfVectorizer(), "note")] * with_text)
    source = make_pipeline(steps, clone(estimator)).fit(ROWS, targets)
    NEW_ROWS.to_parquet(tmp_path / "rows.parquet")
    assert_matches_sklearn(
        source, NEW_ROWS, to_records(NEW_ROWS), tmp_path / "rows.parquet", NEW_ROWS.to_numpy()
    )


@given(
    imputer=st.builds(
        SimpleImputer,
        strategy=st.sampled_from(["mean", "most_frequent", "constant"]),
        add_indicator=st.booleans(),
        keep_empty_features=st.just(True),
    ),
    scaler=st.builds(RobustScaler, with_centering=st.booleans(), unit_variance=st.booleans())
    | st.builds(MaxAbsScaler)
    | st.builds(MinMaxScaler),
    scale_before_imputing=st.booleans(),
    impute_strategy=st.sampled_from(["most_frequent", "constant", None]),
    one_hot=st.builds(
        OneHotEncoder,
        drop=st.sampled_from([None, "first", "if_binary"]),
        handle_unknown=st.sampled_from(["ignore", "infrequent_if_exist"]),
        min_frequency=st.sampled_from([None, 10, 20]),
        max_categories=st.sampled_from([None, 2, 3]),
        sparse_output=st.booleans(),
    ),
    final_scaler=st.sampled_from(["passthrough", StandardScaler(with_mean=False), MaxAbsScaler()]),
)
def test_imputers_scalers_and_encoders_with_arbitrary_options(
    imputer, scaler, scale_before_imputing, impute_strategy, one_hot, final_scaler
):
    steps = make_column_transformer(
        (
            make_pipeline(*[SimpleImputer(strategy=impute_strategy)] * bool(impute_strategy), one_hot),
            ["region"],
        ),
        (
            make_pipeline(*[SimpleImputer(strategy=impute_strategy)] * bool(impute_strategy), one_hot),
            ["plan"],
        ),
        (make_pipeline(*[imputer, scaler][:: -1 if scale_before_imputing else 1]), NUMERIC_COLUMNS),
        (one_hot, ["member"]),
    )
    source = clone(make_pipeline(steps, final_scaler, svm.SVC())).fit(ROWS, BINARY_LABELS)
    assert_matches_sklearn(source, NEW_ROWS, to_records(NEW_ROWS))


@given(
    vectorizer=st.builds(
        TfidfVectorizer,
        analyzer=st.sampled_from(["word", "word", "char", "char_wb"]),
        ngram_range=st.sampled_from([(1, 1), (1, 2), (2, 4)]),
        strip_accents=st.sampled_from([None, "ascii", "unicode"]),
        stop_words=st.sampled_from([None, "english", ["great"]]),
        norm=st.sampled_from(["l1", "l2", None]),
        max_features=st.sampled_from([None, 12]),
        **dict.fromkeys(["lowercase", "binary", "sublinear_tf", "use_idf", "smooth_idf"], st.booleans()),
    )
)
@pytest.mark.filterwarnings("ignore:The parameter 'stop_words'")
def test_tfidf_vectorizer_with_arbitrary_options(vectorizer):
    texts = [*NEW_ROWS["note"], "", "NA", " great \t\n great  poor", "unheard of"]
    source = make_pipeline(vectorizer, svm.LinearSVC()).fit(ROWS["note"], THREE_CLASS_LABELS)
    assert_matches_sklearn(source, texts, [{"text": text} for text in texts], pd.Series(texts))


@given(
    vectorizer=st.builds(
        CountVectorizer, binary=st.booleans(), ngram_range=st.sampled_from([(1, 1), (1, 2)])
    ),
    transformer=st.just("passthrough")
    | st.builds(
        TfidfTransformer,
        norm=st.sampled_from(["l1", "l2", None]),
        **dict.fromkeys(["sublinear_tf", "use_idf", "smooth_idf"], st.booleans()),
    ),
)
def test_count_vectorizer_with_and_without_tfidf_transformer(vectorizer, transformer):
    source = make_pipeline(vectorizer, transformer, svm.LinearSVC())
    assert_matches_sklearn(
        clone(source).fit(ROWS["note"], THREE_CLASS_LABELS), [*NEW_ROWS["note"], "", "great great poor"]
    )
    assert_matches_sklearn(
        make_pipeline(build_default_transformer(("words", source[:2], "note")), svm.SVC()).fit(
            ROWS, BINARY_LABELS
        ),
        NEW_ROWS,
    )


@pytest.mark.parametrize(
    "selection",
    [
        [2, -3],
        slice("income", "member"),
        slice(4, 6),
        [False, False, True, False, False, True, False, False],
        make_column_selector(dtype_include="float"),
    ],
)
def test_all_column_selector_types(selection):
    numeric_pipeline = make_pipeline(SimpleImputer(), StandardScaler())
    steps = ColumnTransformer([("some", numeric_pipeline, selection), ("none", OneHotEncoder(), [])])
    assert_matches_sklearn(make_pipeline(steps, svm.SVC()).fit(ROWS, BINARY_LABELS), NEW_ROWS)


def test_remainder_transformer_weights_and_pandas_output():
    first = build_default_transformer(
        ("out", "drop", ["id", "note", "empty"]), transformer_weights={"numbers": 3}
    )
    first.set_params(categories__sparse_output=False)
    second = ColumnTransformer([("again", RobustScaler(), ["numbers__age"])], remainder="passthrough")
    source = make_pipeline(first, second, StandardScaler(), svm.SVC()).set_output(transform="pandas")
    model = assert_matches_sklearn(source.fit(ROWS, BINARY_LABELS), NEW_ROWS)
    assert [feature.name for feature in model.encoder.features] == [
        "region",
        "age",
        "plan",
        "income",
        "member",
    ]


@pytest.mark.parametrize("encoder", [SimpleImputer(), OneHotEncoder(handle_unknown="ignore"), "drop"])
def test_unnamed_columns_keep_their_indices(encoder):
    rows, new_rows = (frame[["plan", "age", "income"]].to_numpy() for frame in (ROWS, NEW_ROWS))
    steps = ColumnTransformer([("last", StandardScaler(), [2]), ("first", encoder, [0])])
    assert_matches_sklearn(make_pipeline(steps, svm.SVC()).fit(rows, BINARY_LABELS), new_rows)


def test_calibration_of_pipeline_search_or_frozen_estimator():
    pipeline = make_pipeline(build_default_transformer(), svm.SVC())
    for inner in (
        pipeline,
        GridSearchCV(pipeline, {"svc__C": [3]}, cv=2),
        FrozenEstimator(clone(pipeline).fit(ROWS, THREE_CLASS_LABELS)),
    ):
        assert_matches_sklearn(
            CalibratedClassifierCV(inner, ensemble=False, cv=2).fit(ROWS, THREE_CLASS_LABELS), NEW_ROWS
        )


def test_missing_value_is_rejected_without_imputer():
    steps = make_column_transformer((SimpleImputer(), ["age"]), ("passthrough", ["income"]))
    model = assert_matches_sklearn(
        make_pipeline(steps, StandardScaler(), svm.SVC()).fit(ROWS, BINARY_LABELS), NEW_ROWS
    )
    with pytest.raises(InputError, match=r"'income'.*missing"):
        model.predict([{"age": 30, "income": None}])


def test_linear_weights_keep_precision_with_large_scaler_offset():
    rows = ROWS[["income"]] / 1e4 + 1.7e9
    assert_matches_sklearn(make_pipeline(StandardScaler(), svm.LinearSVC()).fit(rows, BINARY_LABELS), rows)


def test_linear_model_stores_no_training_rows():
    model = from_sklearn(
        make_pipeline(build_default_transformer(), svm.SVC(kernel="linear")).fit(ROWS, BINARY_LABELS)
    )
    assert model.support_vectors.shape[0] == 1


def build_column_pipeline(column, *steps):
    return make_pipeline(make_column_transformer((make_pipeline(*steps), column)), svm.SVC())


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        (build_column_pipeline(["age"], KNNImputer()), "KNNImputer"),
        (build_column_pipeline(["member"], OrdinalEncoder()), "OrdinalEncoder"),
        (build_column_pipeline(["income"], FunctionTransformer(np.log)), "FunctionTransformer"),
        (build_column_pipeline("note", HashingVectorizer(n_features=8)), "HashingVectorizer"),
        (build_column_pipeline(["income"], TfidfTransformer()), "counts of one CountVectorizer"),
        (
            build_column_pipeline("note", TfidfVectorizer(norm=None), TfidfTransformer()),
            "counts of one CountVectorizer",
        ),
        (
            build_column_pipeline("note", CountVectorizer(), MaxAbsScaler(), TfidfTransformer()),
            "counts of one CountVectorizer",
        ),
        (build_column_pipeline(["income"], SimpleImputer(missing_values=-1)), "missing_values=-1"),
        (
            build_column_pipeline(["plan"], StandardScaler(), OneHotEncoder()),
            "OneHotEncoder takes 'plan' after",
        ),
        (build_column_pipeline("note", TfidfVectorizer(token_pattern=r"\S+")), "token_pattern"),
        (build_column_pipeline("note", TfidfVectorizer(preprocessor=str.upper)), "preprocessor=upper"),
        (build_column_pipeline("note", TfidfVectorizer(analyzer=str.split)), "analyzer=split"),
        (build_column_pipeline("note", TfidfVectorizer(dtype=np.float32)), "dtype=float32"),
        (build_column_pipeline("note", TfidfVectorizer(ngram_range=(1, 9))), "ngram_range"),
        (
            make_pipeline(build_default_transformer(("again", MinMaxScaler(), ["income"])), svm.SVC()),
            "'income' to several",
        ),
        (
            make_pipeline(build_default_transformer(), CalibratedClassifierCV(svm.SVC(), cv=2)),
            "ensemble=False",
        ),
        (
            make_pipeline(
                build_default_transformer(),
                CalibratedClassifierCV(svm.SVC(), method="isotonic", ensemble=False),
            ),
            "isotonic",
        ),
        (
            make_pipeline(build_default_transformer(), TunedThresholdClassifierCV(svm.SVC(), cv=2)),
            "TunedThresholdClassifierCV",
        ),
    ],
)
def test_unsupported_step_error_names_it(source, expected_message):
    with pytest.raises(InputError, match=expected_message):
        from_sklearn(source.fit(ROWS, BINARY_LABELS))


def test_none_and_nan_as_distinct_categories_are_rejected():
    rows = np.array([["a"], [None], [np.nan], ["b"]], object)
    with pytest.raises(InputError, match="None and NaN"):
        from_sklearn(make_pipeline(OneHotEncoder(), svm.SVC()).fit(rows, [0, 1, 0, 1]))


def test_evaluate_detects_training_rows_of_imported_pipeline():
    rows = np.random.default_rng(0).normal(3, 7, size=(200, 3))
    labels = rows[:, 0] > rows[:, 1]
    model = margrave.from_sklearn(make_pipeline(StandardScaler(), svm.SVC()).fit(rows, labels))
    assert margrave.evaluate(model, rows, labels).origin == "training"
