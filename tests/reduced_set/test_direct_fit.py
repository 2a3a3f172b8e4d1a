"""Reduced-set fits that skip the full exact solve: in memory, from a Parquet directory, and on Dask."""

import os
import signal

import numpy as np
import polars as pl
import pytest

import margrave
from margrave import InputError
from margrave.progress import Progress
from margrave.reduced_set import direct_fit
from margrave.training import exact_fit
from ring_data import make_rings

ROWS, RADIUS, LABELS = make_rings(12_000)
TEST_ROWS, TEST_RADIUS, TEST_LABELS = make_rings(2000, seed=1)
STREAMING_OPTIONS = {"vectors": 6, "memory": "1MB"}


@pytest.fixture
def exact_fit_row_counts(monkeypatch):
    row_counts, original_prepare = [], exact_fit.prepare_training_data

    def record_row_count(dataset, *args):
        row_counts.append(dataset.matrix.shape[0])
        return original_prepare(dataset, *args)

    monkeypatch.setattr(exact_fit, "prepare_training_data", record_row_count)
    return row_counts


@pytest.fixture
def parquet_directory(tmp_path):
    """A Spark-style Parquet directory, partitioned by class."""
    for (label,), rows in (
        pl.DataFrame(ROWS).with_columns(target=LABELS).partition_by("target", as_dict=True).items()
    ):
        (partition_directory := tmp_path / f"target={label}").mkdir()
        for index, chunk in enumerate(rows.drop("target").iter_slices(2500)):
            chunk.write_parquet(partition_directory / f"part-{index}.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README.txt").write_text("Rings")
    return tmp_path


def test_exact_fit_uses_only_subsample(exact_fit_row_counts):
    model = margrave.train(ROWS, LABELS, vectors=8, probability=True)
    approximation, inner_probabilities = model.summary.approximation, model.probabilities(TEST_ROWS)[:, 0]
    assert exact_fit_row_counts == [approximation.exact_rows] == [1000]
    assert (model.alphas.shape[1], model.summary.rows) == (8, 12_000)
    assert (
        approximation.score == pytest.approx((model.predict(TEST_ROWS) == TEST_LABELS).mean(), abs=0.025)
        and approximation.score > 0.91
    )
    uncertain_mask = (inner_probabilities > 0.1) & (inner_probabilities < 0.5)
    assert inner_probabilities[uncertain_mask].mean() == pytest.approx(
        (TEST_LABELS[uncertain_mask] == "inner").mean(), abs=0.08
    )


def test_weights_shift_boundary_and_class_weights_preserve_probabilities():
    labels = make_rings(12_000, class_count=3, noise=0.4)[2]
    sample_weighted = margrave.train(
        ROWS, labels, vectors=6, class_weight="none", weight=np.where(labels == "inner", 6, 1)
    )
    class_weighted = margrave.train(ROWS, labels, vectors=6, class_weight={"inner": 6}, probability=True)
    for model in sample_weighted, class_weighted:
        assert (model.predict(TEST_ROWS) == "inner").mean() > 0.5
    assert class_weighted.probabilities(TEST_ROWS).mean(axis=0) == pytest.approx([0.34, 0.31, 0.35], abs=0.05)


def test_auto_threshold_does_not_overpredict_very_rare_class():
    rows, labels = np.vstack([ROWS[:4000], ROWS[:3] + 6]), np.arange(4003) >= 4000
    assert margrave.train(rows, labels, vectors=4, threshold="auto").predict(TEST_ROWS).mean() < 0.01


def test_regression_and_novelty(exact_fit_row_counts):
    assert np.std(margrave.train(ROWS, RADIUS, vectors=12).predict(TEST_ROWS) - TEST_RADIUS) < 0.17
    novelty = margrave.train(ROWS, task="novelty", nu=0.1, vectors=12)
    assert (novelty.predict(TEST_ROWS) == -1).mean() == pytest.approx(0.1, abs=0.035)
    assert exact_fit_row_counts == [1000, 3000]


def test_tune_returns_reduced_set_model():
    result = margrave.tune(ROWS, LABELS, C=[1, 10], folds=2, vectors=6)
    assert result.model.alphas.shape[1] == 6 and (result.model.predict(TEST_ROWS) == TEST_LABELS).mean() > 0.9


def test_novelty_tuning_excludes_labeled_anomalies_from_reduced_set():
    rows, anomaly_mask = ROWS.copy(), np.arange(12_000) % 8 == 0
    rows[anomaly_mask] = 0.2 * rows[anomaly_mask] + 6
    model = margrave.tune(rows, anomaly_mask, task="novelty", gamma=0.3, folds=2, vectors=12).model
    assert (
        (model.predict(rows[anomaly_mask]) == -1).mean()
        > 0.99
        > 0.15
        > (model.predict(TEST_ROWS) == -1).mean()
    )


