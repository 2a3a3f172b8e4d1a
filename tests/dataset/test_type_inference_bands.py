"""Numeric columns that contain open-ended ranges (bands), such as "<18" or "65plus"."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import margrave
from margrave.dataset.loading import load_dataset
from margrave.errors import InputError

AGES = [str(age) for age in range(18, 65)] * 2


def load_column(values, **options):
    return load_dataset(pl.DataFrame({"age": values}), task="novelty", **options)


@pytest.mark.parametrize(
    ("lower", "upper"),
    [
        ("under18", "64plus"),
        ("<18", ">64"),
        ("Less than 18", "64 or more"),
        ("below_18", "64+"),
        ("≤ 18", "Over 64"),
    ],
)
@pytest.mark.parametrize("repeat_count", [1, 30])
def test_band_is_encoded_one_step_beyond_its_bound(lower, upper, repeat_count):
    matrix = load_column([lower, upper] * repeat_count + AGES).matrix
    assert matrix[:, 0].tolist() == [17, 65] * repeat_count + [int(age) for age in AGES]


@pytest.mark.parametrize("decimal", [".", ","])
def test_detection_limit_is_encoded_one_step_below_its_bound(decimal):
    values = [text.replace(".", decimal) for text in ["<0.5", *(f"{n / 10:.1f}" for n in range(5, 60))]]
    assert load_column(values).matrix[:3, 0] == pytest.approx([0.4, 0.5, 0.6])


@pytest.mark.parametrize(
    "values",
    [
        ["21", "26", "31", "36", "41", "46"] * 30 + ["50plus", "below21"] * 4,
        ["0", "1", "2"] * 100 + ["3+"],
        ["0", "1", "2"] * 100 + ["3-5", "6+"] * 3,
    ],
)
def test_low_cardinality_ordinal_scale_is_categorical(values):
    assert load_column(values).encoder.features[0].type == "category"


@pytest.mark.parametrize("typo", ["4O", "about 20", "12x", "3-5", "1e999"])
@pytest.mark.parametrize("values", [AGES, [*AGES, *["65plus"] * 30], ["0", "1", "2"] * 100 + ["3+"]])
def test_invalid_cell_error_includes_its_value(values, typo):
    with pytest.raises(InputError, match=f"'{typo}' is not a finite number"):
        load_column([*values, typo])


def test_loaded_model_encodes_bands_identically_in_every_container(tmp_path):
    ages = ["under18"] * 9 + AGES + ["65plus"] * 9
    labels = ["young"] * 9 + ["young" if int(age) < 40 else "old" for age in AGES] + ["old"] * 9
    margrave.train(pl.DataFrame({"age": ages, "target": labels})).save(tmp_path / "model.margrave")
    model = margrave.load(tmp_path / "model.margrave")
    texts = ["Under 18", "25", "65plus", ">70"]
    (tmp_path / "rows.csv").write_text("\n".join(["age", *texts]))
    for rows in tmp_path / "rows.csv", pd.DataFrame({"age": texts}), [{"age": text} for text in texts]:
        np.testing.assert_array_equal(model.encoder.encode(rows).matrix[:, 0], [17, 25, 66, 71])
        assert list(model.predict(rows)) == ["young", "young", "old", "old"]


@pytest.mark.parametrize("rows", [[["65plus"]], pl.DataFrame({"age": ["65plus"]})])
def test_model_trained_without_bands_rejects_bands(rows):
    with pytest.raises(InputError, match="65plus"):
        load_column(AGES).encoder.encode(rows)
