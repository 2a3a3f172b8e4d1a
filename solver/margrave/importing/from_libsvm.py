"""The public `margrave.from_libsvm` function."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from margrave.arrays import Floats
from margrave.errors import InputError
from margrave.formatting import format_value
from margrave.importing.libsvm_files import LibsvmModelFile, ScaleRanges, SourceLine, read_ranges
from margrave.importing.model_builder import (
    build_model,
    convert_classifier_arrays,
    convert_single_output_arrays,
    finalize_model,
    get_task,
    prepend_scaler,
)
from margrave.io.options import ReadOptions
from margrave.kernels.registry import KernelName
from margrave.model import Encoder, Kernel, Model, Scaler, Summary
from margrave.training.fit_options import FitOptions

_FORMULATIONS = {
    "c_svc": "C-SVC",
    "nu_svc": "nu-SVC",
    "one_class": "one-class",
    "epsilon_svr": "epsilon-SVR",
    "nu_svr": "nu-SVR",
}
_KERNEL_NAMES: dict[str, KernelName] = {
    "linear": "linear",
    "polynomial": "poly",
    "rbf": "rbf",
    "sigmoid": "sigmoid",
}


def from_libsvm(
    model_file: str | os.PathLike[str],
    range_file: str | os.PathLike[str] | None = None,
    *,
    columns: int | None = None,
    index_base: int | None = None,
) -> Model:
    """Convert a model file written by LIBSVM's `svm-train` to a Model with the same decision function.

    Args:
        model_file: The path of the model file, which may be compressed.
        range_file: The path of the file written by `svm-scale -s`. With it, the model takes unscaled rows
            and predicts in the target's original units.
        columns: The data's column count. Needed only if the files do not mention its last columns.
        index_base: The index of the first column, 0 or 1. The default is 1, unless the files use index 0.

    Raises:
        InputError: A file is unreadable or malformed, the kernel is precomputed, or an argument is
            inconsistent with the files.
    """
    parsed_model = LibsvmModelFile(model_file)
    ranges = None if range_file is None else read_ranges(range_file)
    formulation = _parse_choice(parsed_model["svm_type"], _FORMULATIONS)
    kernel = _parse_kernel(parsed_model)
    notes = ["Imported from LIBSVM."]
    if get_task(formulation) == "classify":
        labels = _parse_labels(parsed_model, ranges)
        coefficients, vector_rows = parsed_model.parse_support_vectors(len(labels) - 1)
        model_fields = _parse_classifier_fields(parsed_model, labels, coefficients)
    else:
        coefficients, vector_rows = parsed_model.parse_support_vectors(1)
        model_fields = convert_single_output_arrays(coefficients, -parsed_model["rho"].parse_floats(1))
        if "probA" in parsed_model or "prob_density_marks" in parsed_model:
            notes.append("Its probability model was not imported: only classifiers have probabilities.")

    feature_indices = np.concatenate(
        [vector_rows.indices, ranges.indices if ranges else np.zeros(0, np.int64)]
    )
    encoder = _build_encoder(
        int(feature_indices.min(initial=1)), int(feature_indices.max(initial=1)), columns, index_base
    )
    vectors = vector_rows.to_csr(encoder.index_base, encoder.width)
    if ranges is None:
        encoder, vectors = Encoder.create_sparse(vectors, encoder.index_base)
    model = build_model(
        kernel, encoder, vectors, Summary(formulation=formulation, notes=tuple(notes)), **model_fields
    )
    if ranges is None:
        return finalize_model(model)
    indices_without_range = np.setdiff1d(vector_rows.indices[vector_rows.values != 0], ranges.indices)
    if len(indices_without_range):
        raise InputError(
            f"{model_file} uses the index {indices_without_range[0]}, for which {range_file} has no range. "
            "Give the range file of the data that this model was trained on."
        )
    return finalize_model(
        replace(_apply_ranges(model, ranges), encoder=structs.replace(encoder, ignores_excess=True))
    )


def _parse_choice[Choice](line: SourceLine, choices: dict[str, Choice]) -> Choice:
    if line.text not in choices:
        raise InputError(
            f"{line.path}, line {line.line_number}: {format_value(line.text)} cannot be imported. "
            f"Train with one of {', '.join(choices)}."
        )
    return choices[line.text]


def _parse_kernel(parsed_model: LibsvmModelFile) -> Kernel:
    name = _parse_choice(parsed_model["kernel_type"], _KERNEL_NAMES)
    parameters: dict[str, Any] = {} if name == "linear" else {"gamma": parsed_model.parse_float("gamma")}
    if name in ("poly", "sigmoid"):
        parameters["coef0"] = parsed_model.parse_float("coef0")
    if name == "poly":
        parameters["degree"] = parsed_model.parse_integer("degree")
    try:
        FitOptions(**parameters)
    except InputError as error:
        raise InputError(f"{parsed_model.path} cannot be imported: {error}") from None
    return Kernel(name, **parameters)


def _parse_labels(parsed_model: LibsvmModelFile, ranges: ScaleRanges | None) -> list[int]:
    """Return the class labels in the file's order, undoing any `svm-scale -y` scaling."""
    class_count = parsed_model.parse_integer("nr_class")
    if class_count < 2:
        raise InputError(
            f"{parsed_model.path} was trained on one class. Train on two or more, or a one-class SVM."
        )
    labels = parsed_model.parse_integers("label", class_count, min_value=-(2**31))
    if len(set(labels.tolist())) < class_count:
        raise parsed_model["label"].make_error("a label is duplicated")
    if ranges is None or ranges.target_scaling is None:
        return labels.tolist()
    offset, scale = ranges.target_scaling
    unscaled_labels = labels / scale + offset
    if not np.allclose(unscaled_labels, unscaled_labels.round(), rtol=0, atol=1e-6):
        raise InputError(
            f"The labels of {parsed_model.path} were scaled with -y, and cannot be restored: svm-train "
            "truncated them to integers. Scale without -y, and train again."
        )
    return [round(label) for label in unscaled_labels.tolist()]


