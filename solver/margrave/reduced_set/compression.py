"""Compress an exact model into a reduced-set model with similar predictions."""

import math
from dataclasses import dataclass

import numpy as np

from margrave.dataset.sampling import shuffle_stratified
from margrave.dataset.split import Split
from margrave.dataset.splits import is_forward, make_holdout_fold
from margrave.errors import InputError
from margrave.formatting import format_count
from margrave.model import Model, get_scorer
from margrave.parallel.blas import limit_blas_threads
from margrave.parallel.limits import ResourceLimits
from margrave.progress import Progress
from margrave.reduced_set import reference_model
from margrave.reduced_set.distillation import build_distillation_objective
from margrave.reduced_set.expansion import ReducedSet
from margrave.reduced_set.labeled_rows import LabeledRows
from margrave.reduced_set.objective import Objective
from margrave.reduced_set.optimizer import estimate_step_seconds
from margrave.reduced_set.options import MAX_VECTORS, CompressionOptions
from margrave.reduced_set.trainer import ReducedSetTrainer, get_growth_schedule
from margrave.reduced_set.validation import ValidationResult, Validator, get_validation_row_count
from margrave.training.exact_fit import append_notes

_MIN_ROWS = 10
_GROWTH_STEPS, _FINAL_SIZE_STEPS = 600, 1500
_FINE_TUNING_STEPS, _FINE_TUNING_LEARNING_RATE = 400, 0.5
# Scoring with the exact model costs about two passes over its kernel matrix. The size search gets the
# remaining budget, but at least as much as that scoring.
_BUDGET_SECONDS, _SCORING_PASSES = 11.5, 2
_MIN_SIZE_RATIO = 1.3
# The size is quadrupled instead of doubled while loss / max_loss exceeds the ratio, up to this vector count.
_QUADRUPLE_LOSS_RATIO, _MAX_QUADRUPLE_VECTORS = 8, 128
_CONSTANT_TARGET_NOTE = (
    "Kept the exact model: all held-out rows have the same target, so the loss cannot be measured. "
    "Add rows with other targets, or set --vectors to a number."
)


@dataclass(frozen=True)
class _SizeSearch:
    """Trains and validates reduced sets of increasing size."""

    _objective: Objective
    _validator: Validator
    _trainer: ReducedSetTrainer

    def _grow_and_validate(
        self, reduced_set: ReducedSet | None, vector_count: int, step_count: int
    ) -> ReducedSet:
        reduced_set = self._trainer.grow(self._objective, reduced_set, vector_count, step_count)
        self._validator.validate(self._objective.build_model(reduced_set))
        return reduced_set

    def fit_fixed_size(self, vector_count: int) -> ReducedSet:
        schedule = [
            (stage_size, _FINAL_SIZE_STEPS if stage_size == vector_count else _GROWTH_STEPS)
            for stage_size in get_growth_schedule(vector_count)
        ]
        estimated_seconds = sum(
            step_count * estimate_step_seconds(self._objective, stage_size)
            for stage_size, step_count in schedule
        )
        self._trainer.budget_seconds = estimated_seconds + _FINE_TUNING_STEPS * estimate_step_seconds(
            self._objective, vector_count
        )
        reduced_set = self._grow_and_validate(None, *schedule[0])
        for stage_size, step_count in schedule[1:]:
            reduced_set = self._grow_and_validate(reduced_set, stage_size, step_count)
        return reduced_set

    def find_smallest(self, max_vectors: int, budget_seconds: float) -> ReducedSet | None:
        """Return the smallest reduced set found within `max_loss`, or None.

        Doubles the size until it passes validation, then bisects. `budget_seconds` is estimated CPU time.
        """
        self._trainer.budget_seconds = budget_seconds
        largest_failing: ReducedSet | None = None
        smallest_passing: ReducedSet | None = None
        low, vector_count = 0, min(2, max_vectors)
        while vector_count > low:
            reduced_set = self._grow_and_validate(largest_failing, vector_count, _GROWTH_STEPS)
            loss_bound = self._validator.results[-1].loss_bound
            if loss_bound <= self._validator.max_loss:
                smallest_passing = reduced_set
            else:
                largest_failing, low = reduced_set, vector_count
            if smallest_passing is None:
                is_far_from_target = loss_bound > _QUADRUPLE_LOSS_RATIO * max(
                    self._validator.max_loss, CompressionOptions.max_loss
                )
                factor = 4 if is_far_from_target and vector_count < _MAX_QUADRUPLE_VECTORS else 2
                vector_count = self._clamp_to_budget(min(factor * vector_count, max_vectors), low)
            else:
                high = len(smallest_passing.alphas)
                vector_count = round(math.sqrt(low * high)) if high > _MIN_SIZE_RATIO * low + 1 else 0
                vector_count = vector_count if self._is_within_budget(vector_count, high) else 0
        return smallest_passing

    def _is_within_budget(self, trial_size: int, final_size: int) -> bool:
        schedule = (_GROWTH_STEPS, trial_size), (_FINE_TUNING_STEPS, final_size)
        estimated_seconds = sum(
            step_count * estimate_step_seconds(self._objective, vector_count)
            for step_count, vector_count in schedule
        )
        return self._trainer.used_seconds + estimated_seconds <= self._trainer.budget_seconds

    def _clamp_to_budget(self, requested_count: int, low: int) -> int:
        """Return the largest size <= `requested_count` within the budget, or 0 if too close to `low`."""
        vector_count = requested_count
        while vector_count > low and not self._is_within_budget(vector_count, vector_count):
            vector_count = vector_count * 7 // 8
        return vector_count if vector_count == requested_count or vector_count > _MIN_SIZE_RATIO * low else 0


