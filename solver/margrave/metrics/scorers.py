"""Scorers for model selection, looked up by their scikit-learn names."""

import math
import re
import warnings
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Indices
from margrave.dataset import Dataset
from margrave.dataset.class_weights import is_imbalanced, resolve_positive_class, sum_weights_by_class
from margrave.errors import InputError
from margrave.formatting import format_value
from margrave.metrics import formulas
from margrave.metrics.formulas import RATIO_METRICS
from margrave.model.parts import Task

ScoreFunction = Callable[[Array, Array, Floats], float]
ResponseType = Literal["outcomes", "decisions", "probabilities"]

_BINARY_METRICS = {*RATIO_METRICS, "roc_auc", "positive_likelihood_ratio", "neg_negative_likelihood_ratio"}
_UNWEIGHTED_METRIC_PATTERN = re.compile(
    "max_error|mutual_info|rand_score|homogeneity|completeness|v_measure|fowlkes"
)
# Common abbreviations, and the scorer that an error suggests for each. They are not aliases.
_EQUIVALENT_METRICS = {
    "rmse": "neg_root_mean_squared_error",
    "mse": "neg_mean_squared_error",
    "mae": "neg_mean_absolute_error",
    "mape": "neg_mean_absolute_percentage_error",
    "msle": "neg_mean_squared_log_error",
    "rmsle": "neg_root_mean_squared_log_error",
    "auc": "roc_auc",
    "auroc": "roc_auc",
    "pr_auc": "average_precision",
    "logloss": "neg_log_loss",
    "brier": "neg_brier_score",
    "mcc": "matthews_corrcoef",
    "acc": "accuracy",
}
# (response type, scikit-learn function, sign) of metrics that need `labels`, because y_true may lack a class.
_METRICS_NEEDING_LABELS: dict[str, tuple[ResponseType, str, int]] = {
    "neg_brier_score": ("probabilities", "brier_score_loss", -1),
    "d2_log_loss_score": ("probabilities", "d2_log_loss_score", 1),
    "d2_brier_score": ("probabilities", "d2_brier_score", 1),
    "top_k_accuracy": ("decisions", "top_k_accuracy_score", 1),
}


class Metric(NamedTuple):
    """A scorer for which higher is better. Decisions and probabilities have one column per dataset class."""

    name: str
    response_type: ResponseType
    formula: ScoreFunction

    def score(self, y_true: Array, response: Array, sample_weight: Floats) -> float:
        """Return the score, or NaN if it is undefined."""
        try:
            with np.errstate(all="ignore"):
                score = float(self.formula(y_true, response, sample_weight))
        except ValueError:
            return math.nan
        return score if math.isfinite(score) else math.nan

    def is_defined(self, y_true: Array, sample_weight: Floats, class_count: int) -> bool:
        """Return whether `y_true` has a defined score, given correct classes or positive predictions."""
        response = y_true if class_count else np.abs(y_true) + 1
        if self.response_type != "outcomes":
            response = (y_true[:, None] == np.arange(class_count)).astype(np.float64)
        with warnings.catch_warnings(action="ignore"):
            return not math.isnan(self.score(y_true, response, sample_weight))


def _negate_score(formula: ScoreFunction, y_true: Array, response: Array, sample_weight: Floats) -> float:
    return -formula(y_true, response, sample_weight)


def _average_auc_over_classes(
    compute_auc: ScoreFunction,
    classes: list[int] | None,
    y_true: Indices,
    y_score: Floats,
    sample_weight: Floats,
) -> float:
    """Return the mean one-vs-rest `compute_auc` over `classes`, or over those in `y_true` if None."""
    return fmean(
        compute_auc(y_true == class_index, y_score[:, class_index], sample_weight)
        for class_index in classes or np.unique(y_true)
    )


def _call_sklearn_metric(
    function_name: str, sign: int, y_true: Indices, y_score: Floats, sample_weight: Floats
) -> float:
    from sklearn import metrics

    labels = np.arange(y_score.shape[1])
    response = y_score[:, 1] if len(labels) == 2 else y_score
    label_kwargs = (
        {"pos_label": 1} if function_name == "brier_score_loss" and len(labels) == 2 else {"labels": labels}
    )
    return sign * getattr(metrics, function_name)(
        y_true, response, sample_weight=sample_weight, **label_kwargs
    )


def _call_sklearn_scorer(name: str, y_true: Array, y_pred: Array, sample_weight: Floats) -> float:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.metrics import get_scorer

    class IdentityRegressor(RegressorMixin, BaseEstimator):
        def predict(self, X: Array) -> Array:
            return X

    weight_kwargs = (
        {}
        if _UNWEIGHTED_METRIC_PATTERN.search(name) or not np.ptp(sample_weight)
        else {"sample_weight": sample_weight}
    )
    return get_scorer(name)(IdentityRegressor(), y_pred, y_true, **weight_kwargs)


