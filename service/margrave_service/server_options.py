"""The options of `margrave serve`. Each is also an environment variable."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from margrave.errors import InputError

MEGABYTE = 2**20
# Options whose names contain one of these must be positive.
_POSITIVE_OPTION_PATTERNS = ("threads", "max_", "_timeout")


def _build_parameter(env_suffix: str, group: str = "Server") -> Parameter:
    return Parameter(env_var=f"MARGRAVE_{env_suffix}", group=group, negative=())


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: Annotated[str, _build_parameter("HOST")] = "127.0.0.1"
    """Address to listen on; 0.0.0.0 opens the service to other machines."""
    port: Annotated[int, _build_parameter("PORT")] = 8000
    """Port to listen on; 0 selects a free port."""
    threads: Annotated[int | None, _build_parameter("THREADS")] = None
    """Threads that score expensive requests. Default: all usable cores."""
    drain_delay: Annotated[float, _build_parameter("DRAIN_DELAY")] = 0
    """Seconds to keep serving after SIGTERM, with readiness failing."""
    shutdown_timeout: Annotated[float, _build_parameter("SHUTDOWN_TIMEOUT")] = 25
    """Seconds after --drain-delay for in-flight requests to finish."""
    log_format: Annotated[Literal["auto", "json", "text"], _build_parameter("LOG_FORMAT")] = "auto"
    """Log format; auto is text on a terminal and JSON Lines otherwise."""
    access_log: Annotated[bool, _build_parameter("ACCESS_LOG")] = False
    """Log a line for every request."""

    max_body_mb: Annotated[float, _build_parameter("MAX_BODY_MB", "Limits")] = 64
    """Maximum size of a request body, in MB."""
    max_rows: Annotated[int, _build_parameter("MAX_ROWS", "Limits")] = 100_000
    """Maximum number of rows in one request."""
    max_memory_mb: Annotated[float, _build_parameter("MAX_MEMORY_MB", "Limits")] = 512
    """Memory limit, in MB, for the bodies, rows and responses of all requests in flight."""
    max_requests: Annotated[int, _build_parameter("MAX_REQUESTS", "Limits")] = 1024
    """Maximum number of running and queued requests."""
    max_backlog: Annotated[float, _build_parameter("MAX_BACKLOG", "Limits")] = 5
    """Seconds of queued work above which expensive requests are rejected with status 503."""
    header_timeout: Annotated[float, _build_parameter("HEADER_TIMEOUT", "Limits")] = 10
    """Timeout, in seconds, for receiving the request headers."""
    body_timeout: Annotated[float, _build_parameter("BODY_TIMEOUT", "Limits")] = 10
    """Timeout, in seconds, for transferring each 64 kB of a request or response body."""
    idle_timeout: Annotated[float, _build_parameter("IDLE_TIMEOUT", "Limits")] = 75
    """Keep-alive timeout, in seconds; set it above your load balancer's."""

    api_key_file: Annotated[Path | None, _build_parameter("API_KEY_FILE", "Security")] = None
    """File with the bearer key that clients must send. MARGRAVE_API_KEY gives the key itself."""
    public_metrics: Annotated[bool, _build_parameter("PUBLIC_METRICS", "Security")] = False
    """Serve /metrics without the API key."""
    tls_cert: Annotated[Path | None, _build_parameter("TLS_CERT", "Security")] = None
    """PEM certificate chain; enables HTTPS."""
    tls_key: Annotated[Path | None, _build_parameter("TLS_KEY", "Security")] = None
    """PEM private key, unless it is in the certificate's file."""
    tls_client_ca: Annotated[Path | None, _build_parameter("TLS_CLIENT_CA", "Security")] = None
    """PEM CA certificates; enables mutual TLS, so clients must present a certificate signed by one."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if (
                any(pattern in name for pattern in _POSITIVE_OPTION_PATTERNS)
                and value is not None
                and not 0 < value < float("inf")
            ):
                raise InputError(f"--{name.replace('_', '-')} must be a number above 0, not {value}.")
        if not 0 <= self.drain_delay < float("inf"):
            raise InputError(f"--drain-delay must be 0 or more seconds, not {self.drain_delay}.")
        if not 0 <= self.port <= 65535:
            raise InputError(f"--port must be from 0 to 65535, not {self.port}.")
        if not self.host:
            raise InputError("--host is empty. Use 127.0.0.1 for loopback, or 0.0.0.0 for all interfaces.")
        if (self.tls_key or self.tls_client_ca) and not self.tls_cert:
            raise InputError("--tls-key and --tls-client-ca need --tls-cert as well.")

    def read_api_key(self) -> bytes | None:
        """Return the API key, or None. It has no CLI flag, because command lines are visible to all users."""
        key = os.environ.get("MARGRAVE_API_KEY")
        if self.api_key_file is not None:
            if key is not None:
                raise InputError("Both MARGRAVE_API_KEY and --api-key-file are set. Unset one of them.")
            try:
                key = Path(self.api_key_file).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise InputError(f"Cannot read the API key in {self.api_key_file}: {error}.") from None
        if key is None:
            return None
        key = key.strip()
        # An empty secret must not disable authentication.
        if not key or not (key.isascii() and key.isprintable()):
            raise InputError("The API key must be one line of ASCII text. Unset it to serve without a key.")
        return key.encode()
