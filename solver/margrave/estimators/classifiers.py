"""SVC and NuSVC."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import column_or_1d
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from margrave.arrays import Array, Floats
from margrave.dataset import Dataset
from margrave.errors import InputError
from margrave.estimators.base import BaseSVM
from margrave.estimators.parameters import is_probability_enabled
from margrave.training.preprocessing import TrainingData


def _encode_labels(y: Any) -> tuple[Array, Array]:
    """Return the sorted distinct labels, and each row's index into them."""
    if type(y) is np.ndarray and y.ndim == 1 and len(y) and y.dtype.kind in "iubfU":
        sorted_labels = np.sort(y)  # much faster than np.unique's argsort or hash table
        labels = sorted_labels[np.append(True, sorted_labels[1:] != sorted_labels[:-1])]
        class_indices = labels.searchsorted(y)
        # scikit-learn rejects non-integer labels, and warns if there are more classes than half the rows.
        if 2 * len(labels) <= len(y) and (y.dtype.kind != "f" or (labels % 1 == 0).all()):
            return labels, class_indices
    y = column_or_1d(y, warn=True)
    check_classification_targets(y)
    return np.unique(y, return_inverse=True)


@dataclass(kw_only=True, eq=False, repr=False)
class BaseSVC(ClassifierMixin, BaseSVM):
    _task = "classify"
    probability: bool = False
    class_weight: dict[Any, float] | Literal["balanced"] | None = None
    decision_function_shape: Literal["ovr", "ovo"] = "ovr"
    break_ties: bool = False
    random_state: int | np.random.RandomState | None = None

    def predict(self, X: Any) -> Array:
        """Predict the class with the most votes; ties go to the larger summed margin."""
        if self.break_ties and self.decision_function_shape == "ovo":
            self._get_fitted_layout()
            raise InputError("break_ties must be False when decision_function_shape is 'ovo'")
        # Predict before reading `classes_`, so that an unfitted estimator raises NotFittedError.
        outcomes = self._predict_outcomes(X)
        return self.classes_[outcomes]

    def decision_function(self, X: Any) -> Floats:
        """Return the decision values.

        For two classes there is one per row, positive for the second class. Otherwise there is one column per
        class or, with decision_function_shape="ovo", per class pair.
        """
        if self.decision_function_shape == "ovo":
            return np.ascontiguousarray(self._compute_output(X, "pairwise").arrays[0])
        return self._compute_decision_values(X)

    def _check_probability_enabled(self) -> bool:
        if not is_probability_enabled(self.probability):
            raise AttributeError("predict_proba is not available when probability=False")
        return True

    @available_if(_check_probability_enabled)
    def predict_proba(self, X: Any) -> Floats:
        """Return probabilities of shape (row_count, class_count), in the order of `classes_`."""
        if self.model_.platt is None:
            raise NotFittedError("predict_proba is not available when fitted with probability=False")
        return self._compute_output(X, "probabilities").arrays[0]

    @available_if(_check_probability_enabled)
    def predict_log_proba(self, X: Any) -> Floats:
        """Return the logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    @property
    def probA_(self) -> Floats:
        """The Platt scaling slopes, with LIBSVM's signs; empty without probabilities."""
        return self._get_fitted_layout().platt[0]

    @property
    def probB_(self) -> Floats:
        """The Platt scaling intercepts, with LIBSVM's signs; empty without probabilities."""
        return self._get_fitted_layout().platt[1]

    def _attach_targets(self, dataset: Dataset, y: Any) -> tuple[Dataset, Array]:
        labels, class_indices = _encode_labels(y)
        if len(labels) < 2:
            raise InputError(f"The number of classes has to be greater than one; got {len(labels)} class")
        if dataset.weights is not None and np.count_nonzero(np.bincount(class_indices, dataset.weights)) < 2:
            raise InputError(
                "Invalid input - all samples with positive weights belong to the same class. "
                "sample_weight must be positive in at least two classes."
            )
        # A model file stores labels as numbers, booleans or strings.
        serializable_labels = labels if labels.dtype.kind in "iubfU" else labels.astype(str)
        return replace(dataset, targets=class_indices, classes=tuple(serializable_labels.tolist())), labels

    def _set_class_attributes(self, dataset: Dataset, training_data: TrainingData, labels: Array) -> None:
        fitted_classes = set(training_data.classes or ())
        self.classes_ = labels[[label in fitted_classes for label in dataset.classes or ()]]
        self.class_weight_ = training_data.class_weights


@dataclass(kw_only=True, eq=False, repr=False)
class SVC(BaseSVC):
    """C-support vector classification. `C` is the penalty on margin violations; inf gives a hard margin.

    The parameters and fitted attributes are those of scikit-learn's SVC. In addition, `kkt_gap_` is the
    final KKT gap, and `model_` is the `Model` to save and serve.
    """

    C: float = 1.0


@dataclass(kw_only=True, eq=False, repr=False)
class NuSVC(BaseSVC):
    """Nu-support vector classification. `nu` is an upper bound on the fraction of margin errors.

    The parameters and fitted attributes are those of scikit-learn's NuSVC, plus `kkt_gap_` and `model_`.
    """

    nu: float = 0.5
