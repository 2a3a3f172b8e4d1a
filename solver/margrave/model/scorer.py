"""Multithreaded scoring of encoded rows in memory-bounded chunks, with certified low-precision screening."""

import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Indices, Matrix, slice_rows
from margrave.errors import RowError
from margrave.jit.compiler import jit
from margrave.jit.simd import get_dtype_lane_count, round_up
from margrave.kernels.expansion.evaluator import KernelExpansion
from margrave.kernels.expansion.small_batch import MAX_SMALL_BATCH_ROWS
from margrave.model.decision_rule import UNDECIDED, Outputs
from margrave.model.probabilities import COUPLING_BYTES
from margrave.model.scoring_path import EXACT_PATHS, PathSelector, ScoringPath, ScoringThresholds
from margrave.model.state import ModelState, get_decision_rule
from margrave.model.voting import VOTE_SECONDS
from margrave.parallel.thread_pool import parallel_map, plan_chunks, split_range

RowIndices = range | Indices  # indices into the caller's batch

PREDICT_ONLY: Outputs = ("predict",)
_FLOAT32_LANES, _FLOAT64_LANES = get_dtype_lane_count(np.float32), get_dtype_lane_count(np.float64)
# Reached only with hundreds of classes, since each class pair has a margin.
_MAX_CHUNK_BYTES = 2**26
_COUPLING_SECONDS = 2e-8  # per element of the class_count x class_count matrix
_SCREENING_CHUNK_SECONDS = 0.01
_OUT_OF_SUPPORT_FRACTION = 1e-9
_EMPTY_COUNTS: Mapping[str, int] = {}
_DEFAULT_THRESHOLDS = ScoringThresholds()


class ScoreResult(NamedTuple):
    """The result of `Model.score`: the requested outputs, and counts of input anomalies."""

    arrays: list[Array]  # one per requested output, each with row_count rows
    # Class indices, regression values, or 1 and -1. None unless "predict" was requested.
    outcomes: Array | None
    # The count of out-of-support rows, for which a local kernel's margins equal the biases.
    far: int = 0
    filled: Mapping[str, int] = _EMPTY_COUNTS  # imputed value count by feature name
    # By feature name, the count of unseen categories and of texts with no known term.
    unseen: Mapping[str, int] = _EMPTY_COUNTS
    # By feature name, the count of dates outside the training range.
    out_of_range: Mapping[str, int] = _EMPTY_COUNTS


ScoreFunction = Callable[[Matrix, RowIndices], ScoreResult]


@jit
def _count_rows_near_biases(margins: Floats, biases: Floats, threshold: float) -> int:
    """Count the columns of `margins` (subproblem_count, row_count) within `threshold` of every bias."""
    count = 0
    for row in range(margins.shape[1]):
        subproblem = 0
        while subproblem < len(biases) and abs(margins[subproblem, row] - biases[subproblem]) < threshold:
            subproblem += 1
        count += subproblem == len(biases)
    return count


def _concatenate_results(results: list[ScoreResult]) -> ScoreResult:
    if len(results) == 1:
        return results[0]
    arrays, outcomes, out_of_support_counts, *_ = zip(*results, strict=True)
    return ScoreResult(
        [np.concatenate(output_chunks) for output_chunks in zip(*arrays, strict=True)],
        None if outcomes[0] is None else np.concatenate(outcomes),
        sum(out_of_support_counts),
    )


