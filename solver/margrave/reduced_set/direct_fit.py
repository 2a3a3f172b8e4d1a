"""Fit a reduced set directly to the targets, in time linear in the row count.

The vectors are trained on an in-memory sample, then refined with full gradients, each of which takes one pass
over all rows. An exact model of a smaller sample provides the encoder, the scaler and the class weights.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from margrave.arrays import Indices
from margrave.dataset import Dataset
from margrave.dataset.out_of_core import map_in_order
from margrave.dataset.sampling import select_rows
from margrave.model import Model, get_decision_rule, get_scorer
from margrave.model.parts import Label
from margrave.parallel.runner import Runner
from margrave.parallel.thread_pool import count_usable_cores, parallel_map, split_range
from margrave.parallel.thread_runner import ThreadRunner
from margrave.progress import Progress
from margrave.reduced_set.expansion import ReducedSet
from margrave.reduced_set.labeled_rows import LabeledRows
from margrave.reduced_set.losses import Examples
from margrave.reduced_set.objective import Objective
from margrave.reduced_set.optimizer import estimate_step_seconds
from margrave.reduced_set.supervised import GradientPass, GradientSum, SupervisedObjective
from margrave.reduced_set.trainer import ReducedSetTrainer, check_deadline, get_growth_schedule
from margrave.training.calibration import fit_platt
from margrave.training.threshold import apply_threshold, find_best_f1_threshold

if TYPE_CHECKING:
    from margrave.dataset.parquet_dataset import ParquetDataset
    from margrave.io.parquet_directory import ParquetChunk

_CHUNK_CELLS = 1 << 20
_MIN_STEPS, _MAX_STEPS, _EPOCHS = 100, 300, 3  # per growth stage
_GROWTH_STAGES = 2  # starting from fewer vectors widens the kernel, and it does not narrow again
_MAX_PASSES, _PASS_STEPS, _PASS_LEARNING_RATE = 3, 250, 0.6


def _read_parquet_chunk(
    parquet_dataset: ParquetDataset, model: Model, classes: tuple[Label, ...] | None, chunk: ParquetChunk
) -> LabeledRows | None:
    """Read `chunk` for `model`. `classes` are the sample's, which may be a superset of `model.classes`."""
    if (rows := parquet_dataset.read_chunk(chunk, model.encoder, classes)) is None:
        return None
    return LabeledRows.from_model_classes(
        model, rows.encoded.matrix, rows.targets, rows.classes, rows.weights
    )


