"""Middleware for request IDs, latency metrics and the access log."""

import itertools
import re
import secrets
from time import perf_counter
from typing import Any

from litestar.types import ASGIApp, Receive, Send

from margrave_service.logs import log_event
from margrave_service.metrics import Metrics

# Keys that the service adds to the ASGI scope.
HEADERS_KEY, REQUEST_ID_KEY, MODEL_NAME_KEY = "margrave.headers", "margrave.request_id", "margrave.model"
_match_request_id = re.compile(rb"[!-~]{1,128}").fullmatch


def instrument_app(app: ASGIApp, metrics: Metrics, access_log: bool) -> ASGIApp:
    """Wrap `app` to assign request IDs, record latency and, if `access_log`, log each request."""
    id_format, id_counter = secrets.token_hex(6).encode() + b"-%x", itertools.count()

    async def handle_request(scope: Any, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        start_time = perf_counter()
        status = 500
        scope[HEADERS_KEY] = headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id")
        if not (request_id and _match_request_id(request_id)):
            request_id = id_format % next(id_counter)
        scope[REQUEST_ID_KEY], scope[MODEL_NAME_KEY], scope["path_template"] = request_id, "", ""

        def send_with_id(message: Any) -> Any:
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id)]
            return send(message)

        await app(scope, receive, send_with_id)
        seconds = perf_counter() - start_time
        route = scope["path_template"] or "other"
        model_name = scope[MODEL_NAME_KEY]
        metrics.get_duration_series(route, status, model_name).observe(seconds)
        if access_log:
            log_fields: dict[str, Any] = {"seconds": round(seconds, 6), "request_id": request_id.decode()}
            log_event(
                "request", method=scope["method"], route=route, model=model_name, status=status, **log_fields
            )

    return handle_request
