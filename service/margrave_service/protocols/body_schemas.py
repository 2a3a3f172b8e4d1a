"""The request body of each JSON route, and the errors for options that a route does not accept."""

from difflib import get_close_matches
from functools import lru_cache
from typing import Annotated, Any
from urllib.parse import unquote_plus

from msgspec import Meta, Struct

from margrave.errors import InputError
from margrave.formatting import format_value

OPTION_ROUTES = {"probabilities": "/predict", "pairwise": "/decision", "top": "/explain"}
# The minimum difflib ratio for a misspelling: "proba" reaches it, and "token" (for "top") does not.
MIN_SIMILARITY = 0.55
# These bound the time for which difflib blocks the event loop.
MAX_NAME_LENGTH, MAX_QUERY_PARAMETERS = 64, 64

type TopCount = Annotated[int, Meta(ge=1, le=2**31)]


class RequestBody(Struct, gc=False, forbid_unknown_fields=True):
    instances: list[Any] | None = None


class PredictBody(RequestBody):
    probabilities: bool | None = None


class DecisionBody(RequestBody):
    pairwise: bool | None = None


class ExplainBody(RequestBody):
    top: TopCount | None = None


class KServeBody(RequestBody, forbid_unknown_fields=False):
    """KServe v1 allows additional keys, such as `signature_name` and `parameters`."""

    inputs: list[Any] | None = None  # an alias of `instances`
    probabilities: bool | None = None
    top: TopCount | None = None


def build_unknown_key_error(key: str, body_type: type[RequestBody]) -> InputError:
    keys = body_type.__struct_fields__
    nearest_name = _find_nearest_name(key[:MAX_NAME_LENGTH], (*keys, *OPTION_ROUTES))
    hint = f" Did you mean {_format_key(nearest_name, body_type)}?" if nearest_name else ""
    accepted_keys = " and ".join(f'"{name}"' for name in keys)
    return InputError(
        f"The request has the unknown key {format_value(key)}.{hint} This route accepts {accepted_keys}."
    )


def check_query_string(query_string: bytes, body_type: type[RequestBody]) -> None:
    """Reject parameters that resemble an option. Others are ignored, because gateways add their own."""
    for parameter in query_string.split(b"&", MAX_QUERY_PARAMETERS)[:MAX_QUERY_PARAMETERS]:
        name = unquote_plus(parameter.partition(b"=")[0][:MAX_NAME_LENGTH].decode("latin-1"))
        if nearest_name := _find_nearest_name(name, tuple(OPTION_ROUTES)):
            raise InputError(
                f"The query parameter {format_value(name)} is not supported. Options are keys of the JSON body: "
                f"use {_format_key(nearest_name, body_type)}."
            )


@lru_cache(256)
def _find_nearest_name(name: str, candidates: tuple[str, ...]) -> str | None:
    return next(iter(get_close_matches(name.lower(), candidates, n=1, cutoff=MIN_SIMILARITY)), None)


def _format_key(key: str, body_type: type[RequestBody]) -> str:
    return f'"{key}"' if key in body_type.__struct_fields__ else f'"{key}" on {OPTION_ROUTES[key]}'
