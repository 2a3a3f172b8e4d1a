"""The feature encoder as ONNX nodes: from the graph's inputs to the unscaled, encoded matrix."""

import math

import numpy as np

from margrave.encoding.features import RARE_CODE, UNSEEN_CODE, Feature
from margrave.encoding.layout import PERIOD_SECONDS
from margrave.errors import InputError
from margrave.exporting.category_patterns import get_pattern_builder
from margrave.exporting.graph import (
    BATCH_DIMENSION,
    DOUBLE,
    INT64,
    STRING,
    GraphBuilder,
    Shape,
    Tensor,
    concatenate,
)
from margrave.formatting import format_list, format_value
from margrave.model import Encoder
from margrave.parsing.dates import SECONDS_PER_DAY
from margrave.parsing.normalization import (
    MISSING_CATEGORY_TOKENS,
    compute_turkish_key,
    fold_turkish_i,
    normalize_category,
)

MATRIX_INPUT_NAME = "input"
_OUTPUT_NAMES = "predict", "decision", "probabilities"
# The category code of a missing value. The ONNX lookup returns integers, which have no NaN.
_MISSING_CODE = -9
_UNRESOLVED_CODE = -8  # the code of a spelling that is not in the lookup table
# cos(x) is computed as sin(x + pi / 2), since not every runtime has a float64 Cos.
_SIN_COS_PHASES = np.array([0.0, math.pi / 2])
_INPUT_DESCRIPTIONS = {
    "number": "a number; NaN if missing",
    "boolean": "1 or 0; NaN if missing",
    "category": "a category; empty if missing",
    "date": "seconds since 1970-01-01 UTC; NaN if missing",
    "vector": "a vector; NaN if missing",
}


def build_encoded_matrix(graph: GraphBuilder, encoder: Encoder) -> Tensor:
    """Add the graph's inputs and encoding nodes. Return a tensor of shape (row_count, column_count).

    Raise InputError for text features and for wide sparse input, which ONNX cannot express.
    """
    if text_features := encoder.layout.get_features_of_type("text"):
        names = format_list([feature.name for _, feature in text_features])
        raise InputError(
            f"The text feature {names} cannot be exported, because standard ONNX cannot tokenize text. "
            "Exclude it from training with --drop, or use `margrave serve`."
        )
    if encoder.kept:
        raise InputError(
            f"Sparse rows of {encoder.input_width:,} columns cannot be exported, because ONNX inputs are "
            "dense. Use `margrave serve`."
        )
    if all(feature.type == "number" for feature in encoder.named):
        matrix = _add_matrix_input(graph, encoder)
    else:
        reserved_names = {*_OUTPUT_NAMES, "", *encoder.layout.names}
        inputs = {feature.name: _add_input(graph, feature, reserved_names) for feature in encoder.named}
        matrix = concatenate(
            [block for feature in encoder.named for block in _build_feature_columns(feature, inputs)]
        )
    return _apply_transforms(_assert_finite(_impute_missing(matrix, encoder)), encoder)


def _add_matrix_input(graph: GraphBuilder, encoder: Encoder) -> Tensor:
    """Add a single matrix input for an all-numeric model, and return it with its missing-value indicators."""
    layout = encoder.layout
    values = graph.add_input(
        MATRIX_INPUT_NAME, DOUBLE, [BATCH_DIMENSION, layout.feature_count], "numbers; NaN if missing"
    )
    if layout.is_one_to_one:
        return values
    gather_indices = [
        feature_index + offset
        for feature_index, feature in enumerate(layout.features)
        for offset in (0, layout.feature_count)[: feature.width]
    ]
    return concatenate([values, values.apply("IsNaN").astype(DOUBLE)]).take(gather_indices, axis=1)


def _make_input_name(name: str, reserved_names: set[str]) -> str:
    """Return `name`, with underscores appended if it is empty or an output's name, which ONNX forbids."""
    if name in (*_OUTPUT_NAMES, ""):
        while name in reserved_names:
            name += "_"
    return name


