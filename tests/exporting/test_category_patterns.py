"""Category spellings under ONNX Runtime, against the model's own encoder."""

import random
import unicodedata

import numpy as np
import pytest
from numpy.testing import assert_allclose

import margrave
from margrave import InputError
from margrave.exporting.onnx_model import build_onnx_model
from onnx_sessions import create_session

NAMES = [
    *[
        "New York",
        "São Paulo",
        "McAllen",
        "Straße",
        "Việt Nam",
        "ΟΔΌΣ",
        "ᾠδῇ",
        "ᾧδε",
        "서울",
        "ガス",
        "office",
        "St. Louis",
    ],
    *[
        "a+b (c)",
        "[^x]\\|",
        "O\N{ACUTE ACCENT}Brien",
        "\N{ACUTE ACCENT}t Hof",
        "Acme™",
        "VIII",
        "12",
        "007",
        "½ m²",
    ],
]
TURKISH_NAMES = ["İzmir", "Iğdır", "sıra", "sira", "INDIA", "Índio", "kir"]  # noqa: RUF001
WHITESPACE = [" ", "  ", "\t", "\n", "\N{NO-BREAK SPACE}", "\N{IDEOGRAPHIC SPACE} "]
REPLACEMENTS = [
    ("ss", "ß"),
    ("ffi", "\N{LATIN SMALL LIGATURE FFI}"),
    ("fi", "\N{LATIN SMALL LIGATURE FI}"),
    ("II", "\N{ROMAN NUMERAL TWO}"),
    ("1", "\N{FULLWIDTH DIGIT ONE}"),
    ("ệ", "ê\N{COMBINING DOT BELOW}"),
    ("\N{ACUTE ACCENT}", " \N{ACUTE ACCENT}"),
    ("i", "İ"),
    ("00", ""),
]


def generate_variant(name, generator):
    """Return a variant of `name`, which the model may or may not treat as equal to it."""
    for old, new in generator.sample(REPLACEMENTS, 3):
        name = name.replace(old, new)
    case_functions = generator.choice([[str], [str.upper], [str, str.lower, str.upper]])
    name = "".join(generator.choice(case_functions)(character) for character in name)
    if form := generator.choice([None, None, "NFC", "NFD", "NFKC", "NFKD"]):
        name = unicodedata.normalize(form, name)
    name = name.replace(" ", generator.choice([*WHITESPACE, ""]))
    prefix, suffix = generator.choices(["", "", "", *WHITESPACE], k=2)
    return (
        prefix + name + generator.choice(["", "", "", ".", ".00", "..", "x", "\N{COMBINING TILDE}"]) + suffix
    )


def run_export(model, values):
    session = create_session(model)
    return session.run(["predict", "decision"], {"city": np.array(values, object)})


def build_rows(values):
    return [{"city": value} for value in values]


@pytest.mark.parametrize(
    "spellings",
    [
        ["New\N{NO-BREAK SPACE}York"],
        ["New  York"],
        ["Zu\N{COMBINING DIAERESIS}rich"],
        ["Mcallen", "Mcallen", "McAllen"],
    ],
)
def test_training_rows_get_the_model_labels(spellings):
    values = spellings * 20 + ["Paris", "Rome", "Oslo"] * 20
    labels = [value in spellings for value in values]
    model = margrave.train(build_rows(values), labels, C=10)
    assert run_export(model, values)[0].tolist() == model.predict(build_rows(values)).tolist() == labels


@pytest.mark.parametrize("names", [NAMES, TURKISH_NAMES], ids=["unicode", "turkish"])
def test_generated_variants_get_the_model_decisions(names):
    training_values = [*names, "NA"] * 20 + ["rare", "k\N{LATIN SMALL LETTER DOTLESS I}r"]
    targets = [float((training_values.index(value) + 1) ** 1.5) for value in training_values]
    model = margrave.train(build_rows(training_values), targets, task="regress")
    assert len(model.encoder.features[0].categories) == len(names) + 1
    generator = random.Random(0)
    values = [generate_variant(name, generator) for name in [*names, "rare", "n/a", "null", "", "Mars"] * 150]
    expected = model.decision(build_rows(values))
    assert len(np.unique(expected)) > len(names)
    assert_allclose(run_export(model, values)[1], expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["b" * 20_000, "." * 500], ids=["long", "repetitive"])
def test_category_too_long_for_a_pattern_is_rejected(name):
    model = margrave.train(build_rows(["a", name] * 10), [0, 1] * 10, categorical="city")
    with pytest.raises(InputError, match="of 'city' is too long"):
        build_onnx_model(model)
