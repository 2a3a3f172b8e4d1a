"""The Litestar application."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import fields
from typing import Literal

from litestar import Litestar
from litestar.datastructures import State
from litestar.plugins import PluginProtocol
from litestar.types import Middleware

from margrave_service.http.authentication import ApiKeyGuard
from margrave_service.http.errors import STATUS_BY_REASON, handle_exception
from margrave_service.http.metadata_routes import METADATA_ROUTES
from margrave_service.http.middleware import instrument_app
from margrave_service.http.scoring_routes import build_scoring_routes
from margrave_service.inference.engine import InferenceEngine
from margrave_service.inference.registry import ModelRegistry
from margrave_service.inference.source import ModelSource
from margrave_service.metrics import Metrics
from margrave_service.server_options import ServerOptions


def create_app(
    path: str | os.PathLike[str],
    *,
    middleware: Sequence[Middleware] = (),
    plugins: Sequence[PluginProtocol] = (),
    host: str = ServerOptions.host,
    port: int = ServerOptions.port,
    threads: int | None = ServerOptions.threads,
    drain_delay: float = ServerOptions.drain_delay,
    shutdown_timeout: float = ServerOptions.shutdown_timeout,
    log_format: Literal["auto", "json", "text"] = ServerOptions.log_format,
    access_log: bool = ServerOptions.access_log,
    max_body_mb: float = ServerOptions.max_body_mb,
    max_rows: int = ServerOptions.max_rows,
    max_memory_mb: float = ServerOptions.max_memory_mb,
    max_requests: int = ServerOptions.max_requests,
    max_backlog: float = ServerOptions.max_backlog,
    header_timeout: float = ServerOptions.header_timeout,
    body_timeout: float = ServerOptions.body_timeout,
    idle_timeout: float = ServerOptions.idle_timeout,
    api_key_file: str | os.PathLike[str] | None = ServerOptions.api_key_file,
    public_metrics: bool = ServerOptions.public_metrics,
    tls_cert: str | os.PathLike[str] | None = ServerOptions.tls_cert,
    tls_key: str | os.PathLike[str] | None = ServerOptions.tls_key,
    tls_client_ca: str | os.PathLike[str] | None = ServerOptions.tls_client_ca,
) -> Litestar:
    """Load the models at `path` and return an application that reloads them during its lifespan.

    Args:
        path: A model file, or a model store: a directory or an s3://, gs:// or az:// URL.
        middleware: Passed to Litestar.
        plugins: Passed to Litestar.
        threads: The number of scoring threads. Defaults to one per available core.
        access_log: Whether to log every request.
        max_body_mb: The maximum size of a request body.
        max_rows: The maximum row count of a request.
        max_memory_mb: The memory budget of all requests in flight.
        max_requests: The maximum number of running and queued requests.
        max_backlog: The seconds of queued work above which expensive requests are rejected.
        api_key_file: A file with the bearer key that clients must send.
        public_metrics: Whether /metrics is exempt from the API key.
        host, port, drain_delay, shutdown_timeout, log_format, header_timeout, body_timeout, idle_timeout,
            tls_cert, tls_key, tls_client_ca: Validated, but used only by the server of `margrave serve`.
    """
    arguments = locals()
    options = ServerOptions(**{option.name: arguments[option.name] for option in fields(ServerOptions)})
    api_key = options.read_api_key()
    guard = api_key and ApiKeyGuard(api_key, options.public_metrics)
    metrics = Metrics()
    # Initialize each series to 0, so that rate() detects its first increment.
    for reason in STATUS_BY_REASON:
        metrics.rejected_requests.labels(reason, "")
    registry = ModelRegistry(ModelSource(path), metrics)

    @asynccontextmanager
    async def reload_models(_: Litestar) -> AsyncIterator[None]:
        with registry.watch_source():
            yield

    shared_state = {"registry": registry, "metrics": metrics, "guard": guard}
    app = Litestar(
        [*build_scoring_routes(registry, InferenceEngine(options, metrics)), *METADATA_ROUTES],
        state=State(shared_state | {"metadata_lock": asyncio.Lock(), "scrape_lock": asyncio.Lock()}),
        guards=[guard] if guard else [],
        middleware=middleware,
        exception_handlers={Exception: handle_exception},
        lifespan=[reload_models],
        plugins=plugins,
        openapi_config=None,  # /openapi.json is generated from the loaded models instead.
        logging_config=None,
    )
    # Wrap the router, like Litestar's own CORS and tracing, so that unmatched requests are also recorded.
    app.asgi_handler = instrument_app(app.asgi_handler, metrics, options.access_log)
    return app
