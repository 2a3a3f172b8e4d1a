from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold, StratifiedKFold, TimeSeriesSplit

from margrave.dataset.loading import load_dataset
from margrave.dataset.split import Split
from margrave.dataset.splits import make_folds, make_holdout_fold, make_sampled_folds, resolve_split


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.parametrize(("task", "splitter"), [("classify", StratifiedKFold), ("regress", KFold)])
@given(st.lists(st.integers(0, 4), max_size=40), st.integers(2, 5), st.integers(0, 2**32 - 1))
def test_integer_folds_match_sklearn_shuffled_splitter(task, splitter, labels, fold_count, seed):
    labels = np.array([*labels, 1, 3, 3, 3, 3, 3])
    rows = np.arange(len(labels), dtype=float)[:, None]
    actual = make_folds(load_dataset(rows, labels, task=task), fold_count, seed, [])
    reference = splitter(fold_count, shuffle=True, random_state=seed).split(rows, labels)
    assert [[indices.tolist() for indices in fold] for fold in actual] == [
        [indices.tolist() for indices in fold] for fold in reference
    ]


@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.integers(0, 2**32 - 1))
def test_sampled_folds_are_stratified_and_never_hold_out_a_singleton_class(class_sizes, seed):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    dataset = load_dataset(np.zeros((len(labels), 1)), labels, task="classify")
    folds = make_sampled_folds(dataset, 3, 1000, seed)
    for fold in folds:
        assert sorted([*fold.training, *fold.validation]) == list(range(len(labels)))
        assert set(labels[fold.training]) == set(labels)
    counts = np.array([np.bincount(labels[fold.validation], minlength=len(class_sizes)) for fold in folds])
    counts = counts.reshape(len(folds), len(class_sizes))
    assert counts.sum(axis=0).tolist() == [size if size > 1 else 0 for size in class_sizes]
    assert not folds or (np.ptp(counts, axis=0).max() <= 1 and np.ptp(counts.sum(axis=1)) <= 1)


def test_sampled_folds_oversample_rare_classes_and_skip_zero_weights():
    labels, weights = np.repeat([0, 1], [9900, 100]), np.arange(10_000) % 2
    folds = make_sampled_folds(load_dataset(np.zeros((10_000, 1)), labels, weight=weights), 3, 300, 0)
    rows = np.concatenate([fold.validation for fold in folds])
    assert weights[rows].all() and np.bincount(labels[rows]).tolist() == [297, 30]


def make_dataset(labels, split, task="classify"):
    rows = np.arange(len(labels), dtype=float)[:, None]
    return replace(load_dataset(rows, np.asarray(labels), task=task), split=split)


@given(st.lists(st.integers(0, 30), min_size=10, max_size=80), st.integers(2, 5), st.integers(0, 2**32 - 1))
def test_group_folds_validate_each_row_once_and_keep_groups_whole(groups, fold_count, seed):
    groups = np.array(groups)
    dataset = make_dataset(np.arange(len(groups)) % 2, Split("group", groups=groups))
    folds = make_folds(dataset, fold_count, seed, [])
    assert len(folds) == min(fold_count, len(set(groups)))
    assert sorted(np.concatenate([fold.validation for fold in folds])) == list(range(len(groups)))
    assert all(set(groups[training]).isdisjoint(groups[validation]) for training, validation in folds)


def test_group_folds_are_stratified():
    groups = np.repeat(np.arange(100), 3)
    labels = (groups < 10).astype(int)
    folds = make_folds(make_dataset(labels, Split("group", groups=groups)), 5, 0, [])
    assert [np.bincount(labels[fold.validation]).tolist() for fold in folds] == [[54, 6]] * 5


@given(st.lists(st.integers(0, 30), min_size=10, max_size=80), st.integers(2, 5))
def test_forward_folds_train_on_exactly_the_earlier_rows(times, fold_count):
    times = np.array(times, float)
    dataset = make_dataset(np.arange(len(times)), Split("time", times=times), "regress")
    folds = make_folds(dataset, fold_count, 0, [])
    assert bool(folds) == (len(set(times)) > 1)
    for training, validation in folds:
        assert training.tolist() == np.flatnonzero(times < times[validation].min()).tolist()


def test_forward_folds_match_sklearn_time_series_split():
    times = np.arange(120.0)
    folds = make_folds(make_dataset(times, Split("time", times=times), "regress"), 5, 0, [])
    for fold, expected in zip(folds, TimeSeriesSplit(5).split(times), strict=True):
        assert all(map(np.array_equal, fold, expected, strict=True))


def test_forward_folds_keep_groups_whole():
    times, groups = np.arange(100.0), np.arange(100)
    groups[3] = 95
    folds = make_folds(make_dataset(times, Split("time", times=times, groups=groups), "regress"), 5, 0, [])
    assert {3, 95} <= set(folds[-1].validation) and not any(3 in fold.training for fold in folds)


@pytest.mark.parametrize("kind", ["group", "time"])
def test_sampled_folds_train_on_a_class_that_has_only_one_late_group(kind):
    labels, values = np.append(np.arange(90) % 2, [2] * 10), np.minimum(np.arange(100), 90)
    split = Split("group", groups=values) if kind == "group" else Split("time", times=values.astype(float))
    folds = make_sampled_folds(make_dataset(labels, split), 3, 1000, 0)
    assert [set(labels[fold.training]) for fold in folds] == [{0, 1, 2}] * 3


def test_holdout_is_the_latest_rows_or_whole_groups():
    rows = np.random.default_rng(0).permutation(200)
    latest = make_holdout_fold(Split("time", times=np.arange(200.0)), rows, None, 40, 0)
    assert sorted(latest.validation) == list(range(160, 200)) and sorted(latest.training) == list(range(160))
    training, validation = make_holdout_fold(Split("group", groups=np.arange(200) // 4), rows, None, 40, 0)
    assert (len(training), len(validation)) == (160, 40) and set(training // 4).isdisjoint(validation // 4)


@pytest.mark.parametrize(
    ("split", "expected_kind"),
    [
        (Split("time", times=np.zeros(20)), "shuffle"),
        (Split("time", times=np.zeros(20), groups=np.arange(20) // 2), "group"),
        (Split("time", times=np.arange(20.0) % 2), "shuffle"),  # the early rows are all of one class
        (Split("group", groups=np.zeros(20, int)), "shuffle"),
    ],
)
def test_infeasible_split_is_relaxed_with_a_note(split, expected_kind):
    dataset = resolve_split(make_dataset(np.arange(20) % 2, split))
    assert dataset.split.kind == expected_kind and f"Did not split by {split.kind}" in dataset.notes[-1]
