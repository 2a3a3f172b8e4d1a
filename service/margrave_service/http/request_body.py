"""Read and decompress request bodies within the size and memory limits."""

import asyncio
import zlib
from contextlib import suppress
from typing import Any

from margrave_service.errors import RequestError, build_disconnect_error
from margrave_service.http.middleware import HEADERS_KEY
from margrave_service.inference.admission import SMALL_REQUEST_BYTES, Reservation
from margrave_service.inference.request import Body

# ASGI scope keys. The first is set after the last body message. The second holds the `RequestError` with
# which the connection was closed.
BODY_ENDED_KEY, CLOSE_ERROR_KEY = "margrave.body_ended", "margrave.close_error"
# zlib copies the unconsumed input on each call, so the input is passed in small chunks.
DECOMPRESS_CHUNK_BYTES = 2**18


async def read_body(scope: Any, receive: Any, reservation: Reservation) -> Body:
    """Return the decompressed request body, and reserve its memory on `reservation`."""
    headers = scope[HEADERS_KEY]
    if (content_length := int(headers.get(b"content-length", 0))) > SMALL_REQUEST_BYTES:
        reservation.check_content_length(content_length)
    body: Body = b""
    has_more_body = True
    while has_more_body:
        message = await receive()
        if not (has_more_body := message.get("more_body", False)):
            scope[BODY_ENDED_KEY] = True
        if message["type"] == "http.disconnect":
            raise scope.get(CLOSE_ERROR_KEY) or build_disconnect_error()
        chunk = message.get("body", b"")
        reservation.reserve_body(len(body), len(chunk))
        if body:
            body += chunk
        else:  # A single-chunk body is not copied.
            body = bytearray(chunk) if has_more_body else chunk
    encoding = headers.get(b"content-encoding")
    return body if encoding is None else await _decompress_body(body, encoding.lower(), reservation)


async def _decompress_body(body: Body, encoding: bytes, reservation: Reservation) -> Body:
    if encoding == b"identity":
        return body
    if encoding not in (b"gzip", b"deflate"):
        raise RequestError("malformed", "The Content-Encoding is not supported. Use gzip, deflate or none.")
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)
    decompressed = bytearray()
    with suppress(zlib.error):
        for start in range(0, len(body), DECOMPRESS_CHUNK_BYTES):
            remaining_input = body[start : start + DECOMPRESS_CHUNK_BYTES]
            while not decompressor.unused_data and (
                chunk := await asyncio.to_thread(
                    decompressor.decompress, remaining_input, DECOMPRESS_CHUNK_BYTES
                )
            ):
                reservation.reserve_body(len(decompressed), len(chunk))
                decompressed += chunk
                remaining_input = decompressor.unconsumed_tail
    if not decompressor.eof or decompressor.unused_data:
        raise RequestError("malformed", f"The body is not a single complete {encoding.decode()} stream.")
    return decompressed
