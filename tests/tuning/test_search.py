import math
import threading
from itertools import count
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris, make_blobs
from sklearn.model_selection import LeaveOneOut, PredefinedSplit

import margrave
from fit_helpers import make_column, make_noisy_problem
from margrave import InputError, NotConvergedError
from margrave.parallel import limits
from margrave.parallel import thread_runner as runners
from margrave.training import model_assembly
from margrave.tuning import cross_validation, grid_search, trials

SMALL_GRID = {"C": [1, 10], "gamma": [0.1, 1]}


def get_candidate_scores(result):
    return {(candidate["C"], candidate["gamma"]): candidate["score"] for candidate in result.cells}


def has_note(result, text):
    return any(text in note for note in result.notes)


def test_model_stores_cross_validation_score(tmp_path):
    rows, targets = load_iris(return_X_y=True)
    result = margrave.tune(rows, targets, **SMALL_GRID, folds=3)
    result.model.save(tmp_path / "iris.margrave")
    summary = margrave.load(tmp_path / "iris.margrave").summary
    assert list(result.best) == ["C", "gamma"]
    assert (summary.cross_validation.metric, summary.cross_validation.folds) == ("accuracy", 3)
    assert (
        summary.cross_validation.score
        == result.best_score
        == pytest.approx(np.mean(result.cells[0]["fold_scores"]))
    )
    assert summary.rows == 150
    assert result.out_of_fold().scores["accuracy"] == pytest.approx(result.best_score)


def test_report_cannot_overwrite_input(tmp_path):
    data_path, report_path = tmp_path / "iris.csv", tmp_path / "report.html"
    load_iris(as_frame=True).frame.to_csv(data_path, index=False)
    with pytest.raises(InputError, match="also the input"):
        margrave.tune(data_path, **SMALL_GRID, report=data_path)
    margrave.tune(data_path, **SMALL_GRID, report=report_path)
    assert "<svg" in report_path.read_text(encoding="utf-8") or "<img" in report_path.read_text(
        encoding="utf-8"
    )


def test_result_is_independent_of_thread_count():
    rows, targets = make_noisy_problem(0, 400, 5, "regress")
    serial, parallel = (margrave.tune(rows, targets, **SMALL_GRID, threads=threads) for threads in (1, 5))
    assert serial.cells == parallel.cells
    assert serial.model.version == parallel.model.version


def test_tied_scores_select_simplest_candidate():
    rows, targets = make_blobs(60, centers=[[0, 0], [20, 20]], random_state=0)
    result = margrave.tune(rows, targets, C=[100, 1, 10], gamma=[1, 0.1, 0.5])
    assert set(get_candidate_scores(result).values()) == {1.0}
    assert result.best == {"C": 1, "gamma": 0.1}
    mixed = margrave.tune(rows, targets, C=1, gamma=[0.1, 1], kernel=["rbf", "linear"])
    assert mixed.best == {"C": 1, "kernel": "linear"}
    assert len(mixed.cells) == 3


def test_sorted_rows_are_shuffled():
    x = np.linspace(0, 10, 100)
    assert margrave.tune(x[:, None], np.sin(x), C=10, gamma=5).best_score > 0.95


def test_groups_are_not_split_across_folds():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), 5)
    frame = pd.DataFrame(rng.normal(size=(60, 4))[groups], columns=list("abcd"))
    frame["label"], frame["patient"] = rng.integers(2, size=60)[groups], [f"p{group}" for group in groups]
    leaky = margrave.tune(frame, drop="patient", C=100, gamma=10, split="shuffle")
    grouped = margrave.tune(frame, group="patient", C=100, gamma=10)
    assert leaky.best_score > 0.95 and grouped.best_score < 0.7
    assert [feature.name for feature in grouped.model.encoder.features] == list("abcd")


