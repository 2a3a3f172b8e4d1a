"""Conversion of a pipeline's transformers to an Encoder and a Scaler."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs
from scipy.sparse import csr_array

from margrave.arrays import to_dense
from margrave.encoding.features import Feature
from margrave.encoding.layout import FeatureLayout
from margrave.errors import InputError
from margrave.formatting import format_value
from margrave.importing.model_builder import prepend_scaler
from margrave.importing.sklearn_columns import INDICATOR_INDEX, TracedColumn, check_column_count, trace_steps
from margrave.model import Encoder, Model, Scaler
from margrave.model.parts import Scaling


def prepend_steps(steps: Sequence[Any], svm: Any, model: Model) -> tuple[Model, list[TracedColumn]]:
    """Return `model`, converted from `svm`, adapted to take the input rows of the first of `steps`.

    Also return the traced input columns, for `verify_import`.
    """
    first_step = [*steps, svm][0]
    names = getattr(first_step, "feature_names_in_", None)
    if not steps:
        encoder = Encoder.create_numeric(model.encoder.width, names, sparse=model.encoder.sparse)
        return replace(model, encoder=encoder), []
    input_features = [
        Feature(str(name)) for name in (_generate_feature_names(first_step) if names is None else names)
    ]
    input_columns = [TracedColumn(feature) for feature in input_features]
    columns = trace_steps(steps, input_columns)
    check_column_count(svm, columns)
    encoder = _build_encoder(input_features, columns, names is not None, model.encoder.sparse)

    starts = encoder.layout.column_offsets.tolist()
    column_ranges = {
        name: range(*starts[feature_index : feature_index + 2])
        for feature_index, name in enumerate(encoder.layout.names)
    }
    column_indices = [column_ranges[column.feature.name][column.local_index] for column in columns]
    # A scale of 0 disables the columns that the pipeline does not pass to the SVM.
    offset, scale = np.zeros((2, encoder.width))
    offset[column_indices] = [column.offset for column in columns]
    scale[column_indices] = [column.scale for column in columns]
    if len(non_finite_columns := np.flatnonzero(~np.isfinite(offset + scale))):
        name = encoder.get_feature_name(int(non_finite_columns[0]))
        raise InputError(f"The column {format_value(name)} was empty in training. Drop it, and fit again.")
    scaling: Scaling = next((column.scaling for column in columns if column.scaling != "none"), "none")
    remapped_model = _remap_columns(model, encoder, column_indices)
    return prepend_scaler(Scaler(scaling, offset, scale), remapped_model), input_columns


def _generate_feature_names(first_step: Any) -> list[str]:
    # Of the supported steps, only the text vectorizers have no `n_features_in_`.
    if not hasattr(first_step, "n_features_in_"):
        return ["text"]
    return [f"x{index}" for index in range(first_step.n_features_in_)]


def _build_encoder(
    input_features: list[Feature], columns: list[TracedColumn], has_names: bool, sparse: bool
) -> Encoder:
    columns_by_input: dict[str, list[TracedColumn]] = {feature.name: [] for feature in input_features}
    for column in columns:
        columns_by_input[column.feature.name].append(column)
    # Unnamed numeric columns are matched by index, so dropped ones must remain as features.
    is_matrix = not has_names and all(column.is_numeric_value for column in columns)
    features = tuple(
        _build_feature(name, feature_columns)
        for name, feature_columns in columns_by_input.items()
        if feature_columns or is_matrix
    )
    layout = FeatureLayout(features)
    start_by_name = dict(zip(layout.names, layout.column_offsets.tolist(), strict=False))
    imputation_values = {
        start_by_name[column.feature.name]: float(column.imputation_value)
        for column in columns
        if column.imputation_value is not None
    }
    idf = {
        start_by_name[feature.name]: _collect_idf(feature, columns_by_input[feature.name])
        for _, feature in layout.get_features_of_type("text")
    }
    sparse = sparse and layout.is_all_numeric
    if is_matrix and len(columns) == len(input_features) and len(imputation_values) in (0, len(columns)):
        return Encoder(layout.width, sparse=sparse, fills=imputation_values or None)
    source_columns = tuple(columns_by_input) if len(features) < len(input_features) else ()
    return Encoder(
        layout.width, features, sparse, fills=imputation_values, idf=idf, source_columns=source_columns
    )


def _collect_idf(feature: Feature, columns: list[TracedColumn]) -> tuple[float, ...]:
    idf_by_index = {column.local_index: column.idf for column in columns}
    if len(idf_by_index) < len(feature.terms):
        raise InputError(
            f"A step drops some terms of {format_value(feature.name)}, which cannot be imported."
        )
    return tuple(idf_by_index[term_index] for term_index in range(len(idf_by_index)))


def _build_feature(name: str, columns: list[TracedColumn]) -> Feature:
    value_columns = [column for column in columns if column.local_index != INDICATOR_INDEX]
    feature = value_columns[0].feature if value_columns else Feature(name)
    is_repeated = len({column.local_index for column in columns}) < len(columns)
    if is_repeated or any(column.feature is not feature for column in value_columns):
        raise InputError(
            f"The ColumnTransformer passes the column {format_value(name)} to several transformers, but a "
            "model has one encoding per column. Copy it under another name, and fit again."
        )
    is_required = any(column.is_numeric_value and column.imputation_value is None for column in value_columns)
    return structs.replace(feature, indicator=len(value_columns) < len(columns), required=is_required)


def _remap_columns(model: Model, encoder: Encoder, column_indices: list[int]) -> Model:
    """Return `model` with `encoder`, and with its column i moved to `column_indices[i]`."""
    column_count = len(column_indices)
    selection_matrix = csr_array(
        (np.ones(column_count), (np.arange(column_count), column_indices)),
        shape=(column_count, encoder.width),
    )
    vectors = model.support_vectors @ selection_matrix
    if encoder.sparse or encoder.layout.is_sparse:
        vectors = csr_array(vectors).sorted_indices()
    else:
        vectors = np.ascontiguousarray(to_dense(vectors))
    _, offset, scale = model.scaler
    scaler = Scaler("none", offset @ selection_matrix, scale @ selection_matrix)
    return replace(model, encoder=encoder, support_vectors=vectors, scaler=scaler)
