"""Flattening of a fitted scikit-learn estimator into its steps, and errors for unsupported steps."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.validation import check_is_fitted

from margrave.arrays import Floats
from margrave.errors import InputError


def iterate_steps(estimator: Any) -> Iterator[Any]:
    """Yield the steps of `estimator`, unwrapping pipelines, searches and FrozenEstimator. Skip no-ops."""
    if isinstance(estimator, Pipeline):
        for _, step in estimator.steps:
            if step is not None and not isinstance(step, str):  # "passthrough"
                yield from iterate_steps(step)
    elif isinstance(estimator, FrozenEstimator):
        yield from iterate_steps(estimator.estimator)
    elif _is_search(estimator):
        if not hasattr(estimator, "best_estimator_"):
            raise InputError(
                f"The {type(estimator).__name__} has no best estimator. Fit it, with refit=True."
            )
        yield from iterate_steps(estimator.best_estimator_)
    elif not (type(estimator) is FunctionTransformer and estimator.func is None):
        yield estimator


def _is_search(estimator: Any) -> bool:
    # TunedThresholdClassifierCV also has `refit`, but changes predictions; it lacks `return_train_score`.
    return all(hasattr(estimator, name) for name in ("estimator", "refit", "return_train_score"))


def check_fitted(step: Any) -> None:
    try:
        check_is_fitted(step)
    except NotFittedError:
        raise InputError(f"The {type(step).__name__} is not fitted. Call its fit method first.") from None


def make_unsupported_step_error(step: Any, hint: str) -> InputError:
    step_type = type(step)
    return InputError(
        f"{step_type.__name__} (from {step_type.__module__.partition('.')[0]}) cannot be imported here. {hint}"
    )


def make_unsupported_parameter_error(step: Any, parameter_name: str, remedy: str) -> InputError:
    value = getattr(step, parameter_name)
    setting = f"{parameter_name}={getattr(value, '__name__', None) or repr(value)}"
    return InputError(f"A {type(step).__name__} with {setting} cannot be imported. {remedy}")


def to_float64_array(values: Any) -> Floats:
    return np.array(values.toarray() if issparse(values) else values, np.float64, order="C")