def test_explicit_grid_is_exhaustive_and_reports_boundary_optimum(monkeypatch):
    monkeypatch.setattr(grid_search, "_MIN_SAMPLE_ROWS", 10)
    x = np.linspace(0, 10, 200)
    result = margrave.tune(x[:, None], np.sin(3 * x), C=10, gamma=[0.01, 0.1, 1, 10])
    assert len(result.cells) == 4 and not any("rows" in candidate for candidate in result.cells)
    assert result.notes == (
        "The best gamma, 10, is on the grid's edge: the largest tried. Try larger values.",
    )


def test_default_grid_extends_past_boundary_optimum():
    x = np.random.default_rng(0).uniform(0, 1, 500)
    result = margrave.tune(x[:, None], np.sin(150 * x), kernel="rbf")
    assert result.best["gamma"] > 64 and result.best_score > 0.95
    assert max(candidate["gamma"] for candidate in result.cells) > result.best["gamma"]
    assert has_note(result, "extended it")


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly", "sigmoid"])
def test_default_grid_adapts_to_data_scale(kernel):
    rows, targets = make_noisy_problem(1, 80, 2, "regress")
    options = {"scale": "none", "kernel": kernel, "epsilon": 0, "folds": 3}
    unscaled = margrave.tune(rows, targets, **options)
    scaled = margrave.tune(rows * 1024, targets * 64, **options)
    assert scaled.best_score == pytest.approx(unscaled.best_score, abs=0.02)
    assert unscaled.best_score > 0.1


def test_large_data_prunes_candidates_on_subsamples(monkeypatch):
    monkeypatch.setattr(grid_search, "_MIN_SAMPLE_ROWS", 200)
    rows, targets = make_noisy_problem(2, 1000, 3)
    result = margrave.tune(rows, targets, folds=3, kernel="rbf")
    full_data_candidates = [candidate for candidate in result.cells if "rows" not in candidate]
    assert has_note(result, "subsamples of 250 rows")
    assert 4 <= len(full_data_candidates) < len(result.cells)
    assert (
        result.best_score
        == full_data_candidates[0]["score"]
        == max(candidate["score"] for candidate in result.cells)
    )
    assert margrave.tune(rows, targets, folds=3, **result.best).best_score == pytest.approx(
        result.best_score, abs=2e-3
    )


def test_explicit_values_are_evaluated_on_all_rows_with_default_other_axis(monkeypatch):
    monkeypatch.setattr(grid_search, "_MIN_SAMPLE_ROWS", 100)
    result = margrave.tune(*make_noisy_problem(2, 500, 3), C=[0.01, 3], folds=2)
    assert {candidate["C"] for candidate in result.cells if "rows" not in candidate} == {0.01, 3}
    assert len({candidate["gamma"] for candidate in result.cells}) > 3


def test_integer_weights_equal_repeated_rows():
    rows, targets = make_noisy_problem(3, 150, 3, "regress")
    weights, fold_indices = np.arange(150) % 3, np.arange(150) % 4
    rows[weights == 0] = 1000
    nonzero_mask, repeat_indices = weights > 0, np.repeat(np.arange(150), weights)
    filtered = margrave.tune(
        rows[nonzero_mask], targets[nonzero_mask], weight=weights[nonzero_mask], **SMALL_GRID
    )
    assert margrave.tune(rows, targets, weight=weights, **SMALL_GRID).cells == filtered.cells
    weighted = margrave.tune(
        rows, targets, weight=weights, folds=PredefinedSplit(fold_indices), tol=1e-8, **SMALL_GRID
    )
    repeated = margrave.tune(
        rows[repeat_indices],
        targets[repeat_indices],
        folds=PredefinedSplit(fold_indices[repeat_indices]),
        tol=1e-8,
        **SMALL_GRID,
    )
    assert get_candidate_scores(weighted) == pytest.approx(get_candidate_scores(repeated), abs=1e-6)


@pytest.mark.parametrize(
    ("metric", "min_score"),
    [("accuracy", 0.98), ("roc_auc_ovr", 0.9), ("neg_log_loss", -1), ("average_precision", 0.9)],
)
def test_single_row_class_may_be_missing_from_fold(metric, min_score):
    rows, targets = make_blobs([1, 40, 40], centers=[[9, 9], [0, 0], [0, 9]], random_state=0)
    result = margrave.tune(rows, np.array(["a", "b", "c"])[targets], C=10, gamma=0.5, metric=metric)
    assert len(result.cells[0]["fold_scores"]) == 5 and result.best_score > min_score
    assert result.model.classes == ("a", "b", "c")
    assert has_note(result, "rare class 'a'")
    assert (result.model.platt is not None) == (metric in ("roc_auc_ovr", "neg_log_loss"))


