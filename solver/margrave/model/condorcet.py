"""One-vs-one prediction from a subset of the class pairs, by searching for a Condorcet winner.

A class that wins all of its pairwise comparisons also wins the vote. A cheap classifier proposes a candidate
class for each row, and only that class's margins are estimated, which needs a subset of the support vectors.
If the candidate loses a comparison, the class that beat it by the largest margin is the next candidate.
"""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Floats, Indices, Matrix
from margrave.jit.simd import get_dtype_lane_count, round_up
from margrave.kernels.expansion.evaluator import KernelExpansion
from margrave.kernels.expansion.low_precision import FunctionGroups, LowPrecisionEvaluator
from margrave.kernels.tiles.quantization import QuantizedRows
from margrave.kernels.tiles.tasks import TILE_ROWS
from margrave.model.class_pairs import make_class_pairs
from margrave.model.decision_rule import UNDECIDED
from margrave.model.voting import VOTE_SECONDS

_LANE_COUNT = get_dtype_lane_count(np.float32)
_MAX_TRIALS, _RETRY_FRACTION, _PYTHON_OVERHEAD_SECONDS = 3, 0.2, 2e-4
# The candidate classifier is a ridge regression of the one-hot class on the kernel values at a few support
# vectors (the landmarks).
_VECTORS_PER_LANDMARK, _MAX_LANDMARKS, _SAMPLES_PER_LANDMARK, _RIDGE_PENALTY = 16, 2 * TILE_ROWS, 12, 1e-4