def test_streaming_pass_sums_each_row_once(parquet_directory, monkeypatch):
    """Compare the streamed gradient with the gradient of the same rows in memory."""
    passes, original_map = [], direct_fit.map_in_order

    def record_pass(runner, function, shared, chunks, limits, on_result, *args):
        results = []
        original_map(
            runner,
            function,
            shared,
            chunks,
            limits,
            lambda sums: (results.append(sums), on_result(sums)),
            *args,
        )
        rows = direct_fit.LabeledRows.from_arrays(ROWS, (LABELS != "inner").astype(int), None)
        passes.append(
            (
                results,
                shared.supervised.sum_gradients(shared.reduced_set, shared.supervised.build_examples(rows)),
            )
        )

    monkeypatch.setattr(direct_fit, "map_in_order", record_pass)
    model = margrave.train(parquet_directory, **STREAMING_OPTIONS)
    results, in_memory_sums = passes[0]
    assert max(sums.row_count for sums in results) < 1000 and model.summary.rows == 12_000
    for component_index, expected in enumerate(in_memory_sums.gradient):
        assert sum(sums.gradient[component_index] for sums in results) == pytest.approx(
            expected, rel=1e-2, abs=0.05
        )
    assert (model.predict(TEST_ROWS) == TEST_LABELS).mean() > 0.9


def test_streaming_handles_rare_class_and_missing_target_partition(parquet_directory):
    for label, rows in ("rare", TEST_ROWS[:1]), ("__HIVE_DEFAULT_PARTITION__", TEST_ROWS):
        (parquet_directory / f"target={label}").mkdir()
        pl.DataFrame(rows).write_parquet(parquet_directory / f"target={label}" / "part.parquet")
    model = margrave.train(parquet_directory, class_weight="none", **STREAMING_OPTIONS)
    assert (model.classes, model.summary.rows) == (("inner", "middle", "rare"), 12_001)


def test_invalid_parquet_file_error_names_file(parquet_directory):
    with pytest.raises(InputError, match="Set --vectors to a number"):
        margrave.train(parquet_directory, vectors="auto", memory="1MB")
    last_path = parquet_directory / "target=middle" / "part-9.parquet"
    for corrupt_file, message in [
        (lambda: last_path.write_bytes(b"PAR1 cut short"), "cannot be read"),
        (lambda: pl.DataFrame({"other": [1]}).write_parquet(last_path), "differ in the columns"),
        (lambda: pl.DataFrame(TEST_ROWS[:1] * np.inf).write_parquet(last_path), "inf"),
    ]:
        corrupt_file()
        with pytest.raises(InputError, match=rf"part-9\.parquet.*{message}"):
            margrave.train(parquet_directory, **STREAMING_OPTIONS)


def test_cluster_fit_matches_local_after_worker_loss(parquet_directory):
    distributed = pytest.importorskip("distributed")
    scheduler_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs=scheduler_options,
    )

    class WorkerKillingProgress(Progress):
        in_pass = False

        def start_stage(self, name):
            self.in_pass = name.startswith("Pass")

        def update(self, fraction, detail=""):
            if self.in_pass and len(worker_pids) == 2:
                os.kill(worker_pids.pop(), signal.SIGKILL)

    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        worker_pids = list(client.run(os.getpid).values())
        cluster_model = margrave.train(
            parquet_directory, scheduler=client, progress=WorkerKillingProgress(), **STREAMING_OPTIONS
        )
        task_count = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    assert len(worker_pids) == 1 and task_count > 30
    assert cluster_model.version == margrave.train(parquet_directory, threads=2, **STREAMING_OPTIONS).version


@pytest.mark.parametrize("function", ["scandir", "stat"])
def test_unreadable_subdirectory_is_an_error(tmp_path, monkeypatch, function):
    for name in "readable", "private":
        (tmp_path / name).mkdir()
        pl.DataFrame({"x": np.arange(50.0), "target": [0, 1] * 25}).write_parquet(
            tmp_path / name / "0.parquet"
        )
    original = getattr(os, function)

    def deny_access(path, **options):
        if "/private" in str(path).removeprefix(str(tmp_path)):
            raise PermissionError(13, "Permission denied")
        return original(path, **options)

    monkeypatch.setattr(os, function, deny_access)
    with pytest.raises(margrave.InputError, match=r"private.*Permission denied"):
        margrave.train(tmp_path, "target", vectors=5)
