"""The protocol-independent interface of an inference request."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from margrave.arrays import Array
from margrave.encoding import EncodedRows
from margrave_service.inference.admission import Reservation
from margrave_service.inference.loaded_model import LoadedModel
from margrave_service.inference.operations import Operation

type Body = bytes | bytearray
type SerializedResponse = tuple[bytes, list[tuple[bytes, bytes]]]  # The body and its content headers.

# Larger bodies are decoded and serialized in chunks, so that no request holds the GIL for long.
CHUNK_BYTES = 2**19
CHUNK_VALUES = 2**15


class InferenceRequest(ABC):
    """A request in any protocol. Above `CHUNK_BYTES` of JSON, it reserves memory before decoding."""

    is_explain = False
    row_count: int
    operation: Operation
    # The decoded rows, if available. Those of a small request are encoded together with the rest of its
    # batch.
    instances: list[Any] | None = None

    def __init__(
        self, loaded_model: LoadedModel, reservation: Reservation, body: Body, headers: dict[bytes, bytes]
    ) -> None:
        self.loaded_model, self.reservation, self.body = loaded_model, reservation, body
        self.json_size = len(body)

    @abstractmethod
    def parse(self) -> None:
        """Parse enough of the body to set `row_count` and `operation`."""

    @abstractmethod
    def encode_chunks(self) -> Iterable[EncodedRows | None]:
        """Yield the encoded rows, a few milliseconds of work at a time, or None if no rows are ready."""

    @abstractmethod
    def build_response(self, arrays: list[Array], warnings: list[str]) -> SerializedResponse:
        """Serialize `arrays`, the outputs of `operation`, and `warnings`."""
