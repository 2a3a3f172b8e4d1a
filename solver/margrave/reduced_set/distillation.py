"""Distillation: build an objective from an exact model's outputs on real rows and nearby synthetic rows."""

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Indices, Matrix, stack_rows, to_dense
from margrave.dataset.out_of_core import estimate_row_bytes, get_max_sample_rows
from margrave.encoding import EncodedRows
from margrave.model import Model, get_decision_rule, get_scorer
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.thread_pool import count_usable_cores, parallel_map, split_range
from margrave.reduced_set.coordinates import CoordinateTransform
from margrave.reduced_set.expansion import KernelBasis
from margrave.reduced_set.labeled_rows import LabeledRows
from margrave.reduced_set.losses import Examples
from margrave.reduced_set.objective import LOSS_BY_TASK, Objective
from margrave.reduced_set.trainer import check_deadline

# Logits per unit margin. A higher gain concentrates the vectors on the boundary; a lower one gives more
# information per row.
_BINARY_GAIN, _MULTICLASS_GAIN, _WIDE_GAIN = 3.0, 8.0, 3.0
_NOVELTY_GAIN = 3.0  # logit of the median absolute decision value
# A boundary cannot be learned if the rows beyond it are below both fractions: of all rows, and of the
# minority class.
_MIN_TAIL_FRACTION, _MIN_MINORITY_FRACTION = 0.002, 0.1
_MIN_IMPORTANCE = 0.2
_MAX_REAL_ROWS, _TARGET_ROW_COUNT = 200_000, 60_000
_MIN_SYNTHETIC_ROWS, _MAX_SYNTHETIC_PER_ROW, _SYNTHETIC_BUDGET_SECONDS = 2000, 30, 0.6
_NEIGHBOR_COUNT, _NEIGHBOR_BLOCK_ROWS = 4, 1024
_NEAR_STEP = 0.25  # as a fraction of the difference between two neighbors
_OUTLIER_FRACTION, _OUTLIER_STEP = 0.15, 0.7
_CHUNK_SECONDS, _MAX_CHUNK_MARGINS = 0.1, 1 << 21
_OFFSET_ROWS, _OFFSET_CELLS, _OFFSET_ITERATIONS = 20_000, 1 << 19, 12
# Relative tolerance on per-class prediction counts. Within it, the most probable class is used without
# offsets.
_CLASS_COUNT_RTOL = 0.05


def _convert_to_class_margins(model: Model, margins: Floats) -> Floats:
    """Return one margin per class, such that the top two differ by the margin between those classes."""
    if model.platt is not None:
        return (
            np.log(np.maximum(get_decision_rule(model).compute_probabilities(margins), 1e-12))
            / _MULTICLASS_GAIN
        )
    if model.multiclass == "ovr":
        return margins / 2
    pair_margins = np.ascontiguousarray(margins.T)
    min_margins = np.full((len(model.classes or ()), len(margins)), np.inf)
    start = 0
    for class_index in range(len(min_margins) - 1):
        later_class_margins = pair_margins[start : (start := start + len(min_margins) - 1 - class_index)]
        min_margins[class_index] = np.minimum(min_margins[class_index], later_class_margins.min(axis=0))
        min_margins[class_index + 1 :] = np.minimum(min_margins[class_index + 1 :], -later_class_margins)
    return min_margins.T / 2


