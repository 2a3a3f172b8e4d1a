"""Request processing: decode the body in chunks, admit the request at its estimated cost, and score it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

import numpy as np

from margrave.encoding import EncodedRows
from margrave.model import count_usable_cores
from margrave_service.inference.admission import (
    BINARY_SECONDS_PER_BYTE,
    EXPLAIN_FRACTION,
    JSON_SECONDS_PER_BYTE,
    THREAD_MEMORY_FRACTION,
    AdmissionState,
)
from margrave_service.inference.operations import ExplainOperation
from margrave_service.inference.request import CHUNK_BYTES, CHUNK_VALUES, InferenceRequest, SerializedResponse
from margrave_service.inference.scheduler import BatchScheduler
from margrave_service.metrics import Metrics
from margrave_service.server_options import MEGABYTE, ServerOptions

MAX_INLINE_DECODE_SECONDS = 250e-6
MAX_INLINE_SCORE_SECONDS = 250e-6
# Up to this body size, numpy's call overhead dominates, so the requests of a batch are encoded together.
MAX_DEFERRED_ENCODING_BYTES = 2**12
# Upper bound on the memory of the decoded Python objects.
OBJECT_BYTES_PER_JSON_BYTE = 24


class InferenceEngine:
    def __init__(self, options: ServerOptions, metrics: Metrics) -> None:
        self.admission = AdmissionState(options, metrics)
        thread_count = options.threads or count_usable_cores()
        memory_bytes = THREAD_MEMORY_FRACTION * options.max_memory_mb * MEGABYTE
        self._predict_scheduler = BatchScheduler(thread_count, memory_bytes * 3 / 4, MAX_INLINE_SCORE_SECONDS)
        # Explanations have separate threads and never run on the event loop, so they cannot block
        # predictions.
        self._explain_scheduler = BatchScheduler(
            max(1, int(thread_count * EXPLAIN_FRACTION)), memory_bytes / 4, max_inline_seconds=0
        )
        self._decoding_lock = asyncio.Lock()

    async def process_request(
        self, request: InferenceRequest, wait_for_disconnect: Callable[[], Awaitable[Any]]
    ) -> SerializedResponse:
        """Return the response. Multi-slice work is canceled if `wait_for_disconnect()` returns first."""
        scheduler = self._explain_scheduler if request.is_explain else self._predict_scheduler
        byte_count = request.json_size
        seconds = (
            byte_count * JSON_SECONDS_PER_BYTE + (len(request.body) - byte_count) * BINARY_SECONDS_PER_BYTE
        )
        chunks: list[Any]
        if seconds > MAX_INLINE_DECODE_SECONDS:
            chunks = await self._decode_in_chunks(request, scheduler, seconds)
        else:
            request.parse()
            is_small = byte_count <= MAX_DEFERRED_ENCODING_BYTES and not request.is_explain
            should_defer_encoding = is_small and scheduler.is_single_slice(request) and request.instances
            _admit_parsed_request(
                request,
                scheduler,
                seconds,
                byte_count * OBJECT_BYTES_PER_JSON_BYTE if should_defer_encoding else 0,
            )
            chunks = [request.instances] if should_defer_encoding else _encode_all_chunks(request)
        if request.is_explain:
            seconds, byte_count = cast(ExplainOperation, request.operation).estimate_cost(
                [chunk.matrix for chunk in chunks]
            )
            request.reservation.admit_work(seconds / scheduler.thread_count)
            request.reservation.reserve_memory(byte_count)

        if len(chunks) == 1 and scheduler.is_single_slice(request):
            arrays, warning_rows = await scheduler.submit(request.operation, chunks[0], request.row_count)
            warning_chunks = [warning_rows] if warning_rows else None
        else:
            arrays = await scheduler.score_in_slices(
                request, [chunk.matrix for chunk in chunks], wait_for_disconnect
            )
            warning_chunks = [chunk for chunk in chunks if chunk.has_warnings]
        if chunks and type(chunks[0]) is EncodedRows:
            request.operation.record_drift_rows(*[chunk.matrix for chunk in chunks])
        warnings = request.loaded_model.report_input_warnings(warning_chunks) if warning_chunks else []
        if (request.row_count + 1) * request.operation.response_values_per_row <= CHUNK_VALUES:
            response = request.build_response(arrays, warnings)
        else:
            response = await asyncio.to_thread(request.build_response, arrays, warnings)
        request.reservation.finish_work()  # A slow reader holds only memory.
        return response

    async def _decode_in_chunks(
        self, request: InferenceRequest, scheduler: BatchScheduler, seconds: float
    ) -> list[EncodedRows]:
        """Decode a large request one chunk at a time, yielding to the event loop between chunks.

        Large requests alternate through the decoding lock. A thread would not help: decoding holds the GIL.
        """
        request.reservation.admit_work(seconds)
        async with self._decoding_lock:
            await asyncio.sleep(0)
            request.parse()
            _admit_parsed_request(request, scheduler, seconds, 0)
            # Encode under the decoding lock, because the decoded objects have no memory reservation.
            if len(request.body) <= CHUNK_BYTES:
                return _encode_all_chunks(request)
        chunks = []
        for encoded in request.encode_chunks():
            if encoded:
                chunks.append(_reserve_chunk_memory(request, encoded))
            async with self._decoding_lock:
                await asyncio.sleep(0)
        return chunks


def _admit_parsed_request(
    request: InferenceRequest, scheduler: BatchScheduler, decoding_seconds: float, decoded_bytes: int
) -> None:
    """Reserve the time and response memory of `request`, whose row count is now known."""
    operation, row_count = request.operation, request.row_count
    request.reservation.admit_work(
        decoding_seconds + row_count * operation.seconds_per_row / scheduler.thread_count, row_count
    )
    request.reservation.reserve_memory(row_count * operation.response_bytes_per_row + decoded_bytes)


def _encode_all_chunks(request: InferenceRequest) -> list[EncodedRows]:
    return [_reserve_chunk_memory(request, encoded) for encoded in request.encode_chunks() if encoded]


def _reserve_chunk_memory(request: InferenceRequest, encoded: EncodedRows) -> EncodedRows:
    """Reserve the memory of `encoded.matrix`, and return `encoded`."""
    matrix = encoded.matrix
    request.reservation.reserve_memory(
        matrix.nbytes if isinstance(matrix, np.ndarray) else 2 * matrix.data.nbytes
    )
    return encoded
