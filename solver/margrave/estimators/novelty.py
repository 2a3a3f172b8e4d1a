"""OneClassSVM."""

from dataclasses import dataclass
from typing import Any, Self

from sklearn.base import OutlierMixin

from margrave.arrays import Array, Floats
from margrave.estimators.base import BaseSVM


@dataclass(kw_only=True, eq=False, repr=False)
class OneClassSVM(OutlierMixin, BaseSVM):
    """Novelty detection. `nu` is an upper bound on the fraction of training rows predicted as outliers.

    The parameters and fitted attributes are those of scikit-learn's OneClassSVM, plus `kkt_gap_` and
    `model_`.
    """

    _task = "novelty"

    nu: float = 0.5

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Estimate the support of the distribution of `X`. `y` is ignored."""
        return super().fit(X, None, sample_weight)

    def predict(self, X: Any) -> Array:
        """Return 1 for inliers, including rows on the boundary, and -1 for outliers."""
        return self._predict_outcomes(X)

    def decision_function(self, X: Any) -> Floats:
        """Return the decision values, which are negative for outliers."""
        return self._compute_decision_values(X)

    def score_samples(self, X: Any) -> Floats:
        """Return the decision values plus `offset_`."""
        return self.decision_function(X) + self.offset_

    @property
    def offset_(self) -> Floats:
        """The value of `score_samples` on the decision boundary."""
        return -self.intercept_
