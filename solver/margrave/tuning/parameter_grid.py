"""Search candidates: the specified values, and data-dependent geometric grids for unspecified C and gamma."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from margrave.errors import InputError
from margrave.kernels.registry import KERNELS
from margrave.model.parts import Task
from margrave.training.fit_options import FitOptions
from margrave.training.preprocessing import TrainingData
from margrave.training.scaling.scalers import compute_scale_gamma

MAX_CANDIDATES = 100_000
# Limits of each parameter's domain. A best value at one of them is not reported as being on the grid's edge.
_DOMAIN_LIMITS = {"C": math.inf, "gamma": 0.0, "nu": 1.0, "epsilon": 0.0}


class Candidate(NamedTuple):
    """One hyperparameter combination. Parameters that its kernel or formulation ignores are None."""

    C: float | None
    gamma: float | str | None
    kernel: str
    degree: int | None
    coef0: float | None
    nu: float | None
    epsilon: float | None
    skew: bool | None = None
    relevance_iterations: int | None = None  # of column reweighting
    trend: bool | None = None  # False drops the trend of the time column

    @property
    def options(self) -> dict[str, Any]:
        """Keyword arguments for `FitOptions`."""
        return {name: value for name in (*AXES, "skew") if (value := getattr(self, name)) is not None}

    @property
    def kernel_key(self) -> tuple[Any, ...]:
        return (
            self.kernel,
            self.gamma,
            self.degree,
            self.coef0,
            self.skew,
            self.relevance_iterations,
            self.trend,
        )

    def apply_to(self, base: FitOptions) -> FitOptions:
        return replace(base, **self.options)


AXES = ("C", "gamma", "kernel", "degree", "coef0", "nu", "epsilon")
AxisValues = dict[str, list[Any]]


class GeometricGrid(NamedTuple):
    """The values `center * ratio**step`."""

    center: float
    all_steps: range
    initial_steps: range = range(1)
    ratio: float = 4.0
    digits: int = 17  # significant digits of each value

    def get_values(self, steps: Iterable[int]) -> list[float]:
        values = (self.center * self.ratio**step for step in steps if step in self.all_steps)
        return [float(f"{value:.{self.digits}g}") for value in values]

    def get_step(self, value: float) -> int:
        return round(math.log(value / self.center, self.ratio))

    def get_neighbors(self, value: float) -> list[float]:
        """Return the grid value nearest to `value` and the adjacent ones."""
        return self.get_values(range(self.get_step(value) - 1, self.get_step(value) + 2))


def is_list_like(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def validate_axis_values(options: Mapping[str, Any]) -> AxisValues:
    """Return the distinct, validated values of each axis specified in `options`."""
    values: AxisValues = {}
    for name in AXES:
        if (option := options.get(name)) is None:
            continue
        option_values = list(option) if is_list_like(option) else [option]
        if not option_values:
            raise InputError(f"{name} is an empty list. Pass at least one value, or omit it.")
        values[name] = list(
            dict.fromkeys(getattr(FitOptions(**{name: value}), name) for value in option_values)
        )
    if (candidate_count := math.prod(map(len, values.values()))) > MAX_CANDIDATES:
        raise InputError(
            f"The grid has {candidate_count:,} candidates. Pass fewer values: the limit is {MAX_CANDIDATES:,}."
        )
    return values


def _get_ignored_parameters(task: Task, kernel: str, nu: float | None) -> set[str]:
    ignored = {"gamma", "degree", "coef0"}.difference(KERNELS[kernel].options)
    if task != "regress" or nu is not None:
        ignored.add("epsilon")
    if task == "novelty" or (task == "classify" and nu is not None):
        ignored.add("C")
    return ignored


def _round_to_power_of_two(value: float) -> float:
    return 2.0 ** round(math.log2(value)) if 1e-280 < value < 1e280 else 1.0


class ParameterGrid:
    """The search space. A family is a set of candidates that differ only on the automatically chosen axes."""

    def __init__(self, specified_values: AxisValues, full_data: TrainingData) -> None:
        """`full_data` must be prepared for the Laplacian kernel if any candidate can use it."""
        self._specified_values = specified_values
        self._task, self._column_count = full_data.task, full_data.encoder.input_width
        column_stats = full_data.column_stats and full_data.column_stats._replace(
            mean_absolute_deviation=None
        )
        dropped_column_count = self._column_count - full_data.encoder.width
        l2_scale_gamma = (
            compute_scale_gamma(column_stats, full_data.scaler, dropped_column_count) if column_stats else 1.0
        )
        self._scale_gammas = full_data.scale_gamma or 1.0, l2_scale_gamma
        # C bounds the dual coefficients, which are in target units and are multiplied by the row weights.
        self.target_scale = (float(full_data.targets.std()) if full_data.task == "regress" else 1.0) or 1.0
        self.default_C = _round_to_power_of_two(self.target_scale / float(np.mean(full_data.weights)))
        self.initial_candidates = list(dict.fromkeys(self._generate_initial_candidates()))
        for name, values in specified_values.items():
            if len(values) > 1 and all(
                getattr(candidate, name) is None for candidate in self.initial_candidates
            ):
                raise InputError(
                    f"{name} has no effect with this task, kernel and nu. Remove it from the grid."
                )
        if any(candidate.nu and math.inf == candidate.C for candidate in self.initial_candidates):
            raise InputError("nu-SVR needs a finite C")
        self.automatic_axes = list(
            dict.fromkeys(
                name for candidate in self.initial_candidates for name in self._get_axis_grids(candidate)
            )
        )

    def get_scale_gamma(self, kernel: str) -> float:
        """Return the value of gamma="scale" for `kernel`."""
        return self._scale_gammas[KERNELS[kernel].power != 1]

    def _generate_initial_candidates(self) -> Iterator[Candidate]:
        for values in product(
            *(self._specified_values.get(name, [getattr(FitOptions, name)]) for name in AXES)
        ):
            candidate = Candidate(*values)
            candidate = candidate._replace(
                **dict.fromkeys(_get_ignored_parameters(self._task, candidate.kernel, candidate.nu))  # type: ignore[arg-type]
            )
            axis_grids = self._get_axis_grids(candidate).items()
            yield from _expand_candidate(
                candidate,
                {name: axis_grid.get_values(axis_grid.initial_steps) for name, axis_grid in axis_grids},
            )

    def _get_axis_grids(self, candidate: Candidate) -> dict[str, GeometricGrid]:
        default_gamma = _round_to_power_of_two(self.get_scale_gamma(candidate.kernel))
        C_grid = GeometricGrid(self.default_C, range(-5, 8), range(-1, 4))
        # A large gamma suits low-dimensional data. In high dimensions it isolates every row and is the
        # slowest to fit.
        max_gamma_step = 3 if self._column_count <= 4 else 2 if self._column_count <= 32 else 1
        gamma_grid = GeometricGrid(default_gamma, range(-8, 10), range(-2, max_gamma_step + 1))
        if candidate.kernel == "linear":
            C_grid = GeometricGrid(self.default_C * default_gamma, range(-5, 8), range(-1, 5))
        elif (
            candidate.kernel == "poly"
            and candidate.coef0 == 0
            and candidate.C is not None
            and "C" not in self._specified_values
        ):
            # With coef0=0, gamma only scales the kernel, so it is redundant with C.
            gamma_grid = GeometricGrid(default_gamma, range(1), range(1))
        elif not KERNELS[candidate.kernel].power:
            gamma_grid = GeometricGrid(default_gamma, range(-6, 3), range(-2, 1))
        axis_grids = {"C": C_grid, "gamma": gamma_grid}
        return {
            name: axis_grid
            for name, axis_grid in axis_grids.items()
            if name not in self._specified_values and getattr(candidate, name) is not None
        }

    def get_family(self, candidate: Candidate) -> Candidate:
        return candidate._replace(**dict.fromkeys(self.automatic_axes))  # type: ignore[arg-type]

    def get_neighbors(self, candidate: Candidate) -> list[Candidate]:
        """Return `candidate` and the members of its family within one grid step."""
        axis_grids = self._get_axis_grids(candidate).items()
        return _expand_candidate(
            candidate,
            {name: axis_grid.get_neighbors(getattr(candidate, name)) for name, axis_grid in axis_grids},
        )

    def _resolve_gamma(self, candidate: Candidate) -> float:
        gamma_by_name = {"scale": self.get_scale_gamma(candidate.kernel), "auto": 1 / self._column_count}
        return gamma_by_name[candidate.gamma] if isinstance(candidate.gamma, str) else candidate.gamma or 0.0

    def get_complexity_key(self, candidate: Candidate) -> tuple[float, ...]:
        """Return a sort key that orders candidates from most to least regularized."""
        return (
            list(KERNELS).index(candidate.kernel),
            candidate.degree or 0,
            candidate.relevance_iterations or 0,
            bool(candidate.skew),
            bool(candidate.trend),
            candidate.C or 0.0,
            (candidate.nu or 0.0) * (-1 if self._task == "classify" else 1),
            self._resolve_gamma(candidate),
            -(candidate.epsilon or 0.0),
            abs(candidate.coef0 or 0.0),
        )

    def compute_distance_from_default(self, candidate: Candidate) -> float:
        """Return the log distance from the default C and gamma, which tend to be both accurate and fast."""
        default_gamma = _round_to_power_of_two(self.get_scale_gamma(candidate.kernel))
        ratios = (
            (candidate.C or self.default_C) / self.default_C,
            (self._resolve_gamma(candidate) / default_gamma) or 1.0,
        )
        return sum(abs(math.log(ratio)) for ratio in ratios)

    def generate_edge_notes(self, best: Candidate, evaluated: Iterable[Candidate]) -> Iterator[str]:
        same_kernel = [candidate for candidate in evaluated if candidate.kernel == best.kernel]
        for name, domain_limit in _DOMAIN_LIMITS.items():
            axis_values = {
                self._resolve_gamma(candidate) if name == "gamma" else getattr(candidate, name)
                for candidate in same_kernel
            }
            value = self._resolve_gamma(best) if name == "gamma" else getattr(best, name)
            axis_values.discard(None)
            if (
                len(axis_values) > 1
                and value != domain_limit
                and value in (min(axis_values), max(axis_values))
            ):
                extreme, direction = (
                    ("largest", "larger") if value == max(axis_values) else ("smallest", "smaller")
                )
                advice = (
                    f"Try {direction} values."
                    if name in self._specified_values
                    else "The search stopped there."
                )
                yield f"The best {name}, {value:g}, is on the grid's edge: the {extreme} tried. {advice}"


def _expand_candidate(candidate: Candidate, values: AxisValues) -> list[Candidate]:
    """Return a copy of `candidate` for each combination of `values`."""
    return [
        candidate._replace(**dict(zip(values, combination, strict=True)))
        for combination in product(*values.values())
    ]