def _compute_target_margins(model: Model, matrix: Matrix, limits: ResourceLimits) -> Floats:
    def score_chunk(rows: slice) -> Floats:
        check_deadline(limits)
        margins = get_scorer(model).compute_margins(matrix[rows], 1)
        return margins if margins.shape[1] == 1 else _convert_to_class_margins(model, margins)

    max_chunk_rows = min(
        int(_CHUNK_SECONDS / get_scorer(model).row_seconds), _MAX_CHUNK_MARGINS // len(model.biases)
    )
    chunk_rows = max(64, max_chunk_rows // 64 * 64)
    return np.vstack(
        parallel_map(
            score_chunk, split_range(matrix.shape[0], chunk_rows), limits.threads or count_usable_cores()
        )
    )


def _compute_gain_and_center(
    model: Model, margins: Floats, y_true: Array, is_wide: bool
) -> tuple[float, float]:
    """Return (gain, center) such that logits = (margins - center) * gain."""
    if margins.shape[1] > 1:
        return _WIDE_GAIN if is_wide and model.platt is None else _MULTICLASS_GAIN, 0.0
    median = float(np.median(margins))
    mean_deviation = float(np.abs(margins - median).mean()) or 1.0
    if model.task == "regress":
        return 1 / mean_deviation, median
    if model.task == "novelty":
        return _NOVELTY_GAIN / (float(np.median(np.abs(margins))) or mean_deviation), 0.0
    gain, center = _BINARY_GAIN, 0.0
    if model.platt is not None and model.platt[0, 0] > 0:
        gain, center = model.platt[0, 0], -model.platt[0, 1] / model.platt[0, 0]
    # A weak model's margins may have little variance and all have the same sign.
    tail_fraction = min(
        _MIN_TAIL_FRACTION, _MIN_MINORITY_FRACTION * float(min(np.mean(y_true == 0), np.mean(y_true == 1)))
    )
    return max(float(gain), 1 / mean_deviation), float(
        np.clip(center, *np.quantile(margins, [tail_fraction, 1 - tail_fraction]))
    )


def _compute_logit_offsets(
    model: Model, matrix: Matrix, logits: Floats, threads: int | None
) -> Floats | float:
    """Return per-class logit offsets that make each class the argmax as often as `model` predicts it.

    Class weights affect the predictions but not the probabilities, so a rare class is seldom the most
    probable.
    """
    class_count = logits.shape[1]
    if class_count == 1 or model.platt is None or model.calibrated:
        return 0.0
    logits = logits[: min(_OFFSET_ROWS, _OFFSET_CELLS // class_count)]
    y_pred = model.score(
        EncodedRows(matrix[: len(logits)], {}, {}), threads=threads, count_out_of_support=False
    ).outcomes
    predicted_counts = np.bincount(np.asarray(y_pred), minlength=class_count)
    class_indices = np.arange(class_count)
    if np.allclose(
        np.bincount(logits.argmax(axis=1), minlength=class_count), predicted_counts, rtol=_CLASS_COUNT_RTOL
    ):
        return 0.0
    offsets, sentinel = np.zeros(class_count), np.full((1, class_count), np.inf)
    for _ in range(_OFFSET_ITERATIONS):
        shifted = logits + offsets
        second_logits, top_logits = np.hsplit(np.partition(shifted, -2, axis=1)[:, -2:], 2)
        sorted_deficits = np.vstack(
            [
                -sentinel,
                np.sort(np.where(shifted == top_logits, second_logits, top_logits) - shifted, axis=0),
                sentinel,
            ]
        )
        # halved, because the other offsets also change
        offsets += (
            np.clip(
                0,
                sorted_deficits[predicted_counts, class_indices],
                sorted_deficits[predicted_counts + 1, class_indices],
            )
            / 2
        )
    return offsets


def _compute_importance(model: Model, outputs: Floats) -> Floats:
    """Return each row's sampling probability, which approaches 1 near a decision boundary."""
    if model.task == "regress":
        return np.ones(len(outputs))
    boundary_distance = (
        np.abs(outputs[:, 0]) if outputs.shape[1] == 1 else np.ptp(np.sort(outputs)[:, -2:], axis=1)
    )
    proximity = _MIN_IMPORTANCE + 1 / (1 + np.square(boundary_distance / _BINARY_GAIN) ** 2)
    return np.minimum(1, proximity / np.quantile(proximity, 0.9))


def _find_neighbors(coordinates: CoordinateTransform, matrix: Matrix, threads: int | None) -> Indices:
    """Return each shuffled row's nearest neighbors within its block, shape (row_count, _NEIGHBOR_COUNT)."""

    def search_block(rows: Indices) -> Indices:
        block = matrix[rows[0] : rows[-1] + 1]
        positions = to_dense(block).astype(np.float32)
        mean_distance = float(np.abs(positions - positions[0]).sum(axis=1).mean()) or 1.0
        # avoids kernel underflow
        log_scales = np.full(matrix.shape[1], -np.log(mean_distance), np.float32)
        similarities = KernelBasis(
            coordinates.kernel, positions, log_scales, coordinates.is_dense
        ).compute_kernel_values(block)
        nearest = np.empty((len(rows), _NEIGHBOR_COUNT), np.int64)
        np.fill_diagonal(similarities, -1)
        for rank in range(_NEIGHBOR_COUNT):
            nearest[:, rank] = similarities.argmax(axis=1)
            similarities[np.arange(len(rows)), nearest[:, rank]] = -1
        return rows[nearest]

    blocks = np.array_split(np.arange(matrix.shape[0]), -(-matrix.shape[0] // _NEIGHBOR_BLOCK_ROWS))
    return np.vstack(parallel_map(search_block, blocks, threads or count_usable_cores()))


def _get_nonbinary_mask(rows: Matrix) -> Array:
    """Return a mask of the columns that have more than two distinct values."""
    if isinstance(rows, np.ndarray):
        return ((rows > rows.min(axis=0)) & (rows < rows.max(axis=0))).any(axis=0)
    return np.bincount(rows.indices, rows.data != 1, rows.shape[1]) > 0


def _generate_synthetic_rows(
    rows: Matrix, neighbors: Indices, base_indices: Indices, outlier_count: int, rng: np.random.Generator
) -> Matrix:
    """Perturb each of `rows[base_indices]` by a fraction of the difference between two of its neighbors.

    The first `outlier_count` use two random rows instead. Binary columns are unchanged, unless all are
    binary.
    """
    row_count, first = len(base_indices), rng.integers(_NEIGHBOR_COUNT, size=len(base_indices))
    second = (first + rng.integers(1, _NEIGHBOR_COUNT, size=row_count)) % _NEIGHBOR_COUNT
    pairs = neighbors[base_indices[:, None], np.column_stack([first, second])]
    steps = np.full(row_count, _NEAR_STEP)
    pairs[:outlier_count] = rng.integers(len(neighbors), size=(outlier_count, 2))
    steps[:outlier_count] = rng.exponential(_OUTLIER_STEP, outlier_count)
    mixing_csr = np.outer(steps, [1, -1]).ravel(), pairs.ravel(), 2 * np.arange(row_count + 1)
    perturbations = csr_array(mixing_csr, (row_count, len(neighbors))) @ rows
    sample = rows[:_NEIGHBOR_BLOCK_ROWS]
    nonbinary_mask = _get_nonbinary_mask(sample)
    synthetic_rows = rows[base_indices] + (
        perturbations * nonbinary_mask if nonbinary_mask.any() else perturbations
    )
    return (
        synthetic_rows
        if isinstance(synthetic_rows, np.ndarray)
        else csr_array(synthetic_rows).sorted_indices()
    )


def build_distillation_objective(
    exact_model: Model,
    rows: LabeledRows,
    limits: ResourceLimits,
    rng: np.random.Generator,
    template: Objective | None = None,
) -> Objective:
    """Build an objective whose targets are the outputs of `exact_model`. `rows` must be shuffled.

    With `template`, reuse its coordinates and output scaling, so that a reduced set fitted to it stays valid.
    """
    rows = rows.take(slice(_MAX_REAL_ROWS))
    coordinates = (
        template.coordinates if template else CoordinateTransform.from_model(exact_model, rows.matrix, rng)
    )
    real_rows = coordinates.transform(rows.matrix, limits.threads)
    margins = _compute_target_margins(exact_model, rows.matrix, limits)
    gain, center = (
        (template.gain, template.center)
        if template
        else _compute_gain_and_center(exact_model, margins, rows.y_true, coordinates.is_reduced)
    )
    logits = (margins - center) * gain
    offsets = (
        template.offsets
        if template
        else _compute_logit_offsets(exact_model, rows.matrix, logits, limits.threads)
    )
    weights = rows.weights / rows.weights.mean()
    importance = _compute_importance(exact_model, logits + offsets)

    requested_count = min(_TARGET_ROW_COUNT - rows.row_count, _MAX_SYNTHETIC_PER_ROW * rows.row_count)
    max_count = min(
        int(_SYNTHETIC_BUDGET_SECONDS / get_scorer(exact_model).row_seconds),
        get_max_sample_rows(estimate_row_bytes(rows.matrix), limits.memory),
    )
    synthetic_count = min(max(requested_count, _MIN_SYNTHETIC_ROWS), max(max_count, _NEIGHBOR_COUNT + 1))
    neighbors = _find_neighbors(coordinates, real_rows[:synthetic_count], limits.threads)
    sampling_weights = (importance * weights)[: len(neighbors)]
    base_indices = rng.choice(
        len(sampling_weights), synthetic_count, p=sampling_weights / sampling_weights.sum()
    )
    outlier_count = int(_OUTLIER_FRACTION * synthetic_count) if exact_model.task == "novelty" else 0
    synthetic_rows = _generate_synthetic_rows(
        rows.matrix[: len(neighbors)], neighbors, base_indices, outlier_count, rng
    )

    outputs = (
        np.vstack([logits, (_compute_target_margins(exact_model, synthetic_rows, limits) - center) * gain])
        + offsets
    )
    matrix = stack_rows([real_rows, coordinates.transform(synthetic_rows, limits.threads)])
    selected_indices = rng.permutation(
        np.flatnonzero(rng.random(len(outputs)) < _compute_importance(exact_model, outputs))
    )
    targets: Array = (
        LOSS_BY_TASK[exact_model.task].apply_activation(outputs[selected_indices]).astype(np.float32)
    )
    weights = np.append(weights, np.ones(synthetic_count))[selected_indices].astype(np.float32)
    examples = Examples(matrix[selected_indices], targets, weights)
    return Objective(exact_model, coordinates, examples, gain, center, offsets=offsets)
