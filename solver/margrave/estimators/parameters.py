"""Conversion of estimator parameters to solver options. `FitOptions` validates those that it shares."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from margrave.errors import InputError
from margrave.kernels.registry import KERNELS
from margrave.parallel.limits import ResourceLimits
from margrave.training.fit_options import FitOptions
from margrave.training.model_assembly import create_limits

ParameterConstraint = tuple[str, Callable[[Any], bool]]


def _create_choice_validator(*choices: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, str) and value in choices


def _is_boolean(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _is_integer_at_least(value: Any, minimum: int) -> bool:
    return isinstance(value, int | Integral) and int(value) >= minimum


_is_named_kernel = _create_choice_validator(*KERNELS, "precomputed")
_PARAMETER_CONSTRAINTS: dict[str, ParameterConstraint] = {
    "kernel": (
        f"{', '.join(KERNELS)}, precomputed or a function",
        lambda value: _is_named_kernel(value) or callable(value),
    ),
    # FitOptions would treat None as the C formulation
    "nu": ("a number", lambda value: value is not None),
    "cache_size": (
        "a number of megabytes above 0",
        lambda value: isinstance(value, int | Real) and 0 < float(value) < math.inf,
    ),
    "max_iter": ("an integer, or -1 for no limit", lambda value: _is_integer_at_least(value, -1)),
    "shrinking": ("True or False", _is_boolean),
    "break_ties": ("True or False", _is_boolean),
    "verbose": (
        "True, False or an integer",
        lambda value: _is_boolean(value) or _is_integer_at_least(value, 0),
    ),
    # "deprecated" is scikit-learn's default, accepted so that its get_params() output can be passed in.
    "probability": (
        "True or False",
        lambda value: _is_boolean(value) or _create_choice_validator("deprecated")(value),
    ),
    "class_weight": (
        "None, 'balanced' or a dict",
        lambda value: value is None or isinstance(value, dict) or _create_choice_validator("balanced")(value),
    ),
    "decision_function_shape": ("'ovr' or 'ovo'", _create_choice_validator("ovr", "ovo")),
    "random_state": (
        "None, a seed or a RandomState",
        lambda value: (
            value is None or isinstance(value, np.random.RandomState) or _is_integer_at_least(value, 0)
        ),
    ),
}
_SOLVER_OPTIONS = "C", "nu", "epsilon", "degree", "gamma", "coef0", "tol"


def is_probability_enabled(probability: Any) -> bool:
    return bool(probability) and probability != "deprecated"


def is_precomputed_or_callable(kernel: Any) -> bool:
    return kernel == "precomputed" or callable(kernel)


def build_fit_options(parameters: Mapping[str, Any]) -> FitOptions:
    """Validate an estimator's `parameters`, and convert them to `FitOptions`."""
    for name, (expected, is_valid) in _PARAMETER_CONSTRAINTS.items():
        if name in parameters and not is_valid(parameters[name]):
            raise InputError(f"{name} must be {expected}, not {parameters[name]!r}")
    options = {name: parameters[name] for name in _SOLVER_OPTIONS if name in parameters}
    if is_probability_enabled(parameters.get("probability")):
        options["probability"] = True
        if parameters["random_state"] is not None:
            options["seed"] = int(check_random_state(parameters["random_state"]).randint(2**31 - 1))
    return FitOptions(
        kernel="linear" if is_precomputed_or_callable(parameters["kernel"]) else parameters["kernel"],
        scale="none",
        class_weight=parameters.get("class_weight"),
        memory=int(parameters["cache_size"] * 2**20),
        **options,
    )


def build_resource_limits(fit_options: FitOptions, max_iter: int) -> ResourceLimits:
    limits = create_limits(fit_options)
    return limits if max_iter < 0 else replace(limits, max_steps=min(int(max_iter), limits.max_steps))
