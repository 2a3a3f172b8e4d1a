"""Skip tiles whose rows are so far apart that a local kernel is negligible.

A k-d tree partitions the rows into up to 64 regions, each with a bounding box. A row's region mask has one
bit, for its region. Its neighbor mask has a bit for every box in which a kernel value can exceed
NEGLIGIBLE_KERNEL_VALUE. A tile is skipped if its broadcast rows' region masks do not intersect its packed
rows' neighbor masks.
"""

import math
from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.jit.compiler import jit, jit_inline
from margrave.jit.simd import fma, get_lane_count, load, maximum, splat, store
from margrave.kernels.column_layout import Tiling
from margrave.kernels.formula import EXPONENTIAL, MODE_PRODUCTS, NEGLIGIBLE_KERNEL_VALUE
from margrave.kernels.hybrid_rows import HybridRows
from margrave.kernels.tiles.packing import pack_rows
from margrave.kernels.tiles.tasks import compute_kernel_matrix

_REGION_COUNT = 64
_DENSITY_SAMPLE_SIZE, _TREE_SAMPLE_SIZE = 32, 2048
MIN_REGION_ROWS = 4000  # with fewer rows, regions save less time than they cost
_MAX_PACKED_COLUMNS = 256
_MAX_COMPUTED_FRACTION = 0.4  # of the tiles


class Regions(NamedTuple):
    boxes: Array  # shape (2, packed_count, _REGION_COUNT): lower and upper corners
    region_masks: Indices  # per row
    neighbor_masks: Indices


@jit_inline
def _densify_row(rows: HybridRows, row: int, row_buffer: Array) -> None:
    """Write the packed columns of `row` to `row_buffer`. Omitting rare ones only shortens distances."""
    for column in range(len(row_buffer)):
        row_buffer[column] = rows.dense[row, column] if column < rows.dense.shape[1] else 0
    for entry in range(rows.entry_bounds[row, 1], rows.entry_bounds[row, 2]):
        row_buffer[rows.entry_columns[entry]] = rows.entry_values[entry]


@jit
def _fill_masks(
    rows: HybridRows, power: int, max_distance: float, row_buffer: Array, distances: Array, regions: Regions
) -> None:
    """Set each row's region to the nearest box, and its neighbors to the boxes within `max_distance`."""
    lower_corners, upper_corners = regions.boxes[0], regions.boxes[1]
    for row in range(len(regions.region_masks)):
        _densify_row(rows, row, row_buffer)
        for first_region in range(0, _REGION_COUNT, get_lane_count(row_buffer)):
            distance = splat(row_buffer, 0.0)
            for column in range(len(row_buffer)):
                lower = load(lower_corners, column * _REGION_COUNT + first_region)
                upper = load(upper_corners, column * _REGION_COUNT + first_region)
                axis_distance = maximum(maximum(lower - row_buffer[column], row_buffer[column] - upper), 0.0)
                distance = (
                    fma(axis_distance, axis_distance, distance) if power == 2 else distance + axis_distance
                )
            store(distances, first_region, distance)
        nearest_region = neighbor_mask = 0
        for region in range(_REGION_COUNT):
            nearest_region = region if distances[region] < distances[nearest_region] else nearest_region
            neighbor_mask |= (not distances[region] > max_distance) << region
        regions.region_masks[row], regions.neighbor_masks[row] = 1 << nearest_region, neighbor_mask


@jit
def _expand_boxes(rows: HybridRows, region_indices: Indices, row_buffer: Array, boxes: Array) -> None:
    for row, region in enumerate(region_indices):
        _densify_row(rows, row, row_buffer)
        for column in range(len(row_buffer)):
            boxes[region, 0, column] = min(boxes[region, 0, column], row_buffer[column])
            boxes[region, 1, column] = max(boxes[region, 1, column], row_buffer[column])


