"""The reduced-set training objective, and the conversion of a fitted reduced set to a Model."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Matrix
from margrave.model import Kernel, Model
from margrave.reduced_set.coordinates import CoordinateTransform
from margrave.reduced_set.expansion import KernelBasis, ReducedSet, get_distance_power
from margrave.reduced_set.losses import Examples, Loss

LOSS_BY_TASK = {"classify": Loss.LOGISTIC, "regress": Loss.HUBER, "novelty": Loss.RELATIVE}
# With more columns, per-column scales overfit.
_MAX_SCALED_COLUMNS = 400
# At logits this far below zero, sigmoid(x) equals exp(x), so the normalized per-class sigmoids form a
# softmax.
_SOFTMAX_SHIFT = 30.0


@dataclass(frozen=True)
class Objective:
    """Training examples and output scaling: output = (margin - center) * gain, per class if multiclass."""

    exact_model: Model
    coordinates: CoordinateTransform
    examples: Examples  # shuffled
    gain: float = 1.0
    center: float = 0.0
    batch_rows: int = 1024
    offsets: Floats | float = 0.0  # per class: output minus log probability

    @property
    def loss(self) -> Loss:
        return LOSS_BY_TASK[self.exact_model.task]

    @property
    def learns_column_scales(self) -> bool:
        """Whether per-column scales are trained. A novelty model must stay sensitive to every column."""
        is_narrow = self.examples.matrix.shape[1] <= _MAX_SCALED_COLUMNS
        return is_narrow and not self.coordinates.is_reduced and self.exact_model.task != "novelty"

    def build_basis(self, reduced_set: ReducedSet) -> KernelBasis:
        return KernelBasis(
            self.exact_model.kernel, reduced_set.positions, reduced_set.log_scales, self.coordinates.is_dense
        )

    def compute_outputs(self, reduced_set: ReducedSet, matrix: Matrix) -> Array:
        return self.build_basis(reduced_set).compute_outputs(reduced_set, matrix)

    def build_model(self, reduced_set: ReducedSet) -> Model:
        """Convert `reduced_set` to a Model with the exact model's summary and binary Platt parameters."""
        exact_model, log_scales = self.exact_model, reduced_set.log_scales.astype(np.float64)
        global_log_scale, is_multiclass = float(np.median(log_scales)), len(reduced_set.biases) > 1
        scale = exact_model.scaler.scale * (
            np.exp(log_scales - global_log_scale) if self.learns_column_scales else 1
        )
        gamma = exact_model.kernel.gamma * math.exp(get_distance_power(exact_model.kernel) * global_log_scale)
        vectors = self.coordinates.inverse_transform(reduced_set.positions)
        return replace(
            exact_model,
            kernel=Kernel(exact_model.kernel.name, gamma),
            scaler=exact_model.scaler._replace(scale=scale),
            support_vectors=vectors
            if isinstance(exact_model.support_vectors, np.ndarray)
            else csr_array(vectors),
            alphas=csr_array(reduced_set.alphas.T.astype(np.float64) / self.gain),
            biases=reduced_set.biases.astype(np.float64) / self.gain + self.center,
            multiclass="ovr" if is_multiclass else exact_model.multiclass,
            platt=self._compute_softmax_platt(reduced_set)
            if is_multiclass and exact_model.platt is not None
            else exact_model.platt,
            calibrated=exact_model.calibrated and not is_multiclass,
            background=None,
            distributions=None,
        )

    def _compute_softmax_platt(self, reduced_set: ReducedSet) -> Floats:
        """Return Platt parameters, shape (class_count, 2), whose normalized sigmoids equal the softmax."""
        offsets = np.broadcast_to(self.offsets, len(reduced_set.biases))
        max_output = float((self.compute_outputs(reduced_set, self.examples.matrix[:4096]) - offsets).max())
        return np.column_stack([np.full(len(offsets), self.gain), -max_output - _SOFTMAX_SHIFT - offsets])
