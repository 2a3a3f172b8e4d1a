"""API key authentication."""

import base64
import hashlib
import hmac
from contextlib import suppress

from litestar.connection import ASGIConnection
from litestar.handlers import BaseRouteHandler
from litestar.types import Scope

from margrave_service.errors import RequestError

PROBE_PATHS = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
# Browsers cannot prompt for a bearer token, so these paths also accept the key as a Basic password.
BROWSER_PATHS = frozenset({"/", "/docs", "/openapi.json"})
# The /docs form sends this header to reuse that password. A cross-site request cannot set it.
DOCS_FORM_HEADER = b"x-margrave-docs"


class ApiKeyGuard:
    """A Litestar guard that requires the API key, except on probes and, with `public_metrics`, /metrics."""

    def __init__(self, key: bytes, public_metrics: bool) -> None:
        self._digest = hashlib.sha256(key).digest()
        self._public_paths = PROBE_PATHS | {"/metrics"} if public_metrics else PROBE_PATHS

    async def __call__(self, connection: ASGIConnection, _: BaseRouteHandler) -> None:
        if error := self.get_auth_error(connection.scope):
            raise error

    def get_auth_error(self, scope: Scope) -> RequestError | None:
        """Return the 401 error for the request in `scope`, or None if it is authorized."""
        if scope["path"] in self._public_paths:
            return None
        headers = dict(scope["headers"])
        allows_basic_auth = scope["path"] in BROWSER_PATHS or DOCS_FORM_HEADER in headers
        scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
        if allows_basic_auth and scheme.lower() == b"basic":
            with suppress(ValueError):
                _user, _, credentials = base64.b64decode(credentials).partition(b":")
                scheme = b"bearer"
        # Compare fixed-length digests, so that timing does not reveal the key's length either.
        is_key_valid = hmac.compare_digest(hashlib.sha256(credentials.strip()).digest(), self._digest)
        if is_key_valid and scheme.lower() == b"bearer":
            return None
        return RequestError(
            "unauthorized",
            "The API key is missing or invalid. Send it as 'Authorization: Bearer KEY'.",
            {
                "www-authenticate": 'Basic realm="Give the API key as the password"'
                if allows_basic_auth
                else "Bearer"
            },
        )