def _add_uncompressed_note(
    model: Model, options: CompressionOptions, results: list[ValidationResult]
) -> Model:
    """Return the exact `model` with a note on why it was not compressed."""
    note = f"Kept the exact model: it has only {format_count(model.alphas.shape[1], 'support vector')}."
    if results:
        best = min(results, key=lambda result: result.loss_bound)
        note = (
            f"Kept the exact model: no reduced set of up to {format_count(results[-1].vector_count, 'vector')} "
            f"is within --max-loss {options.max_loss:g}. With {best.vector_count:,}, the loss is {best.loss:.4f} "
            f"and its upper bound {best.loss_bound:.4f}. Increase --max-loss, or set --vectors to a number."
        )
    return append_notes(model, note)


def compress_model(
    model: Model,
    rows: LabeledRows,
    options: CompressionOptions,
    limits: ResourceLimits,
    seed: int,
    progress: Progress,
    exact_row_count: int | None = None,
    split: Split | None = None,
) -> Model:
    """Return a reduced-set approximation of `model`, or `model` with a note if none meets `options`.

    `rows` are the model's training rows or new ones. `exact_row_count` is the sample size if `model` was
    fitted to a subsample. `split` is parallel to `rows`, and constrains the validation rows.
    """
    options.check_kernel(model.kernel.name)
    exact_vector_count = model.alphas.shape[1]
    if (options.vector_count or 1) >= exact_vector_count or not model.alphas.count_nonzero():
        return _add_uncompressed_note(model, options, [])
    if rows.row_count < _MIN_ROWS:
        raise InputError(f"compress requires at least {_MIN_ROWS} rows; data has {rows.row_count}.")
    rng = np.random.default_rng(seed)
    class_indices = rows.y_true if model.classes else None
    order = shuffle_stratified(rows.row_count, class_indices, rng)
    fold = make_holdout_fold(split, order, class_indices, get_validation_row_count(rows.row_count), seed)
    rows, split_index = rows.take(np.concatenate(fold)), len(fold.training)
    # Sparse rows may have columns unknown to the model. Only validation keeps them, as they affect the loss.
    validation_rows, rows = rows.take(slice(split_index, None)), rows.drop_extra_columns(model)
    if options.vector_count is None and model.task != "novelty" and validation_rows.has_constant_target:
        return append_notes(model, _CONSTANT_TARGET_NOTE)
    training_rows, baselines = rows.take(slice(split_index)), None
    if model.task == "regress" and is_forward(split):
        baselines = [float(np.average(training_rows.y_true, weights=training_rows.weights))]
    with limit_blas_threads():
        progress.start_stage("Refitting without the validation rows")
        reference = reference_model.refit_without_rows(
            model,
            validation_rows,
            training_rows,
            limits,
            progress.create_fit_callback(reference_model.REFIT_TOL),
        )
        progress.start_stage("Compressing")
        objective = build_distillation_objective(reference, training_rows, limits, rng)
        trainer = ReducedSetTrainer(rng, limits, progress)
        validator = Validator(reference, validation_rows, limits.threads, options.max_loss, baselines)
        search = _SizeSearch(objective, validator, trainer)
        scoring_seconds = _SCORING_PASSES * rows.row_count * get_scorer(model).row_seconds
        budget_seconds = max(_BUDGET_SECONDS - scoring_seconds, scoring_seconds)
        max_vectors = min(exact_vector_count * 3 // 4, MAX_VECTORS)
        reduced_set = (
            search.fit_fixed_size(options.vector_count)
            if options.vector_count
            else search.find_smallest(max_vectors, budget_seconds)
        )
        if reduced_set is None:
            return _add_uncompressed_note(model, options, validator.results)
        if reference is not model:
            # Fine-tune against the original model, which was fitted to more rows.
            objective = build_distillation_objective(
                model, rows.take(rng.permutation(rows.row_count)), limits, rng, template=objective
            )
            reduced_set = trainer.optimize(
                objective, reduced_set, _FINE_TUNING_STEPS, _FINE_TUNING_LEARNING_RATE
            )
        return validator.attach_summary(
            objective.build_model(reduced_set), exact_vector_count, exact_row_count
        )
