"""One-class fits whose threshold flags a fraction `nu` of *unseen* normal rows.

With a small `nu`, the decision function is flat in dense regions and has a local peak at each training
outlier, so it ranks rows poorly. The solver therefore uses a large `nu`, and the bias is set afterwards.
"""

from dataclasses import replace

import numpy as np

from margrave.arrays import Floats, Indices
from margrave.kernels.registry import KERNELS
from margrave.training.fit_options import FitOptions
from margrave.training.preprocessing import TrainingData

DEFAULT_NU, _RANKING_NU = 0.05, 0.7
# Relative to the largest possible kernel sum. A row below it is always novel, regardless of nu.
_MIN_RELATIVE_KERNEL_SUM = 1e-12


def apply_default_novelty_threshold(fit_options: FitOptions) -> FitOptions:
    """Default to threshold="auto", unless gamma is explicit or scale="none" (standard formulation)."""
    is_default = (
        fit_options.gamma == "scale" and fit_options.scale != "none" and fit_options.threshold is None
    )
    return (
        replace(fit_options, threshold="auto")
        if is_default and KERNELS[fit_options.kernel].power
        else fit_options
    )


def get_solver_nu(fit_options: FitOptions) -> float:
    """Return the `nu` to solve with: at least `_RANKING_NU` if the threshold is set afterwards."""
    nu = fit_options.nu or DEFAULT_NU
    return max(nu, _RANKING_NU) if fit_options.threshold == "auto" else nu


def compute_novelty_threshold(
    data: TrainingData, kernel_sums: Floats, support: Indices, alphas: Floats, nu: float
) -> float:
    """Return the weighted `nu`-quantile of the rows' leave-one-out kernel sums."""
    self_alphas = np.zeros(len(kernel_sums))
    # a row of weight 2 counts as two rows
    self_alphas[support] = np.minimum(alphas, max(1.0, data.weights.min()))
    alpha_sum = alphas.sum()
    leave_one_out_sums = (
        (kernel_sums - self_alphas * data.gram.diagonal)
        * alpha_sum
        / np.maximum(alpha_sum - self_alphas, alpha_sum / 2)
    )
    threshold = np.quantile(leave_one_out_sums, nu, weights=data.weights, method="inverted_cdf")
    # Lower it slightly, so that rounding error cannot flip duplicate rows that lie exactly on the threshold.
    threshold -= 1e-9 * abs(threshold)
    return float(max(threshold, _MIN_RELATIVE_KERNEL_SUM * alpha_sum) if data.kernel.is_local else threshold)