def _add_input(graph: GraphBuilder, feature: Feature, reserved_names: set[str]) -> Tensor:
    element_type = STRING if feature.type == "category" else DOUBLE
    shape: Shape = [BATCH_DIMENSION, feature.size] if feature.type == "vector" else [BATCH_DIMENSION]
    return graph.add_input(
        _make_input_name(feature.name, reserved_names), element_type, shape, _INPUT_DESCRIPTIONS[feature.type]
    )


def _build_feature_columns(feature: Feature, inputs: dict[str, Tensor]) -> list[Tensor]:
    """Return the blocks of encoded columns for `feature`. `inputs` is keyed by feature name."""
    values = inputs[feature.name]
    if feature.type == "category":
        codes = _build_category_codes(values, feature)
        is_missing = codes.apply("Equal", _MISSING_CODE)
        codes = is_missing.where(int(feature.get_category_index(feature.missing_as)), codes)
        blocks = [codes.apply("Equal", np.arange(len(feature.categories))).astype(DOUBLE)]
    elif feature.type == "vector":
        is_missing = values.apply("IsNaN").astype(DOUBLE).sum(1, keepdims=True) >= float(feature.size)
        blocks = [values]
    else:
        values = values.expand_dims(1)
        is_missing = values.apply("IsNaN")
        blocks = _build_date_columns(values, feature) if feature.type == "date" else [values]
    blocks += [is_missing.astype(DOUBLE)] * feature.indicator
    if feature.reference is not None:
        blocks.append(values - inputs[feature.reference].expand_dims(1))
    return blocks


def _build_category_codes(values: Tensor, feature: Feature) -> Tensor:
    """Return category codes of shape (row_count, 1).

    A lookup table has each category's common case variants. Other spellings fall back to regular expressions.
    """
    category_names = {*feature.categories, *feature.rare, *MISSING_CATEGORY_TOKENS}
    category_names |= {key for key in feature.codes if isinstance(key, str)}
    variants = {
        variant
        for name in category_names
        for variant in (name, name.lower(), name.upper(), name.title(), name.capitalize(), f"{name}.0")
    }
    codes_by_name = {"": math.nan} | {
        name: code for name in sorted(variants) if (code := feature.get_code(name)) != UNSEEN_CODE
    }
    values = values.expand_dims(1)
    unseen_code = int(feature.get_category_index(feature.unseen_as))
    code_tensor = values.apply(
        "LabelEncoder",
        domain="ai.onnx.ml",
        keys_strings=list(codes_by_name),
        values_int64s=list(map(_convert_code, codes_by_name.values())),
        default_int64=unseen_code if feature.exact else _UNRESOLVED_CODE,
    )
    return (
        code_tensor
        if feature.exact
        else _resolve_codes(values, code_tensor, _build_patterns(feature), unseen_code)
    )


def _convert_code(code: float) -> int:
    return _MISSING_CODE if math.isnan(code) else int(code)


def _build_patterns(feature: Feature) -> dict[str, int]:
    """Return the code of each pattern, in the order in which `Feature.get_code` tries the keys."""
    codes = {key: code for key, code in feature.codes.items() if isinstance(key, str)}
    # A rare category is encoded like an unseen one. It needs a pattern only to preempt that of another category.
    required_keys = {
        fold_turkish_i(key) for key, code in codes.items() if code != RARE_CODE or feature.unseen_as
    }
    patterns: dict[str, int] = {}
    for compute_key in [compute_turkish_key] * feature.turkish_case + [normalize_category]:
        builder = get_pattern_builder(compute_key)
        for key in sorted(codes.keys() & map(compute_key, codes)):
            if fold_turkish_i(key) not in required_keys:
                continue
            try:
                pattern = builder.build_pattern(key)
            except OverflowError:
                raise InputError(
                    f"The category {format_value(key)} of {format_value(feature.name)} is too long for an ONNX "
                    "regular expression. Shorten it and train again, or use `margrave serve`."
                ) from None
            patterns.setdefault(pattern, _convert_code(codes[key]))
    return patterns


