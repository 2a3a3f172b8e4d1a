"""Estimate the duration of an exact fit, to warn about a long one before it starts."""

import math
from dataclasses import replace

import numpy as np

from margrave.jit.compiler import read_clock
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.thread_pool import count_usable_cores
from margrave.smo.solver import SolverStatus
from margrave.training.fit_options import FitOptions
from margrave.training.preprocessing import TrainingData
from margrave.training.scheduling import solve_subproblems
from margrave.training.subproblems import SubproblemResult

_WARNING_THRESHOLD_SECONDS = 120
# Upper bound on a fit's passes over its kernel matrix, unless C is very large.
_MAX_KERNEL_PASSES = 30
_TRIAL_FRACTION, _MAX_TRIAL_ROWS, _TRIAL_TIMEOUT_SECONDS = 1 / 16, 40_000, 4.0


def _subsample_rows(data: TrainingData, fraction: float) -> TrainingData:
    """Return a stratified `fraction` of the rows, with at least one row per class."""
    rng = np.random.default_rng(data.seed)
    strata = data.class_rows if data.classes else [np.arange(len(data.row_indices))]
    rows = np.sort(
        np.concatenate([rng.choice(stratum, math.ceil(fraction * len(stratum)), False) for stratum in strata])
    )
    field_names = ("row_indices", "matrix", "targets", "row_weights", "weights")
    return replace(data, **{name: getattr(data, name)[rows] for name in field_names})


def get_long_fit_warning(data: TrainingData, fit_options: FitOptions, limits: ResourceLimits) -> str | None:
    """Return a warning if the fit is estimated to exceed `_WARNING_THRESHOLD_SECONDS`, else None.

    The estimate is the fit time of a subsample, extrapolated quadratically in the row count.
    """
    if not data.kernel.is_local or len(data.row_indices) < _MAX_TRIAL_ROWS:
        return None
    kernel_value_count = float(np.square(data.row_counts, dtype=float).sum())
    max_cpu_seconds = _MAX_KERNEL_PASSES * kernel_value_count * data.gram.seconds_per_value
    if max_cpu_seconds < _WARNING_THRESHOLD_SECONDS * (limits.threads or count_usable_cores()):
        return None
    fraction = min(_TRIAL_FRACTION, _MAX_TRIAL_ROWS / len(data.row_indices))
    for _ in range(2):  # the first trial includes the time to load compiled code
        start = read_clock()
        trial_limits = replace(limits, deadline=min(limits.deadline, start + _TRIAL_TIMEOUT_SECONDS))
        results = solve_subproblems(
            _subsample_rows(data, fraction), range(data.subproblem_count), [fit_options], trial_limits
        )
        if (seconds := (read_clock() - start) / fraction**2) < _WARNING_THRESHOLD_SECONDS:
            return None
    timed_out = any(
        isinstance(result, SubproblemResult) and result.status is SolverStatus.TIME_LIMIT
        for (result,) in results
    )
    duration = f"{seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"{seconds / 3600:,.0f} hours"
    return (
        f"An exact fit of {len(data.row_indices):,} rows will take {'over' if timed_out else 'about'} {duration}, "
        "estimated from a sample. A reduced set, such as --vectors 200, takes time linear in the row count."
    )