def _parse_classifier_fields(
    parsed_model: LibsvmModelFile, labels: list[int], coefficients: Floats
) -> dict[str, Any]:
    pair_count = math.comb(len(labels), 2)
    support_counts = parsed_model.parse_integers("nr_sv", len(labels))
    if support_counts.sum() != coefficients.shape[1]:
        raise parsed_model["nr_sv"].make_error("these counts do not add up to total_sv")
    sigmoids = None
    if "probA" in parsed_model or "probB" in parsed_model:
        sigmoids = np.c_[
            parsed_model["probA"].parse_floats(pair_count), parsed_model["probB"].parse_floats(pair_count)
        ]
    return convert_classifier_arrays(
        labels, support_counts, coefficients, -parsed_model["rho"].parse_floats(pair_count), sigmoids
    )


def _build_encoder(
    min_index: int, max_index: int, column_count: int | None, index_base: int | None
) -> Encoder:
    ReadOptions(index_base=index_base)  # raises unless index_base is 0, 1 or None
    resolved_base = min_index if index_base is None else index_base
    if resolved_base > min_index:
        raise InputError("The model uses the index 0, so its columns do not start at 1. Omit --index-base.")
    used_column_count = max_index + 1 - resolved_base
    if column_count is not None and column_count < used_column_count:
        raise InputError(
            f"The model uses {used_column_count:,} columns, not {column_count:,}. Increase or omit --columns."
        )
    return Encoder.create_numeric(column_count or used_column_count, sparse=True, index_base=resolved_base)


def _apply_ranges(model: Model, ranges: ScaleRanges) -> Model:
    """Return `model` adapted to take unscaled rows and to predict unscaled targets."""
    offset, scale = np.zeros((2, model.encoder.width))
    column_indices = ranges.indices - model.encoder.index_base
    offset[column_indices], scale[column_indices] = ranges.offsets, ranges.scales
    model = prepend_scaler(Scaler("minmax", offset, scale), model)
    if model.task != "regress" or ranges.target_scaling is None:
        return model
    target_offset, target_scale = ranges.target_scaling
    return replace(
        model, alphas=model.alphas / target_scale, biases=model.biases / target_scale + target_offset
    )
