"""Tracing of each input column through a pipeline's transformers to the SVM's input columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
from msgspec import structs
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, OneHotEncoder, RobustScaler, StandardScaler

from margrave.encoding.features import Feature
from margrave.encoding.text import Tfidf
from margrave.errors import InputError
from margrave.formatting import format_value
from margrave.importing.sklearn_steps import (
    check_fitted,
    iterate_steps,
    make_unsupported_parameter_error,
    make_unsupported_step_error,
    to_float64_array,
)
from margrave.model.parts import Scaling
from margrave.parsing.normalization import is_null_value

INDICATOR_INDEX = -1
_SAMPLE_DOCUMENT_COUNT, _TERMS_PER_DOCUMENT = 32, 12


@dataclass
class InputSamples:
    """Valid values of one input column, recorded during tracing for the sample rows of `verify_import`."""

    values: list[Any] = field(default_factory=list)  # categories or documents; empty for a number
    is_nan_imputed: bool = False


@dataclass(frozen=True, eq=False)
class TracedColumn:
    """A transformer's output column: (x - offset) * scale, where x is one encoded column of `feature`."""

    feature: Feature  # of type "number" until an encoder step changes it
    # The index among the feature's columns, or INDICATOR_INDEX for its missing-value indicator.
    local_index: int = 0
    imputation_value: Any = None
    idf: float = 1.0
    offset: float = 0.0
    scale: float = 1.0
    scaling: Scaling = "none"
    samples: InputSamples = field(default_factory=InputSamples)  # shared with the input column by `replace`

    @property
    def is_numeric_value(self) -> bool:
        """Whether the column holds the input's own value, which may still be missing."""
        return self.feature.type == "number" and self.local_index != INDICATOR_INDEX


def trace_steps(steps: Sequence[Any], columns: list[TracedColumn]) -> list[TracedColumn]:
    """Return the columns that result from applying the fitted `steps` to `columns`."""
    for step in steps:
        # Matched by exact type, because a subclass may override transform.
        if type(step) not in _TRACERS:
            names = ", ".join(transformer_type.__name__ for transformer_type in _TRACERS)
            raise make_unsupported_step_error(step, f"The steps before the SVM may be {names}.")
        check_fitted(step)
        check_column_count(step, columns)
        columns = _TRACERS[type(step)](step, columns)
    return columns


def check_column_count(step: Any, columns: list[TracedColumn]) -> None:
    if getattr(step, "n_features_in_", 1) != len(columns):
        raise InputError("The pipeline's steps were fitted to different columns. Fit it again as a whole.")


def _check_untransformed(step: Any, column: TracedColumn) -> None:
    if not column.is_numeric_value or column.offset != 0 or column.scale != 1:
        raise InputError(
            f"The {type(step).__name__} takes {format_value(column.feature.name)} after it has been scaled "
            "or encoded, which cannot be imported. Pass it the raw or imputed column."
        )


def _compose_scaling(
    columns: list[TracedColumn], offsets: Any, scales: Any, scaling: Scaling
) -> list[TracedColumn]:
    offsets, scales = (
        np.broadcast_to(to_float64_array(values), len(columns)).tolist() for values in (offsets, scales)
    )
    return [
        replace(
            column,
            offset=column.offset + (offset / column.scale if column.scale else 0.0),
            scale=column.scale * scale,
            scaling=column.scaling if column.scaling != "none" else scaling,
        )
        for column, offset, scale in zip(columns, offsets, scales, strict=True)
    ]


def _trace_standard_scaler(step: StandardScaler, columns: list[TracedColumn]) -> list[TracedColumn]:
    scales = 1 / to_float64_array(step.scale_) if step.with_std else 1.0
    return _compose_scaling(columns, step.mean_ if step.with_mean else 0.0, scales, "standard")


def _trace_robust_scaler(step: RobustScaler, columns: list[TracedColumn]) -> list[TracedColumn]:
    scales = 1 / to_float64_array(step.scale_) if step.with_scaling else 1.0
    return _compose_scaling(columns, step.center_ if step.with_centering else 0.0, scales, "standard")


def _trace_range_scaler(step: MinMaxScaler | MaxAbsScaler, columns: list[TracedColumn]) -> list[TracedColumn]:
    if step.clip:
        raise make_unsupported_parameter_error(step, "clip", "Set clip=False, or clip rows first.")
    scales = to_float64_array(step.scale_)
    if type(step) is MaxAbsScaler:
        return _compose_scaling(columns, 0.0, 1 / scales, "minmax")
    return _compose_scaling(columns, -to_float64_array(step.min_) / scales, scales, "minmax")


