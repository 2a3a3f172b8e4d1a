"""Preprocessing for the solver: weight, impute and scale the training rows, and resolve the kernel."""

from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from margrave.arrays import Array, Floats, Indices, Matrix
from margrave.dataset import Dataset
from margrave.dataset.class_weights import compute_class_weights, resolve_positive_class
from margrave.dataset.fold_assignment import FoldAssignment
from margrave.dataset.sampling import split_by_class
from margrave.dataset.split import Split
from margrave.dataset.splits import assign_calibration_folds
from margrave.errors import InputError
from margrave.kernels.column_layout import estimate_medians
from margrave.kernels.gram.inner_products import InnerProducts
from margrave.kernels.gram.matrix import GramMatrix
from margrave.kernels.registry import KERNELS
from margrave.model import Encoder, Kernel, Scaler
from margrave.model.class_pairs import list_subproblem_classes, make_class_pairs
from margrave.model.parts import Label, Multiclass, Task
from margrave.smo.dispatch import DEFAULT_THRESHOLDS, SolverThresholds
from margrave.training.calibration import CALIBRATION_FOLD_COUNT
from margrave.training.fit_options import FitOptions
from margrave.training.scaling.column_statistics import (
    ColumnStatistics,
    add_mean_absolute_deviations,
    compute_column_statistics,
)
from margrave.training.scaling.outliers import (
    compute_inlier_statistics,
    compute_target_inlier_statistics,
    merge_statistics,
    update_encoder,
)
from margrave.training.scaling.scalers import compute_scale_gamma, fit_scaler, limit_near_constant_features

# One-vs-one has one subproblem per class pair: two million at this limit.
MAX_CLASSES = {"ovo": 2_000, "ovr": 10_000}
_MIN_ROWS_FOR_STORED_GRAM = 320


@dataclass(frozen=True)
class TrainingData:
    """Preprocessed training rows. Zero-weight rows are dropped, as are classes that have no other rows."""

    task: Task
    row_indices: Indices  # into the original dataset
    matrix: Matrix  # for a precomputed kernel, the Gram matrix of these rows
    targets: Array  # class indices, or scaled regression targets
    row_weights: Floats
    weights: Floats  # row_weights * class weight
    classes: tuple[Label, ...] | None
    class_weights: Floats
    positive: Label | None  # None unless specified
    multiclass: Multiclass
    encoder: Encoder
    scaler: Scaler
    column_stats: ColumnStatistics | None  # None if neither the scaler nor gamma needs them
    target_mean: float
    target_std: float
    scale_gamma: float | None  # the value of gamma="scale", if computed
    kernel: Kernel
    precomputed: bool
    threads: int | None
    memory: int
    seed: int
    _: KW_ONLY
    solver_thresholds: SolverThresholds = DEFAULT_THRESHOLDS
    split: Split | None = None  # of these rows

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def gram(self) -> GramMatrix:
        if self.precomputed:
            return GramMatrix.from_precomputed(np.asarray(self.matrix))
        row_count, column_count = self.matrix.shape
        # In wide data most rows become support vectors, so computing the full symmetric float64 matrix once
        # is cheapest.
        is_wide = _MIN_ROWS_FOR_STORED_GRAM < row_count <= 2 * column_count and self.kernel.name != "linear"
        if (
            is_wide
            and InnerProducts.estimate_bytes(row_count) <= self.memory
            and InnerProducts.should_precompute(self.matrix)
        ):
            products = InnerProducts.from_matrix(
                self.kernel, self.matrix, self.scaler.offset, self.scaler.scale, self.threads
            )
            if stored_gram := products.to_gram(self.kernel):
                return stored_gram
        return GramMatrix.from_matrix(
            self.kernel, self.matrix, self.scaler.offset, self.scaler.scale, self.threads
        )

    @cached_property
    def class_pairs(self) -> list[tuple[int, int | None]]:
        """The (positive, negative) class indices of each subproblem; negative is None for one-vs-rest."""
        return list_subproblem_classes(len(self.classes or ()), self.multiclass)

    @cached_property
    def class_rows(self) -> list[Indices]:
        """The row indices of each class."""
        class_indices = self.targets.astype(np.uint16)  # NumPy uses radix sort for 16-bit integers
        return split_by_class(np.arange(len(class_indices)), class_indices)

    @cached_property
    def calibration_folds(self) -> FoldAssignment:
        """The folds for probabilities and for threshold="auto"."""
        return assign_calibration_folds(self.split, self.targets, CALIBRATION_FOLD_COUNT, self.seed)

    @cached_property
    def calibration_mask(self) -> Array:
        """The rows whose margins calibrate the model: those held out, and any class that has no such row."""
        is_held_out = self.calibration_folds.fold_indices >= 0
        return is_held_out | (np.bincount(self.targets, is_held_out) == 0)[self.targets]

    @property
    def subproblem_count(self) -> int:
        return len(self.class_pairs) or 1

    @cached_property
    def row_counts(self) -> Indices:
        """The row count of each subproblem."""
        if self.subproblem_count == 1 or self.multiclass == "ovr":
            return np.full(self.subproblem_count, len(self.row_indices))
        class_counts = np.bincount(self.targets)
        first, second = make_class_pairs(len(class_counts))
        return class_counts[first] + class_counts[second]

    def replace_kernel(self, fit_options: FitOptions) -> TrainingData:
        """Return a copy with the kernel, gamma, degree and coef0 of `fit_options`."""
        return replace(self, kernel=_resolve_kernel(fit_options, self.encoder.input_width, self.scale_gamma))

    def rescale_columns(self, multipliers: Floats, fit_options: FitOptions) -> TrainingData:
        """Return a copy with each scaled column multiplied by `multipliers`, and the kernel of `fit_options`."""
        scaler = self.scaler._replace(scale=self.scaler.scale * multipliers)
        dropped_column_count = self.encoder.input_width - self.encoder.width
        gamma = (
            None
            if self.column_stats is None
            else compute_scale_gamma(self.column_stats, scaler, dropped_column_count)
        )
        return replace(self, scaler=scaler, scale_gamma=gamma).replace_kernel(fit_options)


