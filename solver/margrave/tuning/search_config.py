"""The search configuration, validated before any data is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from margrave.dataset import Dataset
from margrave.dataset.class_weights import is_imbalanced, sum_weights_by_class
from margrave.dataset.splits import is_forward
from margrave.errors import InputError
from margrave.metrics.scorers import Metric, check_metric_name, resolve_metric
from margrave.model.parts import RecordedSearch
from margrave.training.fit_options import FitOptions
from margrave.training.threshold import apply_positive_class
from margrave.tuning.novelty import convert_to_binary_task
from margrave.tuning.parameter_grid import AXES, AxisValues, Candidate, is_list_like, validate_axis_values
from margrave.tuning.relevance import can_weight_columns
from margrave.tuning.trend import find_trend_column

# These metrics weight all rows equally, so class weights would lower them, as they do probability metrics.
_ROW_AVERAGED_SUFFIXES = ("_micro", "_weighted")
_MILD_IMBALANCE_RATIO = 1.5
_SQUARED_ERROR_METRICS = ("r2", "neg_mean_squared_error", "neg_root_mean_squared_error")


class ScoringConfig(NamedTuple):
    """How candidates are fitted and scored on one dataset."""

    fit_options: FitOptions
    metric: Metric
    uses_loose_tol: bool = False  # whether fold fits may use a larger tol than the final fit
    # whether a threshold or linear calibration is fitted to the out-of-fold decision values
    fits_adjustment: bool = False
    scores_after_adjustment: bool = False  # whether the metric is computed after that adjustment
    positive_index: int | None = None


@dataclass(frozen=True)
class SearchConfig:
    fit_options: FitOptions  # all options except the search axes
    axis_values: AxisValues  # the specified axes
    list_axes: tuple[str, ...]  # axes specified as lists, which the result reports
    folds: Any = 5
    metric: str | None = None
    # If set, the only candidate is the one that this search selected, and `fit_options` holds its options.
    recorded_search: RecordedSearch | None = None

    @classmethod
    def from_options(
        cls, options: Mapping[str, Any], folds: Any = 5, metric: str | None = None
    ) -> SearchConfig:
        """Build from `FitOptions` keywords, where each of `AXES` may be a list."""
        values = validate_axis_values(options)
        fit_options = FitOptions(**{name: value for name, value in options.items() if name not in AXES})
        check_metric_name(metric)
        return cls(
            fit_options, values, tuple(name for name in values if is_list_like(options[name])), folds, metric
        )

    @classmethod
    def from_recorded_search(cls, fit_options: FitOptions, search: RecordedSearch) -> SearchConfig:
        """Build a search with one candidate, which estimates its relevance and adjustment as `search` did."""
        values = validate_axis_values({name: getattr(fit_options, name) for name in AXES})
        return cls(fit_options, values, (), search.folds or cls.folds, search.metric, search)

    def apply_recorded_choices(self, candidate: Candidate, dataset: Dataset) -> Candidate:
        """Return `candidate` with the choices of `recorded_search` that are not on the grid's axes."""
        if (search := self.recorded_search) is None:
            return candidate
        return candidate._replace(
            skew=self.fit_options.skew,
            relevance_iterations=search.relevance_iterations if can_weight_columns(dataset.encoder) else None,
            trend=search.trend if find_trend_column(dataset) is not None else None,
        )

    @property
    def scores_as_automatic(self) -> bool:
        """Whether this is an automatic search, or the refit of one."""
        return self.recorded_search.is_automatic if self.recorded_search else self.is_automatic

    @property
    def is_automatic(self) -> bool:
        return not (self.list_axes or self.axis_values.keys() & {"kernel", "C", "gamma"})

    @property
    def can_tune_skew(self) -> bool:
        return self.is_automatic and self.fit_options.skew is None and self.fit_options.scale != "none"

    def resolve_scoring(self, dataset: Dataset) -> ScoringConfig:
        if dataset.task == "novelty":
            metric = resolve_metric(convert_to_binary_task(dataset), self.metric or "roc_auc", 1)
            if metric.response_type == "probabilities":
                raise InputError(
                    f"The metric {metric.name} requires probabilities, which a novelty model lacks. Use roc_auc."
                )
            fit_options = replace(
                self.fit_options, positive=None, threshold=self.fit_options.threshold or "auto", max_time=None
            )
            return ScoringConfig(fit_options, metric)
        metric = resolve_metric(
            dataset, self.metric or self._select_automatic_metric(dataset), self.fit_options.positive
        )
        is_automatic = self.scores_as_automatic
        fit_options = replace(self._resolve_imbalance_options(dataset, metric), max_time=None)
        fit_options = replace(
            fit_options, probability=fit_options.probability or metric.response_type == "probabilities"
        )
        uses_loose_tol = is_automatic and fit_options.tol >= FitOptions.tol and "nu" not in self.axis_values
        if not dataset.classes:
            # The residuals of forward folds reflect the drift in their own periods, which does not carry over.
            fits_adjustment = (
                is_automatic and metric.name in _SQUARED_ERROR_METRICS and not is_forward(dataset.split)
            )
            return ScoringConfig(fit_options, metric, uses_loose_tol, fits_adjustment, fits_adjustment)
        present_classes = [dataset.classes[index] for index in sum_weights_by_class(dataset).nonzero()[0]]
        if fit_options.threshold != "auto" or len(present_classes) != 2:
            return ScoringConfig(fit_options, metric, uses_loose_tol)
        # An implicit threshold does not affect the scores of a user-specified grid, so that they match
        # scikit-learn's.
        is_threshold_requested = is_automatic or self.fit_options.threshold == "auto"
        scores_after_adjustment = (
            is_threshold_requested and metric.response_type == "outcomes" and len(dataset.classes) == 2
        )
        fit_options, positive_index = (
            replace(fit_options, threshold=None),
            present_classes.index(fit_options.positive),
        )
        return ScoringConfig(
            fit_options, metric, uses_loose_tol, True, scores_after_adjustment, positive_index
        )

    def _select_automatic_metric(self, dataset: Dataset) -> str | None:
        """Return "roc_auc" for an automatic binary search on mildly imbalanced classes, else None.

        With so many candidates, accuracy misleads at a lower imbalance ratio than usual.
        """
        if not self.scores_as_automatic or len(dataset.classes or ()) != 2:
            return None
        totals = sum_weights_by_class(dataset)
        return "roc_auc" if totals.max() >= _MILD_IMBALANCE_RATIO * totals.min() else None

    def _resolve_imbalance_options(self, dataset: Dataset, metric: Metric) -> FitOptions:
        """Enable class weights and a threshold for imbalanced classes, if options and `metric` allow."""
        fit_options = apply_positive_class(self.fit_options, dataset)
        if not dataset.classes or self.recorded_search:
            return fit_options
        totals = sum_weights_by_class(dataset)
        weights_rows_equally = (
            metric.name == "accuracy"
            or metric.name.endswith(_ROW_AVERAGED_SUFFIXES)
            or metric.response_type == "probabilities"
        )
        # Without class weights, an automatic search by AUC may select a candidate that predicts a single
        # class.
        needs_class_weights = is_imbalanced(totals) or (
            self.is_automatic and metric.response_type == "decisions"
        )
        if needs_class_weights and fit_options.class_weight in (None, "auto") and not weights_rows_equally:
            fit_options = replace(fit_options, class_weight="balanced")
        needs_threshold = is_imbalanced(totals) and (
            metric.response_type != "outcomes" or metric.name == "f1"
        )
        if needs_threshold and fit_options.threshold is None and np.count_nonzero(totals) == 2:
            fit_options = replace(fit_options, threshold="auto")
        return fit_options
