"""Selection of each stage's options from the arguments of `train`, `tune` and the other public functions."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from margrave.io.options import ReadOptions
from margrave.training.fit_options import FitOptions

_FIT_OPTIONS = [option.name for option in fields(FitOptions)]
_READ_OPTIONS = [option.name for option in fields(ReadOptions)]
_COLUMN_OPTIONS = [
    "task",
    "weight",
    "split",
    "group",
    "time",
    "drop",
    "categorical",
    "numeric",
    "text",
    "date",
]


def select_fit_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` that are fields of `FitOptions`, omitting kernel=None (the default kernel)."""
    keywords = {name: arguments[name] for name in _FIT_OPTIONS if name in arguments}
    if keywords.get("kernel") is None:
        keywords.pop("kernel", None)
    return keywords


def build_read_options(arguments: Mapping[str, Any]) -> ReadOptions:
    """Build `ReadOptions` from `arguments`, which must contain all of its fields."""
    return ReadOptions(**{name: arguments[name] for name in _READ_OPTIONS})


def select_load_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords for `load_dataset`."""
    return {name: arguments[name] for name in _COLUMN_OPTIONS} | {"reading": build_read_options(arguments)}
