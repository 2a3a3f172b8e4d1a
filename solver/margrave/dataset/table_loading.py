"""Build a `Dataset` from a table or a LIBSVM file."""

from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from margrave.arrays import Floats
from margrave.dataset import excluded_columns, target_leakage
from margrave.dataset.array_loading import build_dataset_from_array, build_dataset_from_matrix
from margrave.dataset.column_roles import (
    ColumnRoles,
    is_libsvm_label,
    parse_group_column,
    parse_weight_column,
    resolve_column_roles,
)
from margrave.dataset.dataset import Dataset
from margrave.dataset.date_inference import assign_reference_dates
from margrave.dataset.labels import Labels
from margrave.dataset.options import DatasetOptions, is_column_selector
from margrave.dataset.split import REQUESTED, Split
from margrave.dataset.split_columns import SplitColumnFinder
from margrave.dataset.split_selection import (
    attach_split,
    create_split_from_array,
    create_time_split,
)
from margrave.dataset.target_column import TargetColumn
from margrave.dataset.targets import attach_targets, get_labeled_mask, read_labels, validate_sample_weights
from margrave.dataset.type_inference import ColumnTypeInferrer, InferredColumn, UnusableColumn
from margrave.encoding import Encoder, Feature
from margrave.encoding.layout import FeatureLayout, stack_columns
from margrave.errors import InputError
from margrave.formatting import format_count, format_list, format_value
from margrave.io.frames import ArraySource
from margrave.io.header import SchemaHints
from margrave.io.libsvm import WEIGHTED_LABEL_MESSAGE, LibsvmSource
from margrave.io.numeric_columns import NumericColumnParser
from margrave.io.source import open_data
from margrave.io.table import Table, TableSource
from margrave.parsing.normalization import DEFAULT_TARGET_NAMES


def load_table_or_file(data: Any, options: DatasetOptions) -> Dataset:
    is_array = isinstance(data, np.ndarray)
    if hasattr(data, "iloc"):
        options = _add_pandas_categoricals(options, data)
    expected_names = [name for name in options.referenced_columns if isinstance(name, str) and name != "last"]
    with open_data(data, options.read_options, SchemaHints(expected_names or DEFAULT_TARGET_NAMES)) as source:
        if isinstance(source, LibsvmSource):
            return _load_libsvm(source, options)
        if (
            isinstance(source, ArraySource)
            and source.array.dtype.kind != "U"
            and not options.referenced_columns
        ):
            if options.target is None and options.task != "novelty":
                raise InputError(
                    f"{source.origin} is an array, which has no target column name. Set --target to a .npy file, "
                    "a column number, or 'last'."
                )
            return build_dataset_from_array(source.array, options)
        is_array |= isinstance(source, ArraySource)
        source.has_header &= not is_array
        return _load_table(source, options, keep_all=is_array)


def _add_pandas_categoricals(options: DatasetOptions, frame: Any) -> DatasetOptions:
    """Return `options` with the frame's numeric `category` columns as categorical, unless set to numeric."""
    types = options.columns_by_type
    names = [
        str(name)
        for name, dtype in frame.dtypes.items()
        if hasattr(dtype, "categories")
        and dtype.categories.dtype.kind in "iuf"
        and str(name) not in types["numeric"]
    ]
    return replace(options, columns_by_type=types | {"categorical": [*types["categorical"], *names]})


def _load_libsvm(source: LibsvmSource, options: DatasetOptions) -> Dataset:
    rows = source.read_all()
    index_base = (
        rows.inferred_index_base
        if options.read_options.index_base is None
        else options.read_options.index_base
    )
    is_unlabeled = len(rows.labels) and np.isnan(rows.labels).all() and options.target is None
    if is_unlabeled and options.task != "novelty":
        raise InputError(f"{source.origin} has no labels, or {WEIGHTED_LABEL_MESSAGE}.")
    if is_libsvm_label(options.target):
        options = replace(options, target=None)
    encoder, matrix = Encoder.create_sparse(rows.to_csr(index_base), index_base)
    return build_dataset_from_matrix(matrix, encoder, options, Labels.from_numbers(rows.labels))


def _parse_labels(
    source: TableSource,
    table: Table,
    number_parser: NumericColumnParser,
    options: DatasetOptions,
    roles: ColumnRoles,
) -> Labels:
    if roles.target is None:
        return Labels.from_array(options.target, len(table))
    column = TargetColumn(source, table, roles.target, number_parser)
    if options.task == "regress":
        return column.parse_numeric()
    return column.infer_labels(
        verbatim=roles.type_overrides.get(roles.target) == "categorical",
        is_classification=options.task == "classify",
    )


