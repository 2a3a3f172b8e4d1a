"""Errors for unknown option names, in Python and on the command line."""

import inspect
from collections.abc import Callable, Collection
from difflib import get_close_matches
from functools import wraps

from margrave.errors import InputError

# Names from scikit-learn and similar libraries, and the Margrave option for each. They are not aliases.
_EQUIVALENT_OPTIONS = {
    "cv": "folds",
    "n_splits": "folds",
    "scoring": "metric",
    "eval_metric": "metric",
    "groups": "group",
    "random_state": "seed",
    "random_seed": "seed",
    "n_jobs": "threads",
    "num_threads": "threads",
    "sample_weight": "weight",
    "cache_size": "memory",
    "timeout": "max_time",
    "pos_label": "positive",
    "sep": "separator",
    "delimiter": "separator",
}


def suggest_equivalent_option(
    name: str, valid_names: Collection[str], format_name: Callable[[str], str] = repr
) -> str | None:
    """Return a sentence that gives Margrave's option for another library's `name`, or None if it has none."""
    if (equivalent := _EQUIVALENT_OPTIONS.get(name)) is None:
        return None
    if equivalent in valid_names:
        return f"Use {format_name(equivalent)} instead."
    return f"Its equivalent, {format_name(equivalent)}, is an option of tune."


def _suggest_option(name: str, valid_names: Collection[str]) -> str:
    if suggestion := suggest_equivalent_option(name, valid_names):
        return suggestion
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    if matches := get_close_matches(name.lower(), names_by_lowercase, n=1, cutoff=0.7):
        return f"Did you mean {names_by_lowercase[matches[0]]!r}?"
    return f"The options are {', '.join(valid_names)}."


def reject_unknown_options[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Make `function` raise InputError with a suggestion, rather than TypeError, for an unknown keyword."""
    valid_names = inspect.signature(function).parameters.keys()

    @wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for name in kwargs:
            if name not in valid_names:
                raise InputError(
                    f"{function.__name__} has no option {name!r}. {_suggest_option(name, valid_names)}"
                )
        return function(*args, **kwargs)

    return wrapper
