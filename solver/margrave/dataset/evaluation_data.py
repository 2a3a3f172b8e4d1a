"""Load rows and their true targets to evaluate a trained model."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from margrave.arrays import Array, Floats
from margrave.dataset.column_roles import (
    build_missing_target_error,
    find_target_column,
    is_libsvm_label,
    parse_weight_column,
)
from margrave.dataset.labels import Labels
from margrave.dataset.loading import is_table, resolve_target
from margrave.dataset.options import is_column_selector
from margrave.dataset.target_column import TargetColumn
from margrave.dataset.targets import (
    format_unlabeled_notes,
    get_labeled_mask,
    validate_sample_weights,
)
from margrave.encoding import EncodedRows, Encoder
from margrave.encoding.data_sources import TableEncoder, build_header_hints, encode_libsvm
from margrave.errors import InputError
from margrave.formatting import format_count, format_list
from margrave.io.libsvm import LibsvmSource
from margrave.io.options import ReadOptions
from margrave.io.source import open_data
from margrave.io.table import TableSource
from margrave.model.parts import Label
from margrave.parsing.normalization import normalize_name


class EvaluationData(NamedTuple):
    """Encoded rows and their targets.

    `targets` are regression targets, or indices into `classes`: the model's classes, then any unknown labels.
    For novelty detection, `classes` are the labels in the data, and both are None if it has no labels.
    """

    encoded: EncodedRows
    targets: Array | None
    classes: tuple[Label, ...] | None
    notes: tuple[str, ...]
    weights: Floats | None = None


def load_evaluation_data(
    encoder: Encoder,
    data: Any,
    target: Any = None,
    classes: tuple[Label, ...] | None = None,
    *,
    novelty: bool = False,
    weight: Any = None,
    reading: ReadOptions | None = None,
) -> EvaluationData:
    """Encode `data` with `encoder`, and read its targets and sample weights.

    `target` and `weight` are each a column or an array. `target` defaults to the training target column.
    """
    target = resolve_target(target)
    notes: list[str] = []
    weights = None
    if issparse(data) or not is_table(data):
        encoded, labels = encoder.encode(data), None
        if is_column_selector(target) or (target is None and not novelty):
            raise InputError("An array has no target column. Pass target as an array with one value per row.")
        if target is not None:
            labels = Labels.from_array(target, encoded.matrix.shape[0])
        encoded = _drop_unlabeled_rows(encoded, labels, "The data")
    else:
        with open_data(data, reading, build_header_hints(encoder)) as source:
            if isinstance(source, LibsvmSource):
                encoded, labels = _load_libsvm(encoder, source, target, novelty, reading)
            else:
                encoded, labels, weights = _load_table(encoder, source, target, classes, novelty, weight)
                notes += source.notes
    notes += format_unlabeled_notes(labels)
    if weight is not None and weights is None:
        if is_column_selector(weight):
            raise InputError(
                f"The data has no named columns, so {weight!r} cannot be the weight. Omit weight, or pass an array."
            )
        keep_mask = np.ones(encoded.matrix.shape[0], bool) if labels is None else labels.present
        weights = validate_sample_weights(weight, len(keep_mask))[keep_mask]
    if labels is None:
        return EvaluationData(encoded, None, None, tuple(notes), weights)
    if novelty:
        data_classes, class_indices = labels.encode_classes()
        return EvaluationData(encoded, class_indices, data_classes, tuple(notes), weights)
    if classes is None:
        return EvaluationData(
            encoded, labels.to_regression_targets("The target"), None, tuple(notes), weights
        )
    all_classes, class_indices = labels.match_classes(classes)
    if unknown_labels := all_classes[len(classes) :]:
        if (unknown_row_count := int((class_indices >= len(classes)).sum())) == len(class_indices):
            raise InputError(
                f"The labels {format_list(unknown_labels, 5)} are none of the model's classes, "
                f"{format_list(classes)}. Choose another --target, or spell the labels as in training."
            )
        notes.append(
            f"The model has no class {format_list(unknown_labels, 5)}: "
            f"{format_count(unknown_row_count, 'row')} counted as misclassified."
        )
    return EvaluationData(encoded, class_indices, all_classes, tuple(notes), weights)


def _drop_unlabeled_rows(encoded: EncodedRows, labels: Labels | None, origin: str) -> EncodedRows:
    keep_mask = get_labeled_mask(labels, encoded.matrix.shape[0], origin)
    return encoded if keep_mask.all() else encoded._replace(matrix=encoded.matrix[keep_mask])


def _load_libsvm(
    encoder: Encoder, source: LibsvmSource, target: Any, novelty: bool, reading: ReadOptions | None
) -> tuple[EncodedRows, Labels | None]:
    rows = source.read_all()
    labels: Labels | None = Labels.from_numbers(rows.labels)
    if not is_libsvm_label(target):
        if is_column_selector(target):
            raise InputError(f"{source.origin} is LIBSVM text, whose target starts each line. Omit --target.")
        labels = Labels.from_array(target, len(rows.labels))
    elif novelty and np.isnan(rows.labels).all():
        labels = None
    return _drop_unlabeled_rows(encode_libsvm(encoder, rows, reading), labels, source.origin), labels


def _load_table(
    encoder: Encoder,
    source: TableSource,
    target: Any,
    classes: tuple[Label, ...] | None,
    novelty: bool,
    weight: Any,
) -> tuple[EncodedRows, Labels | None, Floats | None]:
    target_name = (
        _find_training_target_column(encoder, source) if target is None else None
    ) or find_target_column(source, target)
    if target is None and target_name in build_header_hints(encoder).names:
        target_name = None
    if target_name is None and target is None and not novelty:
        raise build_missing_target_error(source, encoder.source_target if encoder.source_has_header else None)
    table_encoder = TableEncoder(encoder, source, target_name)
    table = source.read_all(table_encoder.text_columns)
    labels = None
    if target_name is not None:
        target_column = TargetColumn(source, table, target_name, table_encoder.number_reader)
        if classes is None and not novelty:
            labels = target_column.parse_numeric()
        else:
            labels = (
                target_column.parse_strings()
                if classes and isinstance(classes[0], str)
                else target_column.infer_labels()
            )
    elif target is not None:
        labels = Labels.from_array(target, len(table))
    table = table.filter_rows(get_labeled_mask(labels, len(table), source.origin))
    weights = (
        parse_weight_column(table, source.resolve_column(weight, "--weight"), table_encoder.number_reader)
        if is_column_selector(weight)
        else None
    )
    return table_encoder.encode(table), labels, weights


def _find_training_target_column(encoder: Encoder, source: TableSource) -> str | None:
    if (training_target := encoder.source_target) is None:
        return None
    if source.has_header and encoder.source_has_header:
        matches = [name for name in source.names if normalize_name(name) == normalize_name(training_target)]
        return training_target if training_target in matches else next(iter(matches), None)
    if len(source.names) == len(encoder.source_columns):
        return source.names[encoder.source_columns.index(training_target)]
    return None
