"""Record a model's training options in its summary, and merge them into the arguments of a later `train`."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from functools import wraps
from typing import Any

import numpy as np
from msgspec import structs

from margrave.dataset.class_weights import iterate_class_weight_entries
from margrave.dataset.excluded_columns import DROPPED
from margrave.dataset.loading import to_column_list
from margrave.dataset.options import is_column_selector
from margrave.errors import InputError
from margrave.formatting import format_list
from margrave.io.options import ReadOptions
from margrave.model import Model
from margrave.model.model import resolve_model
from margrave.model.parts import RecordedOptions, RecordedSearch

# The arguments that do not describe the model, and those that `RecordedSearch` holds.
_UNRECORDED_ARGUMENTS = {
    *("data", "target", "options_from", "report", "progress"),
    *("max_time", "threads", "memory", "scheduler"),
    *(option.name for option in fields(ReadOptions)),
    *("folds", "metric"),
}
_COLUMN_LIST_OPTIONS = ("drop", "categorical", "numeric", "text", "date")
_COLUMN_OR_ARRAY_OPTIONS = ("weight", "group", "time")
_SPLIT_OPTIONS = ("split", "group", "time")


def materialize_column_lists(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` with its column selections as lists, because an iterator can be read only once."""
    return {
        name: to_column_list(value) if name in _COLUMN_LIST_OPTIONS else value
        for name, value in arguments.items()
    }


def _to_json_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_json_value(column) if is_column_selector(column) else str(column) for column in value]
    value = value.item() if isinstance(value, np.generic) else value
    return "inf" if value == math.inf else value


def _normalize_class_weight(class_weight: Any, model: Model) -> Any:
    """Resolve "auto", and give weights by label one form, so that a model's version is independent of theirs."""
    if class_weight in (None, "auto"):
        return "balanced" if model.summary.class_weights else None
    if class_weight in ("none", "balanced"):
        return class_weight
    entries = iterate_class_weight_entries(class_weight)
    return dict(sorted((str(label), float(weight)) for label, weight in entries if float(weight) != 1))


def record_options(model: Model, arguments: Mapping[str, Any], search: RecordedSearch | None) -> Model:
    """Return `model` with `arguments` in its summary. They must hold the fields of the fitted `FitOptions`."""
    keywords = {name: value for name, value in arguments.items() if name not in _UNRECORDED_ARGUMENTS}
    keywords |= {name: keywords[name] or None for name in _COLUMN_LIST_OPTIONS}
    keywords["task"] = model.task
    if model.kernel.name == "linear":  # a search may choose it, and then keeps the exact model
        keywords["vectors"] = keywords["max_loss"] = None
    keywords["class_weight"] = _normalize_class_weight(keywords["class_weight"], model)
    if model.classes and (keywords["positive"] is not None or keywords["threshold"] is not None):
        keywords["positive"] = model.positive
    keywords = {name: value for name, value in sorted(keywords.items()) if value is not None}
    array_names = [name for name in _COLUMN_OR_ARRAY_OPTIONS if not is_column_selector(keywords.get(name, 0))]
    options = RecordedOptions(
        {name: _to_json_value(value) for name, value in keywords.items() if name not in array_names},
        tuple(array_names),
        search,
    )
    return replace(model, summary=structs.replace(model.summary, options=options))


def _get_column_selector(model: Model, name: str) -> str | int:
    """Return `name`, or its 1-based column number if the training table had no header."""
    encoder = model.encoder
    is_numbered = not encoder.source_has_header and name in encoder.source_columns
    return encoder.source_columns.index(name) + 1 if is_numbered else name


def _find_auxiliary_columns(model: Model) -> list[str]:
    """Return the training table's weight and group columns, which are neither features nor left out."""
    known_names = {*(feature.name for feature in model.encoder.named), *model.summary.left_out}
    return [name for name in model.encoder.source_input_names if name not in known_names]


def _infer_column_options(model: Model) -> dict[str, Any]:
    dropped_names = [name for name, reason in model.summary.left_out.items() if reason == DROPPED]
    features = model.encoder.named if model.encoder.source_columns else ()
    names_by_option = {
        "drop": dropped_names + _find_auxiliary_columns(model),
        # Other categories are inferred as such, and the option would disable the pooling of rare ones.
        "categorical": [
            feature.name
            for feature in features
            if feature.categories
            and all(category.lstrip("-").replace(".", "").isdecimal() for category in feature.categories)
        ],
    } | {
        option: [feature.name for feature in features if feature.type == feature_type]
        for option, feature_type in (("numeric", "number"), ("text", "text"), ("date", "date"))
    }
    return {
        option: [_get_column_selector(model, name) for name in names]
        for option, names in names_by_option.items()
    }