def _resolve_kernel(fit_options: FitOptions, column_count: int, scale_gamma: float | None) -> Kernel:
    if fit_options.kernel == "linear":
        return Kernel("linear")
    gamma: Any = {"scale": scale_gamma, "auto": 1 / column_count}.get(fit_options.gamma, fit_options.gamma)  # type: ignore[arg-type]
    return Kernel(fit_options.kernel, gamma, fit_options.degree, fit_options.coef0)


def _check_options(task: Task, class_count: int, fit_options: FitOptions) -> None:
    if task != "classify":
        is_specified = {
            "class_weight": fit_options.class_weight not in (None, "auto", "none"),
            "positive": fit_options.positive is not None,
            "probability": fit_options.probability,
            "threshold": fit_options.threshold not in (None, "auto" if task == "novelty" else None),
        }
        if any(is_specified.values()):
            raise InputError(
                f"{max(is_specified, key=is_specified.__getitem__)} applies only to classification, "
                f"but the task is {task}"
            )
        if task == "regress" and fit_options.nu is not None and fit_options.C == np.inf:
            raise InputError("nu-SVR needs a finite C")
    elif class_count < 2:
        raise InputError(
            f"classification requires at least two classes among the rows of nonzero weight; got {class_count} class"
        )
    elif class_count > MAX_CLASSES[fit_options.multiclass]:
        raise InputError(
            f"there are {class_count:,} classes, and the limit is {MAX_CLASSES['ovo']:,} for one-vs-one or "
            f"{MAX_CLASSES['ovr']:,} for one-vs-rest; check the target, merge rare classes, or use task=regress"
        )
    elif fit_options.threshold is not None and class_count > 2:
        raise InputError(f"threshold requires two classes, but the target has {class_count}; omit it")


def _fit_statistics(
    encoder: Encoder, raw_matrix: Matrix, matrix: Matrix, weights: Floats, fit_options: FitOptions
) -> tuple[Encoder, Matrix, ColumnStatistics]:
    """Return the encoder, `matrix` and its column statistics, made robust to outliers under scale="auto".

    `matrix` is `encoder.transform(raw_matrix)`. A local kernel is bounded, so it suffices to exclude outliers from the
    statistics. Under the other kernels one outlier can dominate the loss at any scale, so its column gets asinh.
    """
    power = KERNELS[fit_options.kernel].power
    statistics, use_asinh = compute_column_statistics(matrix, weights), power is None
    inlier_statistics = {}
    if fit_options.scale == "auto" and not (use_asinh and fit_options.skew is False):
        inlier_statistics = compute_inlier_statistics(raw_matrix, weights, statistics, encoder)
    if inlier_statistics:
        encoder = update_encoder(encoder, inlier_statistics, use_asinh)
        matrix = encoder.transform(raw_matrix)
        if use_asinh:
            return encoder, matrix, compute_column_statistics(matrix, weights)
    if power == 1:
        statistics = add_mean_absolute_deviations(statistics, matrix, weights)
    return encoder, matrix, merge_statistics(statistics, inlier_statistics)


