"""The public `margrave.from_sklearn` function."""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array, eye_array, issparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.svm import SVC, SVR, LinearSVC, LinearSVR, NuSVC, NuSVR, OneClassSVM

from margrave.arrays import Floats
from margrave.encoding.sparse_rows import to_canonical_csr
from margrave.errors import InputError
from margrave.estimators import classifiers, novelty, regressors
from margrave.formatting import format_value
from margrave.importing.model_builder import (
    build_model,
    convert_classifier_arrays,
    convert_single_output_arrays,
    finalize_model,
    get_task,
)
from margrave.importing.sklearn_columns import TracedColumn
from margrave.importing.sklearn_encoding import prepend_steps
from margrave.importing.sklearn_steps import (
    check_fitted,
    iterate_steps,
    make_unsupported_parameter_error,
    make_unsupported_step_error,
    to_float64_array,
)
from margrave.importing.sklearn_verification import verify_import
from margrave.kernels.registry import KERNELS
from margrave.model import Encoder, Kernel, Model, Summary
from margrave.model.parts import Label

# Matched by exact type, because a subclass may override prediction.
_FORMULATIONS = {
    SVC: ("C-SVC", ("C",)),
    NuSVC: ("nu-SVC", ("nu",)),
    SVR: ("epsilon-SVR", ("C", "epsilon")),
    NuSVR: ("nu-SVR", ("C", "nu")),
    OneClassSVM: ("one-class", ("nu",)),
    LinearSVC: ("linear SVC", ("C",)),
    LinearSVR: ("linear SVR", ("C", "epsilon")),
}
_MARGRAVE_ESTIMATORS = {
    classifiers.SVC,
    classifiers.NuSVC,
    regressors.SVR,
    regressors.NuSVR,
    novelty.OneClassSVM,
}
_SUPPORTED_ESTIMATORS_HINT = (
    f"The last step may be {', '.join(svm_type.__name__ for svm_type in _FORMULATIONS)}, "
    "or a CalibratedClassifierCV of one of them."
)


def from_sklearn(estimator: Any) -> Model:
    """Convert a fitted scikit-learn or Margrave estimator to a Model with the same inputs and decisions.

    Args:
        estimator: An SVM, or a Pipeline of scalers, imputers and encoders that ends in one. Either may be
            wrapped in a fitted search, such as GridSearchCV, or in CalibratedClassifierCV(ensemble=False).

    Raises:
        InputError: A step is not fitted, or a Model cannot express it. The message names the step or parameter.
    """
    *steps, svm = list(iterate_steps(estimator)) or [estimator]
    sigmoids = None
    if type(svm) is CalibratedClassifierCV:
        calibrated_classifier = _get_calibrated_classifier(svm)
        sigmoids = [(-sigmoid.a_, -sigmoid.b_) for sigmoid in calibrated_classifier.calibrators]
        *inner_steps, svm = iterate_steps(calibrated_classifier.estimator)
        steps += inner_steps
    model = _convert_svm(svm)
    if sigmoids is not None:
        model = _apply_calibration(model, svm, to_float64_array(sigmoids))
    elif type(svm) in _MARGRAVE_ESTIMATORS and not steps:
        return model
    inputs: list[TracedColumn] = []
    if steps or type(svm) not in _MARGRAVE_ESTIMATORS:
        model, inputs = prepend_steps(steps, svm, model)
        model = finalize_model(model)
    verify_import(estimator, [*steps, svm], inputs, model)
    return model


def _apply_calibration(model: Model, svm: Any, sigmoids: Floats) -> Model:
    """Return `model` with CalibratedClassifierCV's calibrators, whose (slope, intercept) rows are `sigmoids`.

    Their input is the logit of `predict_proba` if `svm` has that method, and otherwise `decision_function`.
    """
    if hasattr(svm, "predict_proba"):
        # The logit is affine in the margin only for two classes, and only without LIBSVM's iterative coupling.
        if type(svm) not in _MARGRAVE_ESTIMATORS or len(model.biases) > 1:
            raise make_unsupported_parameter_error(
                svm,
                "probability",
                "CalibratedClassifierCV then recalibrates the SVM's own probabilities, which a model cannot "
                "reproduce. Remove probability=True, or remove CalibratedClassifierCV, and fit again.",
            )
        sigmoids = sigmoids[:, :1] * to_float64_array(model.platt) + sigmoids * [0, 1]
    elif len(model.biases) > 1 and getattr(svm, "decision_function_shape", "ovr") == "ovo":
        raise make_unsupported_parameter_error(svm, "decision_function_shape", "Calibrate it with 'ovr'.")
    return replace(model, platt=sigmoids, calibrated=True)


def _get_calibrated_classifier(calibration: CalibratedClassifierCV) -> Any:
    check_fitted(calibration)
    if calibration.method != "sigmoid":
        raise make_unsupported_parameter_error(calibration, "method", "Fit it with method='sigmoid'.")
    if len(calibration.calibrated_classifiers_) > 1:
        raise make_unsupported_parameter_error(
            calibration, "ensemble", "It averages several SVMs: fit it with ensemble=False."
        )
    return calibration.calibrated_classifiers_[0]