class Scorer:
    """Scores encoded rows for one model, and estimates the time and memory that scoring takes.

    Attributes:
        row_seconds: The estimated single-core time to score one row.
        probability_seconds: The time per row that probabilities add to `row_seconds`.
        row_bytes: The working memory to score one row.
    """

    def __init__(self, model: ModelState, thresholds: ScoringThresholds = _DEFAULT_THRESHOLDS) -> None:
        scaler, self.rule, self._encoder = model.scaler, get_decision_rule(model), model.encoder
        self._biases = np.array(model.biases)
        self._expansion = KernelExpansion(
            model.kernel, model.support_vectors, model.alphas, scaler.offset, scaler.scale, model.biases
        )
        self._out_of_support_threshold = (
            _OUT_OF_SUPPORT_FRACTION * np.abs(model.alphas.data).max(initial=0.0) * model.kernel.is_local
        )
        class_count, subproblem_count = len(model.classes or ()), len(model.biases)
        self.row_seconds = self._expansion.row_seconds + (subproblem_count - 1) * VOTE_SECONDS
        coupling_elements = (
            class_count**2 if model.platt is not None and subproblem_count > class_count else 0
        )
        postprocessing_bytes = 9 * subproblem_count + 64 * class_count  # a copy of the margins, and the votes
        self.row_bytes = self._expansion.row_bytes + postprocessing_bytes + COUPLING_BYTES * coupling_elements
        # Each strip of rows stores its own sums and error bounds. A wide strip may span a whole chunk.
        self._lane_bytes = 16 * subproblem_count
        if self._expansion.strip_rows > _FLOAT32_LANES:
            self.row_bytes, self._lane_bytes = self.row_bytes + self._lane_bytes, 0
        self.probability_seconds = _COUPLING_SECONDS * coupling_elements
        # SIMD lanes use memory even when they hold no row.
        max_rows_with_strip = (_MAX_CHUNK_BYTES - _FLOAT32_LANES * self._lane_bytes) // self.row_bytes
        max_unscreened_rows = min(_MAX_CHUNK_BYTES // self.row_bytes, 2 * _FLOAT32_LANES - 1)
        row_capacity = max(max_rows_with_strip, max_unscreened_rows)
        self._max_chunk_rows = row_capacity // _FLOAT64_LANES * _FLOAT64_LANES or max(
            1, min(row_capacity, MAX_SMALL_BATCH_ROWS)
        )
        # Chunks this small use the small-batch path, which sums the pairs without SIMD.
        if self._max_chunk_rows <= MAX_SMALL_BATCH_ROWS:
            self.row_seconds *= 4
        self.selector = PathSelector(
            model, self._expansion, self.row_seconds, self._max_chunk_rows, thresholds
        )

    def score(
        self, matrix: Matrix, outputs: Outputs, threads: int | None, count_out_of_support: bool
    ) -> ScoreResult:
        """Return `outputs` for the encoded `matrix`. Labels alone may be screened in low precision."""
        all_indices = range(matrix.shape[0])
        path = self.selector.select_path(len(all_indices), outputs == PREDICT_ONLY)
        if path in EXACT_PATHS:
            return self._score_exactly(path, matrix, all_indices, outputs, threads, count_out_of_support)

        # Each path receives only the rows that the previous one left undecided.
        threshold = self._out_of_support_threshold * count_out_of_support
        outcomes = self._screen_in_chunks(None, matrix, all_indices, threads, threshold)
        pending_indices, out_of_support_count = (outcomes == UNDECIDED).nonzero()[0], 0
        while len(pending_indices):
            previous_path = path
            path = self.selector.select_path(len(pending_indices), True, previous_path=previous_path)
            if path in EXACT_PATHS:
                result = self._score_exactly(
                    path, matrix, pending_indices, outputs, threads, count_out_of_support
                )
                assert result.outcomes is not None
                outcomes[pending_indices], out_of_support_count = result.outcomes, result.far
                break
            outcomes[pending_indices] = self._screen_in_chunks(
                previous_path, matrix, pending_indices, threads, threshold
            )
            pending_indices = pending_indices[outcomes[pending_indices] == UNDECIDED]
        return ScoreResult([self.rule.decode_labels(outcomes)], outcomes, out_of_support_count)

    def screen(self, path: ScoringPath, rows: Matrix, out_of_support_threshold: float = 0.0) -> Indices:
        """Return the outcomes of `rows` from the low-precision `path`.

        A row is UNDECIDED if its outcome is not certified, or if all of its margins may be within
        `out_of_support_threshold` of the biases.
        """
        if path is ScoringPath.CONDORCET and (condorcet := self.selector.condorcet):
            return condorcet.predict_winners(rows, out_of_support_threshold)
        evaluator = self.selector.get_evaluator(path)
        margins, error_bounds = evaluator.estimate(rows, path is ScoringPath.FLOAT32_SMALL_BATCH)
        outcomes, certified_mask = self.rule.certify_outcomes(margins, error_bounds)
        if out_of_support_threshold:
            margins -= self._biases[:, None]
            error_bounds += out_of_support_threshold
            certified_mask &= (np.abs(margins, out=margins) > error_bounds).any(axis=0)
        return np.where(certified_mask, outcomes, UNDECIDED)

    def compute_margins(self, matrix: Matrix, threads: int | None = None) -> Floats:
        """Return the margins of the encoded `matrix`, with shape (row_count, subproblem_count)."""
        return self.score(matrix, ("margins",), threads, count_out_of_support=False).arrays[0]

    def postprocess_margins(
        self, margins: Floats, outputs: Outputs, count_out_of_support: bool
    ) -> ScoreResult:
        """Return `outputs` for `margins` of shape (row_count, subproblem_count)."""
        arrays, outcomes = self.rule.compute_outputs(margins, outputs)
        return ScoreResult(
            arrays, outcomes, self._count_out_of_support_rows(margins) if count_out_of_support else 0
        )

    def _count_out_of_support_rows(self, margins: Floats) -> int:
        return _count_rows_near_biases(
            np.ascontiguousarray(margins.T), self._biases, self._out_of_support_threshold
        )

    def try_fast_margins(self, rows: Any) -> Floats | None:
        """Return a small float array's margins; None if it needs encoding, imputation or validation."""
        if type(rows) is not np.ndarray or rows.shape not in self._fast_path_shapes or rows.dtype.kind != "f":
            return None
        margins, is_finite = self._expansion.small_batch_evaluator.evaluate(rows)
        return margins.T if is_finite else None

    def estimate_working_bytes(self, row_count: int) -> int:
        """Bound one thread's memory for `row_count` rows, excluding the input, its copy and the outputs."""
        chunk_rows = min(row_count, self._max_chunk_rows)
        if chunk_rows <= MAX_SMALL_BATCH_ROWS:
            return self.row_bytes * chunk_rows
        padded_rows = min(round_up(chunk_rows, _FLOAT32_LANES), self._max_chunk_rows)
        return self.row_bytes * padded_rows + self._lane_bytes * _FLOAT32_LANES * (
            self._max_chunk_rows >= 2 * _FLOAT32_LANES
        )

    def warm_up(self) -> None:
        """Compile, or load from the JIT cache, every scoring path that this model can use."""
        batch = csr_array((min(_FLOAT32_LANES, self._max_chunk_rows), self._encoder.width))
        self._expansion.evaluate(batch, is_small_batch=batch.shape[0] <= MAX_SMALL_BATCH_ROWS)
        margins = self._expansion.evaluate(batch[:1], is_small_batch=True).T
        with np.errstate(invalid="ignore"):  # the margins of all-zero rows may overflow
            self.postprocess_margins(margins, PREDICT_ONLY, count_out_of_support=True)
            for row_count, chunk_rows in (1, 1), (sys.maxsize, batch.shape[0]), (sys.maxsize, None):
                if (path := self.selector.select_path(row_count, True, chunk_rows)) not in EXACT_PATHS:
                    self.screen(path, batch[:row_count])

    @cached_property
    def _fast_path_shapes(self) -> set[tuple[int, int]]:
        """The array shapes that take the exact small-batch path, whatever the outputs."""
        if not self._encoder.is_identity or self.selector.is_memory_bound:
            return set()
        return {
            (row_count, self._encoder.width)
            for row_count in range(1, MAX_SMALL_BATCH_ROWS + 1)
            if self.selector.select_path(row_count, labels_only=False) is ScoringPath.FLOAT64_SMALL_BATCH
        }

    def _score_exactly(
        self,
        path: ScoringPath,
        matrix: Matrix,
        row_indices: RowIndices,
        outputs: Outputs,
        threads: int | None,
        count_out_of_support: bool,
    ) -> ScoreResult:
        def score_chunk(rows: Matrix, chunk_indices: RowIndices) -> ScoreResult:
            margins = self._expansion.evaluate(rows, path is ScoringPath.FLOAT64_SMALL_BATCH).T
            if np.count_nonzero(np.isfinite(margins)) < margins.size:
                raise self._make_overflow_error(rows, chunk_indices, margins)
            return self.postprocess_margins(margins, outputs, count_out_of_support)

        return self._score_in_chunks(score_chunk, matrix, row_indices, threads)

    def _screen_in_chunks(
        self,
        previous_path: ScoringPath | None,
        matrix: Matrix,
        row_indices: RowIndices,
        threads: int | None,
        out_of_support_threshold: float,
    ) -> Indices:
        def screen_chunk(rows: Matrix, _: RowIndices) -> ScoreResult:
            path = self.selector.select_path(len(row_indices), True, rows.shape[0], previous_path)
            return ScoreResult([], self.screen(path, rows, out_of_support_threshold))

        min_chunk_rows = 0 if previous_path else self._screening_chunk_rows
        outcomes = self._score_in_chunks(screen_chunk, matrix, row_indices, threads, min_chunk_rows).outcomes
        assert outcomes is not None
        return outcomes

    def _score_in_chunks(
        self,
        score_function: ScoreFunction,
        matrix: Matrix,
        row_indices: RowIndices,
        threads: int | None,
        min_chunk_rows: int = 0,
    ) -> ScoreResult:
        """Apply `score_function` to the rows of `matrix` at `row_indices`, in parallel chunks."""

        def score_chunk(row_slice: slice) -> ScoreResult:
            rows = (
                slice_rows(matrix, row_slice)
                if isinstance(row_indices, range)
                else matrix[row_indices[row_slice]]
            )
            return score_function(rows, row_indices[row_slice])

        row_count, min_chunk_rows = len(row_indices), max(min_chunk_rows, self._expansion.strip_rows)
        if row_count <= min(_FLOAT32_LANES, self._max_chunk_rows) and isinstance(row_indices, range):
            return score_function(matrix, row_indices)
        row_slices, worker_count = plan_chunks(
            row_count, self.row_seconds, self.row_bytes, min_chunk_rows, threads
        )
        if row_slices[0].stop > self._max_chunk_rows:
            row_slices = split_range(row_count, self._max_chunk_rows)
        return _concatenate_results(parallel_map(score_chunk, row_slices, worker_count))

    def _make_overflow_error(self, matrix: Matrix, row_indices: RowIndices, margins: Floats) -> RowError:
        """Return the error for the first row with a non-finite margin, naming its largest value's feature."""
        row_index = int(np.isfinite(margins).all(axis=1).argmin())
        row_entries = csr_array(matrix[row_index : row_index + 1])
        feature_name = self._encoder.get_feature_name(
            int(row_entries.indices[np.abs(row_entries.data).argmax()]) if row_entries.nnz else 0
        )
        return RowError(
            int(row_indices[row_index]), feature_name, "the value is so large that the result overflows"
        )

    @property
    def _screening_chunk_rows(self) -> int:
        """The minimum chunk size for screening, which stores little and need not fit the CPU cache."""
        if self.selector.condorcet:
            return self._max_chunk_rows  # larger chunks fill each class's SIMD vectors better
        return int(_SCREENING_CHUNK_SECONDS / self.row_seconds) if len(self._biases) == 1 else 0
