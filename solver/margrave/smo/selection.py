"""Working set selection and shrinking for block SMO.

Each group has two index sets: I_up, the variables that can increase, scored by residual, and I_low, those
that can decrease, scored by negated residual. Index set 2g is group g's I_up, and 2g + 1 is its I_low.
"""

from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.jit.compiler import as_int, jit_internal
from margrave.jit.lane_indices import pack_index, unpack_index
from margrave.jit.simd import maximum, round_up
from margrave.smo.problem import DualProblem

NO_CANDIDATE = -1e300
_BUCKET_COUNT = 2048
# Strongly coupled variables converge only when solved in the same block, so most of a block is neighbors.
_NEIGHBOR_FRACTION, _MIN_SIMILARITY = 0.7, 1e-3
_VIOLATOR_SIMILARITY = 100.0  # keeps a violator that moved in the next block, with its neighbors


class ActiveSet(NamedTuple):
    """The variables that shrinking has not removed."""

    beta: Floats
    lower: Floats
    upper: Floats
    residuals: Floats
    similarities: Floats  # sum of kernel values with the previous block's violators
    groups: Array
    set_bits: Array  # one bit for each index set that contains the variable
    region_masks: Indices  # per variable; empty if the kernel has no regions
    eligible_bits: Array  # `set_bits`, or zero outside the next block's regions
    keep_mask: Array  # whether the variable is likely to change again
    # One row per index set and one for similarity: the best score in each strided bucket, with the variable's
    # index packed in.
    candidates: Floats
    max_scores: Floats  # per index set, relative to the bias
    biases: Floats
    # If the two halves of the variables share their rows (regression): the second half's residuals minus the
    # first's.
    paired_offsets: Floats


