"""Construction of a Model from the fitted arrays that LIBSVM and scikit-learn have in common."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from msgspec import structs
from scipy.sparse import csr_array, diags_array

from margrave.arrays import Floats, Indices, Matrix
from margrave.encoding.example import MIN_PUBLIC_ROW_COUNT
from margrave.errors import InputError
from margrave.kernels.column_layout import scale_matrix
from margrave.kernels.expansion.evaluator import compute_primal_weights
from margrave.model import Encoder, Kernel, Model, Scaler, Summary, get_scorer
from margrave.model.class_pairs import list_subproblem_classes
from margrave.model.linear import build_primal_model, convert_to_primal
from margrave.model.parts import Label, Task
from margrave.parallel.thread_pool import split_range

_TASK_BY_FORMULATION: dict[str, Task] = {
    "one-class": "novelty",
    "epsilon-SVR": "regress",
    "nu-SVR": "regress",
    "linear SVR": "regress",
}
_MAX_CHUNK_MARGINS = 2**22


def get_task(formulation: str) -> Task:
    return _TASK_BY_FORMULATION.get(formulation, "classify")


def convert_classifier_arrays(
    labels: Sequence[Label],
    support_counts: Indices,
    coefficients: Floats,
    biases: Floats,
    sigmoids: Floats | None,
) -> dict[str, Any]:
    """Return a classifier's Model fields, with the classes sorted and each subproblem's sign to match.

    The arguments are in LIBSVM's layout. Support vectors are grouped by label, with `support_counts` in each
    group. The margin of pair (i, j) is positive for class i, with probability 1 / (1 + exp(A * margin + B))
    for the pair's row (A, B) of `sigmoids`. `coefficients` has shape (class_count - 1, vector_count); the
    pair's are in row j - 1 for the vectors of class i, and in row i for those of class j.
    """
    class_order = sorted(range(len(labels)), key=lambda index: labels[index])
    vector_indices_by_class = np.split(np.arange(support_counts.sum()), support_counts.cumsum()[:-1])
    pair_to_index = {pair: pair_index for pair_index, pair in enumerate(combinations(range(len(labels)), 2))}
    ordered_pairs = [
        (class_order[first], class_order[second or 0])
        for first, second in list_subproblem_classes(len(labels), "ovo")
    ]
    source_pairs = [(min(ordered_pair), max(ordered_pair)) for ordered_pair in ordered_pairs]
    source_indices = [pair_to_index[pair] for pair in source_pairs]
    signs = np.array([1.0 if positive < negative else -1.0 for positive, negative in ordered_pairs])
    values, column_indices = [], []
    for (i, j), sign in zip(source_pairs, signs, strict=True):
        pair_coefficients = np.concatenate(
            [coefficients[j - 1, vector_indices_by_class[i]], coefficients[i, vector_indices_by_class[j]]]
        )
        values.append(sign * pair_coefficients[pair_coefficients != 0])
        column_indices.append(
            np.concatenate([vector_indices_by_class[i], vector_indices_by_class[j]])[pair_coefficients != 0]
        )
    indptr = np.cumsum([0, *map(len, values)])
    csr_parts = (
        np.concatenate(values),
        np.concatenate(column_indices).astype(np.int32),
        indptr.astype(np.int32),
    )
    return {
        "classes": tuple(labels[index] for index in class_order),
        "alphas": csr_array(csr_parts, shape=(len(source_pairs), support_counts.sum())),
        "biases": signs * biases[source_indices],
        "platt": None if sigmoids is None else -sigmoids[source_indices] * np.c_[np.ones(len(signs)), signs],
    }


def convert_single_output_arrays(coefficients: Floats, biases: Floats) -> dict[str, Any]:
    """Return the Model fields of a regression or novelty model, which has a single subproblem."""
    return {"alphas": csr_array(coefficients), "biases": biases.copy()}


def build_model(
    kernel: Kernel, encoder: Encoder, support_vectors: Matrix, summary: Summary, **model_fields: Any
) -> Model:
    """Return a Model with an identity scaler, and with the geometric margin in its summary."""
    model = Model(
        task=get_task(summary.formulation),
        kernel=kernel if kernel.name != "linear" else Kernel("linear"),
        encoder=encoder,
        scaler=Scaler.make_identity(encoder.width),
        support_vectors=support_vectors,
        **model_fields,
    )
    return replace(model, summary=structs.replace(summary, margin=_compute_geometric_margin(model)))


def _compute_geometric_margin(model: Model) -> float | None:
    """Return the minimum 1 / |w| over the subproblems, where |w|^2 = sum_j alpha_j (w . x_j)."""
    squared_norms = np.zeros(len(model.biases))
    alphas_by_vector = model.alphas.T.tocsr()
    for vector_slice in split_range(
        alphas_by_vector.shape[0], max(1, _MAX_CHUNK_MARGINS // len(squared_norms))
    ):
        try:
            kernel_sums = (
                get_scorer(model).compute_margins(model.support_vectors[vector_slice]) - model.biases
            )
        except InputError:
            raise InputError(
                "The model overflows on its own support vectors. Train it on scaled data."
            ) from None
        squared_norms += alphas_by_vector[vector_slice].multiply(kernel_sums).sum(axis=0)
    return float(squared_norms.max() ** -0.5) if squared_norms.max() > 0 else None


def prepend_scaler(scaler: Scaler, model: Model) -> Model:
    """Return a model equivalent to `scaler` followed by `model`. A column with a scale of zero is ignored."""
    if model.summary.weight_vectors:
        return _prepend_scaler_to_primal(scaler, model)
    inverse_scale = np.divide(1, scaler.scale, out=np.zeros_like(scaler.scale), where=scaler.scale != 0)
    offset = scaler.offset + model.scaler.offset * inverse_scale
    scale = scaler.scale * model.scaler.scale
    # Adding the offset last rounds to the original training value, even when the offset is large.
    centered_vectors = scale_matrix(model.support_vectors, np.zeros_like(inverse_scale), inverse_scale)
    vectors = scale_matrix(centered_vectors, -scaler.offset, np.ones_like(inverse_scale))
    if not isinstance(vectors, np.ndarray):
        vectors.sort_indices()
    return replace(model, scaler=Scaler(scaler.method, offset, scale), support_vectors=vectors)


def _prepend_scaler_to_primal(scaler: Scaler, model: Model) -> Model:
    _, offset, scale = model.scaler
    weights = compute_primal_weights(model.support_vectors, model.alphas, offset, scale) @ diags_array(scale)
    return build_primal_model(replace(model, scaler=scaler, biases=model.biases - weights @ offset), weights)


def finalize_model(model: Model) -> Model:
    """Add an example row, and convert a linear model to primal form. The source's imputation is unchanged."""
    encoder, vectors = model.encoder, model.support_vectors
    if vectors.shape[0]:
        # Weight vectors are not data rows, so use the scaler's offsets, which are statistics of many rows.
        if model.summary.weight_vectors:
            vectors = np.broadcast_to(model.scaler.offset, (MIN_PUBLIC_ROW_COUNT, encoder.width))
        example_values = encoder.fit(vectors).typical
        # Omit missing numbers, which the source may reject.
        accepted_values = {
            feature_index: cell
            for feature_index, cell in example_values.items()
            if cell is not None or encoder.features[feature_index].categories
        }
        model = replace(model, encoder=structs.replace(encoder, typical=accepted_values))
    return convert_to_primal(model)