def test_log_loss_uses_calibrated_models():
    rows, targets = make_noisy_problem(4, 300, 3)
    result = margrave.tune(rows, targets, C=1, gamma=0.3, metric="neg_log_loss")
    assert -result.best_score == pytest.approx(result.out_of_fold().scores["log_loss"], abs=0.02)
    assert -result.best_score < math.log(2)


def test_threshold_affects_scored_labels():
    rows, targets = make_noisy_problem(4, 300, 3)
    low, high = (
        margrave.tune(rows, targets, C=1, gamma=0.3, metric="recall", threshold=threshold)
        for threshold in (0.1, 0.9)
    )
    assert low.best_score > high.best_score + 0.2


def test_folds_with_undefined_metric_are_excluded():
    rows, targets = make_blobs([3, 40], centers=[[9, 9], [0, 0]], random_state=0)
    result = margrave.tune(rows, targets, C=10, gamma=0.5, metric="roc_auc")
    assert result.cells[0]["fold_scores"] == [1, 1, 1]
    assert has_note(result, "Skipped 2 of the 5 folds")


def test_poisson_deviance_requires_positive_predictions():
    x = np.linspace(0, 6, 120)
    counts = np.maximum(np.round(3 * np.sin(x)), 0)
    options = {"task": "regress", "metric": "neg_mean_poisson_deviance", "C": 100, "gamma": 10}
    result = margrave.tune(x[:, None], counts, epsilon=[0, 0.5], **options)
    assert [(candidate["epsilon"], candidate["status"]) for candidate in result.cells] == [
        (0.5, "ok"),
        (0, "not scored"),
    ]


def test_categorical_features_and_missing_values():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"region": rng.choice(["EU", "NA", "AS"], 150), "age": rng.normal(40, 9, 150)})
    frame["class"] = np.where(frame["region"] == "NA", "yes", "no")
    frame.loc[::9, "age"] = np.nan
    result = margrave.tune(frame, **SMALL_GRID)
    assert result.best_score == 1
    assert list(result.model.predict([{"region": "NA", "age": None}])) == ["yes"]


def test_search_continues_after_unconverged_candidate():
    rows, targets = make_column(1, 2, 3, 4, 5), [0, 1, 0, 1, 1]
    result = margrave.tune(rows, targets, kernel="poly", degree=7, gamma=[1e-3, 1000], C=1, scale="none")
    statuses = {candidate["gamma"]: candidate["status"] for candidate in result.cells}
    assert statuses[1e-3] == "ok" and statuses[1000] in ("ok", "not converged")
    assert result.model.summary.converged and has_note(result, "Used 3 folds")


@pytest.mark.parametrize(
    ("options", "status", "reason"),
    [
        ({"nu": [0.1, 0.9], "gamma": 1, "class_weight": "none"}, "infeasible", "allow at most 0.2"),
        ({"C": [1, math.inf], "kernel": "linear"}, "infeasible", "cannot be separated"),
        ({"C": 1, "kernel": "poly", "degree": 9, "gamma": [0.1, 1e30]}, "overflow", "overflows"),
    ],
)
def test_failed_candidate_has_status_and_reason(options, status, reason):
    rows = np.random.default_rng(0).normal(size=(100, 2))
    result = margrave.tune(rows, np.arange(100) % 10 == 0, **options)
    succeeded, failed = result.cells
    assert (succeeded["status"], failed["status"], failed["score"]) == ("ok", status, None)
    assert reason in failed["reason"] and has_note(result, reason)