def _resolve_codes(values: Tensor, codes: Tensor, patterns: dict[str, int], unseen_code: int) -> Tensor:
    """Replace each _UNRESOLVED_CODE in `codes` with the first matching pattern's code, or `unseen_code`.

    The patterns run only for a batch that has such a value.
    """
    is_unresolved = codes.apply("Equal", _UNRESOLVED_CODE)
    then_branch, else_branch = values.graph.create_subgraph(), values.graph.create_subgraph()
    matches = [then_branch.add_node("RegexFullMatch", values, pattern=pattern) for pattern in patterns]
    first_match = concatenate([*matches, is_unresolved]).astype(DOUBLE).apply("ArgMax", axis=1)
    matched_codes = first_match.gather_from([*patterns.values(), unseen_code])
    resolved = then_branch.add_node("Where", is_unresolved, matched_codes, codes)
    for branch, result in (then_branch, resolved), (else_branch, codes):
        branch.add_output(branch.generate_name("codes"), result, INT64, [BATCH_DIMENSION, 1])
    has_unresolved = is_unresolved.astype(DOUBLE).apply("ReduceSum", keepdims=False) > 0.0
    return has_unresolved.apply(
        "If", then_branch=then_branch.to_proto("match"), else_branch=else_branch.to_proto("skip")
    )


def _build_date_columns(seconds: Tensor, feature: Feature) -> list[Tensor]:
    seconds = seconds + float(feature.utc_offset or 0)
    midnight = (seconds / float(SECONDS_PER_DAY)).apply("Floor") * float(SECONDS_PER_DAY)
    blocks = []
    for part in feature.parts:
        if part == "trend":
            blocks.append(seconds)
            continue
        period = float(PERIOD_SECONDS[part])
        phase = (seconds if part == "hour" else midnight).apply("Mod", period, fmod=1)
        angle = phase * (2 * math.pi / period)
        blocks.append((angle + _SIN_COS_PHASES).apply("Sin"))
    return blocks


def _impute_missing(matrix: Tensor, encoder: Encoder) -> Tensor:
    if encoder.fills is None:
        return matrix
    imputation_values = np.zeros(encoder.width)
    imputation_values[list(encoder.fills)] = list(encoder.fills.values())
    imputation_values[encoder.layout.column_offsets[encoder.layout.required_indices]] = np.nan
    return matrix.apply("IsNaN").where(imputation_values, matrix)


def _assert_finite(matrix: Tensor) -> Tensor:
    """Make the graph fail on a non-finite value.

    ONNX cannot raise an error, but an out-of-range Gather does, and its message includes the node's name.
    """
    non_finite_flags = (matrix * 0.0).sum(1, keepdims=True).apply("IsNaN").astype(INT64)
    return matrix + matrix.graph.add_node(
        "Gather", [0.0], non_finite_flags, name="A value is infinite, or missing with no imputation value"
    )


def _apply_transforms(matrix: Tensor, encoder: Encoder) -> Tensor:
    """Apply the asinh transform to skewed columns, and clip and normalize the date trend columns."""
    blocks, gather_indices = [matrix], np.arange(encoder.width)
    if encoder.skewed:
        centers, scales = np.array(list(encoder.skewed.values())).T
        values = matrix.take(list(encoder.skewed), axis=1)
        blocks.append(
            _build_asinh((values - centers) / scales) + np.arcsinh((centers / scales).clip(-1e300, 1e300))
        )
    if encoder.ranges:
        range_starts, range_ends = np.array(list(encoder.ranges.values())).T
        values = matrix.take(list(encoder.ranges), axis=1)
        blocks.append(
            (values.clip(range_starts, range_ends) - range_starts)
            / np.where(range_ends > range_starts, range_ends - range_starts, 1.0)
        )
    if len(blocks) == 1:
        return matrix
    transformed_columns = [*encoder.skewed, *encoder.ranges]
    gather_indices[transformed_columns] = encoder.width + np.arange(len(transformed_columns))
    return concatenate(blocks).take(gather_indices, axis=1)


def _build_asinh(values: Tensor) -> Tensor:
    """Compute asinh in float64; ONNX Runtime's Asinh is float32 only.

    Above 1e150, x^2 risks overflow and sqrt(x^2 + 1) rounds to |x|, which is used instead.
    """
    magnitude = abs(values).apply("Min", 1e300)
    root = (magnitude > 1e150).where(magnitude, (magnitude * magnitude + 1.0).apply("Sqrt"))
    return (magnitude + root).apply("Log") * values.apply("Sign")
