"""Find rows that were copied, as by a double export or oversampling, rather than repeated by chance."""

import numpy as np
from scipy.sparse import coo_array

from margrave.arrays import Array, Indices, Matrix
from margrave.dataset.dataset import Dataset
from margrave.kernels.row_hashes import hash_rows

_SAMPLE_ROWS = 2000
# Fewer copies cannot move a score by much, and fewer distinct rows cannot fill the folds.
_MIN_COPY_FRACTION, _MIN_COPY_COUNT, _MIN_DISTINCT_ROWS = 0.02, 3, 20
# Rows are not independent across columns, so chance repeats can exceed their estimate by this factor.
_CHANCE_FACTOR = 20
# Chance repeats among improbable rows are also allowed this fraction of the repeats among probable rows.
_SPILLOVER_FRACTION = 0.2


def _mix_bits(values: Array) -> Array:
    """Apply the SplitMix64 finalizer, which maps 0 to 0, to uint64 `values`."""
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31


def _to_bits(values: Array) -> Array:
    """Return `values` as uint64 with the exponent folded into the low bits. Both zeros map to 0."""
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)
    bits ^= bits >> 32
    return bits


def _hash_columns(column_indices: Array) -> Array:
    return _mix_bits(column_indices.astype(np.uint64) + 1) | 1


def _estimate_log_probabilities(sample: Matrix) -> Array:
    """Return each row's log-probability, if the columns were independent with the frequencies in `sample`."""
    entries, row_count = coo_array(sample), sample.shape[0]
    _, value_indices, value_counts = np.unique(
        _to_bits(entries.data) * _hash_columns(entries.col), return_inverse=True, return_counts=True
    )
    _, column_indices, nonzero_counts = np.unique(entries.col, return_inverse=True, return_counts=True)
    zero_terms = np.log(np.maximum(row_count - nonzero_counts, 1) / row_count)
    terms = np.log(value_counts / row_count)[value_indices] - zero_terms[column_indices]
    return zero_terms.sum() + np.bincount(entries.row, terms, row_count)


def _has_improbable_repeats(matrix: Matrix, distinct_rows: Indices, counts: Indices) -> bool:
    """Return whether the less probable half of the rows repeats. Chance repeats only the probable rows."""
    sample = np.random.default_rng(0).choice(len(counts), min(len(counts), _SAMPLE_ROWS), replace=False)
    log_probabilities = _estimate_log_probabilities(matrix[distinct_rows[sample]])
    is_improbable = log_probabilities <= np.median(log_probabilities) + 1e-9
    repeat_counts = counts[sample] - 1
    chance_count = counts.sum() * np.exp(log_probabilities[is_improbable]).sum()
    allowed_count = _CHANCE_FACTOR * chance_count + _SPILLOVER_FRACTION * repeat_counts[~is_improbable].sum()
    return bool(
        repeat_counts[is_improbable].sum() >= allowed_count + _MIN_COPY_FRACTION * is_improbable.sum()
    )


def _has_excess_multiplicity(counts: Indices) -> bool:
    """Return whether far more rows occur exactly k times than independent sampling allows, for some k > 1.

    If n[k] rows occur k times, then k! n[k] is log-convex in expectation, whatever the rows' distribution.
    """
    frequencies = np.append(np.bincount(counts), 0).astype(float)
    lower, upper = (np.maximum(np.sqrt(frequencies) + offset, 0) ** 2 for offset in (-2, 2))
    multiplicities = np.arange(2, len(frequencies) - 1)
    return bool((multiplicities * lower[2:-1] ** 2 > (multiplicities + 1) * upper[1:-2] * upper[3:]).any())


def find_copies(dataset: Dataset) -> tuple[Indices, int] | None:
    """Return (a group code for each row, the number of copies), or None if rows repeat rarely or by chance.

    A copy has the features and the target of another row. A group has all rows with equal features.
    """
    feature_hashes, rows = hash_rows(dataset.matrix), np.flatnonzero(dataset.get_sample_weights())
    hashes = (
        feature_hashes if dataset.targets is None else feature_hashes + _mix_bits(_to_bits(dataset.targets))
    )
    copy_count = int(np.count_nonzero(np.diff(np.sort(hashes[rows])) == 0))
    if copy_count < max(_MIN_COPY_COUNT, _MIN_COPY_FRACTION * (len(rows) - copy_count)):
        return None
    groups = np.unique(feature_hashes, return_inverse=True)[1]
    if np.count_nonzero(np.bincount(groups[rows])) < _MIN_DISTINCT_ROWS:
        return None
    _, first_indices, counts = np.unique(hashes[rows], return_index=True, return_counts=True)
    if _has_excess_multiplicity(counts) or _has_improbable_repeats(
        dataset.matrix, rows[first_indices], counts
    ):
        return groups, copy_count
    return None
