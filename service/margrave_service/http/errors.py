"""Convert exceptions to JSON error responses."""

import asyncio
import traceback
from contextlib import suppress
from typing import Any

from litestar import Request, Response
from litestar.exceptions import HTTPException
from litestar.types import Receive, Send

from margrave.errors import InputError
from margrave_service.errors import RequestError
from margrave_service.http.middleware import HEADERS_KEY, MODEL_NAME_KEY, REQUEST_ID_KEY
from margrave_service.http.request_body import BODY_ENDED_KEY
from margrave_service.logs import log_exception

STATUS_BY_REASON = {
    "malformed": 400,
    "unauthorized": 401,
    "not_found": 404,
    "wrong_method": 405,
    "stalled": 408,
    "too_large": 413,
    "invalid": 422,
    "headers_too_large": 431,
    "disconnected": 499,
    "overloaded": 503,
    "not_ready": 503,
}
LINGER_SECONDS = 10


class _ErrorResponse(Response[dict[str, str]]):
    """A response that drains the unread request body, for at most `LINGER_SECONDS`, before it completes."""

    def to_asgi_response(self, app: Any, request: Request, **options: Any) -> Any:
        response = super().to_asgi_response(app, request, **options)

        async def send_response(scope: Any, receive: Receive, send: Send) -> None:
            has_unread_body = BODY_ENDED_KEY not in scope and scope["method"] not in ("GET", "HEAD")
            if has_unread_body and b"expect" in scope[HEADERS_KEY]:
                # The client may or may not send the body.
                response.headers["connection"] = "close"
            await response.start_response(send)
            await send({"type": "http.response.body", "body": response.body, "more_body": has_unread_body})
            # Closing while the client is sending would reset the connection and discard the response.
            if has_unread_body:
                with suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        while (await receive()).get("more_body"):
                            pass
                await send({"type": "http.response.body", "body": b"", "more_body": False})

        return send_response


def handle_exception(request: Request, error: Exception) -> Response[dict[str, str]]:
    """Return the JSON response for `error`. Count rejected requests and log unexpected exceptions."""
    scope: Any = request.scope
    # The frames reference the request body, whose memory reservation has been released.
    traceback.clear_frames(error.__traceback__)
    if request_error := _to_request_error(request, error):
        request.app.state.metrics.rejected_requests.labels(request_error.reason, scope[MODEL_NAME_KEY]).inc()
        status = STATUS_BY_REASON[request_error.reason]
        headers = {"retry-after": "1"} if status == 503 else request_error.headers
        return _ErrorResponse({"error": str(request_error)}, status_code=status, headers=headers)
    # Raised by user middleware.
    if isinstance(error, HTTPException) and error.status_code < 500:
        return _ErrorResponse({"error": error.detail}, status_code=error.status_code, headers=error.headers)
    request_id = scope[REQUEST_ID_KEY].decode()
    log_exception("request failed", error, request_id=request_id)
    message = f"Internal server error. See the server log for request ID {request_id}."
    return _ErrorResponse({"error": message}, status_code=500)


def _to_request_error(request: Request, error: Exception) -> RequestError | None:
    """Convert `error` to a `RequestError`, or return None. Authentication errors precede routing errors."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, InputError):
        return RequestError("invalid", str(error))
    if not isinstance(error, HTTPException) or error.status_code not in (400, 404, 405):
        return None
    if (guard := request.app.state.guard) and (request_error := guard.get_auth_error(request.scope)):
        return request_error
    if error.status_code == 405:
        return RequestError(
            "wrong_method", f"This route does not allow {request.method}. See /docs.", error.headers
        )
    if error.status_code == 404:
        return RequestError("not_found", "Route not found. /docs lists the routes.")
    return RequestError("malformed", error.detail)
