"""Reference histograms of the training rows, and the same statistics for new rows, for drift detection."""

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Indices, Matrix, to_dense
from margrave.encoding import Encoder
from margrave.encoding.transforms import select_columns
from margrave.jit.compiler import jit
from margrave.jit.simd import add_reassociable
from margrave.kernels.column_layout import scale_matrix
from margrave.kernels.formula import compute_diagonal
from margrave.model.explain.background import MIN_GROUP_SIZE, find_frequent_columns
from margrave.model.model import Model, get_scorer
from margrave.model.parts import Distributions
from margrave.model.state import list_monitored_subproblems

MIN_DRIFT_ROWS = 50
_QUANTILES = np.array([0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97])
_MAX_MONITORED_FEATURES = 1024
MARGIN_SAMPLE_ROWS = 512
# A term whose IDF is this far below that of a single-row term occurs in at least ten rows.
_FREQUENT_TERM_IDF_OFFSET = 1.7
_RARE_CATEGORY_FRACTION = 0.005
_EQUALITY_TOLERANCE = 1e-6  # relative; covers rounding to float32
# The probability of reporting sampling noise as drift, and the corresponding standard normal quantile.
SIGNIFICANCE_LEVEL, _CRITICAL_Z_SCORE = 1e-6, 4.75


def _compute_frequent_term_mask(encoder: Encoder, column_slice: slice) -> Array:
    """Return a mask of the frequent terms of the text feature at `column_slice`.

    Rare terms are over-represented in training rows, because the vocabulary was built from those rows.
    """
    idf = np.array(encoder.idf[column_slice.start])
    return idf <= idf.max() - _FREQUENT_TERM_IDF_OFFSET


def project_features(encoder: Encoder, matrix: Matrix, feature_indices: Indices) -> Floats:
    """Reduce each feature to one scalar per row, for binning. Return shape (row_count, len(feature_indices)).

    A number maps to itself, a category to its 1-based index, a vector to a fixed projection, a text to its
    count of frequent terms, and a date to its interval. `feature_indices` must be ascending.
    """
    layout = encoder.layout
    if layout.is_one_to_one:
        return to_dense(select_columns(matrix, feature_indices))
    weights = []
    for feature_index in feature_indices.tolist():
        column_slice = layout.get_column_slice(feature_index)
        feature_type = layout.features[feature_index].type
        positions = np.arange(1.0, column_slice.stop - column_slice.start + 1)
        if feature_type == "date":
            width = layout.features[feature_index].width
            weights.append(np.arange(width) == width - 1)
        elif feature_type == "text":
            weights.append(_compute_frequent_term_mask(encoder, column_slice))
        else:
            weights.append(np.sin(positions) if feature_type == "vector" else positions)
    lengths = np.array([len(feature_weights) for feature_weights in weights], np.int64)
    indptr = np.append(0, lengths.cumsum())
    column_indices = np.arange(indptr[-1]) + np.repeat(
        layout.column_offsets[feature_indices] - indptr[:-1], lengths
    )
    projection = csr_array(
        (np.concatenate([[], *weights]), column_indices, indptr), (len(feature_indices), matrix.shape[1])
    )
    values = to_dense(matrix @ projection.T)
    if text_indices := [feature_index for feature_index, _ in layout.get_features_of_type("text")]:
        values = np.where(
            np.isin(feature_indices, text_indices), to_dense((matrix != 0) @ projection.T), values
        )
    return values


