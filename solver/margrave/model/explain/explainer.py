"""Explanation of encoded rows: selects the margin function and background, and distributes the work."""

from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array, hstack

from margrave.arrays import Floats, Indices, Matrix, stack_rows, to_dense
from margrave.encoding import EncodedRows
from margrave.errors import InputError
from margrave.model.class_pairs import compute_pair_index
from margrave.model.explain.algorithms import (
    LinearShapley,
    MarginFunction,
    ProductKernelShapley,
    Workload,
    should_use_dense,
)
from margrave.model.explain.explanation import Explanation, select_top_values
from margrave.model.parts import Background
from margrave.model.scorer import Scorer
from margrave.model.state import ModelState, can_explain, get_decision_rule
from margrave.parallel.thread_pool import choose_thread_count, parallel_map, split_range

UNKNOWN_COLUMNS_NAME = "(unknown columns)"
_MAX_DENSE_FEATURES = 10_000
_MAX_WORDS = 10
_CHUNK_SECONDS, _MAX_CHUNK_VALUES, _MAX_CHUNK_MARGINS = 0.05, 2**18, 2**20
_BYTES_PER_VALUE = 32  # including its index and temporary copies
_NO_BACKGROUND_NOTE = (
    "This model stores no background, so rows are compared with its example row of typical values. "
    "Pass background rows (--background) for more representative values."
)


