"""Drift between a sliding window of scored rows and the model's training distributions."""

import math
import threading
from collections import deque
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from margrave.arrays import Floats, Matrix, stack_rows
from margrave.drift.distributions import (
    MARGIN_SAMPLE_ROWS,
    MIN_DRIFT_ROWS,
    SIGNIFICANCE_LEVEL,
    compute_cdf,
    compute_drift_margins,
    compute_hellinger_distances,
    compute_histograms,
    project_features,
)
from margrave.drift.periods import compute_within_limits_mask
from margrave.errors import RowError
from margrave.model.model import Model, get_scorer
from margrave.model.parts import Distributions

WINDOW_ROWS = 500
ALERT_THRESHOLD = 0.1
# A row with more stored values occupies several window slots, which bounds the window's memory.
_VALUES_PER_SLOT = 8192
_SCORING_BUDGET_SECONDS, _MIN_SCORED_ROWS = 0.05, 128
_RANDOM_OFFSETS = np.random.default_rng(0).integers(2**62, size=WINDOW_ROWS)


class DriftScores(NamedTuple):
    """Drift scores in [0, 1]. A difference that is not statistically significant scores 0."""

    features: dict[str, float]  # Hellinger distance, by feature name
    # The Kolmogorov-Smirnov distance of the margins; None if they are not monitored.
    decision: float | None


def _sample_rows(matrix: Matrix, sample_size: int) -> Matrix:
    """Return one random row from each of `sample_size` equal ranges of `matrix`, or all rows if it has no more.

    The sample represents sorted rows and, unlike a fixed stride, periodic ones.
    """
    if matrix.shape[0] <= sample_size:
        return matrix
    bounds = np.arange(sample_size + 1) * matrix.shape[0] // max(sample_size, 1)
    return matrix[bounds[:-1] + _RANDOM_OFFSETS[:sample_size] % (bounds[1:] - bounds[:-1])]