def _trace_imputer(step: SimpleImputer, columns: list[TracedColumn]) -> list[TracedColumn]:
    if not is_null_value(step.missing_values):
        raise make_unsupported_parameter_error(
            step, "missing_values", "Encode missing values as NaN, and fit it again."
        )
    imputed_columns = []
    for column, statistic in zip(columns, step.statistics_.tolist(), strict=True):
        if is_null_value(statistic):  # SimpleImputer drops a column that had no value in training.
            continue
        if column.is_numeric_value and column.imputation_value is None:
            column.samples.is_nan_imputed = isinstance(step.missing_values, Real)
            is_scaled = (
                isinstance(statistic, Real) and column.scale and (column.offset, column.scale) != (0, 1)
            )
            column = replace(
                column, imputation_value=statistic / column.scale + column.offset if is_scaled else statistic
            )
        imputed_columns.append(column)
    indicator_indices = step.indicator_.features_ if step.add_indicator else ()
    return imputed_columns + [
        TracedColumn(columns[index].feature, INDICATOR_INDEX) for index in indicator_indices
    ]


def _trace_one_hot_encoder(step: OneHotEncoder, columns: list[TracedColumn]) -> list[TracedColumn]:
    infrequent_by_column = getattr(step, "infrequent_categories_", [None] * len(columns))
    drop_indices = [None] * len(columns) if step.drop_idx_ is None else step.drop_idx_
    output_columns = []
    for column, categories, infrequent, drop_index in zip(
        columns, step.categories_, infrequent_by_column, drop_indices, strict=True
    ):
        _check_untransformed(step, column)
        feature, local_indices = _build_category_feature(
            step, column, categories, [] if infrequent is None else infrequent
        )
        # An imputer of NaN passes None through, whereas a model treats both as missing.
        column.samples.values = [value for value in categories.tolist() if value is not None] or [None]
        dropped_local_index = None if drop_index is None else local_indices[drop_index]
        output_columns += [
            TracedColumn(feature, local_index)
            for local_index in range(feature.width)
            if local_index != dropped_local_index
        ]
    return output_columns


def _build_category_feature(
    step: OneHotEncoder, column: TracedColumn, values: Any, infrequent: Any
) -> tuple[Feature, list[int]]:
    """Return the category Feature, and the index in its categories of each of the encoder's `values`."""
    name = column.feature.name
    if unsupported_values := [
        value for value in values if not (isinstance(value, str | Real | np.bool_) or is_null_value(value))
    ]:
        raise InputError(
            f"The OneHotEncoder has a {type(unsupported_values[0]).__name__} among the categories of "
            f"{format_value(name)}. Fit it to strings, numbers or booleans."
        )
    value_strings = {str(value) for value in values}
    missing_level = _make_unique_name("(missing)", value_strings)
    infrequent_level = _make_unique_name("(infrequent)", value_strings)

    def format_level(value: Any) -> str:
        return (
            missing_level
            if is_null_value(value)
            else str(value.item() if isinstance(value, np.generic) else value)
        )

    levels, rare_levels = [*map(format_level, values)], {*map(format_level, infrequent)}
    if len(set(levels)) < len(levels):
        raise InputError(
            f"The OneHotEncoder distinguishes values of {format_value(name)} that are identical in a file, "
            "such as None and NaN, or 1 and '1'. Use one representation of each, and fit it again."
        )
    categories = [level for level in levels if level not in rare_levels]
    if rare_levels:
        categories.append(infrequent_level)
    level_to_index = {level: index for index, level in enumerate(categories)}
    level_to_index |= dict.fromkeys(rare_levels, len(categories) - 1)
    unseen_level = (
        infrequent_level if rare_levels and step.handle_unknown in ("infrequent_if_exist", "warn") else None
    )
    # An imputer with missing_values=NaN passes None through, which then becomes a separate category.
    imputed_levels = [
        level
        for level, value in zip(levels, values, strict=True)
        if not is_null_value(value) and value == column.imputation_value
    ]
    missing_value_level = missing_level if missing_level in levels else next(iter(imputed_levels), None)
    feature = Feature(
        name,
        "category",
        tuple(categories),
        exact=True,
        rare=tuple(sorted(rare_levels - {missing_level})),
        rare_as=infrequent_level if rare_levels else None,
        missing_as=unseen_level
        if missing_value_level is None
        else categories[level_to_index[missing_value_level]],
        unseen_as=unseen_level,
    )
    return feature, [level_to_index[level] for level in levels]


def _make_unique_name(name: str, existing_names: set[str]) -> str:
    return name if name not in existing_names else _make_unique_name(f"({name})", existing_names)