def prepare_training_data(
    dataset: Dataset, fit_options: FitOptions, *, impute: bool = True, precomputed: bool = False
) -> TrainingData:
    """Weight, impute and scale `dataset`, and resolve its kernel.

    With `precomputed`, `dataset.matrix` is the Gram matrix and `fit_options.kernel` must be "linear".
    """
    row_weights = weights = dataset.get_sample_weights()
    classes, weight_by_class = dataset.classes, np.ones(0)
    targets: Array = (
        np.zeros(len(weights), np.int64) if dataset.task == "novelty" else np.asarray(dataset.targets)
    )
    if classes is not None:
        weight_by_class = compute_class_weights(
            fit_options.class_weight, classes, np.bincount(targets, row_weights, len(classes))
        )
        weights = row_weights * weight_by_class[targets]
    matrix, row_indices = dataset.matrix, weights.nonzero()[0]
    if len(row_indices) == 0:
        raise InputError("every row has zero weight; give some rows a positive weight")
    if len(row_indices) < len(weights):
        matrix = matrix[np.ix_(row_indices, row_indices)] if precomputed else matrix[row_indices]
        targets, row_weights, weights = targets[row_indices], row_weights[row_indices], weights[row_indices]
    if classes is not None and not (present_mask := np.bincount(targets, minlength=len(classes)) > 0).all():
        classes = tuple(label for label, is_present in zip(classes, present_mask, strict=True) if is_present)
        targets, weight_by_class = (present_mask.cumsum() - 1)[targets], weight_by_class[present_mask]
    _check_options(dataset.task, len(classes or ()), fit_options)
    positive = None
    if classes is not None and fit_options.positive is not None:
        positive = resolve_positive_class(fit_options.positive, classes, np.ones(len(classes)))

    encoder, raw_matrix = dataset.encoder, matrix
    if impute:
        encoder = encoder.fit(
            matrix, None if dataset.weights is None else row_weights, bool(fit_options.skew)
        )
        matrix = encoder.transform(matrix)
    scaler, column_stats, scale_gamma = Scaler.make_identity(encoder.width), None, None
    if fit_options.scale != "none" or (fit_options.gamma == "scale" and fit_options.kernel != "linear"):
        encoder, matrix, column_stats = _fit_statistics(encoder, raw_matrix, matrix, row_weights, fit_options)
        scaler = fit_scaler(fit_options.scale, column_stats, encoder.layout)
        if (
            fit_options.scale == "auto" and dataset.task != "novelty"
        ):  # for novelty, a rare value is the signal
            scaler = limit_near_constant_features(scaler, column_stats, encoder.layout)
        scale_gamma = compute_scale_gamma(column_stats, scaler, encoder.input_width - encoder.width)
    if fit_options.kernel == "linear" and dataset.task != "novelty" and not precomputed:
        # The bias absorbs any offset, so use the one that preserves both precision and sparsity.
        scaler = scaler._replace(offset=estimate_medians(matrix))

    mean, std = 0.0, 1.0
    if dataset.task == "regress" and fit_options.scale != "none":
        target_stats = compute_column_statistics(targets[:, None], row_weights)
        if fit_options.scale == "auto":
            target_stats = compute_target_inlier_statistics(targets, row_weights) or target_stats
        mean, std = float(target_stats.mean[0]), float(np.sqrt(target_stats.variance[0])) or 1.0
        targets = (targets - mean) / std
    return TrainingData(
        task=dataset.task,
        row_indices=row_indices,
        matrix=matrix,
        targets=targets,
        row_weights=row_weights,
        weights=weights,
        classes=classes,
        class_weights=weight_by_class,
        positive=positive,
        multiclass=fit_options.multiclass,
        encoder=encoder,
        scaler=scaler,
        column_stats=column_stats,
        target_mean=mean,
        target_std=std,
        scale_gamma=scale_gamma,
        kernel=_resolve_kernel(fit_options, encoder.input_width, scale_gamma),
        precomputed=precomputed,
        threads=fit_options.threads,
        memory=fit_options.memory_bytes,
        seed=fit_options.seed,
        split=dataset.split and dataset.split.select_rows(row_indices),
    )