def _sample_chunks(chunks: tuple[Matrix, ...]) -> tuple[Matrix, int]:
    """Return a proportional sample of `chunks` that fills at most the window, and its slot count."""
    row_offsets = list(accumulate((chunk.shape[0] for chunk in chunks), initial=0))
    slot_count = max(row_offsets[-1], sum(chunk.size for chunk in chunks) // _VALUES_PER_SLOT)
    sample_offsets = [-(-offset * WINDOW_ROWS // max(slot_count, WINDOW_ROWS)) for offset in row_offsets]
    samples = [
        _sample_rows(chunk, stop - start)
        for chunk, (start, stop) in zip(chunks, pairwise(sample_offsets), strict=True)
    ]
    return stack_rows(samples) if len(samples) > 1 else samples[0], min(slot_count, WINDOW_ROWS)


class DriftMonitor:
    """Buffers the most recent rows, and computes their drift on demand. Thread-safe."""

    def __init__(self, model: Model, reference: Distributions) -> None:
        self._model, self._reference = model, reference
        self._feature_indices = reference.features.astype(np.int64)
        self.feature_names = [model.encoder.features[index].name for index in self._feature_indices.tolist()]
        self._batches: deque[tuple[Matrix, int]] = deque()
        self._slot_count = 0
        self._lock = threading.Lock()
        self._cached_scores: list[DriftScores] = []  # empty until computed for the current window

    @classmethod
    def from_model(cls, model: Model) -> DriftMonitor | None:
        """Return a monitor for `model`, or None if it stores no distributions."""
        return None if model.distributions is None else cls(model, model.distributions)

    def add_rows(self, *chunks: Matrix) -> None:
        """Add the encoded rows of one batch to the window. The caller must not modify `chunks` afterward."""
        matrix = chunks[0]
        slot_count = max(matrix.shape[0], matrix.size // _VALUES_PER_SLOT)
        if len(chunks) > 1 or slot_count > 2 * WINDOW_ROWS:
            matrix, slot_count = _sample_chunks(chunks)
        # A view would keep the whole request body alive.
        if getattr(matrix, "base", None) is not None:
            matrix = matrix.copy()
        with self._lock:
            batches = self._batches
            batches.append((matrix, slot_count))
            self._slot_count += slot_count
            while self._slot_count - batches[0][1] >= WINDOW_ROWS:
                self._slot_count -= batches.popleft()[1]
            self._cached_scores = []

    def get_scores(self) -> DriftScores:
        """Return the current window's drift scores, computing them unless they are cached."""
        with self._lock:
            batches, cached_scores = [matrix for matrix, _ in self._batches], self._cached_scores
        if not cached_scores:
            cached_scores.append(self._compute_scores(batches))
        return cached_scores[0]

    def _compute_scores(self, batches: list[Matrix]) -> DriftScores:
        monitors_decision = len(self._reference.margin_edges) > 0
        if sum(batch.shape[0] for batch in batches) < MIN_DRIFT_ROWS:
            return DriftScores(dict.fromkeys(self.feature_names, 0.0), 0.0 if monitors_decision else None)
        # A shift that began inside the window is weaker over the whole window than over its newer half.
        distances = np.maximum(
            self._compute_feature_drift(self._select_latest_rows(batches, WINDOW_ROWS)),
            self._compute_feature_drift(self._select_latest_rows(batches, WINDOW_ROWS // 2)),
        )
        return DriftScores(
            dict(zip(self.feature_names, distances.tolist(), strict=True)),
            self._compute_decision_drift(batches) if monitors_decision else None,
        )

    def _select_latest_rows(self, batches: list[Matrix], row_count: int) -> Matrix:
        """Return up to `row_count` rows of the latest `batches`. The oldest is sampled, since it may be sorted."""
        samples = []
        for batch in reversed(batches):
            samples.append(_sample_rows(batch, row_count))
            if (row_count := row_count - batch.shape[0]) <= 0:
                break
        return stack_rows(samples)[:, : self._model.encoder.width]

    def _compute_feature_drift(self, matrix: Matrix) -> Floats:
        """Return each feature's Hellinger distance: 0 if not significant, or if within its period limits."""
        reference = self._reference
        values = project_features(self._model.encoder, matrix, self._feature_indices)
        distances = compute_hellinger_distances(
            reference.counts, compute_histograms(reference.edges, values) * len(values)
        )
        if reference.period_limits is not None:
            limits = reference.period_limits[: len(reference.edges)]
            distances[compute_within_limits_mask(limits, reference.edges, values)] = 0.0
        return distances

    def _compute_decision_drift(self, batches: list[Matrix]) -> float | None:
        """Return the margins' Kolmogorov-Smirnov distance: 0 if not significant, None if scoring fails."""
        reference = self._reference
        max_rows = max(
            _MIN_SCORED_ROWS, int(_SCORING_BUDGET_SECONDS / max(get_scorer(self._model).row_seconds, 1e-9))
        )
        try:
            margins = compute_drift_margins(
                self._model, self._select_latest_rows(batches, min(max_rows, WINDOW_ROWS))
            )
        except RowError:
            return None
        cdf = compute_cdf(reference.margin_edges, margins)
        distances = np.maximum(reference.least_shares - cdf, cdf - reference.most_shares)
        if reference.period_limits is not None:
            limits = reference.period_limits[len(reference.edges) :]
            distances[compute_within_limits_mask(limits, reference.margin_edges, margins)] = 0.0
        ks_distance = float(distances.max(initial=0.0))
        reference_row_count = np.clip(reference.counts[:1].sum() or MARGIN_SAMPLE_ROWS, 1, MARGIN_SAMPLE_ROWS)
        variance = (1 / len(margins) + 1 / reference_row_count) / 2
        # The Kolmogorov-Smirnov critical value.
        critical_value = math.sqrt(variance * math.log(2 * len(cdf) / SIGNIFICANCE_LEVEL))
        return ks_distance if ks_distance > critical_value else 0.0
