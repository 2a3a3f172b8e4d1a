"""The persistent fields of a model, and their validation."""

import math
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Floats, Matrix
from margrave.encoding import Encoder
from margrave.errors import InputError
from margrave.kernels.formula import Kernel
from margrave.model.decision_rule import DecisionRule
from margrave.model.parts import (
    Background,
    Distributions,
    Label,
    Multiclass,
    Scaler,
    Summary,
    Task,
)
from margrave.model.readonly_arrays import freeze_array

_MAX_DEGREE = 10_000
_MAX_MONITORED_SUBPROBLEMS, _MAX_SUBPROBLEMS_FOR_DRIFT = 16, 5000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModelState:
    """The validated, read-only fields of a Model.

    The margin of subproblem p at x is biases[p] + sum_j alphas[p, j] K(scaled support_vectors[j], scaled x).

    Attributes:
        task: "classify", "regress" or "novelty".
        kernel: The kernel's name and parameters.
        encoder: Maps input rows to numeric columns.
        scaler: Scales encoded columns before the kernel is applied.
        support_vectors: Shape (vector_count, column_count), dense or CSR. Encoded, but not scaled.
        alphas: Signed dual coefficients, of shape (subproblem_count, vector_count).
        biases: Shape (subproblem_count,).
        classes: The class labels. None unless `task` is "classify".
        multiclass: "ovo" (one-vs-one) or "ovr" (one-vs-rest).
        target_name: The name of the target column, if known.
        platt: One (slope, intercept) row per sigmoid. None if the model has no probabilities.
        calibrated: Whether `platt` applies to class scores instead of subproblem margins. The most probable
            class is then predicted.
        threshold: The minimum probability at which the positive class is predicted.
        positive: The positive class of two. None means classes[1].
        summary: Training metadata.
        background: The default reference rows of `explain`.
        distributions: The reference histograms for drift detection.
    """

    task: Task
    kernel: Kernel
    encoder: Encoder
    scaler: Scaler
    support_vectors: Matrix
    alphas: csr_array
    biases: Floats
    classes: tuple[Label, ...] | None = None
    multiclass: Multiclass = "ovo"
    target_name: str | None = None
    platt: Floats | None = None
    calibrated: bool = False
    threshold: float | None = None
    positive: Label | None = None
    summary: Summary = field(default_factory=Summary)
    background: Background | None = None
    distributions: Distributions | None = None

    def __post_init__(self) -> None:
        # JIT-compiled code has no bounds checks, so all fields are validated once here and made read-only.
        method, offset, scale = self.scaler
        attributes = self.__dict__
        attributes["scaler"] = Scaler(method, freeze_array("offsets", offset), freeze_array("scales", scale))
        for name in "support_vectors", "alphas", "biases", "platt":
            attributes[name] = (
                None if attributes[name] is None else freeze_array(name.replace("_", " "), attributes[name])
            )
        for name in "background", "distributions":
            attributes[name] = attributes[name] and attributes[name]._make(
                None if array is None else freeze_array(name, array) for array in attributes[name]
            )
        for is_valid, description in (
            (self._has_valid_labels, "task, classes and threshold"),
            (self._has_valid_kernel, "kernel parameters"),
            (self._has_valid_shapes, "array shapes"),
            (self._has_valid_background, "background rows and weights"),
            (self._has_valid_distributions, "training distributions"),
        ):
            if not is_valid():
                raise InputError(f"the model's {description} are invalid or inconsistent")

    def _has_valid_labels(self) -> bool:
        classes = self.classes or ()
        return (
            (len(set(classes)) == len(classes) >= 2 if self.task == "classify" else self.classes is None)
            and (self.positive is None or self.positive in classes)
            and (self.threshold is None or (len(classes) == 2 and 0 <= self.threshold <= 1))
            and (self.threshold is None and not self.calibrated if self.platt is None else bool(classes))
        )

    def _has_valid_kernel(self) -> bool:
        kernel = self.kernel
        return (
            0 <= kernel.gamma < math.inf and math.isfinite(kernel.coef0) and 0 <= kernel.degree <= _MAX_DEGREE
        )

    def _has_valid_shapes(self) -> bool:
        class_count, row_shape = len(self.classes or ()), (self.encoder.width,)
        subproblem_count = (
            1 if class_count <= 2 else class_count if self.multiclass == "ovr" else math.comb(class_count, 2)
        )
        sigmoid_count = class_count if self.calibrated and class_count > 2 else subproblem_count
        return (
            self.support_vectors.shape[1:] == self.scaler.offset.shape == self.scaler.scale.shape == row_shape
            and self.alphas.shape == (subproblem_count, self.support_vectors.shape[0])
            and self.biases.shape == (subproblem_count,)
            and (self.platt is None or self.platt.shape == (sigmoid_count, 2))
        )

    def _has_valid_background(self) -> bool:
        if self.background is None:
            return True
        rows, weights = self.background
        return (
            rows.shape == (*weights.shape, self.encoder.width)
            and weights.ndim == 1
            and bool((weights >= 0).all())
            and math.isclose(weights.sum(), 1)
        )

    def _has_valid_distributions(self) -> bool:
        if self.distributions is None:
            return True
        edges, counts, feature_indices, margin_edges, min_cdf, max_cdf, period_limits = self.distributions
        feature_count = self.encoder.layout.feature_count
        return (
            edges.ndim == margin_edges.ndim == 2
            and counts.shape == (len(edges), edges.shape[1] + 1)
            and feature_indices.shape == (len(edges),)
            and bool((counts >= 0).all())
            and bool((np.diff(np.floor(feature_indices), prepend=-1, append=feature_count) > 0).all())
            and margin_edges.shape == min_cdf.shape == max_cdf.shape
            and len(margin_edges) in (0, len(list_monitored_subproblems(self)))
            and (
                period_limits is None
                or (
                    period_limits.shape == (len(edges) + len(margin_edges), edges.shape[1] + 4)
                    and margin_edges.shape[1] == edges.shape[1]
                )
            )
        )

    @cached_property
    def _decision_rule(self) -> DecisionRule:
        return DecisionRule(
            self.task,
            np.array(self.classes or ()),
            self.multiclass == "ovo",
            self.platt,
            self.calibrated,
            self.threshold,
            1 if self.positive is None else (self.classes or ()).index(self.positive),
        )


def get_decision_rule(model: ModelState) -> DecisionRule:
    """Return the cached rule that maps the margins of `model` to its outputs."""
    return model._decision_rule


def get_fields(model: ModelState) -> dict[str, Any]:
    """Return the persistent fields of `model` by name, without those of a subclass."""
    return {model_field.name: getattr(model, model_field.name) for model_field in fields(ModelState)}


def can_explain(model: ModelState) -> bool:
    """Return whether the kernel of `model` has exact Shapley values."""
    return model.kernel.is_local or model.kernel.name == "linear"


def list_monitored_subproblems(model: ModelState) -> range:
    """Return the indices of the subproblems whose margin distributions are stored for drift detection."""
    subproblem_count = len(model.biases)
    if subproblem_count > _MAX_SUBPROBLEMS_FOR_DRIFT:
        return range(0)
    return range(0, subproblem_count, -(-subproblem_count // _MAX_MONITORED_SUBPROBLEMS))
