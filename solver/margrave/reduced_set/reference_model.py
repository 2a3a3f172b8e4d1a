"""Refit an exact model without the validation rows, as an unbiased reference for compression.

A model scores better on its own support vectors than on unseen rows, which would overstate the compression
loss. A stored or imported model may lack its training options, so the box bounds are inferred from its
alphas.
"""

from dataclasses import replace

import numpy as np

from margrave.arrays import Array, Floats, Indices, stack_rows
from margrave.dataset import Dataset
from margrave.errors import NotConvergedError
from margrave.model import Model, get_decision_rule, get_scorer
from margrave.parallel.limits import ResourceLimits
from margrave.reduced_set.labeled_rows import LabeledRows
from margrave.training.fit_options import FitOptions
from margrave.training.pipeline import UnconvergedFitError, fit_dataset
from margrave.training.preprocessing import prepare_training_data
from margrave.training.row_hashes import hash_quantized_rows
from margrave.training.scheduling import ProgressCallback

# Fraction of the validation rows that may be support vectors. It bounds the optimistic bias of a score.
_MAX_LEAKED_FRACTION = 0.001
REFIT_TOL = 0.02
_MIN_BOUNDED_COUNT = 3
_COMPARISON_ROWS = 2000


def _find_indices(hashes: Array, reference_hashes: Array) -> Indices:
    """Return the index of each of `hashes` in `reference_hashes`, or -1 if absent."""
    order = reference_hashes.argsort()
    indices = order.take(reference_hashes[order].searchsorted(hashes), mode="clip")
    return np.where(reference_hashes[indices] == hashes, indices, -1)


def _infer_support_targets(
    model: Model, support_indices: Indices, epsilon: float, threads: int | None
) -> Array:
    """Infer the support vectors' classes from the signs of their alphas, or -1 if unknown.

    For regression, return targets that put each vector on the boundary of the epsilon tube.
    """
    alphas = model.alphas.tocsc()[:, support_indices]
    if model.task == "regress":
        predictions = get_scorer(model).compute_margins(model.support_vectors[support_indices], threads)[:, 0]
        return predictions + epsilon * np.sign(alphas.toarray()[0])
    y_true, entries = np.zeros(len(support_indices), np.int64), alphas.tocoo()
    if model.classes:
        positive_classes, negative_classes = np.array(
            [
                (positive, -1 if negative is None else negative)
                for positive, negative in get_decision_rule(model).subproblem_classes
            ]
        ).T
        entry_classes = np.where(
            entries.data > 0, positive_classes[entries.row], negative_classes[entries.row]
        )
        y_true[:] = -1  # in one-vs-rest, a vector may occur only on the negative side
        np.maximum.at(y_true, entries.col, entry_classes)
    return y_true


def _infer_upper_bound(abs_alphas: Floats, recorded_bound: float) -> float:
    """Return the modal alpha if it is frequent enough to be the bound.

    Otherwise no alpha is bounded, and the largest one gives the same solution.
    """
    _, first_indices, counts = np.unique(abs_alphas.astype(np.float32), return_index=True, return_counts=True)
    if counts.max() >= max(_MIN_BOUNDED_COUNT, len(abs_alphas) / 50):
        return float(abs_alphas[first_indices[counts.argmax()]])
    return min(float(abs_alphas.max()), recorded_bound)


def _infer_row_bounds(model: Model, rows: LabeledRows, abs_alphas: Floats) -> Floats:
    """Infer each row's upper bound (C times its weights) from `abs_alphas`."""
    groups = rows.y_true if model.classes else np.zeros(rows.row_count, np.int64)
    recorded_C = (model.classes and model.summary.parameters.get("C")) or np.inf
    bounds = np.full(rows.row_count, abs_alphas.max())
    for group in np.unique(groups[abs_alphas > 0]).tolist():
        group_mask = groups == group
        class_weight = model.summary.class_weights[group] if model.summary.class_weights else 1.0
        support_mask = group_mask & (abs_alphas > 0)
        bounds[group_mask] = (
            _infer_upper_bound(
                abs_alphas[support_mask] / rows.weights[support_mask], recorded_C * class_weight
            )
            * rows.weights[group_mask]
        )
    return np.maximum(bounds, abs_alphas)


