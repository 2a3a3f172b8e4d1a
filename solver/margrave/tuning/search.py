"""Select hyperparameters by cross-validation, and refit the best candidate to all rows."""

import math
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
from msgspec import structs

from margrave.dataset import Dataset
from margrave.dataset.splits import Fold, is_forward, make_folds, remove_time_order, resolve_split
from margrave.errors import InputError, NotConvergedError
from margrave.evaluation.evaluator import Evaluation, attach_scores
from margrave.model import Model
from margrave.model.parts import CrossValidation, Validation
from margrave.parallel.runner import ClusterError, Runner
from margrave.parallel.thread_runner import ThreadRunner
from margrave.training.fit_options import FitOptions
from margrave.training.model_assembly import create_limits
from margrave.training.preprocessing import prepare_training_data
from margrave.tuning.automatic_search import AutomaticSearch
from margrave.tuning.cross_validation import CandidateResult, CrossValidator, SearchProgressCallback
from margrave.tuning.fold_filter import exclude_rare_classes, filter_valid_folds, find_fold_defect
from margrave.tuning.grid_search import GridSearch
from margrave.tuning.novelty import make_novelty_folds
from margrave.tuning.out_of_fold import evaluate_out_of_fold
from margrave.tuning.parameter_grid import ParameterGrid
from margrave.tuning.refit import RefitConfig
from margrave.tuning.reporting import (
    build_candidate_records,
    generate_accuracy_notes,
    generate_search_notes,
    get_reported_options,
    get_tuned_options,
)
from margrave.tuning.search_config import ScoringConfig, SearchConfig
from margrave.tuning.search_context import SearchContext
from margrave.tuning.trend import find_trend_column

# This many validation rows suffice to rank candidates, so an automatic search on more data uses only some
# folds.
_TARGET_VALIDATION_ROWS, _MIN_FOLDS = 20_000, 2


@dataclass(frozen=True, eq=False)
class SearchResult:
    """The result of a hyperparameter search.

    Attributes:
        model: The model with the `best` options, fitted to all rows.
        best: The best candidate's options.
        best_score: Its mean cross-validation score.
        metric: The scikit-learn name of the metric.
        notes: Remarks on how the search ran.
        cells: One record per candidate, best first.
    """

    model: Model
    best: dict[str, Any]
    best_score: float
    metric: str
    notes: tuple[str, ...]
    cells: list[dict[str, Any]] = field(repr=False)
    # Pickles store the following fields by name, so renaming one needs a migration.
    _dataset: Dataset = field(repr=False)
    _recipe: RefitConfig = field(repr=False)
    _space: SearchContext = field(repr=False)
    _outcome: CandidateResult = field(repr=False)
    _evaluation: Evaluation = field(repr=False)

    @property
    def fit_options(self) -> FitOptions:
        """The best options, as `FitOptions` for a single fit."""
        has_threshold = self._space.scoring.positive_index is not None
        return (
            replace(self._recipe.fit_options, threshold="auto") if has_threshold else self._recipe.fit_options
        )

    def out_of_fold(self) -> Evaluation:
        """Return the evaluation of the best candidate's pooled out-of-fold predictions."""
        if self.model.platt is None or self._evaluation.answers.probabilities is not None:
            return self._evaluation
        context = SearchContext(self._space.dataset, self._space.folds, self._space.scoring, probability=True)
        return evaluate_out_of_fold(
            context, self._outcome, ThreadRunner(context.fit_options.threads), self._dataset.matrix.shape[0]
        )[1]

    def refit(self, dataset: Dataset) -> Model:
        """Fit the selected options, relevance and threshold to `dataset`, which must have the same schema.

        A novelty model is returned unchanged: it was fitted to normal rows only, and `dataset` may contain
        anomalies.
        """
        if dataset is self._dataset or dataset.task == "novelty":
            return self.model
        return self._recipe.fit_model(dataset, ThreadRunner(self._recipe.fit_options.threads))


def _refit_best_candidate(
    search: GridSearch, dataset: Dataset, scoring: ScoringConfig, runner: Runner
) -> tuple[CandidateResult, RefitConfig, Model]:
    """Refit the best candidate that succeeds on all rows. Record those that fail in `search.results`."""
    for result in search.rank_results():
        try:
            refit_config = RefitConfig.from_candidate(result.candidate, dataset, scoring.fit_options)
            return result, refit_config, refit_config.fit_model(dataset, runner)
        except ClusterError:
            raise
        except InputError as error:
            search.results[result.candidate] = CandidateResult(
                result.candidate, 1.0, "infeasible", str(error)
            )
        except NotConvergedError as error:
            search.results[result.candidate] = CandidateResult(
                result.candidate, 1.0, "not converged", str(error)
            )
    failures = {result.status: result.reason for result in search.results.values()}
    if "out of time" in failures:
        raise NotConvergedError(
            "not converged: the time limit was reached before any candidate finished; increase max_time"
        )
    if "not converged" in failures:
        raise NotConvergedError(f"No candidate could be fitted; {failures['not converged']}")
    raise InputError(f"No candidate could be fitted: {next(iter(failures.values()))}")