def make_active_set(
    problem: DualProblem, beta: Floats, sums: Floats, biases: Floats, region_masks: Indices, row_count: int
) -> ActiveSet:
    """Build the active set. `sums[0]` holds the residuals, and `sums[1]` receives the similarities."""
    variable_count, set_count, set_bits = len(beta), 2 * len(biases), np.empty(len(beta), np.uint8)
    return ActiveSet(
        beta=beta,
        lower=problem.lower,
        upper=problem.upper,
        residuals=sums[0, :variable_count],
        similarities=sums[1, :variable_count],
        groups=problem.groups,
        set_bits=set_bits,
        region_masks=np.tile(region_masks, variable_count // row_count),
        eligible_bits=np.empty(variable_count, np.uint8) if len(region_masks) else set_bits,
        keep_mask=np.empty(variable_count, bool),
        candidates=np.empty((set_count + 1, min(_BUCKET_COUNT, round_up(variable_count, 4)))),
        max_scores=np.empty(set_count),
        biases=biases,
        paired_offsets=problem.targets[row_count:] - problem.targets[: variable_count - row_count],
    )


@jit_internal
def update_paired_variables(active: ActiveSet) -> None:
    """Update each row's second regression variable, because kernel rows are added only to the first."""
    row_count = len(active.paired_offsets)
    residuals, similarities = active.residuals[row_count:], active.similarities[row_count:]
    for i in range(row_count):
        residuals[i] = active.residuals[i] + active.paired_offsets[i]
    for i in range(row_count):
        similarities[i] += active.similarities[i]


@jit_internal
def compute_set_bits(beta: float, lower: float, upper: float, group: int) -> int:
    return ((beta < upper) + 2 * (beta > lower)) << (2 * group)


@jit_internal
def _find_max_score(scores: Floats) -> float:
    a = b = c = d = NO_CANDIDATE
    for bucket in range(0, len(scores), 4):
        a, b = maximum(scores[bucket], a), maximum(scores[bucket + 1], b)
        c, d = maximum(scores[bucket + 2], c), maximum(scores[bucket + 3], d)
    return maximum(maximum(a, b), maximum(c, d))


@jit_internal
def _find_candidates(active: ActiveSet, all_set_bits: Array, index_set: int) -> None:
    bucket_maxima = active.candidates[index_set]
    bias = active.biases[index_set // 2]
    variable_count = len(active.beta)
    sign, bit = 1.0 - 2 * (index_set % 2), np.uint8(1 << index_set)
    for bucket in range(len(bucket_maxima)):
        bucket_maxima[bucket] = NO_CANDIDATE
    for start in range(0, variable_count, len(bucket_maxima)):
        residuals, set_bits = active.residuals[start:], all_set_bits[start:]
        for bucket in range(min(len(bucket_maxima), variable_count - start)):
            score = pack_index(sign * (residuals[bucket] - bias), start + bucket)
            bucket_maxima[bucket] = maximum(
                score if set_bits[bucket] & bit else NO_CANDIDATE, bucket_maxima[bucket]
            )


@jit_internal
def scan_candidates(active: ActiveSet) -> float:
    """Find each index set's candidates in one vectorized pass, and return the KKT gap."""
    for index_set in range(len(active.max_scores)):
        _find_candidates(active, active.set_bits, index_set)
        max_score = _find_max_score(active.candidates[index_set])
        bias = active.biases[index_set // 2]
        sign = 1.0 - 2 * (index_set % 2)
        active.max_scores[index_set] = (
            sign * (active.residuals[unpack_index(max_score)] - bias)
            if max_score > NO_CANDIDATE
            else NO_CANDIDATE
        )
    kkt_gap = 0.0
    for group in range(len(active.biases)):
        kkt_gap = max(kkt_gap, active.max_scores[2 * group] + active.max_scores[2 * group + 1])
    return kkt_gap


@jit_internal
def center_biases(active: ActiveSet) -> None:
    for group in range(len(active.biases)):
        up_score, low_score = active.max_scores[2 * group], active.max_scores[2 * group + 1]
        if up_score > NO_CANDIDATE and low_score > NO_CANDIDATE:
            active.biases[group] += (up_score - low_score) / 2
        elif up_score > NO_CANDIDATE or low_score > NO_CANDIDATE:
            active.biases[group] += up_score if up_score > NO_CANDIDATE else -low_score


@jit_internal
def update_keep_mask(active: ActiveSet, slack: float) -> int:
    """Unmark bounded variables that satisfy the KKT conditions by `slack`. Return the count kept."""
    first_bias, second_bias = active.biases[0], active.biases[-1]
    residuals, all_set_bits, keep_mask, keep_count = active.residuals, active.set_bits, active.keep_mask, 0
    for i in range(len(active.beta)):
        set_bits = all_set_bits[i]
        deviation = residuals[i] - (second_bias if set_bits & 0b1100 else first_bias)
        should_keep = ((set_bits & 0b0101 != 0) & (deviation >= -slack)) | (
            (set_bits & 0b1010 != 0) & (deviation <= slack)
        )
        keep_mask[i] = should_keep
        keep_count += should_keep
    return keep_count


@jit_internal
def _count_above(scores: Floats, threshold: float) -> int:
    above_count = 0
    for i in range(len(scores)):
        above_count += scores[i] > threshold
    return above_count


@jit_internal
def _find_threshold(scores: Floats, low: float, high: float, target_count: int) -> float:
    """Bisect for a threshold, at least `low`, that slightly fewer than `target_count` scores exceed.

    The packed indices make the scores distinct.
    """
    if _count_above(scores, low) <= target_count:
        return low
    for _ in range(60):
        middle = (low + high) / 2
        above_count = _count_above(scores, middle)
        if above_count > target_count:
            low = middle
        elif above_count >= target_count - target_count // 8:
            return middle
        else:
            high = middle
    return high if _count_above(scores, high) else low


@jit_internal
def _append_top_candidates(
    scores: Floats, low: float, high: float, block_indices: Indices, block_size: int, max_size: int
) -> int:
    """Append the variables with the best scores in [low, high] until the block has about `max_size`."""
    # A packed index changes a score by a relative error below 1e-7.
    low, high = low - 1e-7 * abs(low) - 1e-300, high + 1e-7 * abs(high) + 1e-300
    threshold = _find_threshold(scores, low, high, max_size - block_size)
    for bucket in range(len(scores)):
        if block_size == max_size:
            break
        # overwritten if its score is too low, which avoids a branch
        block_indices[block_size] = unpack_index(scores[bucket])
        block_size += scores[bucket] > threshold
    return block_size


@jit_internal
def _add_neighbors(active: ActiveSet, block_indices: Indices) -> int:
    """Start the block with the most similar free variables, and reset the similarities for the next round."""
    variable_count, bucket_maxima = len(active.beta), active.candidates[-1]
    for bucket in range(len(bucket_maxima)):
        bucket_maxima[bucket] = NO_CANDIDATE
    for start in range(0, variable_count, len(bucket_maxima)):
        similarities, set_bits = active.similarities[start:], active.eligible_bits[start:]
        for bucket in range(min(len(bucket_maxima), variable_count - start)):
            is_free = (set_bits[bucket] == 0b0011) | (set_bits[bucket] == 0b1100)
            bucket_maxima[bucket] = maximum(
                pack_index(similarities[bucket], start + bucket) if is_free else NO_CANDIDATE,
                bucket_maxima[bucket],
            )
            similarities[bucket] = 0.0 if set_bits[bucket] else similarities[bucket]
    return _append_top_candidates(
        bucket_maxima,
        _MIN_SIMILARITY,
        _find_max_score(bucket_maxima),
        block_indices,
        as_int(0),
        int(_NEIGHBOR_FRACTION * len(block_indices)),
    )


@jit_internal
def _restrict_to_regions(active: ActiveSet) -> int:
    """Restrict candidates to the regions of the maximal violators, and return the mask of those regions.

    Distant rows would share a block without interacting.
    """
    region_mask = 0
    for index_set in range(len(active.max_scores)):
        if active.max_scores[index_set] > NO_CANDIDATE:
            region_mask |= active.region_masks[unpack_index(_find_max_score(active.candidates[index_set]))]
    for i in range(len(active.region_masks)):
        active.eligible_bits[i] = active.set_bits[i] if active.region_masks[i] & region_mask else 0
    for index_set in range(len(active.max_scores)):
        _find_candidates(active, active.eligible_bits, index_set)
    return region_mask


@jit_internal
def _sort_by_region(active: ActiveSet, block_indices: Indices, region_mask: int) -> None:
    sorted_count = 0
    while region_mask:
        region_bit = region_mask & -region_mask
        for position in range(sorted_count, len(block_indices)):
            if active.region_masks[block_indices[position]] == region_bit:
                block_indices[position], block_indices[sorted_count] = (
                    block_indices[sorted_count],
                    block_indices[position],
                )
                sorted_count += 1
        region_mask ^= region_bit


@jit_internal
def select_block(active: ActiveSet, block_indices: Indices) -> int:
    """Fill `block_indices` and return the block size.

    The block has the free variables most similar to the previous violators, then each index set's top
    violators.
    """
    if len(active.beta) <= len(block_indices):
        for i in range(len(active.beta)):
            block_indices[i] = i
        return len(active.beta)
    region_mask = _restrict_to_regions(active) if len(active.region_masks) else 0
    neighbor_count = block_size = _add_neighbors(active, block_indices)
    for index_set in range(len(active.max_scores)):
        scores = active.candidates[index_set]
        quota = (len(block_indices) - block_size) // (len(active.max_scores) - index_set)
        for position in range(block_size):
            bucket = block_indices[position] & (_BUCKET_COUNT - 1)
            scores[bucket] = (
                NO_CANDIDATE if unpack_index(scores[bucket]) == block_indices[position] else scores[bucket]
            )
        low, high = -active.max_scores[index_set ^ 1], active.max_scores[index_set]
        if low < high:
            block_size = _append_top_candidates(
                scores, low, high, block_indices, block_size, block_size + quota
            )
    for position in range(neighbor_count, block_size):
        active.similarities[block_indices[position]] = _VIOLATOR_SIMILARITY
    _sort_by_region(active, block_indices[:block_size], region_mask)
    return block_size
