"""Encoder fitting, and the privacy of the public schema and example."""

import msgspec
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from margrave.dataset.loading import load_dataset
from margrave.encoding import Encoder, Feature

RNG = np.random.default_rng(0)
ROW_COUNT = 301


def fit_and_transform(frame, **options):
    dataset = load_dataset(frame, task="novelty", **options)
    encoder = dataset.encoder.fit(dataset.matrix)
    return encoder, encoder.transform(dataset.matrix)


@pytest.mark.parametrize("container", [np.array, csr_array])
def test_asinh_applies_only_to_skewed_columns_and_preserves_zero(container):
    skewed_values = RNG.lognormal(3, 1.5, ROW_COUNT) * (RNG.random(ROW_COUNT) < 0.8)
    table = np.column_stack([RNG.normal(size=ROW_COUNT), skewed_values, RNG.random(ROW_COUNT) < 0.05])
    matrix = container(table)
    encoder = Encoder.create_numeric(3).fit(matrix, skew=True)
    median = np.median(skewed_values)
    scale = np.quantile(abs(skewed_values - median)[skewed_values != median], 0.5, method="lower")
    expected = table.copy()
    expected[:, 1] = np.arcsinh((skewed_values - median) / scale) + np.arcsinh(median / scale)
    actual = csr_array(encoder.encode(matrix).matrix).toarray()
    np.testing.assert_allclose(actual, expected, atol=1e-12)
    np.testing.assert_allclose(encoder.inverse_transform_column(1, actual[:, 1]), skewed_values, atol=1e-9)
    np.testing.assert_array_equal(csr_array(matrix).toarray(), table)
    assert not actual[skewed_values == 0, 1].any()
    assert not encoder.is_identity
    assert not Encoder.create_numeric(3).fit(matrix).skewed


def make_people_frame():
    ages = RNG.integers(18, 80, ROW_COUNT)
    return pd.DataFrame(
        {
            "city": [f"town{row % 40}" for row in range(ROW_COUNT)],
            "illness": ["secret"] * 2 + ["flu", "none", "flu"] * 99 + ["flu"] * 2,
            "age": ages,
            "retired": (ages > 50).astype(int),
            "pension": np.where(ages > 50, RNG.uniform(500, 900, ROW_COUNT).round(2), 0),
            "term": RNG.choice([36, 60], ROW_COUNT),
            "joined": pd.Timestamp("2020") + pd.to_timedelta(RNG.integers(0, 900, ROW_COUNT), unit="D"),
        }
    )


def test_example_is_plausible_and_differs_from_training_rows():
    frame = make_people_frame()
    example = fit_and_transform(frame)[0].get_example()
    assert type(example["age"]) is int
    assert example["retired"] == (example["age"] > 50) == (example["pension"] > 0)
    assert example["term"] in (36, 60)
    assert frame.joined.min() <= pd.Timestamp(example["joined"]) <= frame.joined.max()
    public_frame = frame.drop(columns="city").astype({"joined": str})
    assert not (public_frame == pd.Series(example)[public_frame.columns]).all(axis=1).any()


@pytest.mark.parametrize("has_training_counts", [True, False])
def test_public_schema_omits_rare_categories_high_cardinality_and_vocabulary(has_training_counts):
    frame = make_people_frame().assign(note=[f"the codeword is zebra{row}" for row in range(ROW_COUNT)])
    encoder, rows = fit_and_transform(frame, categorical="illness")
    if not has_training_counts:  # As in format 1, whose example may contain any category.
        encoder = msgspec.structs.replace(encoder, common=None, typical=encoder.typical | {0: 3.0, 1: 2.0})
    schema = encoder.build_public_schema(rows)
    assert [feature.categories for feature in schema.features[:2]] == [(), ("flu", "none")]
    assert not any(word in repr(schema) for word in ("town", "secret", "zebra", "codeword"))
    assert encoder.encode([schema.example]).matrix.shape == (1, encoder.width)


def test_private_categories_keep_their_index_in_column_names():
    encoder, rows = fit_and_transform(make_people_frame()[["illness"]], categorical="illness")
    assert encoder.build_public_schema(rows).column_names == ["illness=flu", "illness=none", "illness=#2"]


@pytest.mark.parametrize(
    "overrides",
    [
        {"width": 3},
        {"skewed": {2: (0, 1)}},
        {"skewed": {0: (0, 0)}},
        {"idf": {0: (1.0,)}},
        {"typical": {0: 5.0}},
    ],
)
def test_decoding_rejects_inconsistent_fields(overrides):
    fields = msgspec.to_builtins(Encoder(2, (Feature("c", "category", ("a", "b")),)))
    with pytest.raises(msgspec.ValidationError, match="fields are inconsistent"):
        msgspec.json.decode(msgspec.json.encode(fields | overrides), type=Encoder)


def make_patients_frame(row_count, seed):
    rng = np.random.default_rng(seed)
    birth_dates = pd.Timestamp("1950") + pd.to_timedelta(rng.choice(9000, row_count, replace=False), unit="D")
    ages = 20 + rng.choice(60, row_count, replace=False)
    return pd.DataFrame({"born": birth_dates, "age": ages, "scan": list(rng.random((row_count, 3)))})


@pytest.mark.parametrize("row_count", [2, 4, 5, 9, 40])
@pytest.mark.parametrize("seed", range(5))
def test_example_contains_no_value_unique_to_one_row(row_count, seed):
    frame = make_patients_frame(row_count, seed)
    encoder, matrix = fit_and_transform(frame)
    example = encoder.build_public_schema(matrix).example
    assert pd.Timestamp(example["born"]) not in set(frame.born)
    assert example["age"] not in set(frame.age)
    assert encoder.encode([example]).matrix.shape == (1, encoder.width)


def test_example_is_independent_of_data_below_five_rows():
    assert (
        fit_and_transform(make_patients_frame(4, 0))[0].get_example()
        == fit_and_transform(make_patients_frame(4, 1))[0].get_example()
    )
    sparse_matrices = [csr_array(np.eye(20)[start : start + 4] * start) for start in (3, 9)]
    assert (
        fit_and_transform(sparse_matrices[0])[0].get_example()
        == fit_and_transform(sparse_matrices[1])[0].get_example()
    )


def test_example_redacts_feature_present_in_one_row():
    frame = make_patients_frame(40, 0).assign(dose=[17.0, *[None] * 39], scan=[[0.25, 0.5], *[None] * 39])
    example = fit_and_transform(frame)[0].get_example()
    assert (example["dose"], example["scan"]) == (None, [0, 0])