def _build_scorer_table(positive_index: int | None) -> dict[str, tuple[ResponseType, ScoreFunction]]:
    """Return the built-in scorers by name. `positive_index` is None for more than two classes."""
    class_index = 1 if positive_index is None else positive_index
    auc_classes = None if positive_index is None else [positive_index]
    prediction_metrics: dict[str, ScoreFunction] = {
        "accuracy": formulas.compute_accuracy,
        "balanced_accuracy": formulas.compute_balanced_accuracy,
        "positive_likelihood_ratio": partial(formulas.compute_likelihood_ratio, class_index, class_index),
        "neg_negative_likelihood_ratio": partial(
            _negate_score, partial(formulas.compute_likelihood_ratio, class_index, 1 - class_index)
        ),
        "r2": formulas.compute_r2,
        "neg_mean_squared_error": partial(_negate_score, formulas.compute_mse),
        "neg_root_mean_squared_error": partial(_negate_score, formulas.compute_rmse),
        "neg_mean_absolute_error": partial(_negate_score, formulas.compute_mae),
    }
    for name in RATIO_METRICS:
        prediction_metrics[name] = partial(formulas.compute_ratio_metric, name, class_index)
        for average in "macro", "micro", "weighted":
            prediction_metrics[f"{name}_{average}"] = partial(formulas.compute_ratio_metric, name, average)
    scorers: dict[str, tuple[ResponseType, ScoreFunction]] = {
        name: ("outcomes", formula) for name, formula in prediction_metrics.items()
    }
    for suffix in "ovr", "ovo", "ovr_weighted", "ovo_weighted":
        compute_auc = partial(formulas.compute_multiclass_roc_auc, "ovo" in suffix, "weighted" in suffix)
        scorers[f"roc_auc_{suffix}"] = "probabilities", compute_auc
    for name, (response_type, function_name, sign) in _METRICS_NEEDING_LABELS.items():
        scorers[name] = response_type, partial(_call_sklearn_metric, function_name, sign)
    return scorers | {
        "roc_auc": ("decisions", partial(_average_auc_over_classes, formulas.compute_roc_auc, auc_classes)),
        "average_precision": (
            "decisions",
            partial(_average_auc_over_classes, formulas.compute_average_precision, auc_classes),
        ),
        "neg_log_loss": ("probabilities", partial(_negate_score, formulas.compute_log_loss)),
    }


def _is_regression_metric(name: str) -> bool:
    return name in ("r2", "explained_variance") or "_error" in name or name.endswith("_deviance")


def check_metric_name(name: str | None) -> None:
    """Raise InputError if `name` is not a scorer's name. Built-in names do not import scikit-learn."""
    if name is None or name in list(_build_scorer_table(None).keys() - _METRICS_NEEDING_LABELS.keys()):
        return
    if equivalent := _EQUIVALENT_METRICS.get(str(name).lower()):
        raise InputError(f"There is no metric {format_value(name)}. Use {equivalent} instead.")
    from sklearn.metrics import get_scorer_names

    valid_names = [scorer_name for scorer_name in get_scorer_names() if not scorer_name.endswith("_samples")]
    if name not in valid_names:
        suggestions = get_close_matches(str(name), valid_names, cutoff=0.5) or ["accuracy", "f1_macro", "r2"]
        raise InputError(
            f"There is no metric {format_value(name)}. Use a scikit-learn scorer name, such as "
            f"{', '.join(suggestions)}."
        )


def get_default_metric(task: Task, class_totals: Array) -> str:
    """Return the default metric's name, avoiding accuracy for imbalanced classes, where it misleads."""
    if task != "classify":
        return "r2" if task == "regress" else "roc_auc"
    if not is_imbalanced(class_totals):
        return "accuracy"
    return "roc_auc" if len(class_totals) == 2 else "balanced_accuracy"


def resolve_metric(dataset: Dataset, name: str | None = None, positive: Any = None) -> Metric:
    """Return the metric `name`, or the default one. Raise InputError if it does not apply to `dataset`."""
    check_metric_name(name)
    classes = dataset.classes or ()
    class_totals = sum_weights_by_class(dataset) if classes else np.zeros(0)
    default_name = get_default_metric(dataset.task, class_totals)
    name = name or default_name
    if _is_regression_metric(name) != (dataset.task == "regress"):
        raise InputError(
            f"The metric {name} does not apply to the task {dataset.task}. "
            f"Use another metric, such as {default_name}, or set --task."
        )
    if name in _BINARY_METRICS and len(classes) > 2:
        alternative = (
            "roc_auc_ovr" if name == "roc_auc" else f"{name if name in RATIO_METRICS else 'f1'}_macro"
        )
        raise InputError(
            f"The metric {name} requires two classes, and the target has {len(classes)}. Use {alternative}."
        )
    if name == "top_k_accuracy" and len(classes) == 2:
        raise InputError("The metric top_k_accuracy is always 1 with two classes. Use accuracy.")
    positive_label = resolve_positive_class(positive, classes, class_totals) if len(classes) == 2 else None
    is_positive_ambiguous = (
        positive_label is not None and positive is None and not is_imbalanced(class_totals)
    )
    if is_positive_ambiguous and 1 in classes and "likelihood" not in name:
        positive_label = 1  # as in scikit-learn
    scorers = _build_scorer_table(None if positive_label is None else classes.index(positive_label))
    return Metric(name, *scorers.get(name, ("outcomes", partial(_call_sklearn_scorer, name))))
