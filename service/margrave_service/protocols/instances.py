"""Margrave's JSON protocol, which is also KServe v1: /predict, /decision and /explain."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from margrave.arrays import Array
from margrave.encoding import EncodedRows
from margrave.model import get_decision_rule
from margrave_service.inference.operations import ExplainOperation
from margrave_service.inference.request import CHUNK_BYTES, InferenceRequest, SerializedResponse
from margrave_service.protocols.body_schemas import (
    DecisionBody,
    ExplainBody,
    KServeBody,
    PredictBody,
    RequestBody,
)
from margrave_service.protocols.json_io import (
    JSON_CONTENT_TYPE_HEADER,
    encode_in_chunks,
    split_by_row_count,
    to_json,
    to_json_array,
)
from margrave_service.protocols.rows import (
    compute_rows_per_chunk,
    decode_rows,
    encode_raw_rows,
    split_raw_rows,
)

# The class labels in `pairs` take about as much memory as the pairwise values of this many rows.
PAIR_LABELS_ROW_EQUIVALENT = 3


class InstancesRequest(InferenceRequest):
    body_type: type[RequestBody]

    def _decode_body(self) -> Any:
        """Set `instances` and `row_count`, and return the body as an instance of `body_type`."""
        if self.json_size > CHUNK_BYTES:
            decoded_body, self.instances = split_raw_rows(self.body, self.reservation, self.body_type)
        else:
            decoded_body, self.instances = decode_rows(self.loaded_model, self.body, self.body_type)
        self.row_count = len(self.instances)
        return decoded_body

    def encode_chunks(self) -> Iterable[EncodedRows]:
        # Drop this reference, so that the decoded objects are freed once they are encoded.
        instances, self.instances = self.instances or [], None
        if self.json_size > CHUNK_BYTES:
            return encode_raw_rows(self.loaded_model, instances, self.reservation)
        encode = self.loaded_model.model.encoder.encode
        chunks = split_by_row_count(self.row_count, compute_rows_per_chunk(self.loaded_model))
        return encode_in_chunks(chunks, lambda row_slice: encode(instances[row_slice]))

    def _serialize_response(self, response: dict[str, Any], warnings: list[str]) -> SerializedResponse:
        """Add the model's name and version and `warnings` to `response`, and serialize it."""
        response["model"], response["version"] = self.loaded_model.name, self.loaded_model.version
        if warnings:
            response["warnings"] = warnings
        return to_json(response), [JSON_CONTENT_TYPE_HEADER]


class PredictRequest(InstancesRequest):
    body_type: type[RequestBody] = PredictBody

    def parse(self) -> None:
        outputs = ("predict", "probabilities") if self._decode_body().probabilities else ("predict",)
        self.operation = self.loaded_model.get_score_operation(outputs)

    def build_response(self, arrays: list[Array], warnings: list[str]) -> SerializedResponse:
        response = {"predictions": to_json_array(arrays[0])}
        if len(arrays) > 1:
            response |= {
                "classes": self.loaded_model.model.classes,
                "probabilities": to_json_array(arrays[1]),
            }
        return self._serialize_response(response, warnings)


class KServePredictRequest(PredictRequest):
    body_type = KServeBody


class DecisionRequest(InstancesRequest):
    body_type = DecisionBody

    def parse(self) -> None:
        self._is_pairwise = self._decode_body().pairwise
        self.operation = self.loaded_model.get_score_operation(
            ("pairwise",) if self._is_pairwise else ("decision",)
        )
        if self._is_pairwise:
            self.reservation.reserve_memory(
                PAIR_LABELS_ROW_EQUIVALENT * self.operation.response_bytes_per_row
            )

    def build_response(self, arrays: list[Array], warnings: list[str]) -> SerializedResponse:
        response = {"decisions": to_json_array(arrays[0])}
        if classes := self.loaded_model.model.classes:
            response["classes"] = classes
            if self._is_pairwise:
                class_indices = (
                    -1 if class_index is None else class_index
                    for pair in get_decision_rule(self.loaded_model.model).subproblem_classes
                    for class_index in pair
                )
                labels = np.array([*classes, None], dtype=object)
                response["pairs"] = to_json_array(labels[np.fromiter(class_indices, np.int64)].reshape(-1, 2))
        return self._serialize_response(response, warnings)


class ExplainRequest(InstancesRequest):
    body_type: type[RequestBody] = ExplainBody
    is_explain = True
    operation: ExplainOperation

    def parse(self) -> None:
        self.operation = self.loaded_model.get_explain_operation(self._decode_body().top)

    def build_response(self, arrays: list[Array], warnings: list[str]) -> SerializedResponse:
        response = self._build_result_fields(arrays[0])
        if self.operation.notes:
            response["notes"] = self.operation.notes
        return self._serialize_response(response, warnings)

    def _build_result_fields(self, records: Array) -> dict[str, Any]:
        return {"explanations": to_json_array(records, self.operation.response_values_per_row)}


class KServeExplainRequest(ExplainRequest):
    body_type = KServeBody

    def _build_result_fields(self, records: Array) -> dict[str, Any]:
        predictions = [record["prediction"] for record in records]
        return {"predictions": predictions} | super()._build_result_fields(records)