class Explainer:
    """Computes Shapley values for one model against one background."""

    def __init__(self, model: ModelState, scorer: Scorer, background_rows: Matrix | None = None) -> None:
        """`background_rows` is encoded. None selects the stored background, else the example row."""
        if not can_explain(model):
            raise InputError(
                f"A {model.kernel.kind.title} kernel has no exact explanation. "
                "Train with --kernel rbf, laplacian or linear."
            )
        self._model, self._scorer, encoder = model, scorer, model.encoder
        self.notes: tuple[str, ...] = ()
        if background_rows is None and model.background is not None:
            background = model.background
        else:
            if background_rows is None:
                background_rows = encoder.encode([encoder.get_example()]).matrix
                self.notes = (_NO_BACKGROUND_NOTE,)
            if background_rows.shape[0] == 0:
                raise InputError("The background has no rows. Give at least one.")
            background = Background(
                background_rows, np.full(background_rows.shape[0], 1 / background_rows.shape[0])
            )
        self._mean_margins: Any = sum(
            background.weights[row_slice] @ scorer.compute_margins(background.rows[row_slice])
            for row_slice in split_range(
                len(background.weights), max(1, _MAX_CHUNK_MARGINS // len(model.biases))
            )
        )
        self._background = Background(self._append_unknown_column(background.rows), background.weights)
        self._algorithm = (
            ProductKernelShapley(model, power) if (power := model.kernel.kind.power) else LinearShapley(model)
        )
        layout = encoder.layout
        self._column_to_feature = np.repeat(
            np.arange(layout.feature_count + 1), np.diff(layout.column_offsets, append=layout.width + 1)
        )
        self._text_features = layout.get_features_of_type("text")
        self._has_dense_output = bool(encoder.named) or layout.feature_count <= _MAX_DENSE_FEATURES
        self._background_has_unknown_columns = _has_unknown_columns(background.rows, encoder.width)

    def explain(self, encoded: EncodedRows, threads: int | None = None) -> Explanation:
        model, matrix = self._model, encoded.matrix
        result = self._scorer.score(matrix, ("predict", "decision"), threads, count_out_of_support=True)
        predictions, decisions = result.arrays
        class_pair_ids, runners_up = np.zeros(len(decisions), np.int64), None
        if decisions.ndim == 2:
            other_decisions = np.where(
                np.arange(decisions.shape[1]) == np.c_[result.outcomes], -np.inf, decisions
            )
            runner_up_indices = other_decisions.argmax(axis=1)
            class_pair_ids = result.outcomes * decisions.shape[1] + runner_up_indices
            runners_up = get_decision_rule(model).decode_labels(runner_up_indices)
        values, base_values = self._compute_values(matrix, class_pair_ids, self._column_to_feature, threads)
        feature_names = self._extended_feature_names
        if not (_has_unknown_columns(matrix, model.encoder.width) or self._background_has_unknown_columns):
            values, feature_names = values[:, :-1], model.encoder.layout.names
        words = self._compute_word_values(matrix, class_pair_ids, threads) if self._text_features else None
        return Explanation(
            to_dense(values) if self._has_dense_output else values,
            base_values,
            feature_names,
            predictions,
            runners_up,
            words,
            self.notes,
            result.far,
            encoded.filled,
            encoded.unseen,
            encoded.out_of_range,
        )

    @cached_property
    def row_seconds(self) -> float:
        """The estimated single-core time to explain an average row."""
        return self._estimate_row_cost(self._default_workload.row_nonzeros)[0]

    @cached_property
    def working_bytes(self) -> int:
        """One thread's working memory to explain average rows."""
        return self._estimate_row_cost(self._default_workload.row_nonzeros)[1]

    def _estimate_row_cost(self, nonzero_count: float) -> tuple[float, int]:
        """Return single-core seconds per row and bytes per thread, for rows with `nonzero_count` nonzeros."""
        workload = self._default_workload._replace(row_nonzeros=nonzero_count)
        seconds, working_bytes = self._algorithm.estimate_cost(workload)
        return seconds * (1 + bool(self._text_features)) + self._scorer.row_seconds, working_bytes

    def estimate_batch_cost(self, matrix: Matrix) -> tuple[float, int]:
        """Return the (seconds, bytes) to explain `matrix`, including the memory of the result."""
        row_count, feature_count = matrix.shape[0], int(self._column_to_feature[-1])
        nonzero_counts = (
            np.count_nonzero(matrix, axis=1) if isinstance(matrix, np.ndarray) else np.diff(matrix.indptr)
        )
        value_count = int(
            nonzero_counts.sum()
            + row_count
            * (self._default_workload.background_column_count + feature_count * self._has_dense_output)
        )
        total_bytes = (
            self._estimate_row_cost(nonzero_counts.max(initial=0))[1]
            + self._scorer.estimate_working_bytes(row_count)
            + _BYTES_PER_VALUE * value_count
        )
        return row_count * self._estimate_row_cost(nonzero_counts.sum() / max(row_count, 1))[0], total_bytes

    @cached_property
    def _default_workload(self) -> Workload:
        model, background_rows = self._model, csr_array(self._background.rows)
        vectors, term_count = model.support_vectors, model.alphas.nnz / len(model.biases)
        nonzero_count = np.count_nonzero(vectors) if isinstance(vectors, np.ndarray) else vectors.nnz
        vector_nonzeros = nonzero_count / max(vectors.shape[0], 1)
        return Workload(
            term_count=min(2 * term_count, vectors.shape[0]) if model.multiclass == "ovr" else term_count,
            vector_nonzeros=vector_nonzeros,
            row_nonzeros=background_rows.nnz / background_rows.shape[0]
            if model.summary.weight_vectors
            else vector_nonzeros,
            feature_count=int(self._column_to_feature[-1]),
            background_row_count=background_rows.shape[0],
            background_nonzeros=background_rows.nnz / background_rows.shape[0],
            background_column_count=len(np.unique(background_rows.indices)),
        )

    @cached_property
    def _extended_feature_names(self) -> list[str]:
        return [*self._model.encoder.layout.names, UNKNOWN_COLUMNS_NAME]

    def _append_unknown_column(self, rows: Matrix) -> Matrix:
        """Replace the columns unseen in training by one column that holds their norm.

        Every support vector is zero in those columns, so the kernel depends only on that norm.
        """
        column_count, unknown_norms = self._model.encoder.width, np.zeros((rows.shape[0], 1))
        if rows.shape[1] > column_count:
            entries, power = csr_array(rows).tocoo(), self._model.kernel.kind.power or 1
            magnitudes = np.abs(entries.data * (entries.col >= column_count)) ** power
            unknown_norms[:, 0] = np.bincount(entries.row, magnitudes, len(unknown_norms)) ** (1 / power)
            rows = rows[:, :column_count]
        if should_use_dense(self._model):
            return np.ascontiguousarray(np.hstack([to_dense(rows), unknown_norms]))
        return hstack([csr_array(rows), csr_array(unknown_norms)], format="csr")

    def _build_margin_function(self, class_pair_id: int) -> tuple[MarginFunction, float]:
        """Return a class pair's margin function, or the model's only one, and its background mean.

        `class_pair_id` is predicted_class * class_count + runner_up.
        """
        model, class_count = self._model, len(self._model.classes or ())
        predicted_class, runner_up = divmod(class_pair_id, max(class_count, 1))
        if len(model.biases) == 1:
            signs = {0: 1.0}
        elif model.multiclass == "ovr":
            signs = {predicted_class: 1.0, runner_up: -1.0}
        else:
            first, second = sorted((predicted_class, runner_up))
            signs = {
                compute_pair_index(first, second, class_count): 1.0 if predicted_class == first else -1.0
            }
        alphas, base_value = np.zeros(model.alphas.shape[1]), 0.0
        for subproblem, sign in signs.items():
            entry_slice = slice(*model.alphas.indptr[subproblem : subproblem + 2])
            alphas[model.alphas.indices[entry_slice]] += sign * model.alphas.data[entry_slice]
            base_value += sign * self._mean_margins[subproblem]
        support_indices = np.flatnonzero(alphas)
        return MarginFunction(support_indices, alphas[support_indices]), base_value

    def _compute_values(
        self, matrix: Matrix, class_pair_ids: Indices, column_to_feature: Indices, threads: int | None
    ) -> tuple[Matrix, Floats]:
        """Return the Shapley values and base values. Rows with the same class pair are processed together."""
        row_count, row_seconds = len(class_pair_ids), max(self.row_seconds, 1e-9)
        if row_count == 0:
            return np.empty((0, column_to_feature[-1] + 1)), np.empty(0)
        worker_count = choose_thread_count(row_count * row_seconds / 4, threads)
        max_chunk_rows = (
            _MAX_CHUNK_VALUES // len(column_to_feature) if should_use_dense(self._model) else row_count
        )
        chunk_rows = max(
            1, min(int(_CHUNK_SECONDS / row_seconds), max_chunk_rows, -(-row_count // worker_count))
        )
        order = np.argsort(class_pair_ids, kind="stable")
        group_bounds = [0, *(np.flatnonzero(np.diff(class_pair_ids[order])) + 1), row_count]
        row_chunks = [
            order[start:stop][row_slice]
            for start, stop in pairwise(group_bounds)
            for row_slice in split_range(stop - start, chunk_rows)
        ]
        base_values, threads_per_chunk = np.empty(row_count), max(1, worker_count // len(row_chunks))

        def explain_chunk(row_indices: Indices) -> Matrix:
            function, base_values[row_indices] = self._build_margin_function(
                int(class_pair_ids[row_indices[0]])
            )
            return self._algorithm.compute_values(
                function,
                self._append_unknown_column(matrix[row_indices]),
                self._background,
                column_to_feature,
                threads_per_chunk,
            )

        values = stack_rows(parallel_map(explain_chunk, row_chunks, worker_count))
        return values[np.argsort(order)], base_values

    def _compute_word_values(
        self, matrix: Matrix, class_pair_ids: Indices, threads: int | None
    ) -> list[dict[str, dict[str, float]]]:
        """Compute Shapley values with each text term as a feature. Return each row's top present terms."""
        feature_starts = self._model.encoder.layout.column_offsets
        feature_start_mask = np.diff(self._column_to_feature, prepend=-1) > 0
        for feature_index, _ in self._text_features:
            feature_start_mask[feature_starts[feature_index] : feature_starts[feature_index + 1]] = True
        column_to_feature = feature_start_mask.cumsum() - 1
        values = csr_array(self._compute_values(matrix, class_pair_ids, column_to_feature, threads)[0])
        words: list[dict[str, dict[str, float]]] = [{} for _ in class_pair_ids]
        for feature_index, feature in self._text_features:
            first_column, term_count = feature_starts[feature_index], len(feature.terms)
            presence_mask = csr_array(matrix[:, first_column : first_column + term_count] != 0)
            first_term = column_to_feature[first_column]
            term_values = csr_array(values[:, first_term : first_term + term_count].multiply(presence_mask))
            for row_words, top_terms in zip(
                words, select_top_values(feature.terms, term_values, _MAX_WORDS), strict=True
            ):
                row_words[feature.name] = top_terms
        return words


def _has_unknown_columns(matrix: Matrix, column_count: int) -> bool:
    return matrix.shape[1] > column_count and bool((csr_array(matrix).indices >= column_count).any())
