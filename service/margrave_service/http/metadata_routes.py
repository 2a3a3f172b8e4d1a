"""GET routes: health probes, model metadata, metrics and documentation."""

import asyncio
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from litestar import Request, Response, route
from litestar.datastructures import State
from litestar.response import Redirect
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from margrave_service.http.docs_page import CONTENT_SECURITY_POLICY, render_docs_page
from margrave_service.http.openapi import build_openapi_document
from margrave_service.protocols.json_io import to_json
from margrave_service.protocols.open_inference import build_model_metadata

read_only_route = partial(route, http_method=["GET", "HEAD"])


async def _build_metadata_response(state: State, build_metadata: Callable[[], Any]) -> Response[bytes]:
    """Serialize `build_metadata()` on a thread, one call at a time: a model may have millions of features."""
    async with state.metadata_lock:
        return Response(await asyncio.to_thread(lambda: to_json(build_metadata())))


@read_only_route(["/healthz", "/v2/health/live"])
async def get_liveness() -> dict[str, bool]:
    return {"live": True}


@read_only_route(["/readyz", "/v2/health/ready"])
async def get_readiness(state: State) -> dict[str, bool]:
    state.registry.check_ready()
    return {"ready": True}


@read_only_route("/metrics")
async def get_metrics(state: State) -> Response[bytes]:
    def collect_metrics() -> bytes:
        for loaded_model in state.registry.models.values():
            loaded_model.metrics.update_drift_gauges()
        return generate_latest(state.metrics.registry)

    async with state.scrape_lock:
        text = await asyncio.to_thread(collect_metrics)
    return Response(text, headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4})


@read_only_route("/models")
async def list_models(state: State) -> dict[str, Any]:
    return {
        "models": [loaded_model.get_summary() for _, loaded_model in sorted(state.registry.models.items())]
    }


@read_only_route(["/model", "/models/{name:str}", "/models/{name:str}/model"])
async def get_model_description(state: State, request: Request) -> Response[bytes]:
    return await _build_metadata_response(
        state, state.registry.get_model(**request.path_params).build_description
    )


@read_only_route("/v1/models")
async def list_v1_models(state: State) -> dict[str, Any]:
    return {"models": sorted(state.registry.models)}


@read_only_route("/v2")
async def get_v2_server_metadata() -> dict[str, Any]:
    return {"name": "margrave", "version": version("margrave"), "extensions": ["binary_tensor_data"]}


@read_only_route(["/v2/models/{name:str}", "/v2/models/{name:str}/versions/{version:str}"])
async def get_v2_model_metadata(state: State, request: Request) -> Response[bytes]:
    return await _build_metadata_response(
        state, partial(build_model_metadata, state.registry.get_model(**request.path_params))
    )


@read_only_route(
    [
        "/v1/models/{name:str}",
        "/v2/models/{name:str}/ready",
        "/v2/models/{name:str}/versions/{version:str}/ready",
    ]
)
async def get_model_readiness(state: State, request: Request) -> dict[str, Any]:
    return {"name": state.registry.get_ready_model(**request.path_params).name, "ready": True}


@read_only_route("/openapi.json")
async def get_openapi_document(state: State) -> Response[bytes]:
    return await _build_metadata_response(
        state, partial(build_openapi_document, state.registry, bool(state.guard))
    )


@read_only_route("/docs")
async def get_docs_page(state: State, request: Request) -> Response[str]:
    if request.scope["raw_path"].endswith(b"/"):
        return Redirect("../docs")  # The page's links are relative.
    base_url = f"{request.url.scheme}://{request.url.netloc}{_get_mount_path(request, '/docs')}"
    async with state.metadata_lock:
        page = await asyncio.to_thread(render_docs_page, state.registry, base_url, bool(state.guard))
    return Response(
        page, media_type="text/html", headers={"content-security-policy": CONTENT_SECURITY_POLICY}
    )


@read_only_route("/")
async def get_root(request: Request) -> Response[Any]:
    if "text/html" not in request.headers.get("accept", ""):
        return Response({"status": "alive"})  # KServe v1 liveness probe.
    return Redirect(
        "docs" if request.scope["raw_path"].endswith(b"/") else f"{_get_mount_path(request, '')}/docs"
    )


def _get_mount_path(request: Request, route_path: str) -> str:
    """Return the application's mount path: the raw request path without the suffix `route_path`."""
    return request.scope["raw_path"].partition(b"?")[0].decode("latin-1").removesuffix(route_path)


METADATA_ROUTES = [
    get_liveness,
    get_readiness,
    get_metrics,
    list_models,
    get_model_description,
    list_v1_models,
    get_v2_server_metadata,
    get_v2_model_metadata,
    get_model_readiness,
    get_openapi_document,
    get_docs_page,
    get_root,
]
