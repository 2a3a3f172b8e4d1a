"""The score and explain operations, with estimates of their time and memory."""

from abc import ABC, abstractmethod
from itertools import chain
from time import perf_counter
from typing import Any

import numpy as np

from margrave.arrays import Array, Matrix, stack_rows
from margrave.encoding import EncodedRows
from margrave.model import Model, Output, get_decision_rule, get_explainer, get_scorer
from margrave.model.explain.explanation import Explanation
from margrave_service.metrics import ModelMetrics

type Outputs = tuple[Output, ...]
type InputRows = EncodedRows | list[Any]
# One array per output, and the encoded rows if they have input warnings.
type OperationResult = tuple[list[Array], EncodedRows | None]

# Each response value is stored as text twice: in its chunk and in the joined body. A contribution is also a
# Python object.
RESPONSE_BYTES_PER_VALUE = 56
BYTES_PER_CONTRIBUTION = 200
SECONDS_PER_VALUE = 5e-8
SECONDS_PER_EXPLANATION = 1e-5
# Response values in addition to the contributions: the prediction and base value, and the words of each text
# feature.
EXTRA_VALUES_PER_EXPLANATION, WORDS_PER_TEXT_FEATURE = 4, 12


class Operation(ABC):
    """A computation on rows. Requests with the same `Operation` instance are batched together."""

    # Estimates per row: CPU seconds, working memory, number of response values, and response memory.
    seconds_per_row: float
    bytes_per_row: int
    response_values_per_row: int
    response_bytes_per_row: int

    def __init__(self, model: Model) -> None:
        self._model = model

    @abstractmethod
    def _compute_outputs(self, rows: EncodedRows, request_count: int) -> list[Array]: ...

    @abstractmethod
    def record_drift_rows(self, *chunks: Matrix) -> None:
        """Record the rows of whole requests. `run_batch` does so only for the rows that it encodes."""

    def run_batch(self, batch: list[Any]) -> list[OperationResult]:
        """Process the rows of several requests as one matrix, and return one result per request.

        The items of `batch` are either all `EncodedRows` or all lists of decoded rows.
        """
        encode = self._model.encoder.encode
        is_batch_encoded = type(batch[0]) is EncodedRows
        if is_batch_encoded:
            merged = (
                batch[0]
                if len(batch) == 1
                else EncodedRows(stack_rows([request_rows.matrix for request_rows in batch]), {}, {})
            )
        else:
            merged = encode(list(chain.from_iterable(batch)))
            # Encode each request separately, to attribute the warnings.
            if merged.has_warnings:
                batch = [merged] if len(batch) == 1 else [encode(rows) for rows in batch]
        arrays = self._compute_outputs(merged, len(batch))
        if not is_batch_encoded:
            self.record_drift_rows(merged.matrix)
        results: list[OperationResult] = []
        stop = 0
        for request_rows in batch:
            is_encoded = type(request_rows) is EncodedRows
            start, stop = stop, stop + (request_rows.matrix.shape[0] if is_encoded else len(request_rows))
            warning_rows = request_rows if is_encoded and request_rows.has_warnings else None
            results.append(([array[start:stop] for array in arrays], warning_rows))
        return results


class ScoreOperation(Operation):
    def __init__(
        self, model: Model, metrics: ModelMetrics, sample_outputs: dict[Output, Array], outputs: Outputs
    ) -> None:
        super().__init__(model)
        get_decision_rule(model).check_outputs(outputs)
        self._outputs, self._metrics = outputs, metrics
        output_bytes = sum(sample_outputs[output].nbytes for output in outputs)
        self.response_values_per_row = sum(sample_outputs[output].size for output in outputs)
        self.response_bytes_per_row = (
            2 * output_bytes + self.response_values_per_row * RESPONSE_BYTES_PER_VALUE
        )
        scorer = get_scorer(model)
        self.bytes_per_row = scorer.row_bytes + output_bytes
        self.seconds_per_row = float(scorer.row_seconds) + self.response_values_per_row * SECONDS_PER_VALUE
        if "probabilities" in outputs:
            self.seconds_per_row += scorer.probability_seconds

    def _compute_outputs(self, rows: EncodedRows, request_count: int) -> list[Array]:
        start_time = perf_counter()
        result = self._model.score(rows, self._outputs, 1)
        self._metrics.record_batch(result, request_count, perf_counter() - start_time)
        return result.arrays

    def record_drift_rows(self, *chunks: Matrix) -> None:
        self._metrics.record_drift_rows(*chunks)


class ExplainOperation(Operation):
    """Produces one object array, with one explanation dict per row."""

    def __init__(
        self, model: Model, metrics: ModelMetrics, sample_explanation: Explanation | None, top: int | None
    ) -> None:
        super().__init__(model)
        self._metrics, self._top = metrics, top
        # Raises if the kernel does not support explanations.
        self.seconds_per_row = float(get_explainer(model).row_seconds) + SECONDS_PER_EXPLANATION
        assert sample_explanation is not None
        encoder, self.notes = model.encoder, sample_explanation.notes
        value_count = sample_explanation.values.size  # For a sparse row, the number of stored entries.
        self.response_values_per_row = min(value_count, top or value_count) + EXTRA_VALUES_PER_EXPLANATION
        self.response_values_per_row += WORDS_PER_TEXT_FEATURE * len(
            encoder.layout.get_features_of_type("text")
        )
        max_name_bytes = max((len(feature.name.encode()) for feature in encoder.named), default=0)
        self.response_bytes_per_row = self.response_values_per_row * (
            BYTES_PER_CONTRIBUTION + 2 * max_name_bytes
        )
        self.bytes_per_row = get_scorer(model).row_bytes + self.response_bytes_per_row

    def estimate_cost(self, matrices: list[Matrix]) -> tuple[float, int]:
        """Return the CPU seconds for `matrices`, and the bytes needed beyond the per-row estimates.

        The cost of a sparse row depends on its number of nonzeros.
        """
        model, seconds, scratch_bytes, nonzero_count = self._model, 0.0, 0, 0
        scorer, explainer = get_scorer(model), get_explainer(model)
        for matrix in matrices:
            row_count = matrix.shape[0]
            matrix_seconds, matrix_bytes = explainer.estimate_batch_cost(matrix)
            seconds += matrix_seconds + row_count * SECONDS_PER_EXPLANATION
            reserved_bytes = explainer.working_bytes + scorer.estimate_working_bytes(row_count)
            scratch_bytes = max(scratch_bytes, matrix_bytes - reserved_bytes)
            nonzero_count += 0 if model.encoder.named or isinstance(matrix, np.ndarray) else matrix.nnz
        return float(seconds), int(scratch_bytes + nonzero_count * BYTES_PER_CONTRIBUTION)

    def record_drift_rows(self, *chunks: Matrix) -> None:
        """Do nothing: drift covers only predictions."""

    def _compute_outputs(self, rows: EncodedRows, request_count: int) -> list[Array]:
        explanation = self._model.explain(rows, threads=1)
        self._metrics.explained_rows.inc(len(explanation.base_values))
        columns = {
            "prediction": explanation.predictions.tolist(),
            "runner_up": None if explanation.runners_up is None else explanation.runners_up.tolist(),
            "base": explanation.base_values.tolist(),
            "contributions": explanation.contributions(self._top),
            "words": explanation.words,
        }
        present_columns = {name: column for name, column in columns.items() if column is not None}
        records = [
            dict(zip(present_columns, row, strict=True))
            for row in zip(*present_columns.values(), strict=True)
        ]
        return [np.array(records, dtype=object)]