def _compute_bin_edges(values: Floats) -> Floats:
    """Return two bin edges per quantile for each column of `values`, with shape (column_count, edge_count).

    The edges bracket a value that many rows share. Otherwise both lie at the mean of the neighboring values.
    """
    sorted_values = np.sort(values.T, axis=1)
    quantile_indices = (
        (_QUANTILES * len(values)).astype(np.int64).clip(MIN_GROUP_SIZE, len(values) - 1 - MIN_GROUP_SIZE)
    )
    neighbors = sorted_values[
        :, quantile_indices[:, None] + np.arange(-MIN_GROUP_SIZE // 2, MIN_GROUP_SIZE // 2)
    ]
    quantile_values = sorted_values[:, quantile_indices]
    lower_values, upper_values = (
        sorted_values[:, quantile_indices + offset] for offset in (-MIN_GROUP_SIZE, MIN_GROUP_SIZE)
    )
    tie_mask = (lower_values == quantile_values) | (upper_values == quantile_values)
    centers = np.where(tie_mask, quantile_values, neighbors.mean(axis=2))
    tolerance = _EQUALITY_TOLERANCE * np.abs(centers) + 1e-300
    return np.sort(
        np.hstack([np.where(tie_mask, centers - tolerance, centers + tolerance), centers + tolerance]), axis=1
    )


def compute_cdf(edges: Floats, values: Floats, weights: Floats | None = None) -> Floats:
    """Return the weighted fraction of rows at or below each edge, for each column of `values`.

    `values` is (row_count, column_count); `edges` and the result are (column_count, edge_count).
    """
    weights = np.ones(len(values)) if weights is None else weights
    cdf = np.empty(edges.shape)
    _accumulate_cdf(np.array(edges, order="C"), np.array(values.T, order="C"), weights / weights.sum(), cdf)
    return cdf


@jit
def _accumulate_cdf(edges: Floats, values: Floats, weights: Floats, cdf: Floats) -> None:
    for column in range(len(edges)):
        for edge_index, edge in enumerate(edges[column]):
            total = 0.0
            for row in range(len(weights)):
                total = add_reassociable(total, weights[row] * (values[column, row] <= edge))
            cdf[column, edge_index] = total


def compute_histograms(edges: Floats, values: Floats, weights: Floats | None = None) -> Floats:
    """Return the weighted fraction of rows in each bin, with shape (column_count, edge_count + 1)."""
    return np.diff(compute_cdf(edges, values, weights), axis=1, prepend=0.0, append=1.0).round(12).clip(0)


def compute_hellinger_distances(reference_counts: Floats, recent_counts: Floats) -> Floats:
    """Return the bias-corrected Hellinger distance of each pair of histograms, or 0 where not significant.

    Both arguments hold counts and have shape (feature_count, bin_count).
    """
    reference_totals, recent_totals = reference_counts.sum(axis=1).clip(1), recent_counts.sum(axis=1)
    nonempty_mask = reference_counts + recent_counts > 0
    effective_row_counts = reference_totals * recent_totals / (reference_totals + recent_totals)
    # The Anscombe transform, sqrt(count + 3/8), stabilizes the variance, so the statistic is approximately
    # chi-squared.
    differences = np.sqrt((reference_counts + 3 / 8) / reference_totals[:, None]) - np.sqrt(
        (recent_counts + 3 / 8) / recent_totals[:, None]
    )
    statistic = 4 * effective_row_counts * (differences * differences * nonempty_mask).sum(axis=1)
    degrees_of_freedom = (nonempty_mask.sum(axis=1) - 1).clip(1)
    # The Wilson-Hilferty approximation of the chi-squared quantile.
    critical_value = (
        degrees_of_freedom
        * (1 - 2 / (9 * degrees_of_freedom) + _CRITICAL_Z_SCORE * np.sqrt(2 / (9 * degrees_of_freedom))) ** 3
    )
    squared_distances = (
        1
        - np.sqrt(reference_counts * recent_counts).sum(axis=1) / np.sqrt(reference_totals * recent_totals)
        - degrees_of_freedom / (8 * effective_row_counts)
    )
    return np.sqrt(squared_distances.clip(0, 1)) * (statistic > critical_value)


def compute_drift_margins(model: Model, matrix: Matrix) -> Floats:
    """Return the monitored subproblems' margins, without the expected differences from the training rows.

    Recent rows all come from one season and the end of the trend, so their date columns are replaced by the
    background's. Text features keep only their frequent terms.
    """
    layout = model.encoder.layout
    if (date_slices := layout.get_column_slices("date")) and model.background:
        background_rows = model.background.rows[np.arange(matrix.shape[0]) % len(model.background.weights)]
        matrix = _replace_columns(
            matrix, np.r_[*date_slices], _mask_columns(background_rows, np.r_[*date_slices])
        )
    for column_slice in layout.get_column_slices("text"):
        frequent_terms = _mask_columns(
            matrix, np.r_[column_slice][_compute_frequent_term_mask(model.encoder, column_slice)]
        )
        frequent_terms.data /= np.repeat(
            np.sqrt((frequent_terms * frequent_terms).sum(axis=1)), np.diff(frequent_terms.indptr)
        )
        matrix = _replace_columns(matrix, np.r_[column_slice], frequent_terms)
    return get_scorer(model).compute_margins(matrix)[:, list_monitored_subproblems(model)]


def _mask_columns(matrix: Matrix, column_indices: Indices) -> csr_array:
    """Return a CSR copy of `matrix` that is zero outside `column_indices`."""
    result = csr_array(matrix, copy=True)
    result.data *= np.isin(result.indices, column_indices)
    result.eliminate_zeros()
    return result


def _replace_columns(matrix: Matrix, column_indices: Indices, values: csr_array) -> Matrix:
    result = csr_array(matrix) - _mask_columns(matrix, column_indices) + values
    return result.toarray() if isinstance(matrix, np.ndarray) else result


def _compute_self_contributions(model: Model, sample: Matrix) -> Floats:
    """Return alpha * K(x, x) per monitored subproblem for each row that is a support vector, else 0.

    A row's leave-one-out margin lies between its margin with and without this term (Jaakkola and Haussler's
    leave-one-out bound).
    """
    vectors = model.support_vectors
    # Equal rows have equal projections.
    projection = np.sin(np.arange(1.0, model.encoder.width + 1)) * model.scaler.scale
    alphas = model.alphas[np.array(list_monitored_subproblems(model), int)].toarray()
    if not alphas.size:
        return np.zeros((sample.shape[0], len(alphas)))
    vector_projections, row_projections = vectors @ projection, sample @ projection
    order, tolerance = vector_projections.argsort(), 1e-12 * (abs(sample) @ abs(projection))
    match_indices = order[
        vector_projections[order].searchsorted(row_projections - tolerance).clip(max=len(order) - 1)
    ]
    contributions = (
        alphas.T[match_indices]
        * (abs(vector_projections[match_indices] - row_projections) <= tolerance)[:, None]
    )
    if model.kernel.is_local:
        return contributions
    scaled_rows = scale_matrix(sample, model.scaler.offset, model.scaler.scale)
    squared_norms = np.ravel((scaled_rows * scaled_rows).sum(axis=1))
    return contributions * compute_diagonal(model.kernel.to_formula(1.0), squared_norms)[:, None]


def _select_monitored_features(model: Model, sample: Matrix) -> Indices:
    """Return the indices of the features to monitor.

    Dates without an interval are excluded, since they always drift, as are infrequent unnamed sparse columns.
    """
    layout = model.encoder.layout
    if model.encoder.sparse and not model.encoder.named:
        return find_frequent_columns(layout, sample)[:_MAX_MONITORED_FEATURES]
    date_indices = [
        index for index, feature in layout.get_features_of_type("date") if feature.reference is None
    ]
    return np.delete(np.arange(layout.feature_count), date_indices)[:_MAX_MONITORED_FEATURES]


def find_rare_category_columns(encoder: Encoder, matrix: Matrix) -> Indices:
    """Return the one-hot columns of the categories that had barely enough training rows to be encoded.

    Treating their rows as unseen categories is a leave-one-out estimate of the fraction of new rows with an
    unseen category (the Good-Turing estimate).
    """
    category_slices = [
        column_slice
        for column_slice in encoder.layout.get_column_slices("category")
        if column_slice.stop - column_slice.start > len(_QUANTILES)
    ]
    if not category_slices:
        return np.empty(0, np.int64)
    counts = matrix.sum(axis=0)
    max_rare_count = max(MIN_GROUP_SIZE, _RARE_CATEGORY_FRACTION * matrix.shape[0])
    return np.concatenate(
        [
            np.r_[column_slice][
                (counts[column_slice] == counts[column_slice].min())
                & (counts[column_slice] <= max_rare_count)
            ]
            for column_slice in category_slices
        ]
    )


def compute_distributions(
    model: Model, sample: Matrix, weights: Floats, rare_columns: Indices
) -> Distributions | None:
    """Return the reference distributions, or None if `sample` has fewer than MIN_DRIFT_ROWS rows.

    `sample` holds encoded training rows, shuffled and drawn without replacement, and `weights` their weights.
    `rare_columns` comes from `find_rare_category_columns`.
    """
    if sample.shape[0] < MIN_DRIFT_ROWS:
        return None
    feature_indices = _select_monitored_features(model, sample)
    values = project_features(
        model.encoder,
        sample - _mask_columns(sample, rare_columns) if len(rare_columns) else sample,
        feature_indices,
    )
    edges = _compute_bin_edges(values)
    counts = compute_histograms(edges, values, weights) * weights.sum() ** 2 / (weights @ weights)
    sample, weights = sample[:MARGIN_SAMPLE_ROWS], weights[:MARGIN_SAMPLE_ROWS]
    margins = np.empty((len(weights), 0))
    if list_monitored_subproblems(model):
        margins = compute_drift_margins(model, sample)
    margin_edges = _compute_bin_edges(margins)
    leave_one_out_margins = margins - _compute_self_contributions(model, sample)
    min_cdf = compute_cdf(margin_edges, np.maximum(margins, leave_one_out_margins), weights)
    max_cdf = compute_cdf(margin_edges, np.minimum(margins, leave_one_out_margins), weights)
    return Distributions(edges, counts, feature_indices.astype(np.float64), margin_edges, min_cdf, max_cdf)
