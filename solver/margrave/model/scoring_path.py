"""Selection of the scoring path. Every path gives the same results, so the choice affects only speed."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from margrave.jit.memory import CPU_CACHE_BYTES
from margrave.jit.simd import get_dtype_lane_count
from margrave.kernels.expansion.evaluator import KernelExpansion
from margrave.kernels.expansion.low_precision import LowPrecisionEvaluator
from margrave.kernels.expansion.small_batch import MAX_SMALL_BATCH_ROWS, WORKSPACE_ROWS
from margrave.kernels.tiles.regions import MIN_REGION_ROWS
from margrave.model.condorcet import CondorcetPredictor
from margrave.model.state import ModelState, get_decision_rule

_FLOAT32_LANES = get_dtype_lane_count(np.float32)
_INT16_SAMPLE_SIZE = 64


class ScoringPath(Enum):
    """A way to compute a batch. The float64 paths are exact. The others screen labels under an error bound."""

    FLOAT64 = auto()
    FLOAT64_SMALL_BATCH = auto()  # packs the support vectors into SIMD lanes, instead of the rows
    FLOAT32 = auto()
    FLOAT32_SMALL_BATCH = auto()
    FLOAT32_REGIONS = auto()  # skips the support vectors that are far from a row
    INT16 = auto()
    CONDORCET = auto()  # evaluates only some class pairs, in int16 where that is usable, else in float32


EXACT_PATHS = ScoringPath.FLOAT64_SMALL_BATCH, ScoringPath.FLOAT64


@dataclass(frozen=True, kw_only=True)
class ScoringThresholds:
    """The thresholds of `PathSelector.select_path`."""

    # A batch this small would leave most SIMD lanes empty.
    max_small_batch_rows: int = MAX_SMALL_BATCH_ROWS
    # The small-batch path adds terms in scalar code, so it suits more rows if each vector has one term.
    max_small_batch_rows_with_few_terms: int = WORKSPACE_ROWS
    # Support vectors of this size are read from main memory, so float32 speeds up even a small batch.
    min_memory_bound_bytes: float = CPU_CACHE_BYTES
    # Screening pays only if the batch fills the SIMD lanes, and its float64 time exceeds a fixed overhead.
    min_screening_rows: int = _FLOAT32_LANES
    min_screening_batch_seconds: float = 1.5e-4
    # Bounding the error costs about this much per row.
    min_screening_row_seconds: float = 5e-8
    # The median error bound over the median |margin|, at a sample of the support vectors, which are closer to
    # the boundary than other rows. With a large C the ratio is high, and most rows would stay uncertified.
    max_float32_error_ratio: float = 1.25
    max_int16_error_ratio: float = 0.7
    min_int16_vectors: float = 256  # to amortize quantizing the rows
    min_region_vectors: float = MIN_REGION_ROWS
    # With three classes, each class's pairs use nearly every support vector.
    min_condorcet_pairs: int = 4
    min_condorcet_speedup: float = 1.0  # estimated, over screening all pairs


class PathSelector:
    """Selects one model's scoring paths, and builds each path's evaluator on first use."""

    def __init__(
        self,
        model: ModelState,
        expansion: KernelExpansion,
        row_seconds: float,
        max_chunk_rows: int,
        thresholds: ScoringThresholds,
    ) -> None:
        self._rule, self._support_vectors = get_decision_rule(model), model.support_vectors
        self._alphas, self._biases = model.alphas, np.array(model.biases)
        self._expansion, self._thresholds = expansion, thresholds
        self._row_seconds, self._max_chunk_rows = row_seconds, max_chunk_rows
        self.is_memory_bound = expansion.center_bytes > thresholds.min_memory_bound_bytes

    def select_path(
        self,
        row_count: int,
        labels_only: bool,
        chunk_rows: int | None = None,
        previous_path: ScoringPath | None = None,
    ) -> ScoringPath:
        """Return the fastest path for a batch of `row_count` rows.

        Args:
            row_count: The size of the whole batch.
            labels_only: Whether only labels are requested, which allows screening.
            chunk_rows: The size of the chunk to compute; by default the largest. It never changes whether
                the path is exact.
            previous_path: The screening path that left these rows uncertified, if any.
        """
        thresholds, expansion = self._thresholds, self._expansion
        if chunk_rows is None:
            chunk_rows = min(row_count, self._max_chunk_rows)

        if not labels_only or row_count == 0:
            should_screen = False
        elif previous_path is not None:  # only int16 is worth a second screening, in float32
            should_screen = (
                row_count >= thresholds.min_screening_rows
                and previous_path in (ScoringPath.INT16, ScoringPath.CONDORCET)
                and self._int16_evaluator is not None
            )
        elif row_count <= thresholds.max_small_batch_rows:
            should_screen = self.is_memory_bound
        else:
            should_screen = (
                row_count >= thresholds.min_screening_rows
                and row_count * self._row_seconds > thresholds.min_screening_batch_seconds
            )

        if not (should_screen and self._can_screen):
            is_small_batch = (
                chunk_rows <= thresholds.max_small_batch_rows
                or (expansion.has_few_terms and chunk_rows <= thresholds.max_small_batch_rows_with_few_terms)
                or expansion.packs_centers
            )
            return ScoringPath.FLOAT64_SMALL_BATCH if is_small_batch else ScoringPath.FLOAT64
        if chunk_rows <= thresholds.max_small_batch_rows:
            return ScoringPath.FLOAT32_SMALL_BATCH
        if previous_path is None:
            if (
                self.condorcet
                and self.condorcet.estimate_speedup(chunk_rows) > thresholds.min_condorcet_speedup
            ):
                return ScoringPath.CONDORCET
            if self._int16_evaluator:
                return ScoringPath.INT16
        return ScoringPath.FLOAT32_REGIONS if self._region_evaluator else ScoringPath.FLOAT32

    def get_evaluator(self, path: ScoringPath) -> LowPrecisionEvaluator:
        """Return the evaluator of a float32 or int16 `path` that `select_path` returned."""
        if path is ScoringPath.INT16 and self._int16_evaluator:
            return self._int16_evaluator
        if path is ScoringPath.FLOAT32_REGIONS and self._region_evaluator:
            return self._region_evaluator
        return self._expansion.float32_evaluator

    @cached_property
    def condorcet(self) -> CondorcetPredictor | None:
        """The Condorcet predictor. None if it does not apply, or is too slow even for the largest chunk."""
        thresholds, expansion = self._thresholds, self._expansion
        has_many_pairs = self._rule.is_one_vs_one and len(self._biases) >= thresholds.min_condorcet_pairs
        if expansion.is_primal or not has_many_pairs:
            return None
        centers = self._int16_evaluator.centers if self._int16_evaluator else expansion.float32_centers
        predictor = CondorcetPredictor(self._alphas, self._biases, len(self._rule.labels), expansion, centers)
        is_faster = predictor.estimate_speedup(self._max_chunk_rows) > thresholds.min_condorcet_speedup
        return predictor if is_faster else None

    @cached_property
    def _can_screen(self) -> bool:
        thresholds, expansion = self._thresholds, self._expansion
        if not (
            self._rule.is_sign_based
            and expansion.supports_float32
            and expansion.kernel_row_seconds > thresholds.min_screening_row_seconds
            and self._max_chunk_rows >= 2 * _FLOAT32_LANES
        ):
            return False
        # A novelty model's support vectors lie on the boundary, so their margins give no scale for the ratio.
        if self._rule.task == "novelty" or self._int16_evaluator:
            return True
        evaluator = self._region_evaluator or expansion.float32_evaluator
        return self._is_accurate(evaluator, _FLOAT32_LANES, thresholds.max_float32_error_ratio)

    @cached_property
    def _int16_evaluator(self) -> LowPrecisionEvaluator | None:
        thresholds = self._thresholds
        if self._expansion.center_count < thresholds.min_int16_vectors:
            return None
        evaluator = self._expansion.make_int16_evaluator()
        if evaluator and self._is_accurate(evaluator, _INT16_SAMPLE_SIZE, thresholds.max_int16_error_ratio):
            return evaluator
        return None

    @cached_property
    def _region_evaluator(self) -> LowPrecisionEvaluator | None:
        if self._expansion.center_count < self._thresholds.min_region_vectors:
            return None
        return self._expansion.make_region_evaluator()

    def _is_accurate(
        self, evaluator: LowPrecisionEvaluator, sample_size: int, max_error_ratio: float
    ) -> bool:
        vectors = self._support_vectors
        margins, error_bounds = evaluator.estimate(vectors[:: vectors.shape[0] // sample_size + 1])
        return bool(np.median(error_bounds) < max_error_ratio * np.median(np.abs(margins)))
