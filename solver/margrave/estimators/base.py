"""The base class of the five estimators: `fit`, scoring and the fitted attributes."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from margrave.arrays import Array, Floats, Matrix
from margrave.choices import GammaChoice, KernelChoice
from margrave.dataset import Dataset
from margrave.errors import InputError
from margrave.estimators.callable_kernel import CallableKernelModel, KernelFunction, compute_kernel_matrix
from margrave.estimators.layout import Layout
from margrave.estimators.parameters import (
    build_fit_options,
    build_resource_limits,
    is_precomputed_or_callable,
)
from margrave.estimators.validation import (
    try_fast_encode,
    validate_prediction_rows,
    validate_sample_weight,
    validate_training_data,
)
from margrave.model import Encoder, Model, get_fields, get_scorer
from margrave.model.decision_rule import Output
from margrave.model.parts import Task
from margrave.model.scorer import Scorer, ScoreResult
from margrave.training.model_assembly import FitResult
from margrave.training.pipeline import solve_and_assemble
from margrave.training.preprocessing import TrainingData, prepare_training_data

# scikit-learn's exact message, which users' warning filters match.
_ITERATION_WARNING = (
    "Solver terminated early (max_iter={}).  "
    "Consider pre-processing your data with StandardScaler or MinMaxScaler. "
)


@dataclass(kw_only=True, eq=False, repr=False)
class BaseSVM(BaseEstimator):
    """Base estimator whose dataclass fields are the constructor parameters.

    Subclasses add parameters, validate the targets, and define the prediction methods.
    """

    _task: ClassVar[Task]
    kernel: KernelChoice | Literal["precomputed"] | KernelFunction = "rbf"
    degree: int = 3
    gamma: float | GammaChoice = "scale"
    coef0: float = 0.0
    tol: float = 1e-3
    shrinking: bool = True
    cache_size: float = 200
    verbose: bool | int = False
    max_iter: int = -1

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = self.kernel != "precomputed"
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_layout")

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "_layout" in state:
            state["_fitted"] = state.pop("_layout").to_state()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(
            {name: value for name, value in state.items() if name not in ("_fitted", "model_")}
        )
        if "_fitted" in state:
            self._layout = Layout.from_state(**state["_fitted"])

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model, and return the estimator.

        Args:
            X: Training rows or, with kernel="precomputed", their square kernel matrix.
            y: Targets of shape (row_count,).
            sample_weight: Row weights. A weight of 2 counts a row twice, and 0 excludes it.
        """
        self.__dict__.pop("_layout", None)
        fit_options, is_precomputed = build_fit_options(vars(self)), is_precomputed_or_callable(self.kernel)
        matrix, encoder, y = self._validate_fit_input(X, y)
        weights = validate_sample_weight(sample_weight, matrix.shape)
        dataset, labels = self._attach_targets(Dataset(matrix, encoder, self._task, None, weights=weights), y)
        class_weight, classes = fit_options.class_weight, dataset.classes or ()
        if isinstance(class_weight, dict) and all(label in class_weight for label in classes):
            # Every class has a weight, so other keys are classes absent from this fold rather than typos.
            fit_options = replace(fit_options, class_weight={label: class_weight[label] for label in classes})
        training_data = prepare_training_data(dataset, fit_options, impute=False, precomputed=is_precomputed)
        limits = build_resource_limits(fit_options, self.max_iter)
        result, _ = solve_and_assemble(dataset, training_data, fit_options, limits)
        if callable(self.kernel):
            model_fields = get_fields(result.model)
            result = replace(
                result, model=CallableKernelModel(**model_fields, function=self.kernel, training_rows=X)
            )

        shape = matrix.shape[0], encoder.input_width
        self.shape_fit_ = getattr(X, "shape", shape[:1]) if callable(self.kernel) else shape
        self.support_ = result.support.astype(np.int32)
        self.fit_status_ = int(result.failure_message is not None)
        self.kkt_gap_ = result.model.summary.kkt_gap
        # Report at least one iteration: an initially optimal problem still has one convergence check.
        iteration_counts = np.clip(result.iteration_counts, 1, 2**31 - 1).astype(np.int32)
        self.n_iter_ = iteration_counts if self._task == "classify" else int(iteration_counts[0])
        self._set_class_attributes(dataset, training_data, labels)
        self._layout = Layout(result, is_precomputed)
        self._report_fit_status(result)
        return self

    @property
    def model_(self) -> Model:
        """The underlying `Model`, which can be saved and served."""
        return self._get_fitted_layout().model

    @property
    def support_vectors_(self) -> Any:
        """The support vectors, in the order of `support_`; empty for a precomputed or callable kernel."""
        return self._get_fitted_layout().support_vectors

    @property
    def n_support_(self) -> Array:
        """The support vector count per class, or a single count for regression and novelty detection."""
        return self._get_fitted_layout().n_support

    @property
    def dual_coef_(self) -> Any:
        """The signed dual coefficients, of shape (class_count - 1, vector_count); one row without classes."""
        return self._get_fitted_layout().dual_coef

    @property
    def intercept_(self) -> Floats:
        """The intercept of each decision function."""
        return self._get_fitted_layout().intercept

    @property
    def coef_(self) -> Any:
        """For the linear kernel, each decision function's weight vector."""
        if self.kernel != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        return self._get_fitted_layout().coef

    @property
    def _gamma(self) -> float:
        """The value that gamma="scale" resolved to. scikit-learn also exposes it only by this name."""
        return self.model_.kernel.gamma

    def _attach_targets(self, dataset: Dataset, y: Any) -> tuple[Dataset, Any]:
        """Return `dataset` with targets `y`, and a classifier's distinct labels in their own dtype."""
        return dataset, None

    def _set_class_attributes(self, dataset: Dataset, training_data: TrainingData, labels: Any) -> None:
        pass

    def _validate_fit_input(self, X: Any, y: Any) -> tuple[Matrix, Encoder, Any]:
        if callable(self.kernel):
            check_consistent_length(X, y)
            for name in "n_features_in_", "feature_names_in_":
                self.__dict__.pop(name, None)
            kernel_matrix = compute_kernel_matrix(self.kernel, X, X)
            return kernel_matrix, Encoder.create_numeric(len(kernel_matrix)), y
        if self.kernel == "precomputed" and issparse(X):
            raise TypeError("Sparse precomputed kernels are not supported. Pass a dense array.")
        matrix, encoder, y = validate_training_data(self, X, y, supervised=self._task != "novelty")
        if self.kernel == "precomputed" and matrix.shape[0] != matrix.shape[1]:
            raise InputError(
                "Precomputed matrix must be a square matrix. Input is a {}x{} matrix.".format(*matrix.shape)
            )
        return matrix, encoder, y

    def _report_fit_status(self, result: FitResult) -> None:
        """Print a summary if `verbose`, and issue a `ConvergenceWarning` if the fit did not converge."""
        if self.verbose:
            print(
                f"[Margrave] {result.model.summary.formulation}: {len(self.support_)} support vectors, "
                f"{result.iteration_counts.sum()} iterations, KKT gap {self.kkt_gap_:.3g}"
            )
        if result.failure_message:
            reached_max_iter = 0 <= self.max_iter <= result.iteration_counts.max()
            prefix = _ITERATION_WARNING.format(self.max_iter) if reached_max_iter else ""
            warnings.warn(f"{prefix}The fit has {result.failure_message}", ConvergenceWarning, stacklevel=3)

    def _get_fitted_layout(self) -> Layout:
        if not hasattr(self, "_layout"):
            check_is_fitted(self)
        return self._layout

    def _try_fast_margins(self, model: Model, scorer: Scorer, X: Any) -> Floats | None:
        """Return the margins without scikit-learn's validation, or None if the fast path does not apply."""
        # An estimator fitted with feature names needs validation, which warns about rows without names.
        if model.encoder.named or type(model) is CallableKernelModel:
            return None
        return scorer.try_fast_margins(X)

    def _compute_output(self, X: Any, output: Output) -> ScoreResult:
        model = self.model_
        if type(model) is not CallableKernelModel:
            with suppress(InputError):
                if encoded_rows := try_fast_encode(X, model.encoder):
                    return model.score(encoded_rows, (output,), count_out_of_support=False)
            X = validate_prediction_rows(self, X)
        return model.score(X, (output,), count_out_of_support=False)

    def _compute_decision_values(self, X: Any) -> Floats:
        model = self.model_
        scorer = get_scorer(model)
        if (margins := self._try_fast_margins(model, scorer, X)) is not None:
            return scorer.rule.compute_decisions(margins)
        return self._compute_output(X, "decision").arrays[0]

    def _predict_outcomes(self, X: Any) -> Any:
        model = self.model_
        scorer = get_scorer(model)
        if (margins := self._try_fast_margins(model, scorer, X)) is not None:
            return scorer.rule.compute_outcomes(margins)
        return self._compute_output(X, "predict").outcomes