def _build_kd_boxes(points: Array) -> Array:
    """Return k-d tree leaf boxes, splitting the most dispersed leaf at its widest column's mean."""

    def make_leaf(leaf_points: Array) -> tuple[float, int, Array]:
        variances = leaf_points.var(axis=0)
        return len(leaf_points) * float(variances.sum()), int(variances.argmax()), leaf_points

    leaves = [make_leaf(points)]
    while len(leaves) < _REGION_COUNT:
        leaves.sort(key=lambda entry: entry[0])
        _, column, leaf_points = leaves[-1]
        upper_mask = leaf_points[:, column] > leaf_points[:, column].mean()
        if upper_mask.all() or not upper_mask.any():
            break
        leaves[-1:] = make_leaf(leaf_points[upper_mask]), make_leaf(leaf_points[~upper_mask])
    boxes = np.full((_REGION_COUNT, 2, points.shape[1]), [[np.inf], [-np.inf]], np.float32)
    boxes[: len(leaves)] = [
        (leaf_points.min(axis=0), leaf_points.max(axis=0)) for _, _, leaf_points in leaves
    ]
    return boxes


def assign_regions(tiling: Tiling, boxes: Array, rows: HybridRows) -> Regions:
    """Return the masks of float32 `rows` relative to `boxes`, which need not enclose them."""
    row_count, formula = len(rows.norms), tiling.formula
    regions = Regions(boxes, np.empty(row_count, np.int64), np.empty(row_count, np.int64))
    row_buffer, distances = np.empty(boxes.shape[1], np.float32), np.empty(_REGION_COUNT, np.float32)
    max_distance = -2 * math.log2(NEGLIGIBLE_KERNEL_VALUE) / formula.gain
    _fill_masks(rows, formula.power, max_distance, row_buffer, distances, regions)
    return regions


def _convert_masks_to_indices(region_masks: Indices) -> Indices:
    return np.bitwise_count(region_masks.view(np.uint64) - np.uint64(1)).astype(np.int64)


def _compute_neighbor_fraction(regions: Regions) -> float:
    """Return the fraction of row pairs not skipped, if each strip had its whole region's neighbor mask."""
    region_indices = _convert_masks_to_indices(regions.region_masks)
    neighbor_masks = np.zeros(_REGION_COUNT, np.int64)
    np.bitwise_or.at(neighbor_masks, region_indices, regions.neighbor_masks)
    region_fractions: Floats = np.bincount(region_indices, minlength=_REGION_COUNT) / len(region_indices)
    return float(
        region_fractions @ (neighbor_masks[:, None] >> np.arange(_REGION_COUNT) & 1) @ region_fractions
    )


def _estimate_nonzero_fraction(tiling: Tiling, rows: HybridRows) -> float:
    """Estimate from a sample the fraction of a local kernel's values that are not negligible."""
    sample_indices = np.arange(0, len(rows.norms), len(rows.norms) // _DENSITY_SAMPLE_SIZE + 1)
    values = compute_kernel_matrix(
        tiling.formula, rows, sample_indices, pack_rows(tiling, rows, sample_indices)
    )
    return np.count_nonzero(values > NEGLIGIBLE_KERNEL_VALUE) / values.size


def build_regions(tiling: Tiling, rows: HybridRows) -> Regions | None:
    """Partition float32 `rows` into regions, or return None unless most pairs of rows can be skipped."""
    formula, row_count, packed_count = tiling.formula, len(rows.norms), len(tiling.layout.packed_origins)
    is_supported = formula.kind == EXPONENTIAL and formula.mode == MODE_PRODUCTS and formula.gain > 0
    if not (is_supported and 0 < packed_count <= _MAX_PACKED_COLUMNS):
        return None
    if _estimate_nonzero_fraction(tiling, rows) > _MAX_COMPUTED_FRACTION:
        return None
    sample_indices = np.arange(0, row_count, -(-row_count // _TREE_SAMPLE_SIZE))
    panels = pack_rows(tiling, rows, sample_indices).panels
    points = panels.transpose(0, 2, 1).reshape(-1, packed_count)[: len(sample_indices)]
    boxes = _build_kd_boxes(points)
    initial_regions = assign_regions(tiling, boxes.transpose(1, 2, 0).copy(), rows)
    if _compute_neighbor_fraction(initial_regions) > _MAX_COMPUTED_FRACTION:
        return None
    _expand_boxes(
        rows,
        _convert_masks_to_indices(initial_regions.region_masks),
        np.empty(packed_count, np.float32),
        boxes,
    )
    return assign_regions(tiling, boxes.transpose(1, 2, 0).copy(), rows)._replace(
        region_masks=initial_regions.region_masks
    )


def merge_masks(masks: Indices, group_size: int) -> Indices:
    """Return the bitwise OR of every `group_size` consecutive masks: those of a tile or of a strip."""
    return np.bitwise_or.reduceat(masks, np.arange(0, len(masks), group_size))
