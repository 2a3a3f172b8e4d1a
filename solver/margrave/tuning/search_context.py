"""State shared by a search's tasks. A cluster worker receives it once, and populates its own caches."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Matrix
from margrave.dataset import Dataset
from margrave.dataset.sampling import select_rows, subsample_training_rows
from margrave.dataset.splits import Fold, is_forward
from margrave.jit.compiler import read_clock
from margrave.parallel.limits import ResourceLimits
from margrave.training.fit_options import FitOptions
from margrave.training.preprocessing import TrainingData, prepare_training_data
from margrave.tuning.adjustment import FoldDecisions, cross_fit_adjustments
from margrave.tuning.parameter_grid import Candidate
from margrave.tuning.products_cache import MAX_ACTIVE_FOLDS, ProductsCache
from margrave.tuning.relevance import Relevance, apply_relevance, estimate_relevance
from margrave.tuning.search_config import ScoringConfig
from margrave.tuning.trend import drop_trend

# A task holds float64, float32 and packed copies of the rows.
_COPIES_PER_TASK = 3
# Preprocessed folds are cached between rounds, within this fraction of the memory budget.
_FOLD_CACHE_MEMORY_FRACTION, _BYTES_PER_COLUMN = 0.25, 200
# A KKT gap of min(_LOOSE_TOL, epsilon) does not measurably change a fold's score.
_LOOSE_TOL = 0.1


class FoldKey(NamedTuple):
    fold_index: int
    fraction: float  # of the fold's training rows
    # the linear kernel uses different offsets, and other kernels use different inner products
    kernel: str
    skew: bool | None
    relevance_iterations: int
    drops_trend: bool = False

    @classmethod
    def from_candidate(cls, fold_index: int, fraction: float, candidate: Candidate) -> FoldKey:
        return cls(
            fold_index,
            fraction,
            candidate.kernel,
            candidate.skew,
            candidate.relevance_iterations or 0,
            candidate.trend is False,
        )


class PreparedFold(NamedTuple):
    """A fold whose imputation, scaler, relevance and gamma="scale" were fitted to its training rows only."""

    training: TrainingData
    validation_matrix: Matrix  # imputed
    y_true: Array
    weights: Floats


class _LruCache[Result]:
    """A thread-safe LRU cache. Different keys are computed concurrently; requests for the same key wait."""

    def __init__(self, capacity: float = math.inf) -> None:
        self._capacity, self._lock = capacity, threading.Lock()
        self._entries: OrderedDict[FoldKey, tuple[threading.Lock, list[Result]]] = OrderedDict()

    def get_or_compute(
        self, key: FoldKey, compute: Callable[[], Result], should_cache: Callable[[], bool] = lambda: True
    ) -> Result:
        with self._lock:
            entry_lock, cached = self._entries.setdefault(key, (threading.Lock(), []))
            self._entries.move_to_end(key)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        with entry_lock:
            result = cached[0] if cached else compute()
            if not cached and should_cache():
                cached.append(result)
            return result


class SearchContext:
    def __init__(
        self, dataset: Dataset, folds: list[Fold], scoring: ScoringConfig, probability: bool = False
    ) -> None:
        self.dataset, self.folds, self.scoring = dataset, folds, scoring
        # Calibration costs several fits, so enable it for folds only if the metric needs probabilities.
        self.fit_options = replace(
            scoring.fit_options, probability=probability or scoring.metric.response_type == "probabilities"
        )
        # A candidate that failed on one fold is skipped on the others.
        self.failures: dict[tuple[float, Candidate], Any] = {}
        matrix = dataset.matrix
        self._matrix_bytes = matrix.nbytes if isinstance(matrix, np.ndarray) else 12 * matrix.nnz
        fold_bytes = self._matrix_bytes + _BYTES_PER_COLUMN * matrix.shape[1]
        self._fold_cache_capacity = max(
            MAX_ACTIVE_FOLDS, _FOLD_CACHE_MEMORY_FRACTION * self.fit_options.memory_bytes / fold_bytes
        )
        self._relevance_cache = _LruCache[Relevance]()
        self.clear_caches()

    def __reduce__(self) -> tuple[Any, ...]:
        return SearchContext, (self.dataset, self.folds, self.scoring)

    def estimate_task_bytes(self, fraction: float) -> int:
        return int(fraction * _COPIES_PER_TASK * self._matrix_bytes)

    def get_fit_options(self, candidate: Candidate) -> FitOptions:
        fit_options = candidate.apply_to(self.fit_options)
        if not self.scoring.uses_loose_tol:
            return fit_options
        tol = _LOOSE_TOL if candidate.epsilon is None else min(_LOOSE_TOL, candidate.epsilon)
        return replace(fit_options, tol=max(fit_options.tol, tol))

    def get_prepared_fold(self, key: FoldKey, limits: ResourceLimits) -> PreparedFold:
        unweighted_key = key._replace(relevance_iterations=0)
        fold = self._fold_cache.get_or_compute(unweighted_key, partial(self._prepare_fold, unweighted_key))
        return fold._replace(
            training=apply_relevance(fold.training, self._get_relevance(key, limits), self.fit_options)
        )

    def _get_relevance(self, key: FoldKey, limits: ResourceLimits) -> Relevance | None:
        def estimate() -> Relevance:
            data = self.get_prepared_fold(key._replace(relevance_iterations=0), limits).training
            previous = self._get_relevance(
                key._replace(relevance_iterations=key.relevance_iterations - 1), limits
            )
            return estimate_relevance(data, self.dataset, self.fit_options, limits, previous)

        key = key._replace(kernel="laplacian")
        # Do not cache the result of a pilot fit that timed out.
        return (
            self._relevance_cache.get_or_compute(key, estimate, lambda: read_clock() < limits.deadline)
            if key.relevance_iterations
            else None
        )

    def _prepare_fold(self, key: FoldKey) -> PreparedFold:
        fold = self.folds[key.fold_index]
        rows = subsample_training_rows(self.dataset, fold.training, key.fraction, self.fit_options.seed)
        skew = self.fit_options.skew if key.skew is None else key.skew
        fit_options = replace(self.fit_options, kernel=key.kernel, gamma="scale", skew=skew, threads=1)
        training = prepare_training_data(select_rows(self.dataset, rows), fit_options)
        if key.drops_trend:
            training = drop_trend(training, self.dataset, fit_options)
        validation = select_rows(self.dataset, fold.validation)
        imputed_matrix = training.encoder.transform(validation.matrix)
        return PreparedFold(
            training, imputed_matrix, np.asarray(validation.targets), validation.get_sample_weights()
        )

    def build_fold_decisions(self, decisions: Sequence[Floats]) -> list[FoldDecisions]:
        """Pair each fold's `decisions` with its validation targets and weights."""
        y_true, weights = np.asarray(self.dataset.targets), self.dataset.get_sample_weights()
        if self.dataset.classes:
            y_true = y_true == y_true[weights > 0].max()
        return [
            FoldDecisions(values, y_true[fold.validation], weights[fold.validation])
            for fold, values in zip(self.folds, decisions, strict=True)
        ]

    def compute_adjusted_scores(self, decisions: Sequence[Floats]) -> tuple[float, ...]:
        """Score each fold after applying the adjustment fitted to the other folds."""
        folds, scores = self.build_fold_decisions(decisions), []
        adjustments = cross_fit_adjustments(
            folds, self.scoring.positive_index, is_forward(self.dataset.split)
        )
        for fold, (slope, shift) in zip(folds, adjustments, strict=True):
            y_true, y_pred = fold.y_true, fold.decisions * slope + shift
            if self.dataset.classes:
                y_true, y_pred = y_true.astype(np.int64), (y_pred > 0).astype(np.int64)
            scores.append(self.scoring.metric.score(y_true, y_pred, fold.weights))
        return tuple(scores)

    def clear_caches(self) -> None:
        self._fold_cache = _LruCache[PreparedFold](self._fold_cache_capacity)
        self.products = ProductsCache(self.fit_options)
