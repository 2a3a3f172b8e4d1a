"""Column relevance, estimated from a pilot model: one Laplacian SVM with fixed, moderate hyperparameters.

A column's weight is the geometric mean of two sensitivities of the pilot's decision function, each a root
mean square over sampled rows. The partial derivative captures local structure, as in recursive feature
machines. The secant slope to another row's value captures global effects, and is robust to overfitted noise.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Matrix, to_dense
from margrave.dataset import Dataset
from margrave.jit.compiler import jit, jit_inline
from margrave.jit.exponential import exp2
from margrave.jit.simd import (
    fma,
    get_dtype_lane_count,
    get_lane_count,
    load,
    maximum,
    minimum,
    reduce_add,
    round_up,
    splat,
    store,
)
from margrave.model import Encoder, Model
from margrave.parallel.limits import ResourceLimits
from margrave.training.fit_options import FitOptions
from margrave.training.model_assembly import assemble_model
from margrave.training.preprocessing import TrainingData
from margrave.training.scheduling import solve_subproblems

_MAX_COLUMNS = 2000  # the pilot's support vectors are densified
_SAMPLE_ROWS = 256
# _PILOT_GAMMA is a multiple of gamma="scale".
_PILOT_GAMMA, _PILOT_C, _PILOT_EPSILON, _PILOT_TOL = 0.5, 2.0, 0.1, 0.1
_MIN_WEIGHT = 1e-3  # relative to the mean weight
# _MAX_COORDINATE keeps float32 finite; clip(x * _SIGN_MULTIPLIER, -1, 1) approximates sign(x).
_MAX_COORDINATE, _SIGN_MULTIPLIER = 1e6, 1e20


class Relevance(NamedTuple):
    """Per-column relevance. Both arrays have shape (column_count,)."""

    weights: Floats  # multipliers of the per-column distances
    # mean squared change in the decision value when the column takes another row's value
    effects: Floats

    def compute_feature_importances(self, encoder: Encoder) -> dict[str, float]:
        """Return each feature's fraction of the total effect, in descending order."""
        magnitudes = np.sqrt(np.add.reduceat(self.effects, encoder.layout.column_offsets[:-1]))
        fractions = magnitudes / (magnitudes.sum() or 1.0)
        return {
            encoder.features[int(index)].name: float(fractions[index])
            for index in np.argsort(-fractions, kind="stable")
        }


def can_weight_columns(encoder: Encoder) -> bool:
    return encoder.width <= _MAX_COLUMNS and not encoder.layout.get_features_of_type("text")


def apply_relevance(data: TrainingData, relevance: Relevance | None, fit_options: FitOptions) -> TrainingData:
    """Return `data` with its columns weighted by `relevance`, normalized to preserve gamma="scale"."""
    if relevance is None:
        return data
    exponent = 1 / (data.kernel.kind.power or 2)
    multipliers = relevance.weights**exponent
    gamma_ratio = (data.rescale_columns(multipliers, fit_options).scale_gamma or 1.0) / (
        data.scale_gamma or 1.0
    )
    return replace(data.rescale_columns(multipliers * gamma_ratio**exponent, fit_options), kernel=data.kernel)


@jit_inline
def _simd_abs(values: Array) -> Array:
    return maximum(values, 0 - values)


@jit
def _accumulate_sensitivities(
    rows: Array, other_rows: Array, vectors: Array, alphas: Array, scratch: Array, sums: Floats
) -> None:
    """Add each column's squared derivative into `sums[0]`, and into `sums[1]` the squared change in the
    decision value when the column takes its value from `other_rows`.

    The kernel is 2^-distance. `vectors` has shape (column_count, vector_count), and `alphas` has shape
    (row_count, vector_count).
    """
    vector_count, lane_count, zero = vectors.shape[1], get_lane_count(scratch), splat(scratch, 0)
    distances, terms = scratch[:vector_count], scratch[vector_count:]
    for row in range(len(rows)):
        for offset in range(0, vector_count, lane_count):
            distance = zero
            for column in range(len(vectors)):
                distance = distance + _simd_abs(load(vectors[column], offset) - rows[row, column])
            store(distances, offset, distance)
            store(terms, offset, load(alphas[row], offset) * exp2(0 - distance))
        for column in range(len(vectors)):
            value, other_value, derivative, change = rows[row, column], other_rows[row, column], zero, zero
            for offset in range(0, vector_count, lane_count):
                values, term = load(vectors[column], offset), load(terms, offset)
                derivative = fma(
                    term, minimum(maximum((values - value) * _SIGN_MULTIPLIER, -1), 1), derivative
                )
                if other_value != value:
                    distance_decrease = _simd_abs(values - value) - _simd_abs(values - other_value)
                    perturbed_kernel = exp2(minimum(distance_decrease - load(distances, offset), 0))
                    change = change + load(alphas[row], offset) * perturbed_kernel - term
            sums[0, column] += reduce_add(derivative) ** 2
            sums[1, column] += reduce_add(change) ** 2


