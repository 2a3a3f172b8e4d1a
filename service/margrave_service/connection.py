"""Connection handling below ASGI: client timeouts, JSON protocol errors and graceful close."""

import asyncio
import socket
from collections import deque
from typing import Any, Literal, NamedTuple, cast

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from margrave_service.errors import RequestError
from margrave_service.http.errors import STATUS_BY_REASON
from margrave_service.http.request_body import CLOSE_ERROR_KEY
from margrave_service.metrics import Metrics
from margrave_service.protocols.json_io import to_json
from margrave_service.server_options import ServerOptions

MAX_HEADER_BYTES = 2**16
MAX_PIPELINED_REQUESTS = 1024
PROGRESS_BYTES = 2**16  # Transferring this many bytes restarts the body timeout.
_ERROR_HEADERS = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close"


class _WaitState(NamedTuple):
    """The client I/O that a connection is waiting for. Any change of a field restarts the timeout."""

    phase: Literal["next request", "headers", "body", "response"]
    timeout: float
    request_count: int
    progress: int = 0


class _CoalescingTransport:
    """Buffers the response headers and writes them together with the first body chunk.

    This saves one packet, which is a fifth of the cost of a small request.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self.close, self.is_closing = transport, transport.close, transport.is_closing
        self.pending_headers: bytes | None = None

    def write(self, data: bytes) -> None:
        if self.pending_headers is None:
            self.pending_headers = data
        else:
            self._transport.writelines((self.pending_headers, data))
            self.pending_headers = b""


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1 protocol with header and pipelining limits, timeouts and half-close support."""

    def __init__(self, options: ServerOptions, metrics: Metrics, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._options, self._metrics = options, metrics
        self._pending_cycles: deque[RequestResponseCycle] = deque()
        self._finished_scope: Any = None
        self._request_count = self._header_bytes = self._body_bytes = 0
        self._is_closing = self._is_half_closed = self._has_sent_probe = False
        self._close_error: RequestError | None = None
        self._wait_state: _WaitState | None = None
        self._wait_start_time = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._coalescing_transport = _CoalescingTransport(transport)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_closing:
            return
        self._header_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._close_gracefully(RequestError("malformed", "The request is not valid HTTP/1.1."))
        if self._header_bytes > MAX_HEADER_BYTES:
            self._close_gracefully(
                RequestError("headers_too_large", f"The request headers exceed {MAX_HEADER_BYTES} bytes.")
            )
        if len(self.pipeline) > MAX_PIPELINED_REQUESTS:
            self._metrics.rejected_requests.labels("overloaded", "").inc()
            self.transport.abort()

    def on_headers_complete(self) -> None:
        # The parser skips the body of an upgrade request.
        if not self.parser.should_upgrade():
            HttpToolsProtocol.on_headers_complete(self)
            self._pending_cycles.append(self.cycle)
            if self.scope["method"] == "POST" and not self.expect_100_continue:
                self.cycle.transport = cast(asyncio.Transport, self._coalescing_transport)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._body_bytes += len(body)
        HttpToolsProtocol.on_body(self, body)

    def on_message_complete(self) -> None:
        self._finished_scope = self.scope
        self._request_count += 1
        self._header_bytes = 0
        if not self.parser.should_upgrade():
            HttpToolsProtocol.on_message_complete(self)

    def on_response_complete(self) -> None:
        self._pending_cycles.popleft()
        self._coalescing_transport.pending_headers = None
        if self.pipeline:
            super().on_response_complete()
        # `check_timeouts` replaces the base class's per-request keep-alive timer.
        elif not self.transport.is_closing():
            self.flow.resume_reading()
        if self._is_closing:
            self._close_if_drained()

    def eof_received(self) -> bool:  # type: ignore[override]
        """Return whether to stay open for pending responses. The event loop's TLS transport cannot."""
        if self.scheme == "http":
            self._is_half_closed = True
            self._close_gracefully()
        return self._is_half_closed

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._pending_cycles:  # The base class notifies only the last cycle.
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def check_timeouts(self, now: float) -> None:
        """Close the connection if the client has disconnected or made no progress within its timeout."""
        if self._is_half_closed and not self.transport.is_closing():
            self._probe_client()
        if (wait_state := self._get_wait_state()) != self._wait_state:
            self._wait_state, self._wait_start_time = wait_state, now
        if wait_state is None or now - self._wait_start_time <= wait_state.timeout:
            return
        if wait_state.phase == "next request":
            self.transport.close()
        elif wait_state.phase == "response":
            self._metrics.rejected_requests.labels("stalled", "").inc()
            self.transport.abort()
        else:
            message = f"Reading the request {wait_state.phase} timed out after {wait_state.timeout:g} s."
            self._close_gracefully(RequestError("stalled", message))

    def _probe_client(self) -> None:
        """Send `100 Continue` once, to distinguish a disconnected client from a half-closed one.

        The former resets the connection. The latter ignores the interim response, as RFC 9110 requires.
        """
        cycle = self._pending_cycles[0]
        if self.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()
        elif not (self._has_sent_probe or cycle.response_started or cycle.scope["http_version"] == "1.0"):
            self._has_sent_probe = True
            self.transport.write(STATUS_LINE[100] + b"\r\n")

    def _get_wait_state(self) -> _WaitState | None:
        """Return the pending client I/O, or None while the server is processing a request."""
        options, request_count = self._options, self._request_count
        if unsent_bytes := self.transport.get_write_buffer_size():
            return _WaitState("response", options.body_timeout, request_count, unsent_bytes // PROGRESS_BYTES)
        if self._pending_cycles:
            wait_state = _WaitState(
                "body", options.body_timeout, request_count, self._body_bytes // PROGRESS_BYTES
            )
            return wait_state if self._pending_cycles[0].more_body else None
        if self.scope is not self._finished_scope:
            return _WaitState("headers", options.header_timeout, request_count)
        return _WaitState(
            "next request", options.idle_timeout if request_count else options.header_timeout, request_count
        )

    def _decline_upgrade(self, remaining_data: bytes | memoryview) -> None:
        """Parse the request again without its HTTP/2 `Upgrade` header, which Java sends by default."""
        headers = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(headers) == len(self.headers) or self._pending_cycles:
            self._close_gracefully(
                RequestError("malformed", "Protocol upgrades are not supported. Use HTTP/1.1.")
            )
            return
        request_line = b"%b %b HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"".join([request_line, *headers, b"\r\n", remaining_data]))

    def _close_gracefully(self, error: RequestError | None = None) -> None:
        """Stop reading, respond to the complete requests already received, send `error` and close."""
        if not self._is_closing:
            self._is_closing, self._close_error = True, error
            self._close_if_drained()

    def _close_if_drained(self) -> None:
        cycle = self._pending_cycles[0] if self._pending_cycles else None
        if (cycle and not cycle.more_body) or self.transport.is_closing():
            return
        if error := self._close_error:
            if cycle:  # The request's handler counts the error in the metrics.
                cycle.scope[CLOSE_ERROR_KEY] = error  # type: ignore[literal-required]
            else:
                self._metrics.rejected_requests.labels(error.reason, "").inc()
            if not (cycle and cycle.response_started):
                status_line = STATUS_LINE[STATUS_BY_REASON[error.reason]]
                body = to_json({"error": str(error)})
                headers = _ERROR_HEADERS % len(body)
                self.transport.write(b"%b%b\r\n\r\n%b" % (status_line, headers, body))
        if cycle:
            cycle.disconnected = True
        self.transport.close()
