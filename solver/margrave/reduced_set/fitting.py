"""Train a reduced-set model: compress an exact fit for small datasets, or fit large datasets directly."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from msgspec import structs

from margrave.arrays import Indices
from margrave.dataset import Dataset
from margrave.dataset.out_of_core import estimate_row_bytes, get_max_sample_rows
from margrave.dataset.sampling import select_rows, shuffle_stratified
from margrave.dataset.splits import Fold, compute_forward_baselines, is_forward, make_holdout_fold
from margrave.errors import InputError
from margrave.model import Model
from margrave.parallel.blas import limit_blas_threads
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.runner import Runner
from margrave.progress import Progress
from margrave.reduced_set.compression import compress_model
from margrave.reduced_set.direct_fit import DirectFit
from margrave.reduced_set.expansion import ReducedSet
from margrave.reduced_set.labeled_rows import LabeledRows
from margrave.reduced_set.options import CompressionOptions
from margrave.reduced_set.trainer import ReducedSetTrainer
from margrave.reduced_set.validation import Validator, get_validation_row_count
from margrave.training.exact_fit import append_notes
from margrave.training.fit_options import FitOptions

if TYPE_CHECKING:
    from margrave.dataset.parquet_dataset import ParquetDataset

MAX_EXACT_ROWS, _REFERENCE_ROWS = 40_000, 10_000
_LINEAR_KERNEL_NOTE = (
    "Kept the exact model: the search chose the linear kernel, which needs one vector per subproblem."
)


def _sample_row_indices(dataset: Dataset, max_count: int, rng: np.random.Generator) -> Indices:
    """Return up to `max_count` indices of rows with nonzero weight, in stratified random order."""
    nonzero_indices = dataset.get_sample_weights().nonzero()[0]
    class_indices = None if dataset.classes is None else np.asarray(dataset.targets)[nonzero_indices]
    return nonzero_indices[shuffle_stratified(len(nonzero_indices), class_indices, rng)[:max_count]]


def subsample_for_search(dataset: Dataset, options: CompressionOptions | None, seed: int) -> Dataset:
    """Return the rows for a hyperparameter search: at most `MAX_EXACT_ROWS` if the vector count is fixed."""
    if options is None or options.vector_count is None or dataset.matrix.shape[0] <= MAX_EXACT_ROWS:
        return dataset
    rows = np.sort(_sample_row_indices(dataset, MAX_EXACT_ROWS, np.random.default_rng(seed)))
    labels = dataset.labels
    if labels is not None:
        labeled_rows = rows[labels.present[rows]]
        labels = replace(
            labels,
            values=labels.values[labels.present.cumsum()[labeled_rows] - 1],
            present=labels.present[rows],
        )
    return replace(select_rows(dataset, rows), labels=labels)


def check_parquet_size(parquet_dataset: ParquetDataset, options: CompressionOptions, memory: int) -> None:
    """Raise InputError if vectors="auto" would need more rows in memory than `memory` bytes allow."""
    if options.vector_count is None and not parquet_dataset.can_load_fully(memory):
        raise InputError(
            f"--vectors auto requires an exact fit, and {parquet_dataset.path} has too many rows for one "
            f"({parquet_dataset.row_count:,}). Set --vectors to a number, such as 200."
        )


def fit_reduced_set_model(
    dataset: Dataset,
    options: CompressionOptions,
    fit_options: FitOptions,
    fit_exact: Callable[[Dataset], Model],
    runner: Runner,
    limits: ResourceLimits,
    progress: Progress,
    parquet_dataset: ParquetDataset | None = None,
) -> Model:
    """Fit a reduced-set model. `fit_exact` is called with all rows or with a sample.

    If `parquet_dataset` is given, `dataset` is a sample of it.
    """

    def compress_exact(exact_model: Model, rows: Dataset, exact_row_count: int | None = None) -> Model:
        if exact_model.kernel.name == "linear":
            return append_notes(exact_model, _LINEAR_KERNEL_NOTE)
        labeled_rows = LabeledRows.from_dataset(rows, exact_model)
        weights = rows.get_sample_weights()
        if rows.classes:  # `labeled_rows` omits the rows and the classes of zero weight
            weights = (
                weights
                * np.array([label in (exact_model.classes or ()) for label in rows.classes])[rows.targets]
            )
        split = rows.split and rows.split.select_rows(np.flatnonzero(weights))
        return compress_model(
            exact_model, labeled_rows, options, limits, fit_options.seed, progress, exact_row_count, split
        )

    is_fully_loaded = parquet_dataset is None or parquet_dataset.can_load_fully(limits.memory)
    if options.vector_count is None or (
        is_fully_loaded and np.count_nonzero(dataset.get_sample_weights()) <= MAX_EXACT_ROWS
    ):
        return compress_exact(fit_exact(dataset), dataset)
    if dataset.task == "novelty":
        # There are no targets for a direct fit, and a sample has the same boundary.
        rows = subsample_for_search(dataset, options, fit_options.seed)
        return compress_exact(fit_exact(rows), rows, rows.matrix.shape[0])

    rng = np.random.default_rng(fit_options.seed)
    sample = _sample_row_indices(
        dataset, get_max_sample_rows(estimate_row_bytes(dataset.matrix), limits.memory), rng
    )
    validation_count = get_validation_row_count(len(sample))
    class_indices = dataset.targets if dataset.classes else None
    remaining_indices, validation_indices = make_holdout_fold(
        dataset.split, sample, class_indices, validation_count, fit_options.seed
    )
    training_indices, early_stopping_indices = make_holdout_fold(
        dataset.split, remaining_indices, class_indices, validation_count // 2 + 1, fit_options.seed
    )
    exact_model = fit_exact(select_rows(dataset, np.sort(training_indices[:_REFERENCE_ROWS])))
    if exact_model.kernel.name == "linear":
        return compress_exact(fit_exact(dataset), dataset)
    early_stopping_rows, validation_rows = (
        LabeledRows.from_dataset(select_rows(dataset, rows), exact_model)
        for rows in (early_stopping_indices, validation_indices)
    )
    baselines = compute_forward_baselines(dataset, [Fold(training_indices, validation_indices)])
    validator = Validator(exact_model, validation_rows, limits.threads, options.max_loss, baselines)
    tune_threshold = fit_options.threshold == "auto"

    def validate(reduced_set: ReducedSet) -> None:
        validator.validate(direct_fit.build_model(reduced_set, tune_threshold))

    progress.start_stage("Compressing")
    with limit_blas_threads():
        direct_fit = DirectFit(
            exact_model,
            dataset,
            training_indices,
            early_stopping_rows,
            ReducedSetTrainer(rng, limits, progress),
        )
        reduced_set, row_count = direct_fit.refine_on_all_rows(
            direct_fit.fit_sample(options.vector_count, validate), validation_rows, parquet_dataset, runner
        )
        validate(reduced_set)
        if is_forward(dataset.split):
            reduced_set = direct_fit.fit_latest_rows(reduced_set, sample)
        reduced_model = direct_fit.build_model(reduced_set, tune_threshold)
    reduced_model = validator.attach_summary(
        reduced_model, exact_model.alphas.shape[1], exact_model.summary.rows
    )
    return replace(
        reduced_model,
        summary=structs.replace(reduced_model.summary, rows=row_count, class_rows=None, parameters={}),
    )
