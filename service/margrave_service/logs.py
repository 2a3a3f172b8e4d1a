"""Structured logging to stderr. A record has an event name and fields, and never contains request data."""

import logging
import sys
import traceback
from datetime import UTC, datetime

import msgspec

_logger = logging.getLogger("margrave.service")


def log_event(event: str, level: int = logging.INFO, **fields: object) -> None:
    _logger.log(level, event, extra={"fields": fields})


def log_exception(event: str, error: BaseException, **fields: object) -> None:
    _logger.error(event, exc_info=error, extra={"fields": fields})


class _StructuredFormatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        base_fields = {
            "time": timestamp,
            "level": record.levelname.lower(),
            "event": record.getMessage().strip(),
        }
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info and (error := record.exc_info[1]):
            # Omit the exception message, which may contain request data.
            fields |= {"error": type(error).__name__, "stack": traceback.format_tb(error.__traceback__)}
        if self._as_json:
            return _format_json(base_fields | fields)
        return " ".join(
            [*base_fields.values(), *(f"{name}={_format_json(value)}" for name, value in fields.items())]
        )


def _format_json(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=repr).decode()


def configure_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _StructuredFormatter(not sys.stderr.isatty() if log_format == "auto" else log_format == "json")
    )
    for name, level in (_logger.name, logging.INFO), ("uvicorn", logging.WARNING), ("asyncio", logging.ERROR):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)