def _load_table(source: TableSource, options: DatasetOptions, keep_all: bool) -> Dataset:
    """Build a Dataset from `source`. `keep_all`, used for arrays, disables heuristic column exclusion."""
    roles = resolve_column_roles(source, options)
    target, weight, group, time, drop, type_overrides = roles
    string_columns = [name for name, option in type_overrides.items() if option != "numeric"]
    source.unused_columns = drop - {time}
    table = source.read_all({name for name in (target, group, *string_columns, *drop) if name is not None})
    number_parser = NumericColumnParser(source)
    labels = None
    if target is not None or options.target is not None:
        labels = read_labels(
            lambda: _parse_labels(source, table, number_parser, options, roles), options.task
        )
    keep_mask = get_labeled_mask(None if options.task == "novelty" else labels, len(table), source.origin)
    table = table.filter_rows(keep_mask)
    weights = None
    if weight:
        weights = parse_weight_column(table, weight, number_parser)
    elif options.weight is not None:
        weights = validate_sample_weights(options.weight, len(keep_mask))[keep_mask]

    positive_weight_mask = weights > 0 if weights is not None and weights.any() else None
    names = [name for name in source.names if name not in drop and name not in (target, weight, group)]
    inferrer = ColumnTypeInferrer(source, table, number_parser, positive_weight_mask, keep_all)
    columns = inferrer.infer_columns(names, type_overrides)
    selected_columns = _select_columns(columns, source.origin)
    reasons = dict.fromkeys(drop, excluded_columns.DROPPED)
    reasons |= {
        name: str(column.exclusion_reason) for name, column in columns.items() if name not in selected_columns
    }
    first_name = source.names[0]
    if not (source.has_header or keep_all or first_name in type_overrides):
        source.notes += _format_possible_id_notes(first_name, selected_columns.get(first_name))

    cells = stack_columns([column.cells for column in selected_columns.values()])
    features = assign_reference_dates(
        tuple(column.feature for column in selected_columns.values()), cells, positive_weight_mask
    )
    blocks = {
        index: column.block
        for index, column in enumerate(selected_columns.values())
        if column.block is not None
    }
    layout = FeatureLayout(features)
    encoder = Encoder(
        layout.width,
        features,
        source_columns=tuple(source.names),
        source_target=target,
        source_has_header=source.has_header,
    )
    dataset = Dataset(
        layout.expand(cells, blocks),
        encoder,
        task="novelty",  # until the targets are attached
        targets=None,
        target_name=target,
        weights=weights,
        left_out={name: reasons[name] for name in source.names if name in reasons},
        notes=(
            *source.notes,
            *_format_missing_value_notes(list(selected_columns), cells),
            *_format_rare_category_notes(features),
        ),
    )
    task = options.task or ("classify" if type_overrides.get(target or "") == "categorical" else None)
    dataset = attach_targets(dataset, labels, task)
    split: Split | None
    if group and is_column_selector(options.group):
        split = Split("group", group, REQUESTED, groups=parse_group_column(table, group))
    elif time:
        split = create_time_split(_parse_time_column(time, columns.get(time), inferrer), time)
    else:
        split = create_split_from_array(options, keep_mask, group)
    if split is None and options.split != "shuffle":
        candidates = {name: columns.get(name) for name in source.names if name not in (target, weight)}
        finder = SplitColumnFinder(table, candidates, type_overrides, dataset, source.options.day_first)
        split = finder.find_split(options.split)
    dataset = attach_split(dataset, options, split)
    return replace(dataset, notes=(*target_leakage.detect_target_leakage(dataset, cells), *dataset.notes))


def _parse_time_column(
    name: str, column: InferredColumn | UnusableColumn | None, inferrer: ColumnTypeInferrer
) -> Floats:
    """Return the numbers or timestamps of the --time column. `column` is None if it was dropped."""
    column = column or inferrer.infer_columns([name], {})[name]
    if isinstance(column, InferredColumn) and column.feature.type in ("number", "date"):
        return column.cells
    try:
        # A year or a period number may be encoded as a category.
        column = inferrer.infer_columns([name], {name: "numeric"})[name]
    except InputError:
        column = None
    if not isinstance(column, InferredColumn):
        raise InputError(
            f"The --time column {format_value(name)} has neither dates nor numbers. Choose another column."
        )
    return column.cells


def _select_columns(
    columns: dict[str, InferredColumn | UnusableColumn], origin: str
) -> dict[str, InferredColumn]:
    # If no other column is usable, fall back to row-number columns, then to constant columns.
    usable = {name: column for name, column in columns.items() if isinstance(column, InferredColumn)}
    for allowed_reason in (None, excluded_columns.ROW_NUMBER, excluded_columns.CONSTANT):
        if selected_columns := {
            name: column for name, column in usable.items() if column.exclusion_reason == allowed_reason
        }:
            return selected_columns
    reasons = "".join(
        f" {format_value(name)} is excluded: {column.exclusion_reason}."
        for name, column in list(columns.items())[:8]
    )
    raise InputError(
        f"{origin} has no usable feature column.{reasons} Check the separator, or choose columns with "
        "--categorical, --numeric or --text."
    )


def _format_possible_id_notes(name: str, column: InferredColumn | None) -> list[str]:
    """Return a note if the first column of a file with no header may be an identifier."""
    if column and column.feature == Feature(name) and excluded_columns.is_possible_id_column(column.cells):
        return [f"{format_value(name)} is used as a feature, but may be an identifier. If so, pass --drop 1."]
    return []


def _format_missing_value_notes(names: list[str], cells: Floats) -> list[str]:
    missing_mask = np.isnan(cells)
    if not (incomplete_columns := list(compress(names, missing_mask.sum(axis=0)))):
        return []
    count_text = format_count(int(missing_mask.sum()), "missing value")
    return [f"Imputed {count_text} in {format_list(incomplete_columns, 6)}."]


def _format_rare_category_notes(features: tuple[Feature, ...]) -> list[str]:
    if not (rare_counts := {feature.name: len(feature.rare) for feature in features if feature.rare}):
        return []
    count_text = format_count(sum(rare_counts.values()), "rare value")
    return [
        f"Pooled {count_text} of {format_list(list(rare_counts), 6)}. --categorical disables pooling for a column."
    ]
