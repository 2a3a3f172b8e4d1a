"""Admission control. A request that exceeds a limit is rejected immediately, never queued."""

from collections.abc import Iterator
from contextlib import contextmanager

from margrave_service.errors import RequestError
from margrave_service.metrics import Metrics
from margrave_service.server_options import MEGABYTE, ServerOptions

# Long requests have a separate backlog, so that they cannot starve short ones.
LONG_REQUEST_SECONDS = 0.02
SMALL_REQUEST_BYTES = 2**16
# Fractions of --max-memory-mb. Small requests have the higher limit, so that large ones cannot starve them.
# The remainder is for the scoring threads and for the one JSON chunk being decoded.
LARGE_REQUEST_MEMORY_FRACTION, SMALL_REQUEST_MEMORY_FRACTION, THREAD_MEMORY_FRACTION = 0.75, 0.8, 0.125
# The fraction of request slots and memory that explanations may use. The rest is left for predictions.
EXPLAIN_FRACTION = 0.5
# Estimated decoding costs, used for scheduling and load shedding.
JSON_SECONDS_PER_BYTE = 8e-9
BINARY_SECONDS_PER_BYTE = 3e-10


class ResourceUsage:
    """The requests, memory and backlog in flight for one class of requests, and their limits."""

    __slots__ = ("backlog_microseconds", "max_bytes", "max_requests", "request_count", "reserved_bytes")

    def __init__(self, options: ServerOptions, fraction: float) -> None:
        self.max_requests = max(1, int(fraction * options.max_requests))
        self.max_bytes = int(fraction * LARGE_REQUEST_MEMORY_FRACTION * options.max_memory_mb * MEGABYTE)
        self.request_count = self.reserved_bytes = 0
        # Indexed by `is_long`: short requests, then long ones.
        self.backlog_microseconds = [0, 0]


class AdmissionState:
    """The resource usage of predictions and of explanations, shared by all reservations."""

    def __init__(self, options: ServerOptions, metrics: Metrics) -> None:
        self.options = options
        self.max_body_bytes = int(options.max_body_mb * MEGABYTE)
        self.predict_usage, self.explain_usage = usages = (
            ResourceUsage(options, 1),
            ResourceUsage(options, EXPLAIN_FRACTION),
        )
        metrics.requests_in_flight.set_function(lambda: sum(usage.request_count for usage in usages))
        metrics.bytes_in_flight.set_function(lambda: sum(usage.reserved_bytes for usage in usages))
        metrics.backlog.set_function(lambda: sum(sum(usage.backlog_microseconds) for usage in usages) / 1e6)


class Reservation:
    """The memory and time reserved by one request. A stalled upload holds only the bytes received."""

    __slots__ = ("_admission", "_is_long", "_microseconds", "_reserved_bytes", "_usage")

    def __init__(self, admission: AdmissionState, is_explain: bool) -> None:
        self._admission = admission
        self._usage = admission.explain_usage if is_explain else admission.predict_usage
        self._reserved_bytes = self._microseconds = 0
        self._is_long: bool | None = None  # None while no work is admitted.

    def check_content_length(self, content_length: int) -> None:
        """Raise `RequestError` before the upload if a body of `content_length` bytes cannot be admitted."""
        self.reserve_body(0, content_length)
        self.reserve_memory(-content_length)
        self._check_capacity(content_length * JSON_SECONDS_PER_BYTE > LONG_REQUEST_SECONDS)

    def reserve_body(self, received_bytes: int, chunk_bytes: int) -> None:
        if received_bytes + chunk_bytes > self._admission.max_body_bytes:
            raise _build_too_large_error(
                f"The body exceeds {self._admission.options.max_body_mb:g} MB", "--max-body-mb"
            )
        self.reserve_memory(chunk_bytes)

    def reserve_memory(self, byte_count: int) -> None:
        """Reserve `byte_count` more bytes. A negative `byte_count` releases memory."""
        admission, usage = self._admission, self._usage
        if (
            admission.predict_usage.reserved_bytes + admission.explain_usage.reserved_bytes + byte_count
            > usage.max_bytes
            and byte_count > 0
        ):
            self._check_memory(byte_count)
        usage.reserved_bytes += byte_count
        self._reserved_bytes += byte_count

    @contextmanager
    def reserve_temporarily(self, byte_count: int) -> Iterator[None]:
        self.reserve_memory(byte_count)
        try:
            yield
        finally:
            self.reserve_memory(-byte_count)

    def admit_work(self, seconds: float, row_count: int = 0) -> None:
        """Add `seconds` of estimated work to the backlog, replacing this request's previous estimate."""
        usage, max_rows = self._usage, self._admission.options.max_rows
        if row_count > max_rows:
            raise _build_too_large_error(
                f"The request has {row_count:,} rows, and the limit is {max_rows:,}", "--max-rows"
            )
        is_long = seconds > LONG_REQUEST_SECONDS
        is_already_admitted = is_long is self._is_long
        self.finish_work()
        if not is_already_admitted:
            self._check_capacity(is_long)
        self._is_long = is_long
        self._microseconds = int(seconds * 1e6)
        usage.request_count += 1
        usage.backlog_microseconds[is_long] += self._microseconds

    def finish_work(self) -> None:
        """Release the request slot and the backlog time, but not the memory."""
        if self._is_long is not None:
            self._usage.request_count -= 1
            self._usage.backlog_microseconds[self._is_long] -= self._microseconds
            self._is_long = None

    def release(self) -> None:
        self.finish_work()
        self._usage.reserved_bytes -= self._reserved_bytes
        self._reserved_bytes = 0

    def _check_capacity(self, is_long: bool) -> None:
        admission, usage = self._admission, self._usage
        total_requests = admission.predict_usage.request_count + admission.explain_usage.request_count
        if total_requests >= admission.options.max_requests or usage.request_count >= usage.max_requests:
            raise _build_overloaded_error("--max-requests")
        if usage.backlog_microseconds[is_long] > admission.options.max_backlog * 1e6:
            raise _build_overloaded_error("--max-backlog")

    def _check_memory(self, byte_count: int) -> None:
        admission, usage, request_bytes = self._admission, self._usage, self._reserved_bytes + byte_count
        if request_bytes > usage.max_bytes:
            message = (
                f"The request and its response need more than {usage.max_bytes / MEGABYTE:.3g} MB of memory"
            )
            raise _build_too_large_error(message, "--max-memory-mb")
        total_bytes = (
            admission.predict_usage.reserved_bytes + admission.explain_usage.reserved_bytes + byte_count
        )
        limit_factor = (
            SMALL_REQUEST_MEMORY_FRACTION / LARGE_REQUEST_MEMORY_FRACTION
            if request_bytes <= SMALL_REQUEST_BYTES
            else 1
        )
        if (
            total_bytes > admission.predict_usage.max_bytes * limit_factor
            or usage.reserved_bytes + byte_count > usage.max_bytes * limit_factor
        ):
            raise _build_overloaded_error("--max-memory-mb")


def _build_too_large_error(cause: str, option: str) -> RequestError:
    return RequestError("too_large", f"{cause}. Send fewer rows at a time, or raise {option}.")


def _build_overloaded_error(option: str) -> RequestError:
    return RequestError("overloaded", f"The server is overloaded: {option} was reached. Retry later.")