def _limit_fold_count(
    dataset: Dataset, folds: list[Fold], config: SearchConfig, notes: list[str]
) -> list[Fold]:
    required_count = max(_MIN_FOLDS, math.ceil(_TARGET_VALIDATION_ROWS / len(folds[0].validation)))
    if (
        config.scores_as_automatic
        and isinstance(config.folds, int)
        and config.folds == SearchConfig.folds
        and required_count < len(folds)
    ):
        notes.append(f"Used {required_count} of the {len(folds)} folds, which have enough validation rows.")
        return folds[-required_count:] if is_forward(dataset.split) else folds[:required_count]
    return folds


def _run_search(
    dataset: Dataset,
    config: SearchConfig,
    runner: Runner,
    on_progress: SearchProgressCallback | None,
    notes: list[str],
) -> tuple[Dataset, SearchContext, GridSearch]:
    """Run the search, and return the dataset for the final refit, the context and the finished search."""
    limits, fit_options, evaluation_dataset = create_limits(config.fit_options), config.fit_options, dataset
    if dataset.task == "novelty":
        dataset, evaluation_dataset, folds = make_novelty_folds(
            dataset, config.folds, fit_options.positive, fit_options.seed, notes
        )
    scoring = config.resolve_scoring(evaluation_dataset)
    kernel = (
        "laplacian" if config.is_automatic or "laplacian" in config.axis_values.get("kernel", ()) else "rbf"
    )
    skew = config.can_tune_skew or fit_options.skew
    full_data = prepare_training_data(dataset, replace(scoring.fit_options, kernel=kernel, skew=skew))
    weighted_indices = (
        full_data.row_indices
        if evaluation_dataset is dataset
        else np.flatnonzero(evaluation_dataset.get_sample_weights())
    )
    if dataset.task != "novelty":
        if isinstance(config.folds, Integral):

            def is_usable(fold: Fold) -> bool:
                return find_fold_defect(evaluation_dataset, weighted_indices, fold, scoring.metric) is None

            dataset = evaluation_dataset = resolve_split(
                dataset, int(config.folds), fit_options.seed, is_usable
            )
        folds = make_folds(dataset, config.folds, fit_options.seed, notes)
        if (
            config.metric is None
            and scoring.metric.name == "balanced_accuracy"
            and isinstance(config.folds, Integral)
        ):
            folds = exclude_rare_classes(dataset, folds, notes)
    if dataset.split and not isinstance(config.folds, Integral):  # custom folds need not be in time order
        evaluation_dataset = replace(evaluation_dataset, split=remove_time_order(dataset.split))
    folds = filter_valid_folds(evaluation_dataset, weighted_indices, folds, scoring.metric, notes)
    folds = _limit_fold_count(evaluation_dataset, folds, config, notes)
    grid = ParameterGrid(config.axis_values, full_data)
    grid.initial_candidates = [
        config.apply_recorded_choices(candidate, evaluation_dataset) for candidate in grid.initial_candidates
    ]
    context = SearchContext(evaluation_dataset, folds, scoring)
    validator = CrossValidator(context, grid, runner, limits, on_progress)
    search = (
        AutomaticSearch(config, grid, validator, full_data, find_trend_column(evaluation_dataset) is not None)
        if config.is_automatic
        else GridSearch(grid, validator, full_data)
    )
    del full_data  # may hold a copy of the rows, which the search does not need
    search.search()
    return dataset, context, search


def _describe_validation(context: SearchContext, config: SearchConfig) -> Validation:
    split, fold_count = context.dataset.split, len(context.folds)
    if not isinstance(config.folds, Integral):
        return Validation("custom", None, fold_count)
    return (
        Validation(split.kind, split.column, fold_count) if split else Validation("shuffle", None, fold_count)
    )


def tune_dataset(
    dataset: Dataset, config: SearchConfig, runner: Runner, on_progress: SearchProgressCallback | None = None
) -> SearchResult:
    notes: list[str] = []
    refit_dataset, context, search = _run_search(dataset, config, runner, on_progress, notes)
    context.clear_caches()
    if on_progress:
        on_progress("Fitting the best candidate to all rows", 0, 0)
    best, refit_config, model = _refit_best_candidate(search, refit_dataset, context.scoring, runner)
    adjustment, evaluation = evaluate_out_of_fold(context, best, runner, dataset.matrix.shape[0])
    notes += generate_search_notes(search, best, context.scoring, adjustment)
    model, metric = attach_scores(adjustment.apply(model), evaluation), context.scoring.metric.name
    notes += generate_accuracy_notes(config, metric, evaluation.scores)
    relevance, split = refit_config.relevance, context.dataset.split
    validation = _describe_validation(context, config)
    summary = structs.replace(
        model.summary,
        cross_validation=CrossValidation(metric, best.score, best.std, len(context.folds)),
        validation=validation,
        split_reason=split.reason if split and split.kind == validation.split else None,
        chosen=get_tuned_options(best.candidate, config),
        relevance=relevance.compute_feature_importances(model.encoder) if relevance else {},
        notes=(*model.summary.notes, *notes),
    )
    return SearchResult(
        model=replace(model, summary=summary),
        best=get_reported_options(best.candidate, config),
        best_score=best.score,
        metric=metric,
        notes=tuple(notes),
        cells=build_candidate_records(search, config),
        _dataset=dataset,
        _space=context,
        _outcome=best,
        _recipe=refit_config._replace(adjustment=adjustment),
        _evaluation=evaluation,
    )
