"""Pooled out-of-fold predictions of the best candidate, and the adjustment fitted to them."""

from dataclasses import replace

from margrave.dataset.splits import compute_forward_baselines
from margrave.evaluation.evaluator import Evaluation, evaluate_folds
from margrave.model import Model, get_scorer
from margrave.parallel.runner import Runner
from margrave.training.model_assembly import create_limits
from margrave.tuning.adjustment import Adjustment, cross_fit_adjustments, fit_adjustment
from margrave.tuning.cross_validation import CandidateResult
from margrave.tuning.search_context import FoldKey, SearchContext
from margrave.tuning.trials import PathTask, fit_fold


def _fit_fold_models(context: SearchContext, best: CandidateResult, runner: Runner) -> list[Model]:
    tasks = [
        PathTask(FoldKey.from_candidate(fold, best.fraction, best.candidate), (best.candidate,))
        for fold in range(len(context.folds))
    ]
    models: dict[PathTask, Model] = {}
    limits = create_limits(context.fit_options)
    runner.run(
        fit_fold, context, tasks, limits, models.__setitem__, context.estimate_task_bytes(best.fraction)
    )
    context.clear_caches()
    return [models[task] for task in tasks]


def evaluate_out_of_fold(
    context: SearchContext, best: CandidateResult, runner: Runner, real_row_count: int
) -> tuple[Adjustment, Evaluation]:
    """Return the adjustment and the pooled out-of-fold evaluation of `best`.

    Rows from index `real_row_count` on are synthetic anomalies, and are excluded from the evaluation.
    """
    dataset, models, adjustment = context.dataset, _fit_fold_models(context, best, runner), Adjustment()
    validation_indices = [fold.validation[fold.validation < real_row_count] for fold in context.folds]
    if real_row_count < dataset.matrix.shape[0]:
        dataset = replace(dataset, targets=None)
    if context.scoring.fits_adjustment:
        margins = (
            get_scorer(model).compute_margins(model.encoder.transform(dataset.matrix[rows]))
            for model, rows in zip(models, validation_indices, strict=True)
        )
        fold_decisions = context.build_fold_decisions([fold_margins[:, 0] for fold_margins in margins])
        adjustment = fit_adjustment(fold_decisions, context.scoring.positive_index)
        # Classifiers share one threshold: per-fold thresholds would misalign the decision values in the
        # pooled curves.
        fold_adjustments = (
            [adjustment] * len(models) if dataset.classes else cross_fit_adjustments(fold_decisions, None)
        )
        models = list(map(Adjustment.apply, fold_adjustments, models, strict=True))
    baselines = compute_forward_baselines(dataset, context.folds)
    return adjustment, evaluate_folds(dataset, zip(models, validation_indices, strict=True), baselines)
