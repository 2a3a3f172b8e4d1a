"""SVR and NuSVR."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import column_or_1d

from margrave.arrays import Floats
from margrave.dataset import Dataset
from margrave.errors import InputError
from margrave.estimators.base import BaseSVM


class BaseSVR(RegressorMixin, BaseSVM):
    _task = "regress"

    def predict(self, X: Any) -> Floats:
        """Return predictions of shape (row_count,)."""
        return self._compute_decision_values(X)

    def _attach_targets(self, dataset: Dataset, y: Any) -> tuple[Dataset, None]:
        is_1d_array = type(y) is np.ndarray and y.ndim == 1
        targets = np.array(y if is_1d_array else column_or_1d(y, warn=True), np.float64)
        if not np.isfinite(targets).all():
            raise InputError("Input y contains NaN or infinity. Every target must be finite.")
        return replace(dataset, targets=targets), None


@dataclass(kw_only=True, eq=False, repr=False)
class SVR(BaseSVR):
    """Epsilon-support vector regression. Errors up to `epsilon`, in the target's units, have no penalty.

    The parameters and fitted attributes are those of scikit-learn's SVR, plus `kkt_gap_` and `model_`.
    """

    C: float = 1.0
    epsilon: float = 0.1


@dataclass(kw_only=True, eq=False, repr=False)
class NuSVR(BaseSVR):
    """Nu-support vector regression. `nu` is an upper bound on the fraction of rows outside the tube.

    The parameters and fitted attributes are those of scikit-learn's NuSVR, plus `kkt_gap_` and `model_`.
    """

    nu: float = 0.5
    C: float = 1.0
