"""Detection of input and output schema changes that would break the live model's clients."""

from collections.abc import Iterator

from margrave.encoding.features import UNSEEN_CODE, Feature
from margrave.formatting import format_list, format_value
from margrave.model import Encoder, Model, can_explain
from margrave.parsing.normalization import normalize_name


def find_breaking_changes(live: Model, new: Model) -> Iterator[str]:
    """Yield a message for each change from `live` to `new` that would break a client."""
    if new.task != live.task:
        yield f"The new model's task is {new.task}, and the live model's is {live.task}."
    else:
        # Compare by repr: True == 1.0 == 1 in Python, but a client's JSON parser may distinguish them.
        new_labels = set(map(repr, new.classes or ()))
        if removed_labels := [label for label in live.classes or () if repr(label) not in new_labels]:
            yield (
                f"The new model lacks the class {format_list(removed_labels)}: "
                f"its classes are {format_list(new.classes or ())}."
            )
        if live.platt is not None and new.platt is None:
            yield "The new model has no probabilities, unlike the live model. Train it with --probability."
    if can_explain(live) and not can_explain(new):
        yield f"The new model's {new.kernel.name} kernel supports no explanations, unlike the live model's."
    if live.encoder.named and new.encoder.named:
        yield from _find_field_changes(live.encoder, new.encoder, new.summary.left_out)
        return
    live_format, new_format = _describe_input_format(live.encoder), _describe_input_format(new.encoder)
    if live_format != new_format:
        yield f"The new model expects {new_format}, and the live model expects {live_format}."


def _describe_input_format(encoder: Encoder) -> str:
    if encoder.named:
        return f"the fields {format_list([feature.name for feature in encoder.named])}"
    if encoder.sparse:  # Sparse rows may use any index, so the column count may change.
        return f"sparse rows with indices from {encoder.index_base}"
    return f"rows of {len(encoder.features):,} numbers"


def _describe_feature_type(feature: Feature) -> str:
    return f"vector of {feature.size:,}" if feature.type == "vector" else feature.type


def _find_field_incompatibilities(live: Feature, new: Feature) -> Iterator[str]:
    """Yield the ways in which `new` would reject or ignore values that `live` accepts."""
    if _describe_feature_type(new) != _describe_feature_type(live):
        yield f"is a {_describe_feature_type(new)}, and was a {_describe_feature_type(live)}"
        return
    if new.required and not live.required:
        yield "accepts no missing values, unlike the live model's"
    if new.utc_offset is not None and live.utc_offset is None:
        yield "requires a time zone, unlike the live model's"
    if new.has_zones is False and (live.has_zones or live.utc_offset is not None):
        yield "accepts no UTC offset, unlike the live model's"
    if live.band_step and not new.band_step:
        yield "accepts no open-ended band such as '<1', unlike the live model's"
    if "trend" in new.parts and "trend" not in live.parts:
        yield "requires a date, and the live model's accepts a time of day"
    if live.categories and all(new.get_code(name) == UNSEEN_CODE for name in live.categories):
        yield "has none of the live model's categories. Check their spelling in the data"


def _find_field_changes(live: Encoder, new: Encoder, excluded_columns: dict[str, str]) -> Iterator[str]:
    """Yield breaking changes to named fields. A row may be a list, so field count and order also matter."""
    live_fields, new_fields = (
        {normalize_name(field.name): field for field in encoder.named} for encoder in (live, new)
    )
    if added_names := [field.name for key, field in new_fields.items() if key not in live_fields]:
        yield (
            f"The new model requires the new field {format_list(added_names)}, which clients do not send. "
            "Exclude the column with --drop."
        )
    for key, field in new_fields.items():
        if key in live_fields:
            yield from (
                f"The new model's field {format_value(field.name)} {incompatibility}."
                for incompatibility in _find_field_incompatibilities(live_fields[key], field)
            )
    if removed_names := [field.name for key, field in live_fields.items() if key not in new_fields]:
        reason = next(
            (f" (excluded: {excluded_columns[name]})" for name in removed_names if name in excluded_columns),
            "",
        )
        yield (
            f"The new model lacks the field {format_list(removed_names)}{reason}, "
            "so rows sent as lists would have the wrong length."
        )
    elif not added_names and list(live_fields) != list(new_fields):
        yield "The new model's fields are in a different order, so rows sent as lists would be misread."
