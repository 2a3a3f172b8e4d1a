"""Letter case and tokenization of text and categories in languages other than English."""
# ruff: noqa: RUF001

import numpy as np
import polars as pl
import pytest

import margrave
from margrave.dataset.loading import load_dataset
from margrave.encoding import Feature, Tfidf

TARGET = np.arange(60) % 2


def generate_texts(words, separator=" "):
    rng = np.random.default_rng(0)
    return [separator.join(rng.choice(words, 8)) for _ in TARGET]


@pytest.mark.parametrize(
    ("lower_case", "upper_case"),
    [
        ("iyi kırık şık temiz ürün kirli", "İYİ KIRIK ŞIK TEMİZ ÜRÜN KİRLİ"),
        ("groß straße süß weiß gut", "GROSS STRASSE SÜSS WEISS GUT"),
        ("καλός κακός προϊόν ταΐζω πολύ", "ΚΑΛΟΣ ΚΑΚΟΣ ΠΡΟΪΟΝ ΤΑΪΖΩ ΠΟΛΥ"),
    ],
)
def test_text_encoding_is_case_insensitive(lower_case, upper_case):
    lower_texts, upper_texts = generate_texts(lower_case.split()), generate_texts(upper_case.split())
    for train_texts, test_texts in (lower_texts, upper_texts), (upper_texts, lower_texts):
        dataset = load_dataset({"review": train_texts}, TARGET)
        np.testing.assert_array_equal(
            dataset.encoder.encode(test_texts).matrix.toarray(), dataset.matrix.toarray()
        )


@pytest.mark.parametrize(
    "spellings",
    [
        [("iyi", "İYİ", "İyi"), ("kırık", "KIRIK", "Kırık"), ("India", "INDIA", "india")],
        [("sınır", "SINIR", "Sınır"), ("sinir", "SİNİR", "Sinir"), ("Iğdır", "IĞDIR", "ığdır")],
    ],
)
@pytest.mark.parametrize("train_indices", [[0], [1], [0, 1, 2]])
def test_turkish_categories_match_in_any_case_and_stay_distinct(spellings, train_indices):
    values = [variants[index] for variants in spellings for index in train_indices] * 5
    encoder = load_dataset({"state": values}, np.arange(len(values)) % 2).encoder
    assert encoder.width == 3
    expected = encoder.encode([[variants[0]] for variants in spellings]).matrix
    assert (expected @ expected.T == np.eye(3)).all()
    for variants in zip(*spellings, strict=True):
        for rows in [[value] for value in variants], pl.DataFrame({"state": variants}):
            np.testing.assert_array_equal(encoder.encode(rows).matrix, expected)


def test_turkish_labels_that_differ_in_case_are_one_class():
    labels = ["sınır", "sınır", "SINIR", "sinir", "sinir", "SİNİR"] * 10
    dataset = load_dataset(pl.DataFrame({"x": np.linspace(0, 1, 60), "target": labels}))
    assert [dataset.classes[index] for index in dataset.targets[:6]] == ["sınır"] * 3 + ["sinir"] * 3


def test_evaluate_matches_upper_case_turkish_labels_to_classes():
    model = margrave.train({"x": TARGET + 0.5}, np.where(TARGET, "sınır", "sinir"))
    evaluation = margrave.evaluate(
        model, pl.DataFrame({"x": TARGET + 0.5}), np.where(TARGET, "SINIR", "SİNİR")
    )
    assert evaluation.scores["accuracy"] == 1


def test_field_defaults_preserve_format_2_behavior():
    assert Feature("state", "category", ("iyi", "kırık")).get_code("KIRIK") == -1
    assert Tfidf(ngram_range=(1, 1)).extract_terms("KIRIK kırık groß ดี") == [
        "kirik",
        "kırık",
        "groß",
        "ด",
        "ี",
    ]


@pytest.mark.parametrize("is_spaced", [False, True])
@pytest.mark.parametrize(
    "words",
    [
        "好吃 满意 老板 外卖 今天 难吃",
        "美味しい まずい ラーメン 今日 店員 とても",
        "อร่อย แย่ อาหาร วันนี้ มาก ร้าน",
        "ແຊບ ອາຫານ ມື້ນີ້ ຫຼາຍ ຮ້ານ ບໍ່ດີ",
        "ကောင်း ဆိုး အစား ဒီနေ့ အရမ်း ဆိုင်",
        "ស្អាត អាក្រក់ ម្ហូប ថ្ងៃ ណាស់ ទិញ",
    ],
)
def test_unspaced_scripts_are_text_and_unseen_sentences_have_known_terms(words, is_spaced):
    texts = generate_texts(words.split(), "")
    if is_spaced:
        texts = [" ".join(text) for text in texts]
    encoder = load_dataset({"review": texts[:40], "x": np.linspace(0, 1, 40)}, TARGET[:40]).encoder
    review = encoder.features[0]
    assert (review.name, review.type) == ("review", "text")
    terms = [term for text in texts[40:] for term in review.tfidf.extract_terms(text)]
    assert np.isin(terms, review.terms).mean() > 0.9


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Win £5 now! \u2764\ufe0f", "win £ 5 now ! \u2764"),
        ("ok很好。", "ok 很 好"),
        ("हिन्दी भाषा", "हिन्दी भाषा"),
        ("שָׁלוֹם", "שָׁלוֹם"),
        ("ដីល្អ។", "ដី ល្ អ"),
    ],
)
def test_tokens_keep_their_combining_marks(text, expected):
    assert Tfidf(tokens="unicode", ngram_range=(1, 1)).extract_terms(text) == expected.split()
