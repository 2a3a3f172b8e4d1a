"""Mixed numeric and text labels, integer targets, and multi-label targets."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import margrave
from margrave.dataset.evaluation_data import load_evaluation_data
from margrave.dataset.loading import load_dataset
from margrave.errors import InputError

MIXED_LABELS = [1] * 30 + [2] * 30 + [5] * 30 + ["U"] * 6


def build_frame(labels):
    return pd.DataFrame({"x": np.arange(len(labels)) + 0.5, "target": labels})


@pytest.mark.parametrize("container", ["csv", "pandas", "dicts", "array"])
def test_numeric_and_text_labels_are_classes(write_data_file, container):
    frame = build_frame(MIXED_LABELS)
    arguments = {
        "csv": [write_data_file(frame.to_csv(index=False))],
        "pandas": [frame],
        "dicts": [frame.to_dict("records")],
        "array": [frame[["x"]].to_numpy(), MIXED_LABELS],
    }[container]
    dataset = load_dataset(*arguments)
    assert dataset.classes == ("1", "2", "5", "U")
    assert [dataset.classes[index] for index in dataset.targets] == list(map(str, MIXED_LABELS))


@pytest.mark.parametrize("labels", [[5, 1], [5.0, 1.0], ["5", "1"]])
def test_evaluation_matches_numeric_labels_to_text_classes(write_data_file, labels):
    dataset = load_dataset(build_frame(MIXED_LABELS))
    frame = build_frame(labels)
    for data in frame, write_data_file(frame.to_csv(index=False)):
        result = load_evaluation_data(dataset.encoder, data, classes=dataset.classes)
        assert (result.classes, result.targets.tolist()) == (dataset.classes, [2, 0])


def test_mixed_labels_are_predicted(write_data_file):
    model = margrave.train(write_data_file(build_frame(MIXED_LABELS).to_csv(index=False)), C=100, gamma=5)
    assert list(model.predict([{"x": 10}, {"x": 45}, {"x": 75}, {"x": 94}])) == ["1", "2", "5", "U"]


def test_many_numeric_classes_require_explicit_task():
    frame = build_frame([*range(30), *range(30), "U", "U", "U"])
    assert len(load_dataset(frame, task="classify").classes) == 31
    with pytest.raises(InputError, match="'U' is not a finite number"):
        load_dataset(frame)


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([1.5, 2.5] * 20 + ["2.5x"], None),
        ([1.5, 2.5] * 20 + ["unknown"] * 3, None),
        ([1, 2] * 20 + ["l"], None),
        (MIXED_LABELS, "regress"),
    ],
)
def test_text_in_a_numeric_target_is_an_error(labels, task):
    with pytest.raises(InputError, match="is not a finite number"):
        load_dataset(build_frame(labels), task=task)


@pytest.mark.parametrize("labels", [[["a", "b"], ["b", "a"]], [["a"], ["a", "b"]], [[1, 2], [3]]])
def test_multi_label_targets_are_rejected(write_data_file, tmp_path, labels):
    frame = build_frame(labels)
    pl.DataFrame({"x": [0.5, 1.5], "target": labels}).write_parquet(path := tmp_path / "data.parquet")
    features = frame[["x"]].to_numpy()
    for arguments in (
        [path],
        [write_data_file(frame.to_csv(index=False))],
        [frame],
        [build_frame([set(row) for row in labels])],
        [features, labels],
        [features, frame["target"]],
    ):
        with pytest.raises(InputError, match=r"Multi-label .* not supported"):
            load_dataset(*arguments)


@pytest.mark.parametrize("row_count", [60, 6000])
def test_integer_prices_and_counts_are_regression_targets(row_count):
    rng = np.random.default_rng(0)
    for targets in rng.lognormal(13, 0.5, row_count).round(-3), rng.geometric(1 / 190, row_count):
        dataset = load_dataset(build_frame(targets))
        assert (dataset.task, dataset.targets.tolist()) == ("regress", targets.tolist())


@pytest.mark.parametrize("codes", [range(26), range(0, 3000, 100), range(300), range(10_000, 13_000, 10)])
def test_integer_class_codes_require_explicit_task(codes):
    with pytest.raises(InputError, match="--task regress or --task classify"):
        load_dataset(build_frame([*codes] * 5))


def test_interval_labels_are_classes():
    assert load_dataset(build_frame(["[0, 5]", "(5, 10]"])).classes == ("(5, 10]", "[0, 5]")
