"""Prometheus metrics. Label values come from the service and its models, never from a client."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version

import numpy as np
import prometheus_client as prometheus
from prometheus_client.metrics import MetricWrapperBase

from margrave.arrays import Matrix
from margrave.drift.monitor import DriftMonitor
from margrave.model import Model, ScoreResult

prometheus.disable_created_metrics()

DURATION_BUCKETS = (
    *(5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3),
    *(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30),
)
SIZE_BUCKETS = tuple(4**power for power in range(9))
MAX_FEATURE_LABELS = 200
MAX_DRIFT_LABELS = 20  # Applies to models with over `MAX_FEATURE_LABELS` features.
MODEL_LABELS = ["model"]


class Metrics:
    """The metrics of one application, in a separate Prometheus registry."""

    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        for collector in prometheus.PROCESS_COLLECTOR, prometheus.PLATFORM_COLLECTOR, prometheus.GC_COLLECTOR:
            self.registry.register(collector)
        counter = partial(prometheus.Counter, namespace="margrave", registry=self.registry)
        gauge = partial(prometheus.Gauge, namespace="margrave", registry=self.registry)
        size_histogram = partial(
            prometheus.Histogram, namespace="margrave", registry=self.registry, buckets=SIZE_BUCKETS
        )
        duration_histogram = partial(size_histogram, unit="seconds", buckets=DURATION_BUCKETS)

        self.request_duration = duration_histogram(
            "request_duration", "Time from request headers to response", ["route", "status", *MODEL_LABELS]
        )
        self.get_duration_series = cache(self.request_duration.labels)
        self.rejected_requests = counter("refusals", "Rejected requests", ["reason", *MODEL_LABELS])
        self.ready = gauge("ready", "1 while /readyz succeeds")
        self.requests_in_flight = gauge("requests_in_flight", "Running and queued requests")
        self.bytes_in_flight = gauge("bytes_in_flight", "Memory reserved by requests in flight")
        self.backlog = gauge("backlog_seconds", "Estimated time to finish the admitted requests")
        self.reloads = counter(
            "reloads", "Model loads after startup, and failed loads at startup", ["result"]
        )
        self.store_unreachable = gauge("store_unreachable", "1 while the model store is unreachable")
        gauge("build_info", "The version of Margrave", ["version"]).labels(version("margrave")).set(1)

        self.version_changes = counter("version_changes", "Changes of the served version", MODEL_LABELS)
        self.feature_drift = gauge(
            "feature_drift", "Drift of recent values from the training data", [*MODEL_LABELS, "feature"]
        )
        self.decision_drift = gauge(
            "decision_drift", "Drift of recent decision values from training", MODEL_LABELS
        )
        self.explained_rows = counter("explained_rows", "Rows explained", MODEL_LABELS)
        self.info = gauge(
            "model_info", "The version being served", [*MODEL_LABELS, "version", "task", "kernel"]
        )
        self.support_vectors = gauge("support_vectors", "Support vectors of the model", MODEL_LABELS)
        self.loaded_at = gauge("model_loaded_timestamp_seconds", "When this version was loaded", MODEL_LABELS)
        self.load_failed = gauge(
            "model_file_refused", "1 while the model's file cannot be loaded", MODEL_LABELS
        )
        self.kernel_duration = duration_histogram("kernel_duration", "Time to score one batch", MODEL_LABELS)
        self.batch_rows = size_histogram("batch_rows", "Rows scored in one batch", MODEL_LABELS)
        self.batch_requests = size_histogram("batch_requests", "Requests in one batch", MODEL_LABELS)
        self.rows = counter("rows", "Rows scored", MODEL_LABELS)
        self.out_of_support_rows = counter(
            "far_rows", "Out-of-support rows, predicted from the bias alone", MODEL_LABELS
        )
        self.predictions = counter("predictions", "Predictions of each class", [*MODEL_LABELS, "class"])
        self.imputed_values = counter("filled_cells", "Imputed missing values", [*MODEL_LABELS, "feature"])
        self.unseen_categories = counter(
            "unseen_categories", "Categories not seen in training", [*MODEL_LABELS, "feature"]
        )
        # Initialize each series to 0, so that rate() detects its first increment.
        for result in ("success", "failure"):
            self.reloads.labels(result)

    def remove_model_series(self, name: str) -> None:
        for metric in vars(self).values():
            if isinstance(metric, MetricWrapperBase):
                with suppress(ValueError):  # The metric has no `model` label.
                    metric.remove_by_labels({"model": name})
        self.get_duration_series.cache_clear()


class ModelMetrics:
    """The cached series of one model. The constructor exports the model's version in `model_info`."""

    def __init__(self, metrics: Metrics, name: str, model: Model) -> None:
        self._drift_monitor = DriftMonitor.from_model(model)
        for metric in metrics.info, metrics.feature_drift, metrics.decision_drift:
            metric.remove_by_labels({"model": name})
        for reason in ("malformed", "too_large", "invalid", "overloaded"):
            metrics.rejected_requests.labels(reason, name)
        metrics.info.labels(name, model.version, model.task, model.kernel.name).set(1)
        metrics.support_vectors.labels(name).set(model.support_vectors.shape[0])
        metrics.loaded_at.labels(name).set_to_current_time()
        self._metrics, self._name = metrics, name
        self._has_feature_labels = len(model.encoder.features) <= MAX_FEATURE_LABELS
        self._kernel_duration = metrics.kernel_duration.labels(name)
        self._batch_rows = metrics.batch_rows.labels(name)
        self._batch_requests = metrics.batch_requests.labels(name)
        self._rows = metrics.rows.labels(name)
        self._out_of_support_rows = metrics.out_of_support_rows.labels(name)
        self.explained_rows = metrics.explained_rows.labels(name)
        self._is_novelty = model.task == "novelty"
        classes = (-1, 1) if self._is_novelty else model.classes or ()
        self._prediction_counters = [metrics.predictions.labels(name, label) for label in classes]

    def record_drift_rows(self, *chunks: Matrix) -> None:
        """Add scored rows to the drift window. `chunks` must hold whole requests: a slice is a biased sample."""
        if self._drift_monitor and chunks:
            self._drift_monitor.add_rows(*chunks)

    def record_batch(self, result: ScoreResult, request_count: int, seconds: float) -> None:
        row_count = len(result.arrays[0])
        self._kernel_duration.observe(seconds)
        self._batch_rows.observe(row_count)
        self._batch_requests.observe(request_count)
        self._rows.inc(row_count)
        if result.far:
            self._out_of_support_rows.inc(result.far)
        if self._prediction_counters and result.outcomes is not None:
            class_counts = np.bincount(result.outcomes > 0 if self._is_novelty else result.outcomes)
            for counter, count in zip(self._prediction_counters, class_counts.tolist(), strict=False):
                if count:
                    counter.inc(count)

    def update_drift_gauges(self) -> None:
        """Compute the drift gauges. Called once per scrape, not per batch."""
        if self._drift_monitor is None:
            return
        feature_drifts, decision_drift = self._drift_monitor.get_scores()
        if not self._has_feature_labels:
            feature_drifts = dict(Counter(feature_drifts).most_common(MAX_DRIFT_LABELS))
            self._metrics.feature_drift.remove_by_labels({"model": self._name})
        for feature, drift in feature_drifts.items():
            self._metrics.feature_drift.labels(self._name, feature).set(drift)
        if decision_drift is not None:
            self._metrics.decision_drift.labels(self._name).set(decision_drift)

    def record_input_warnings(
        self, imputed_counts: Mapping[str, int], unseen_counts: Mapping[str, int]
    ) -> None:
        for metric, counts in (
            (self._metrics.imputed_values, imputed_counts),
            (self._metrics.unseen_categories, unseen_counts),
        ):
            for feature, count in counts.items():
                metric.labels(self._name, feature if self._has_feature_labels else "*").inc(count)
