"""Build a `Dataset` from a dense numeric array or a sparse matrix."""

from dataclasses import replace

import numpy as np

from margrave.arrays import Array, Matrix
from margrave.dataset.dataset import Dataset
from margrave.dataset.labels import Labels
from margrave.dataset.missing_values import needs_missing_indicator
from margrave.dataset.options import DatasetOptions
from margrave.dataset.split_selection import attach_split, create_split_from_array
from margrave.dataset.targets import attach_targets, get_labeled_mask, read_labels, validate_sample_weights
from margrave.encoding import Encoder, Feature
from margrave.encoding.layout import FeatureLayout
from margrave.errors import InputError
from margrave.formatting import format_count, format_value


def build_dataset_from_array(array: Array, options: DatasetOptions) -> Dataset:
    """Build a Dataset from a dense numeric array, adding missing-indicator columns where needed."""
    matrix = np.require(array, np.float64, ["C", "A", "E"])
    dataset = build_dataset_from_matrix(matrix, Encoder.create_numeric(matrix.shape[1]), options)
    if not dataset.notes:  # missing values always produce a note, so this saves a pass over the matrix
        return dataset
    missing_mask = np.isnan(dataset.matrix)[dataset.get_sample_weights() > 0]
    features = tuple(
        Feature(f"x{index}", indicator=needs_missing_indicator(column))
        for index, column in enumerate(missing_mask.T)
    )
    layout = FeatureLayout(features)
    if layout.is_one_to_one:
        return dataset
    encoder = Encoder(layout.width, features, source_has_header=False)
    return replace(dataset, matrix=layout.expand(np.asarray(dataset.matrix)), encoder=encoder)


def build_dataset_from_matrix(
    matrix: Matrix, encoder: Encoder, options: DatasetOptions, labels: Labels | None = None
) -> Dataset:
    row_count = matrix.shape[0]
    if options.referenced_columns:
        raise InputError(
            f"Sparse data has no named columns, so {format_value(options.referenced_columns[0])} cannot be used. "
            "Remove the option that selects it."
        )
    values = matrix if isinstance(matrix, np.ndarray) else matrix.data
    missing_count = values.size - int(np.count_nonzero(np.isfinite(values)))
    if missing_count and np.isinf(values).any():
        row, column = (int(indices[0]) for indices in (abs(matrix) == np.inf).nonzero())
        raise InputError(f"Row {row}, column {column} is infinite. Use a finite number, or NaN if missing.")
    if options.target is not None:
        labels = read_labels(lambda: Labels.from_array(options.target, row_count), options.task)
    elif labels is None and options.task != "novelty":
        raise InputError("There is no target. Pass one value per row as target, or set task='novelty'.")
    keep_mask = get_labeled_mask(None if options.task == "novelty" else labels, row_count, "The data")
    weights = (
        None if options.weight is None else validate_sample_weights(options.weight, row_count)[keep_mask]
    )
    split = create_split_from_array(options, keep_mask)
    matrix = matrix if keep_mask.all() else matrix[keep_mask]
    notes = (f"Imputed {format_count(missing_count, 'missing value')}.",) if missing_count else ()
    dataset = Dataset(matrix, encoder, "novelty", None, weights=weights, notes=notes)
    return attach_split(attach_targets(dataset, labels, options.task), options, split)
