"""Fit options, validated on construction."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, get_args

from margrave.choices import GammaChoice, MulticlassChoice, ScaleChoice
from margrave.errors import InputError
from margrave.kernels.registry import KernelName

_BYTE_UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "t": 1000**4}
_BYTE_UNITS |= {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgt", 1)}
_MAX_DEGREE = 1000


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """Hyperparameters and resource limits of one fit. The descriptions are shown by --help.

    Parameters
    ----------
    kernel
        The kernel function; by default rbf, or linear if every feature is text.
    gamma
        The kernel coefficient: a number, scale (derived from the data) or auto (1 / column count).
    degree
        The degree of the polynomial kernel.
    coef0
        The constant term of the polynomial and sigmoid kernels.
    C
        The penalty on margin violations; inf gives a hard margin.
    nu
        Use nu-SVC or nu-SVR, with this upper bound on the fraction of margin errors; 0.05 for novelty.
    epsilon
        The regression tube's half-width, in the target's standard deviations (its units with --scale none).
    scale
        Feature scaling. auto standardizes, except binary columns and wide sparse data.
    skew
        Apply asinh to long-tailed columns before scaling.
    multiclass
        The multiclass strategy: one-vs-one or one-vs-rest.
    class_weight
        auto (the default: balanced if a class would never be predicted), none, balanced, or yes=5,no=1.
    positive
        The positive class for F1, precision, recall and --threshold; by default, the minority class.
    probability
        Calibrate probabilities, by Platt scaling of out-of-fold decision values.
    threshold
        The probability from which the positive class is predicted; auto maximizes out-of-fold F1.
    tol
        The KKT gap at which the solver stops.
    max_time
        The time limit in seconds.
    threads
        The number of threads; by default, one per available core.
    memory
        The kernel cache size, such as 500MB or 2GiB.
    seed
        The random seed for folds and reduced sets.
    """

    kernel: KernelName = "rbf"
    gamma: float | GammaChoice = "scale"
    degree: int = 3
    coef0: float = 0.0
    C: float = 1.0
    nu: float | None = None
    epsilon: float = 0.1
    scale: ScaleChoice = "auto"
    skew: bool | None = None
    multiclass: MulticlassChoice = "ovo"
    class_weight: str | Mapping[Any, float] | None = None
    positive: Any = None
    probability: bool = False
    threshold: float | Literal["auto"] | None = None
    tol: float = 1e-3
    max_time: float | None = None
    threads: int | None = None
    memory: int | str = "1GB"
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name, (number_type, expected, is_valid) in _NUMERIC_CONSTRAINTS.items():
            value = getattr(self, name)
            if value is None and name in _NULLABLE_OPTIONS:
                continue
            if isinstance(value, str) and value in _STRING_VALUES.get(name, ()):
                continue
            # The built-in types come first, because checks against Real and Integral are slow.
            accepted_types = (int, float, Real) if number_type is float else (int, Integral)
            if not (isinstance(value, accepted_types) and is_valid(value)):
                raise InputError(f"{name} must be {expected}, not {value!r}")
            object.__setattr__(self, name, number_type(value))
        if self.memory_bytes < 0:
            raise InputError(f"memory must be a size such as 500MB or 2GiB, not {self.memory!r}")

    @property
    def memory_bytes(self) -> int:
        """`memory` in bytes, or -1 if it cannot be parsed."""
        match = re.fullmatch(r"(\d+\.?\d*)\s*(|[kmgt]i?)b?", str(self.memory).strip().lower())
        return int(float(match[1]) * _BYTE_UNITS[match[2]]) if match else -1

    @property
    def needs_probabilities(self) -> bool:
        return bool(self.probability) or isinstance(self.threshold, float)

    @property
    def needs_folds(self) -> bool:
        """Whether the fit needs out-of-fold decision values."""
        return bool(self.probability) or self.threshold is not None


_CHOICES = {
    "kernel": get_args(KernelName),
    "scale": get_args(ScaleChoice),
    "multiclass": get_args(MulticlassChoice),
}
_STRING_VALUES = {"gamma": get_args(GammaChoice), "threshold": ("auto",)}
_NULLABLE_OPTIONS = {"nu", "threshold", "max_time", "threads"}
_NUMERIC_CONSTRAINTS: dict[str, tuple[type, str, Any]] = {
    "gamma": (float, "scale, auto or a finite number >= 0", lambda x: 0 <= x < math.inf),
    "degree": (int, f"an integer from 0 to {_MAX_DEGREE}", lambda x: 0 <= x <= _MAX_DEGREE),
    "coef0": (float, "a finite number", math.isfinite),
    "C": (float, "above 0 (inf is the hard margin)", lambda x: x > 0),
    "nu": (float, "above 0 and at most 1", lambda x: 0 < x <= 1),
    "epsilon": (float, "a finite number >= 0", lambda x: 0 <= x < math.inf),
    "threshold": (float, "auto or a probability between 0 and 1", lambda x: 0 < x < 1),
    "tol": (float, "a finite number above 0", lambda x: 0 < x < math.inf),
    "max_time": (float, "a number of seconds above 0", lambda x: x > 0),
    "threads": (int, "an integer from 1 to 1024", lambda x: 1 <= x <= 1024),
    "seed": (int, "an integer from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32),
}
