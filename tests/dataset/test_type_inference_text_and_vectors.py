"""Text features compared with scikit-learn's TF-IDF, and vector features in every input container."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import margrave
from margrave.dataset.loading import load_dataset
from margrave.encoding import Encoder, Feature, Tfidf
from margrave.errors import InputError, RowError

RNG = np.random.default_rng(0)
WORDS = "the parcel Was late and damaged but support gave a quick refund Café naïve 42".split()  # noqa: SIM905
TEXTS = [" ".join(RNG.choice(WORDS, RNG.integers(3, 12))) + " ." for _ in range(60)]
TARGET = np.arange(60) % 2
VECTORS = RNG.normal(size=(60, 5))


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"ngram_range": (2, 3), "sublinear_tf": True, "stop_words": ["the", "and"]},
        {"lowercase": False, "binary": True, "norm": "l1", "strip_accents": "unicode"},
        {"analyzer": "char_wb", "ngram_range": (4, 6), "norm": None, "strip_accents": "ascii"},
        {"analyzer": "char", "ngram_range": (1, 3)},
    ],
)
def test_tfidf_matches_sklearn_vectorizer(parameters):
    sklearn_vectorizer = TfidfVectorizer(**parameters).fit(TEXTS[:40])
    tfidf = Tfidf(**{"tokens": "scikit-learn", "ngram_range": (1, 1), "sublinear_tf": False} | parameters)
    terms = tuple(sklearn_vectorizer.get_feature_names_out())
    encoder = Encoder(
        len(terms), (Feature("t", "text", terms=terms, tfidf=tfidf),), idf={0: tuple(sklearn_vectorizer.idf_)}
    )
    texts = [*TEXTS, "", "NA", "a  b\tthe   parcel"]
    np.testing.assert_allclose(
        encoder.encode(texts).matrix.toarray(), sklearn_vectorizer.transform(texts).toarray(), atol=1e-13
    )


def test_idf_is_fitted_on_training_fold_only():
    dataset = load_dataset(pd.DataFrame({"x": VECTORS[:, 0], "note": TEXTS}), TARGET)
    encoder = dataset.encoder.fit(dataset.matrix[:30])
    actual = encoder.transform(dataset.matrix[30:]).toarray()
    sklearn_vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+").fit(
        TEXTS[:30]
    )
    expected = sklearn_vectorizer.transform(TEXTS[30:]).toarray()
    column_indices = [
        1 + encoder.features[1].terms.index(term) for term in sklearn_vectorizer.get_feature_names_out()
    ]
    np.testing.assert_allclose(actual[:, column_indices], expected, atol=1e-13)
    assert np.count_nonzero(actual) == np.count_nonzero(expected) + 30


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Win £5 now!", "win £ 5 now !"),
        ("Cafe\u0301", "café"),
        ("很好 ok", "很 好 ok"),
        ("हिन्दी भाषा", "हिन्दी भाषा"),
    ],
)
def test_tokenizer_supports_non_latin_scripts(text, expected):
    assert Tfidf(ngram_range=(1, 1)).extract_terms(text) == expected.split()


def test_person_names_require_text_option_and_vocabulary_is_bounded(monkeypatch):
    frame = pd.DataFrame({"who": [f"Smith{'s' * n}, Mr. John Paul" for n in range(60)], "x": VECTORS[:, 0]})
    assert list(load_dataset(frame, TARGET).left_out) == ["who"]
    monkeypatch.setattr("margrave.encoding.text.MAX_TERMS", 5)
    dataset = load_dataset(frame, TARGET, text="who")
    assert dataset.encoder.features[0].terms == ("mr", "john", "paul", "mr john", "john paul")
    assert (dataset.matrix[:, :5].toarray() == 1).all()
    assert load_dataset(TEXTS, TARGET).encoder.features[0].type == "text"


def test_every_container_encodes_bitwise_identically(write_data_file, tmp_path):
    columns = {
        "note": [None, *TEXTS[1:]],
        "embedding": [*VECTORS[:-1].tolist(), None],
        "when": [f"2024-03-{1 + row % 28:02}T{row % 24:02}:30:00" for row in range(60)],
        "amount": np.exp(2 * VECTORS[:, 0]).tolist(),
    }
    frame = pd.DataFrame(columns)
    pl.DataFrame(columns).write_parquet(tmp_path / "rows.parquet")
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    typed_frame = frame.assign(embedding=[*VECTORS[:-1], None], when=pd.to_datetime(frame["when"]))
    dataset = load_dataset(frame, TARGET)
    encoder = dataset.encoder.fit(dataset.matrix, skew=True)
    assert [feature.type for feature in encoder.features] == ["text", "vector", "date", "number"]
    assert encoder.skewed
    expected = encoder.transform(dataset.matrix).toarray()
    np.testing.assert_array_equal(expected[:-1, encoder.layout.get_column_slice(1)], VECTORS[:-1])
    for data in (
        frame,
        typed_frame,
        rows,
        tmp_path / "rows.parquet",
        write_data_file(frame.to_csv(index=False)),
    ):
        assert load_dataset(data, TARGET).encoder.named == encoder.named
        matrix, imputed_counts, _, _ = encoder.encode(data)
        np.testing.assert_array_equal(matrix.toarray(), expected)
        assert imputed_counts == {"note": 1, "embedding": 1}
    np.testing.assert_array_equal(encoder.encode_columns(columns).matrix.toarray(), expected)
    np.testing.assert_array_equal(encoder.encode(rows[7:8]).matrix.toarray(), expected[7:8])


def test_single_vector_feature_accepts_arrays_and_npy_files(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(VECTORS))
    np.save(tmp_path / "y.npy", TARGET)
    dataset = load_dataset(tmp_path / "x.npy", tmp_path / "y.npy")
    assert (dataset.matrix.tolist(), dataset.targets.tolist()) == (VECTORS.tolist(), TARGET.tolist())
    encoder = load_dataset(pl.DataFrame({"v": VECTORS}), TARGET).encoder
    for rows in VECTORS, VECTORS.tolist(), [[row] for row in VECTORS], tmp_path / "x.npy":
        np.testing.assert_array_equal(encoder.encode(rows).matrix, VECTORS)
    np.save(tmp_path / "x.npy", np.array([{}], dtype=object))
    with pytest.raises(InputError, match="object arrays are not supported"):
        load_dataset(tmp_path / "x.npy", task="novelty")


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ([7, [0] * 5], "note"),
        *((["a", bad], "v") for bad in ([0] * 4, "x", ["1"] * 5, [[0]] * 5, [np.inf] * 5)),
    ],
)
def test_invalid_text_or_vector_error_states_row_and_field(row, field):
    encoder = load_dataset({"note": TEXTS, "v": VECTORS}, TARGET).encoder
    with pytest.raises(RowError) as exc_info:
        encoder.encode([["a", [0] * 5], row])
    assert (exc_info.value.row, exc_info.value.field) == (1, field)


def test_vector_length_mismatch_raises_in_training():
    with pytest.raises(InputError, match=r"row 59, column 'v'.* 2 values. Use 5"):
        load_dataset({"v": [*VECTORS[:-1].tolist(), [1.0, 2.0]]}, TARGET)


def test_already_encoded_rows_pass_through_unchanged():
    dates = [f"2024-03-{1 + row % 28:02}" for row in range(60)]
    values_with_nan = np.where(TARGET, VECTORS[:, 0], np.nan)
    dataset = load_dataset({"note": TEXTS, "when": dates, "x": values_with_nan}, TARGET)
    encoder = dataset.encoder.fit(dataset.matrix)
    rows = encoder.transform(dataset.matrix).toarray()
    np.testing.assert_array_equal(encoder.encode(rows).matrix, rows)
    with pytest.raises(InputError, match="Each row has 2 values"):
        load_dataset(values_with_nan[:, None], TARGET).encoder.encode(VECTORS[:, :2])


def join_numbers(vector, separator=", ", template="{}"):
    return separator.join(template.format(number) for number in vector.tolist())


@pytest.mark.parametrize(
    "format_vector",
    [
        lambda vector: "{" + join_numbers(vector, ",") + "}",
        lambda vector: str(list(vector)),
        lambda vector: "[" + join_numbers(vector, template="np.float32({})") + "]",
    ],
)
def test_postgresql_arrays_and_numpy_scalars_are_vectors(format_vector):
    cells = [*map(format_vector, VECTORS)]
    dataset = load_dataset({"v": cells}, TARGET)
    np.testing.assert_array_equal(dataset.matrix, VECTORS)
    np.testing.assert_array_equal(dataset.encoder.encode([{"v": cells[3]}]).matrix, VECTORS[3:4])


@pytest.mark.parametrize(
    ("format_vector", "hint_pattern"),
    [
        (lambda vector: str(np.tile(vector, 300)), r"'\.\.\.'.*tolist"),
        (lambda vector: str(vector.tolist())[:47] + "...", r"'\.\.\.'.*tolist"),
        (lambda vector: repr(vector.astype(np.float32)), r"write each as \[0.1, 0.2\]"),
        (lambda vector: f"tensor([[{join_numbers(vector.round(2))}]], device='cuda:0')", "write each as"),
        (lambda vector: f"({join_numbers(vector, template='np.float64({})')})", "write each as"),
        (lambda vector: join_numbers(vector, ";"), "write each as"),
        (lambda vector: str(vector[: 3 + (vector[0] > 0)].tolist()), "one length"),
    ],
)
def test_unparsable_vectors_are_excluded_with_hint(format_vector, hint_pattern):
    columns = {"v": [*map(format_vector, VECTORS)]}
    assert re.search(hint_pattern, load_dataset(columns | {"x": VECTORS[:, 0]}, TARGET).left_out["v"])
    with pytest.raises(InputError, match=hint_pattern):
        load_dataset(columns, TARGET)


def test_intervals_and_text_after_numbers_are_not_malformed_vectors():
    columns = {"band": ["(0.5, 1.5]", "(1.5, 2.5]"] * 30, "note": [f"[1, 2] {text}" for text in TEXTS]}
    assert [feature.type for feature in load_dataset(columns, TARGET).encoder.features] == [
        "category",
        "text",
    ]


def test_product_names_are_text_and_names_of_people_are_not():
    titles = [f"Brand{'x' * index} red coat" for index in range(60)]
    people = [f"john paul smith{'s' * index}" for index in range(60)]
    dataset = load_dataset({"product_name": titles, "name": people, "product_owner_name": people}, TARGET)
    assert [(feature.name, feature.type) for feature in dataset.encoder.features] == [
        ("product_name", "text")
    ]


def test_texts_without_a_known_term_are_counted_as_unseen():
    columns = {"title": [*TEXTS[:-1], "unweighted"], "x": VECTORS[:, 0], "note": TEXTS}
    model = margrave.train(columns, TARGET, weight=np.arange(60) < 59)
    rows = [
        ["sehr gute Ware", 1.0, "the parcel"],
        ["unweighted", 1.0, "kaputt parcel"],
        [None, 1.0, "kaputt"],
        ["late", 1.0, ""],
    ]
    result = model.score(rows)
    assert (result.unseen, result.filled) == ({"title": 2, "note": 1}, {"title": 1, "note": 1})
    assert not model.score([["late", 1.0, "parcel"]]).unseen