def test_failed_refit_falls_back_to_next_candidate():
    rows, targets = make_column(0, 1, 2, 3, 4, 10, 0.5), [0, 0, 0, 0, 1, 1, 1]
    folds = [(np.arange(6), [3, 4])]
    result = margrave.tune(rows, targets, kernel="linear", C=[1e-3, math.inf], folds=folds)
    assert result.best == {"C": 1e-3}
    assert result.cells[1]["status"] == "infeasible"


@pytest.fixture
def fake_clock(monkeypatch):
    """A clock that advances by one second for each fit of a candidate to a fold."""
    clock, original_fit = SimpleNamespace(now=0.0), trials._assemble_candidate

    def fit_and_advance_clock(*arguments):
        clock.now += 1
        return original_fit(*arguments)

    monkeypatch.setattr(trials, "_assemble_candidate", fit_and_advance_clock)
    for module in limits, model_assembly, cross_validation, runners, trials:
        monkeypatch.setattr(module, "read_clock", lambda: clock.now)
    return clock


def test_time_limit_returns_best_completed_candidate(fake_clock):
    rows, targets = make_noisy_problem(5, 150, 3)
    grid = {"C": [0.1, 1, 10, 100], "gamma": [0.01, 0.1, 1, 10], "threads": 1}
    result = margrave.tune(rows, targets, **grid, max_time=30)
    assert fake_clock.now == 30
    completed_scores = {
        candidate: score for candidate, score in get_candidate_scores(result).items() if score is not None
    }
    assert {candidate["status"] for candidate in result.cells} == {"ok", "out of time"}
    assert completed_scores.items() <= get_candidate_scores(margrave.tune(rows, targets, **grid)).items()
    assert result.best_score == max(completed_scores.values())
    assert result.model.summary.converged and has_note(result, "time limit")


def test_sufficient_time_limit_completes_all_candidates(fake_clock):
    result = margrave.tune(*make_noisy_problem(5, 150, 3), **SMALL_GRID, threads=1, max_time=21)
    assert {candidate["status"] for candidate in result.cells} == {"ok"} and not has_note(
        result, "time limit"
    )


def test_time_limit_before_first_candidate_raises():
    with pytest.raises(NotConvergedError, match="time limit"):
        margrave.tune(*make_noisy_problem(5, 150, 3), max_time=1e-9)


def test_error_in_one_thread_cancels_others():
    barrier, call_counter = threading.Barrier(2, timeout=30), count()

    def run_task(_, item, limits):
        next(call_counter)
        barrier.wait()
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError
        assert limits.cancel_event.wait(30)
        limits.check_cancelled()

    with pytest.raises(MemoryError):
        runners.ThreadRunner(2).run(run_task, None, range(9), limits.ResourceLimits(), print)
    assert next(call_counter) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"C": []}, "empty list"),
        ({"C": [1, -1]}, "C must be above 0"),
        ({"gamma": [0.1, "wide"]}, "gamma must be"),
        ({"C": range(1, 400), "gamma": range(400)}, "Pass fewer values"),
        ({"epsilon": [0.1, 0.2]}, "epsilon has no effect"),
        ({"nu": [0.99], "class_weight": {0: 9}}, "allow at most"),
        ({"folds": 1}, "into 1 fold"),
        ({"folds": 41}, "40 rows into 41 folds"),
        ({"folds": "five"}, "an integer or a scikit-learn splitter"),
        ({"folds": PredefinedSplit(np.arange(50) % 2)}, "cannot split 40 rows"),
        ({"folds": LeaveOneOut(), "metric": "roc_auc"}, "roc_auc is undefined"),
        ({"task": "novelty", "metric": "neg_log_loss"}, "novelty model lacks"),
        ({"cv": 3}, "no option 'cv'"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(InputError, match=message):
        margrave.tune(*make_noisy_problem(0, 40, 2), **options)


@pytest.mark.parametrize(("name", "min_score"), [("svmguide1", 0.965), ("letter", 0.97)])
def test_accuracy_with_default_options(public_data, name, min_score):
    [train_path], [test_path] = ((public_data / name).glob(f"{split}.*") for split in ("train", "test"))
    assert margrave.evaluate(margrave.tune(train_path).model, test_path).scores["accuracy"] >= min_score