def _infer_options(model: Model) -> RecordedOptions:
    """Reconstruct the options of a model that has no record of them: an older or an imported one."""
    summary, kernel = model.summary, model.kernel
    keywords: dict[str, Any] = {
        "task": model.task,
        "kernel": kernel.name,
        **{name: getattr(kernel, name) for name in kernel.kind.options},
        **{name: "inf" if value is None else value for name, value in summary.parameters.items()},
        "scale": "auto" if model.scaler.method == "standard" else model.scaler.method,
        "skew": summary.chosen.get("skew", bool(model.encoder.skewed) or None),
        "multiclass": model.multiclass,
        "probability": model.platt is not None,
        "threshold": model.threshold,
        **_infer_column_options(model),
    }
    if any("The bias was moved" in note or "the bias was then set" in note for note in summary.notes):
        keywords["threshold"] = "auto"
    if keywords["threshold"] is not None:
        keywords["positive"] = model.positive
    if weights := summary.class_weights:
        # The reciprocals of balanced weights are proportional to the class sizes, and average 1.
        is_balanced = all(weights) and math.isclose(math.fsum(1 / weight for weight in weights), len(weights))
        weights_by_label = dict(zip(model.classes or (), weights, strict=False))
        keywords["class_weight"] = "balanced" if is_balanced else weights_by_label
    search = None
    if cross_validation := summary.cross_validation:
        # Only an automatic search chooses the relevance.
        relevance = summary.chosen.get("relevance")
        search = RecordedSearch(
            is_automatic=relevance is not None or summary.chosen.keys() >= {"kernel", "C"},
            metric=cross_validation.metric,
            folds=max(cross_validation.folds, 2),
            relevance_iterations=None if relevance is None else int(relevance),
        )
    return RecordedOptions(keywords, search=search)


def get_recorded_options(model: Model) -> RecordedOptions:
    return model.summary.options or _infer_options(model)


def generate_refit_notes(source: Model, model: Model) -> Iterator[str]:
    """Yield what the file of `source` does not record, and how the features of its refit `model` differ."""
    if source.summary.options is None:
        parameter_names = "" if source.summary.parameters else "C, nu, epsilon, tol, "
        yield (
            f"The model in options_from does not record {parameter_names}seed, the split, "
            "or whether scale was auto or standard. Unless passed, these have their defaults."
        )
        if names := _find_auxiliary_columns(source):
            yield (
                f"The model in options_from used {format_list(names)} as its weight or group, and does not "
                "record which. Pass --weight or --group; otherwise such a column is dropped."
            )
    elif (search := source.summary.options.search) and search.folds is None:
        yield "The model in options_from was tuned on custom folds, which it does not record."
    source_types, types = (
        {feature.name: feature.type for feature in encoder.named}
        for encoder in (source.encoder, model.encoder)
    )
    if names := [name for name in source_types | types if source_types.get(name) != types.get(name)]:
        yield f"Added, removed or of another type than in options_from: {format_list(names, 10)}."


def _merge_options(source: Model, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of `train` that refit `source`, with `overrides` taking precedence."""
    options = get_recorded_options(source)
    recorded: dict[str, Any] = options.keywords | (
        {"C": math.inf} if options.keywords.get("C") == "inf" else {}
    )
    if source.target_name is not None:
        recorded["target"] = _get_column_selector(source, source.target_name)
    if source.summary.approximation:  # `compress` does not update the record
        recorded.setdefault("vectors", source.alphas.shape[1])

    superseded_names = set(overrides)
    if overrides.keys() & _SPLIT_OPTIONS:
        superseded_names |= {name for name in _SPLIT_OPTIONS if name != overrides.get("split")}
    if "vectors" in overrides and overrides["vectors"] is None:
        superseded_names.add("max_loss")
    if missing_names := [name for name in options.array_names if name not in superseded_names]:
        raise InputError(
            f"The model in options_from was trained with an array as {missing_names[0]}, which it does not "
            f"store. Pass {missing_names[0]} again, or {missing_names[0]}=None."
        )
    # A former weight or group column must not become a feature.
    recorded["drop"] = recorded.get("drop", []) + [
        recorded[name] for name in ("weight", "group") if name in recorded.keys() & superseded_names
    ]
    # A column that an override names loses its recorded type, and is no longer dropped.
    named_columns = [column for name in _COLUMN_LIST_OPTIONS for column in overrides.get(name, ())]
    role_columns = list(filter(is_column_selector, map(overrides.get, ("target", *_COLUMN_OR_ARRAY_OPTIONS))))
    for name in _COLUMN_LIST_OPTIONS:
        excluded_columns = named_columns + (role_columns if name == "drop" else [])
        recorded[name] = [column for column in recorded.get(name, ()) if column not in excluded_columns]
    return {name: value for name, value in recorded.items() if name not in superseded_names} | overrides


def apply_options_from[**Parameters](train: Callable[Parameters, Model]) -> Callable[Parameters, Model]:
    """Make the keywords that the caller omits default to those of the model in `options_from`.

    `train` receives `options_from` as a Model. Only a wrapper can tell an omitted keyword from its default.
    """

    @wraps(train)
    def wrapper(*args: Any, **kwargs: Any) -> Model:
        if kwargs.get("options_from") is not None:
            overrides = dict(zip(("data", "target"), args, strict=False)) | materialize_column_lists(kwargs)
            if overrides.get("target") is None:
                overrides.pop("target", None)
            source = overrides["options_from"] = resolve_model(kwargs["options_from"])
            args, kwargs = args[2:], _merge_options(source, overrides)
        return train(*args, **kwargs)

    return wrapper