class DirectFit:
    """Fits a reduced set to the targets. `early_stopping_rows` also set the probabilities and threshold."""

    def __init__(
        self,
        exact_model: Model,
        dataset: Dataset,
        training_indices: Indices,
        early_stopping_rows: LabeledRows,
        trainer: ReducedSetTrainer,
    ) -> None:
        self._dataset, self._early_stopping_rows, self._trainer = dataset, early_stopping_rows, trainer
        self._thread_count = trainer.limits.threads or count_usable_cores()
        self._chunk_rows = max(1024, _CHUNK_CELLS // min(dataset.matrix.shape[1], 1024))
        self._exact_model = exact_model
        self._supervised = SupervisedObjective.from_model(exact_model, early_stopping_rows, trainer.rng)
        self._objective = self._build_objective(training_indices)
        self._early_stopping_examples = self._supervised.build_examples(early_stopping_rows)

    def _build_objective(self, row_indices: Indices) -> Objective:
        def build_examples(rows: slice) -> Examples:
            check_deadline(self._trainer.limits)
            return self._supervised.build_examples(self._read_rows(row_indices[rows]))

        chunks = split_range(len(row_indices), self._chunk_rows)
        examples = Examples.concatenate(parallel_map(build_examples, chunks, self._thread_count))
        return self._supervised.build_resampled_objective(examples, self._trainer.rng)

    def _read_rows(self, rows: Indices | slice) -> LabeledRows:
        return LabeledRows.from_dataset(select_rows(self._dataset, np.r_[rows]), self._exact_model)

    def _compute_validation_loss(self, reduced_set: ReducedSet) -> float:
        examples = self._early_stopping_examples
        return self._objective.loss.compute_mean(
            self._objective.compute_outputs(reduced_set, examples.matrix), examples
        )

    def _run_with_early_stopping(
        self, reduced_set: ReducedSet, update: Callable[[ReducedSet], ReducedSet], max_iterations: int
    ) -> ReducedSet:
        loss = self._compute_validation_loss(reduced_set)
        for _ in range(max_iterations):
            candidate = update(reduced_set)
            if not (candidate_loss := self._compute_validation_loss(candidate)) < loss:
                break
            reduced_set, loss = candidate, candidate_loss
        return reduced_set

    def fit_sample(self, vector_count: int, on_stage: Callable[[ReducedSet], None]) -> ReducedSet:
        """Grow a reduced set to `vector_count` on the sample. `on_stage` receives each intermediate set."""
        objective = self._objective
        trainer = self._trainer
        sizes = get_growth_schedule(vector_count, _GROWTH_STAGES)
        step_count = _EPOCHS * objective.examples.row_count // objective.batch_rows
        step_count = min(_MAX_STEPS, max(_MIN_STEPS, step_count))
        trainer.budget_seconds = step_count * sum(
            estimate_step_seconds(objective, size) for size in sizes + [vector_count] * 2
        )
        reduced_set = trainer.grow(objective, None, sizes[0], step_count)
        for size in sizes[1:]:
            on_stage(reduced_set)
            reduced_set = trainer.grow(objective, reduced_set, size, step_count)
        return self._run_with_early_stopping(
            reduced_set, lambda initial: trainer.optimize(objective, initial, 2 * step_count), 1
        )

    def _sum_gradients(
        self, reduced_set: ReducedSet, parquet_dataset: ParquetDataset | None, runner: Runner
    ) -> GradientSum:
        limits, total = self._trainer.limits, GradientSum.create_zero(reduced_set)

        def accumulate(chunk_sum: GradientSum) -> None:
            nonlocal total
            total = total.add(chunk_sum)

        read_chunk: Callable[[Any], LabeledRows | None] = self._read_rows
        chunks: list[Any] = split_range(self._dataset.matrix.shape[0], self._chunk_rows)
        if parquet_dataset:
            # Workers receive the chunks separately, so omit them from the shared data.
            without_chunks = replace(parquet_dataset, chunks=[])
            read_chunk = partial(
                _read_parquet_chunk, without_chunks, self._exact_model, self._dataset.classes
            )
            chunks, chunk_bytes = parquet_dataset.chunks, parquet_dataset.chunk_bytes
        else:
            # Sending in-memory rows to workers would take longer than computing their gradient locally.
            runner, chunk_bytes = ThreadRunner(limits.threads), 0
        gradient_pass = GradientPass(read_chunk, self._supervised, reduced_set)
        map_in_order(
            runner,
            GradientPass.sum_chunk_gradients,
            gradient_pass,
            chunks,
            limits,
            accumulate,
            chunk_bytes,
            self._trainer.progress,
        )
        return total

    def refine_on_all_rows(
        self,
        reduced_set: ReducedSet,
        validation_rows: LabeledRows,
        parquet_dataset: ParquetDataset | None,
        runner: Runner,
    ) -> tuple[ReducedSet, int]:
        """Return the refined reduced set and the total row count, including holdout rows."""
        excluded_examples = Examples.concatenate(
            [self._early_stopping_examples, self._supervised.build_examples(validation_rows)]
        )
        silent_trainer = replace(self._trainer, progress=Progress())
        row_counts: list[int] = []

        def run_pass(initial: ReducedSet) -> ReducedSet:
            self._trainer.progress.start_stage(f"Pass {len(row_counts) + 1} over all rows")
            total = self._sum_gradients(initial, parquet_dataset, runner).add(
                self._supervised.sum_gradients(initial, excluded_examples), -1
            )
            row_counts.append(total.row_count + excluded_examples.row_count)
            gradient = ReducedSet(*((part / total.row_count).astype(np.float32) for part in total.gradient))
            return silent_trainer.optimize(
                self._objective, initial, _PASS_STEPS, _PASS_LEARNING_RATE, gradient
            )

        return self._run_with_early_stopping(reduced_set, run_pass, _MAX_PASSES), row_counts[0]

    def fit_latest_rows(self, reduced_set: ReducedSet, row_indices: Indices) -> ReducedSet:
        """Continue training on `row_indices`, which include the latest rows that a time split held out."""
        self._trainer.progress.start_stage("Fitting the latest rows")
        trainer = replace(self._trainer, progress=Progress())
        return trainer.optimize(
            self._build_objective(row_indices), reduced_set, _PASS_STEPS, _PASS_LEARNING_RATE
        )

    def build_model(self, reduced_set: ReducedSet, tune_threshold: bool) -> Model:
        model = self._objective.build_model(reduced_set)
        matrix, y_true, weights = self._early_stopping_rows
        # remove the class weights' effect on the probabilities
        if len(model.classes or ()) > 2 and model.platt is not None:
            log_weights = np.log(self._supervised.class_weights / self._supervised.class_weights.min())
            return replace(model, platt=model.platt - np.outer(log_weights, [0, 1]))
        if len(model.classes or ()) != 2 or self._early_stopping_rows.has_constant_target:
            return model
        decisions = get_scorer(model).compute_margins(matrix, self._thread_count)[:, 0]
        if model.platt is not None:
            model = replace(model, platt=np.array([fit_platt(decisions, y_true == 1, weights)]))
        if tune_threshold:
            model = apply_threshold(
                model,
                find_best_f1_threshold(
                    decisions, y_true == 1, weights, get_decision_rule(model).positive_index
                ),
            )
        return model