def _trace_text_vectorizer(step: CountVectorizer, columns: list[TracedColumn]) -> list[TracedColumn]:
    _check_untransformed(step, columns[0])
    defaults = type(step)()
    for name in "input", "preprocessor", "tokenizer", "dtype", *["token_pattern"] * (step.analyzer == "word"):
        if getattr(step, name) != getattr(defaults, name):
            raise make_unsupported_parameter_error(step, name, "Leave that parameter at its default.")
    for name in "analyzer", "strip_accents":
        if callable(getattr(step, name)):
            raise make_unsupported_parameter_error(
                step, name, "A model file cannot store a callable. Use a built-in one."
            )
    try:
        tfidf = Tfidf(
            tokens="scikit-learn",
            stop_words=tuple(sorted(step.get_stop_words() or ())),
            ngram_range=tuple(map(int, step.ngram_range)),  # type: ignore[arg-type]
            lowercase=bool(step.lowercase),
            binary=bool(step.binary),
            sublinear_tf=False,
            analyzer=step.analyzer,
            strip_accents=step.strip_accents,
            norm=None,
        )
    except ValueError as error:
        raise make_unsupported_parameter_error(step, "ngram_range", f"Its {error}.") from None
    terms = tuple(map(str, step.get_feature_names_out()))
    feature = structs.replace(columns[0].feature, type="text", terms=terms, tfidf=tfidf)
    term_indices = np.random.default_rng(0).integers(
        len(terms), size=(_SAMPLE_DOCUMENT_COUNT, _TERMS_PER_DOCUMENT)
    )
    # Repeated and capitalized terms exercise binary, sublinear_tf and lowercase.
    documents = [[terms[index] for index in (*row, row[0], row[0])] for row in term_indices]
    columns[0].samples.values = [" ".join(document).capitalize() for document in documents]
    counts = [TracedColumn(feature, index) for index in range(len(terms))]
    return _trace_tfidf_weighting(step, counts) if type(step) is TfidfVectorizer else counts


def _trace_tfidf_weighting(
    step: TfidfTransformer | TfidfVectorizer, columns: list[TracedColumn]
) -> list[TracedColumn]:
    feature = columns[0].feature
    is_count = feature.type == "text" and not feature.tfidf.sublinear_tf and feature.tfidf.norm is None
    if not is_count or any(
        column.feature is not feature or (column.idf, column.offset, column.scale) != (1, 0, 1)
        for column in columns
    ):
        raise InputError(
            "A TfidfTransformer can be imported only if it takes the unscaled counts of one CountVectorizer. "
            "Put the two in a separate Pipeline, and fit again."
        )
    tfidf = structs.replace(feature.tfidf, sublinear_tf=bool(step.sublinear_tf), norm=step.norm)
    feature = structs.replace(feature, tfidf=tfidf)
    weights = step.idf_.tolist() if step.use_idf else [1.0] * len(columns)
    return [
        TracedColumn(feature, column.local_index, idf=weight)
        for column, weight in zip(columns, weights, strict=True)
    ]


def _resolve_column_selection(selection: Any, column_names: list[str], column_count: int) -> list[int]:
    """Return the indices of a ColumnTransformer selection: a name, index, list of either, mask or slice."""
    if isinstance(selection, slice):
        start, stop = selection.start, selection.stop
        start = column_names.index(start) if isinstance(start, str) else start
        stop = column_names.index(stop) + 1 if isinstance(stop, str) else stop
        return list(range(column_count)[start : stop : selection.step])
    keys = np.atleast_1d(selection)
    if keys.dtype == bool:
        return np.flatnonzero(keys).tolist()
    name_to_index = {name: index for index, name in enumerate(column_names)}
    return [name_to_index[key] if isinstance(key, str) else key % column_count for key in keys.tolist()]


def _trace_column_transformer(step: ColumnTransformer, columns: list[TracedColumn]) -> list[TracedColumn]:
    column_names, remaining_indices = list(getattr(step, "feature_names_in_", ())), set(range(len(columns)))
    output_columns = []
    for name, transformer, selection in step.transformers_:
        selected_indices = (
            sorted(remaining_indices)
            if name == "remainder"
            else _resolve_column_selection(selection, column_names, len(columns))
        )
        remaining_indices -= set(selected_indices)
        if selected_indices and transformer != "drop":
            steps = [] if transformer == "passthrough" else list(iterate_steps(transformer))
            branch_columns = trace_steps(steps, [columns[index] for index in selected_indices])
            output_columns += _compose_scaling(
                branch_columns, 0.0, (step.transformer_weights or {}).get(name, 1.0), "none"
            )
    return output_columns


_TRACERS: dict[type, Callable[[Any, list[TracedColumn]], list[TracedColumn]]] = {
    ColumnTransformer: _trace_column_transformer,
    SimpleImputer: _trace_imputer,
    OneHotEncoder: _trace_one_hot_encoder,
    TfidfVectorizer: _trace_text_vectorizer,
    CountVectorizer: _trace_text_vectorizer,
    TfidfTransformer: _trace_tfidf_weighting,
    StandardScaler: _trace_standard_scaler,
    RobustScaler: _trace_robust_scaler,
    MinMaxScaler: _trace_range_scaler,
    MaxAbsScaler: _trace_range_scaler,
}
