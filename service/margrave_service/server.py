"""The server process: load and warm up the models, listen, and drain on a signal."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
import ssl
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn

from margrave.errors import InputError
from margrave.model import count_usable_cores
from margrave.parallel.compilation import listen_for_first_compilation
from margrave_service.app import create_app
from margrave_service.connection import Connection
from margrave_service.http.docs_page import format_curl_command
from margrave_service.logs import configure_logging, log_event
from margrave_service.process_tuning import tune_process
from margrave_service.server_options import ServerOptions

TIMEOUT_CHECK_SECONDS = 0.1
TIMEOUT_CHECK_SECONDS_PER_CONNECTION = 1e-4


class _Server(uvicorn.Server):
    is_interrupted = False

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        # If the timeout task fails, the task group stops the server, so it never runs without timeouts.
        async with asyncio.TaskGroup() as group:
            timeout_task = group.create_task(self._poll_timeouts())
            await super().serve(sockets)
            if self.force_exit:
                await self.lifespan.shutdown()
            timeout_task.cancel()

    async def _poll_timeouts(self) -> None:
        """Check the timeouts of all connections periodically, which avoids a timer per request."""
        connections: set[Any] = self.server_state.connections
        while True:
            await asyncio.sleep(
                TIMEOUT_CHECK_SECONDS + len(connections) * TIMEOUT_CHECK_SECONDS_PER_CONNECTION
            )
            for connection in list(connections):
                connection.check_timeouts(time.monotonic())

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start draining. Unlike uvicorn, do not re-raise `sig`: SIGTERM would exit with status 143."""
        self.config.app.state.registry.is_draining = self.should_exit = True  # type: ignore[union-attr]
        if sig == signal.SIGINT:
            self.config.timeout_lame_duck = 0
            self.force_exit = self.is_interrupted  # A second Ctrl-C exits immediately.
            self.is_interrupted = True


def _create_listener(host: str, port: int, backlog: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=backlog, dualstack_ipv6=host == "::")
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port."
        ) from None


def run_server(source: Path, options: ServerOptions, *, show_example: bool = False) -> None:
    """Serve the models at `source` until a signal arrives. `show_example` prints a curl command."""
    configure_logging(options.log_format)
    # The CLI's wakeup descriptor would terminate the process before it has drained.
    signal.set_wakeup_fd(-1)
    # There are no requests to drain until the port is open.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    with listen_for_first_compilation(partial(log_event, "compiling for this CPU")):
        app = create_app(source, **asdict(options))
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=partial(Connection, options, app.state.metrics),  # type: ignore[arg-type]
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        workers=1,
        ssl_certfile=options.tls_cert,
        ssl_keyfile=options.tls_key,
        ssl_keyfile_password="none",  # Prevents OpenSSL from prompting at the terminal.
        ssl_ca_certs=options.tls_client_ca,
        ssl_cert_reqs=ssl.CERT_REQUIRED if options.tls_client_ca else ssl.CERT_NONE,
        timeout_lame_duck=options.drain_delay,  # type: ignore[arg-type]
        timeout_graceful_shutdown=options.shutdown_timeout,  # type: ignore[arg-type]
    )
    try:
        config.load()
    except OSError as error:
        raise InputError(
            f"Cannot load the TLS files: {error}. Give PEM files, with the key unencrypted."
        ) from None
    tune_process()

    listener = _create_listener(options.host, options.port, config.backlog)
    host, port = listener.getsockname()[:2]
    url_host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    url, requires_key = f"{'https' if config.is_ssl else 'http'}://{url_host}:{port}", bool(app.state.guard)
    log_event(
        "listening", url=url, threads=options.threads or count_usable_cores(), key_required=requires_key
    )
    if not requires_key and not ipaddress.ip_address(host).is_loopback:
        log_event("open to the network without a key; set MARGRAVE_API_KEY to require one", logging.WARNING)
    if show_example:
        curl_command = format_curl_command(app.state.registry.get_model(), f"{url}/predict", requires_key)
        print(f"Serving at {url}/docs until Ctrl-C. From another terminal:\n\n{curl_command}\n", flush=True)
    server = _Server(config)
    server.run([listener])
    log_event("stopped")
    if server.is_interrupted:
        raise KeyboardInterrupt