class CondorcetPredictor:
    """Predicts one-vs-one labels in low precision, evaluating only each row's candidate class's pairs."""

    def __init__(
        self,
        alphas: csr_array,
        biases: Floats,
        class_count: int,
        expansion: KernelExpansion,
        centers: QuantizedRows,
    ) -> None:
        """`centers` are those of `expansion`, in float32 or int16."""
        self._centers = centers
        self._alphas, self._class_count, self._expansion = alphas, class_count, expansion
        first_classes, second_classes = class_pairs = np.array(make_class_pairs(class_count))
        # Shape (2, alphas.nnz): the two classes of each alpha's subproblem.
        self._alpha_class_pairs = class_pairs.repeat(np.diff(alphas.indptr), axis=1)
        # Shape (class_count, vector_count): whether any pair of the class uses the support vector.
        self._class_vector_mask = np.zeros((class_count, alphas.shape[1]), bool)
        self._class_vector_mask[self._alpha_class_pairs, alphas.indices] = True
        # Shape (rival classes, function groups). Group 0 is the candidate classifier; group 1 + c holds the
        # margin of class c over each rival.
        self._biases = np.zeros((class_count, 1 + class_count))
        self._biases[second_classes, 1 + first_classes] = biases
        self._biases[first_classes, 1 + second_classes] = -biases
        np.fill_diagonal(self._biases[:, 1:], np.inf)

        vectors_per_class = int(self._class_vector_mask.sum()) // class_count
        self._landmark_count = min(
            round_up(vectors_per_class // _VECTORS_PER_LANDMARK + 1, TILE_ROWS), _MAX_LANDMARKS
        )
        self._candidate_seconds = expansion.estimate_row_seconds(
            self._landmark_count, self._landmark_count * class_count
        )
        self._trial_seconds = expansion.estimate_row_seconds(
            vectors_per_class, 2 * alphas.nnz // class_count + vectors_per_class
        )
        self._all_pairs_seconds = (
            expansion.estimate_row_seconds(alphas.shape[1], alphas.nnz) + len(biases) * VOTE_SECONDS
        )

    def _estimate_trial_seconds(self, row_count: float) -> float:
        """Estimate one trial's time, assuming that each class's last SIMD vector of rows is half full."""
        return (row_count + self._class_count * _LANE_COUNT / 2) * self._trial_seconds

    def estimate_speedup(self, row_count: int) -> float:
        """Estimate how many times faster this is for `row_count` rows than screening all pairs."""
        seconds = (
            _PYTHON_OVERHEAD_SECONDS
            + row_count * self._candidate_seconds
            + self._estimate_trial_seconds(row_count)
            + self._estimate_trial_seconds(_RETRY_FRACTION * row_count)
        )
        return row_count * self._all_pairs_seconds / seconds

    def _fit_candidate_classifier(self) -> tuple[Indices, Floats]:
        """Return the landmark indices, and weights of shape (class_count, landmark_count)."""
        vector_count = self._alphas.shape[1]
        vector_classes = np.zeros(vector_count, np.int64)
        vector_classes[self._alphas.indices] = np.where(self._alphas.data > 0, *self._alpha_class_pairs)
        landmark_indices = np.arange(self._landmark_count) * vector_count // self._landmark_count
        sample_indices = np.arange(
            0, vector_count, vector_count // (_SAMPLES_PER_LANDMARK * self._landmark_count) + 1
        )
        features = self._expansion.compute_center_kernel(sample_indices, landmark_indices)
        # einsum avoids BLAS, whose worker threads would busy-wait and compete with the scoring threads.
        normal_matrix = np.einsum("ij,ik->jk", features, features)
        normal_matrix += (_RIDGE_PENALTY * normal_matrix.diagonal().mean() + 1e-30) * np.eye(
            len(normal_matrix)
        )
        right_hand_side = np.einsum(
            "ij,ik->jk", features, np.eye(self._class_count)[vector_classes[sample_indices]]
        )
        return landmark_indices, np.linalg.solve(normal_matrix, right_hand_side).T

    @cached_property
    def _evaluator(self) -> LowPrecisionEvaluator:
        """The low-precision evaluator. Group 0 is the candidate classifier; then one group per class."""
        landmark_indices, candidate_weights = self._fit_candidate_classifier()
        alphas = self._alphas
        group_sizes = np.append(len(landmark_indices), self._class_vector_mask.sum(axis=1))
        group_starts = np.append(0, (-(-group_sizes // TILE_ROWS) * TILE_ROWS).cumsum())
        packed_index_map = self._class_vector_mask.cumsum(axis=1) + (group_starts[1:-1, None] - 1)
        center_indices = np.zeros(group_starts[-1], np.int64)
        center_indices[: len(landmark_indices)] = landmark_indices
        center_indices[packed_index_map[self._class_vector_mask]] = self._class_vector_mask.nonzero()[1]
        candidate_outputs, candidate_columns = np.indices(candidate_weights.shape)
        output_indices = np.append(candidate_outputs, self._alpha_class_pairs[::-1])
        column_indices = np.append(
            candidate_columns, packed_index_map[self._alpha_class_pairs, alphas.indices]
        )
        # Negated, because the evaluator returns the minimum output.
        values = np.append(-candidate_weights, [alphas.data, -alphas.data])
        weights = csr_array(
            (values, (output_indices, column_indices)), (self._class_count, len(center_indices))
        )
        group_bounds = np.column_stack([group_starts[:-1], group_starts[:-1] + group_sizes])
        return LowPrecisionEvaluator(
            self._centers, FunctionGroups(center_indices, group_bounds, weights, self._biases)
        )

    def predict_winners(self, matrix: Matrix, out_of_support_threshold: float) -> Indices:
        """Return each row's class index, or UNDECIDED.

        A row is UNDECIDED if no class is certified to win all of its pairs, or if its smallest margin may be
        within `out_of_support_threshold` of the bias.
        """
        evaluator, row_count = self._evaluator, matrix.shape[0]
        quantized_rows = evaluator.quantize(matrix)
        row_indices = np.arange(row_count)
        winners = np.full(row_count, UNDECIDED)
        _, _, candidates = evaluator.estimate_minimum(quantized_rows, row_indices, np.array([0, row_count]))
        for _ in range(_MAX_TRIALS):
            order = candidates.astype(np.uint16).argsort(kind="stable")  # a radix sort, for uint16
            row_indices, candidates = row_indices[order], candidates[order]
            group_starts = candidates.searchsorted(np.arange(-1, self._class_count + 1))
            margins, error_bounds, rivals = evaluator.estimate_minimum(
                quantized_rows, row_indices, group_starts
            )
            win_mask, loss_mask = margins > error_bounds, margins < -error_bounds
            if out_of_support_threshold:
                # With an infinite error bound, the rival may be the candidate itself, giving inf - inf.
                with np.errstate(invalid="ignore"):
                    win_mask &= (
                        np.abs(margins - self._biases[rivals, 1 + candidates])
                        > out_of_support_threshold + error_bounds
                    )
            winners[row_indices] = np.where(win_mask, candidates, UNDECIDED)
            row_indices, candidates = row_indices[loss_mask], rivals[loss_mask]
            # Some of these rows have no Condorcet winner and need all pairs evaluated regardless.
            if self._estimate_trial_seconds(len(row_indices)) > len(row_indices) * self._all_pairs_seconds:
                break
        return winners