def _convert_svm(svm: Any) -> Model:
    if type(svm) not in _FORMULATIONS and type(svm) not in _MARGRAVE_ESTIMATORS:
        raise make_unsupported_step_error(svm, _SUPPORTED_ESTIMATORS_HINT)
    check_fitted(svm)
    if type(svm) in (LinearSVC, LinearSVR):
        return _convert_linear_svm(svm)
    if svm.kernel not in KERNELS:
        raise InputError(
            f"The {type(svm).__name__} has a {'callable' if callable(svm.kernel) else svm.kernel} kernel, "
            "which a model file cannot store. Fit it with a built-in kernel."
        )
    return svm.model_ if type(svm) in _MARGRAVE_ESTIMATORS else _convert_kernel_svm(svm)


def _build_summary(svm: Any, reached_max_iter: bool, **summary_fields: Any) -> Summary:
    formulation, parameter_names = _FORMULATIONS[type(svm)]
    max_iter_notes = ["Its fit was stopped by max_iter before it converged."] * reached_max_iter
    return Summary(
        formulation=formulation,
        parameters={
            key: float(value) if (value := getattr(svm, key)) < math.inf else None for key in parameter_names
        },
        converged=False if max_iter_notes else None,
        tube=float(svm.epsilon) if "epsilon" in parameter_names else None,
        notes=(f"Imported from scikit-learn's {type(svm).__name__}.", *max_iter_notes),
        **summary_fields,
    )


def _convert_linear_svm(svm: LinearSVC | LinearSVR) -> Model:
    weights = to_float64_array(svm.coef_).reshape(-1, svm.n_features_in_)
    model_fields = (
        {"classes": tuple(_get_class_labels(svm)), "multiclass": "ovr"} if type(svm) is LinearSVC else {}
    )
    return build_model(
        Kernel("linear"),
        Encoder.create_numeric(svm.n_features_in_),
        weights,
        _build_summary(svm, bool(svm.n_iter_ >= svm.max_iter), weight_vectors=True),
        alphas=csr_array(eye_array(len(weights))),
        biases=np.zeros(len(weights)) + svm.intercept_,
        **model_fields,
    )


def _convert_kernel_svm(svm: Any) -> Model:
    summary = _build_summary(svm, bool(svm.fit_status_), rows=int(svm.shape_fit_[0]))
    source_vectors = svm.support_vectors_
    vectors = (
        to_canonical_csr(source_vectors.copy())
        if issparse(source_vectors)
        else to_float64_array(source_vectors).reshape(-1, svm.n_features_in_)
    )
    # No public attribute holds the resolved value of gamma="scale". pyproject.toml bounds scikit-learn's
    # version because of this private attribute.
    kernel = Kernel(svm.kernel, float(svm._gamma), int(svm.degree), float(svm.coef0))
    if get_task(summary.formulation) == "classify":
        model_fields = _extract_classifier_fields(svm)
    else:
        model_fields = convert_single_output_arrays(
            to_float64_array(svm.dual_coef_).reshape(1, vectors.shape[0]), to_float64_array(svm.intercept_)
        )
    encoder = Encoder.create_numeric(svm.n_features_in_, sparse=issparse(source_vectors))
    return build_model(kernel, encoder, vectors, summary, **model_fields)


def _get_class_labels(svm: Any) -> list[Label]:
    labels = [label.item() if isinstance(label, np.generic) else label for label in svm.classes_]
    if unsupported_labels := [label for label in labels if not isinstance(label, Label)]:
        raise InputError(
            f"The {type(svm).__name__} has the label {format_value(unsupported_labels[0])}. "
            "Fit it to strings, numbers or booleans."
        )
    return labels


def _extract_classifier_fields(svm: Any) -> dict[str, Any]:
    estimator_name, labels = type(svm).__name__, _get_class_labels(svm)
    support_counts = np.asarray(svm.n_support_, np.int64)
    if len(support_counts) != len(labels) or not support_counts.all():
        raise InputError(
            f"The {estimator_name} has a class with no support vectors, for example from zero weights, so "
            f"scikit-learn mislabels rows. Fit it without that class, or with margrave.{estimator_name}."
        )
    # With two classes, scikit-learn negates LIBSVM's coefficients and intercept.
    sign = -1.0 if len(labels) == 2 else 1.0
    sigmoids = None
    if hasattr(svm, "predict_proba"):
        # `probA_` and `probB_` are deprecated, as is `probability`.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            sigmoids = np.c_[svm.probA_, svm.probB_] if len(svm.probA_) else None
    return convert_classifier_arrays(
        labels,
        support_counts,
        sign * to_float64_array(svm.dual_coef_),
        sign * to_float64_array(svm.intercept_),
        sigmoids,
    )
