"""Errors for rejected requests."""


class RequestError(Exception):
    """A rejected request. `reason` is its label in the metrics, and determines the HTTP status."""

    def __init__(self, reason: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.headers = headers or {}


def build_disconnect_error() -> RequestError:
    return RequestError("disconnected", "The client disconnected before the response.")
