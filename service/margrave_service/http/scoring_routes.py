"""Scoring routes. They use raw ASGI, because Litestar's Request and Response cost more than scoring a row."""

from functools import cached_property
from typing import Any, Self

from litestar import post
from litestar.handlers import ASGIRouteHandler, BaseRouteHandler
from litestar.types import ASGIApp

from margrave_service.errors import RequestError
from margrave_service.http.middleware import HEADERS_KEY, MODEL_NAME_KEY
from margrave_service.http.request_body import read_body
from margrave_service.inference.admission import SMALL_REQUEST_BYTES, Reservation
from margrave_service.inference.engine import InferenceEngine
from margrave_service.inference.registry import ModelRegistry
from margrave_service.inference.request import InferenceRequest
from margrave_service.protocols.body_schemas import RequestBody, check_query_string
from margrave_service.protocols.instances import (
    DecisionRequest,
    ExplainRequest,
    InstancesRequest,
    KServeExplainRequest,
    KServePredictRequest,
    PredictRequest,
)
from margrave_service.protocols.open_inference import InferRequest

REQUEST_CLASS_BY_ACTION: dict[str, type[InstancesRequest]] = {
    "predict": PredictRequest,
    "decision": DecisionRequest,
    "explain": ExplainRequest,
}
REQUEST_CLASS_BY_KSERVE_VERB: dict[str, type[InferenceRequest]] = {
    "predict": KServePredictRequest,
    "explain": KServeExplainRequest,
}
INFER_PATHS = ["/v2/models/{name:str}/infer", "/v2/models/{name:str}/versions/{version:str}/infer"]


class _CachedRouteHandler(ASGIRouteHandler):
    """Skips Litestar's per-request exception handler lookup and handler copy, whose results are constant."""

    _exception_handlers = cached_property(ASGIRouteHandler.resolve_exception_handlers)

    def resolve_exception_handlers(self) -> Any:
        return self._exception_handlers

    def __copy__(self) -> Self:  # Litestar copies the handler for each guard.
        return self


def build_scoring_routes(registry: ModelRegistry, engine: InferenceEngine) -> list[BaseRouteHandler]:
    action_handlers = {
        action: _build_asgi_handler(request_class, registry, engine, request_class.body_type)
        for action, request_class in REQUEST_CLASS_BY_ACTION.items()
    }
    verb_handlers = {
        verb: _build_asgi_handler(request_class, registry, engine)
        for verb, request_class in REQUEST_CLASS_BY_KSERVE_VERB.items()
    }

    async def dispatch_kserve_verb(scope: Any, receive: Any, send: Any) -> None:
        """Split NAME:VERB, because Litestar's path parameters match only whole segments."""
        name, colon, verb = scope["path_params"]["name"].rpartition(":")
        if not colon or verb not in verb_handlers:
            raise RequestError(
                "not_found", "Send a POST to /v1/models/NAME:predict or /v1/models/NAME:explain."
            )
        scope["path_params"] = {"name": name}
        scope["path_template"] += f":{verb}"
        await verb_handlers[verb](scope, receive, send)

    return [
        *(
            _CachedRouteHandler(f"/{action}", copy_scope=False)(handler)
            for action, handler in action_handlers.items()
        ),
        *(
            _build_parameterized_route([f"/models/{{name:str}}/{action}"], handler)
            for action, handler in action_handlers.items()
        ),
        _build_parameterized_route(["/v1/models/{name:str}"], dispatch_kserve_verb),
        _build_parameterized_route(INFER_PATHS, _build_asgi_handler(InferRequest, registry, engine)),
    ]


def _build_parameterized_route(paths: list[str], handler: Any) -> BaseRouteHandler:
    """Return a POST route that delegates to `handler`. Litestar's ASGI routes cannot have path parameters."""

    @post(paths)
    async def get_handler() -> ASGIApp:
        return handler

    return get_handler


def _build_asgi_handler(
    request_class: type[InferenceRequest],
    registry: ModelRegistry,
    engine: InferenceEngine,
    body_type: type[RequestBody] | None = None,
) -> Any:
    """Return the ASGI handler for `request_class`.

    If `body_type` is given, query parameters that resemble its options are rejected.
    """

    async def handle_request(scope: Any, receive: Any, send: Any) -> None:
        if scope["method"] != "POST":
            raise RequestError("wrong_method", "This route allows only POST. See /docs.", {"allow": "POST"})
        loaded_model = registry.get_model(**scope["path_params"])
        scope[MODEL_NAME_KEY] = loaded_model.name
        if scope["query_string"] and body_type:
            check_query_string(scope["query_string"], body_type)
        reservation = Reservation(engine.admission, request_class.is_explain)
        try:
            request = request_class(
                loaded_model, reservation, await read_body(scope, receive, reservation), scope[HEADERS_KEY]
            )
            # After the body, `receive` can only return `http.disconnect`.
            body, headers = await engine.process_request(request, receive)
            headers.append((b"content-length", b"%d" % len(body)))
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            is_large = len(body) > SMALL_REQUEST_BYTES
            await send({"type": "http.response.body", "body": body, "more_body": is_large})
            # This send blocks until the client has read the body, so its memory stays reserved until then.
            if is_large:
                await send({"type": "http.response.body", "body": b"", "more_body": False})
        finally:
            reservation.release()

    return handle_request