def _compute_sensitivities(pilot: Model, data: TrainingData) -> tuple[Floats, Floats]:
    """Return each column's sensitivity and its effect (see `Relevance.effects`)."""

    def scale_to_log2_units(matrix: Matrix) -> Array:
        scaled = (to_dense(matrix) - origin) * (pilot.scaler.scale * pilot.kernel.gamma * math.log2(math.e))
        return scaled.clip(-_MAX_COORDINATE, _MAX_COORDINATE).astype(np.float32)

    rng, origin = np.random.default_rng(data.seed), np.ravel(data.matrix.mean(axis=0))
    sampled_indices = rng.choice(len(data.weights), (2, _SAMPLE_ROWS), p=data.weights / data.weights.sum())
    rows, other_rows = (scale_to_log2_units(data.matrix[row_indices]) for row_indices in sampled_indices)
    subproblem_count, vector_count = pilot.alphas.shape
    padded_count = round_up(vector_count, get_dtype_lane_count(np.float32))
    vectors, alphas = (np.zeros((size, padded_count), np.float32) for size in (rows.shape[1], len(rows)))
    vectors[:, :vector_count] = scale_to_log2_units(pilot.support_vectors).T
    # With random signs, the expected squared sum over subproblems equals the sum of their squares.
    signs = rng.choice([-1.0, 1.0], (len(rows), subproblem_count))
    alphas[:, :vector_count] = signs @ (pilot.alphas / np.abs(pilot.alphas.data).max(initial=1e-300))
    derivatives, changes = sums = np.zeros((2, len(vectors)))
    _accumulate_sensitivities(rows, other_rows, vectors, alphas, np.empty(2 * padded_count, np.float32), sums)
    derivatives *= math.log(2) ** 2 / len(rows)
    squared_differences = np.square(rows - other_rows, dtype=np.float64).sum(axis=0)
    secants = np.divide(changes, squared_differences, out=derivatives.copy(), where=squared_differences > 0)
    return (derivatives * secants) ** 0.25, changes / len(rows)


def estimate_relevance(
    data: TrainingData,
    dataset: Dataset,
    fit_options: FitOptions,
    limits: ResourceLimits,
    previous: Relevance | None = None,
) -> Relevance:
    """Fit a pilot model and return the column relevance. `data` must be prepared for the Laplacian kernel.

    With `previous`, the pilot is fitted to columns weighted by that estimate.
    """
    target_scale = float(data.targets.std()) if data.task == "regress" else 1.0
    pilot_settings = replace(
        fit_options,
        kernel="laplacian",
        gamma=_PILOT_GAMMA * (data.scale_gamma or 1.0),
        C=_PILOT_C * (target_scale or 1.0) / float(data.weights.mean()),
        nu=None,
        epsilon=_PILOT_EPSILON * target_scale,
        tol=_PILOT_TOL * (target_scale or 1.0),
        probability=False,
        threshold=None,
    )
    data = apply_relevance(data, previous, pilot_settings).replace_kernel(pilot_settings)
    results = solve_subproblems(data, range(data.subproblem_count), [pilot_settings], limits, certify=False)
    pilot = assemble_model(data, dataset, pilot_settings, [path[0] for path in results]).model
    sensitivities, effects = _compute_sensitivities(pilot, data)
    weights = sensitivities if previous is None else sensitivities * previous.weights
    # one weight per embedding preserves its geometry
    for column_slice in data.encoder.layout.get_column_slices("vector"):
        weights[column_slice] = weights[column_slice].mean()
    return Relevance(weights / (weights.mean() or 1.0) + _MIN_WEIGHT, effects)