def _refit_model(
    model: Model,
    rows: LabeledRows,
    abs_alphas: Floats,
    epsilon: float,
    limits: ResourceLimits,
    on_progress: ProgressCallback | None,
) -> Model:
    bounds, scale, nu = _infer_row_bounds(model, rows, abs_alphas), 1.0, None
    if model.task == "regress":
        scale = float(rows.y_true.std()) or 1.0
    elif model.task == "novelty":
        nu = min(1.0, float(abs_alphas.sum() / bounds.sum()))
        scale = float(bounds.mean())
    targets = {"classify": rows.y_true, "regress": rows.y_true / scale, "novelty": None}[model.task]
    dataset = Dataset(rows.matrix, model.encoder, model.task, targets, model.classes, weights=bounds / scale)
    fit_options = FitOptions(
        kernel=model.kernel.name,
        gamma=model.kernel.gamma,
        nu=nu,
        epsilon=epsilon / scale,
        scale="none",
        multiclass=model.multiclass,
        tol=REFIT_TOL if model.task == "classify" else REFIT_TOL / 4,
        threads=limits.threads,
        memory=limits.memory,
    )
    data = replace(prepare_training_data(dataset, fit_options, impute=False), scaler=model.scaler)
    try:
        refitted_model = fit_dataset(dataset, fit_options, limits, data=data, on_progress=on_progress).model
    except UnconvergedFitError as error:  # error.model is internal, so callers must not report it
        raise NotConvergedError(*error.args) from None
    if model.task == "novelty":
        scale = model.alphas.sum() / refitted_model.alphas.sum()
    alphas, biases = refitted_model.alphas * scale, refitted_model.biases * scale
    refitted_model = replace(
        model, support_vectors=refitted_model.support_vectors, alphas=alphas, biases=biases
    )
    if len(model.biases) > 1:
        return refitted_model
    # The original bias may include a threshold that was applied after the fit.
    sample = rows.matrix[:: rows.row_count // _COMPARISON_ROWS + 1]
    shift = np.median(
        get_scorer(model).compute_margins(sample, limits.threads)
        - get_scorer(refitted_model).compute_margins(sample, limits.threads)
    )
    return replace(refitted_model, biases=refitted_model.biases + shift)


def refit_without_rows(
    model: Model,
    validation_rows: LabeledRows,
    training_rows: LabeledRows,
    limits: ResourceLimits,
    on_progress: ProgressCallback | None,
) -> Model:
    """Return `model` refitted to `training_rows` and its support vectors outside `validation_rows`.

    Returns `model` itself if almost no validation row is a support vector.
    """
    support_hashes = hash_quantized_rows(model, model.support_vectors)
    validation_hashes = hash_quantized_rows(model, validation_rows.matrix)
    if np.isin(validation_hashes, support_hashes).mean() <= _MAX_LEAKED_FRACTION:
        return model
    if model.classes:
        training_rows = training_rows.take(np.flatnonzero(training_rows.y_true < len(model.classes)))
    training_hashes = hash_quantized_rows(model, training_rows.matrix)
    max_abs_alphas = abs(model.alphas).max(axis=0).toarray().ravel()
    support_indices, epsilon = _find_indices(training_hashes, support_hashes), 0.0
    if model.task == "regress" and len(support_rows := np.flatnonzero(support_indices >= 0)):
        support_sample = training_rows.take(support_rows[:_COMPARISON_ROWS])
        errors = np.abs(
            get_scorer(model).compute_margins(support_sample.matrix, limits.threads)[:, 0]
            - support_sample.y_true
        )
        epsilon = float(np.quantile(errors, 0.01)) if model.summary.tube is None else model.summary.tube
    unmatched_indices = np.flatnonzero(
        ~np.isin(support_hashes, np.concatenate([training_hashes, validation_hashes]))
    )
    y_true = _infer_support_targets(model, unmatched_indices, epsilon, limits.threads)
    if model.classes:
        unmatched_indices, y_true = unmatched_indices[y_true >= 0], y_true[y_true >= 0]
    rows = LabeledRows(
        stack_rows([training_rows.matrix, model.support_vectors[unmatched_indices]])
        if len(unmatched_indices)
        else training_rows.matrix,
        np.concatenate([training_rows.y_true, y_true]),
        np.concatenate(
            [training_rows.weights, np.full(len(unmatched_indices), np.median(training_rows.weights))]
        ),
    )
    if model.classes and len(np.unique(rows.y_true)) < len(model.classes):
        return model
    abs_alphas = np.concatenate(
        [
            np.where(support_indices >= 0, max_abs_alphas[support_indices], 0.0),
            max_abs_alphas[unmatched_indices],
        ]
    )
    return _refit_model(model, rows, abs_alphas, epsilon, limits, on_progress) if abs_alphas.any() else model
