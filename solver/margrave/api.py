"""The `train`, `tune`, `compress` and `evaluate` functions, shared by the Python API and the CLI."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from numpy.typing import ArrayLike

from margrave.choices import GammaChoice, KernelChoice, MulticlassChoice, ScaleChoice, SplitChoice
from margrave.dataset import Dataset
from margrave.dataset.evaluation_data import load_evaluation_data
from margrave.dataset.loading import load_dataset
from margrave.errors import InputError
from margrave.evaluation.evaluator import Evaluation, evaluate_data, evaluate_training_data
from margrave.evaluation.training_scores import attach_training_scores
from margrave.model import Model
from margrave.model.linear import convert_to_primal
from margrave.model.model import resolve_model
from margrave.model.parts import RecordedSearch, Task
from margrave.option_names import reject_unknown_options
from margrave.parallel.runner import Runner
from margrave.parallel.runner_factory import open_runner
from margrave.progress import Progress
from margrave.reduced_set.compression import compress_model
from margrave.reduced_set.fitting import check_parquet_size, fit_reduced_set_model, subsample_for_search
from margrave.reduced_set.labeled_rows import LabeledRows
from margrave.reduced_set.options import CompressionOptions
from margrave.storage.object_store import download_if_remote
from margrave.storage.output_paths import check_output_paths
from margrave.training.data_profile import attach_data_profile
from margrave.training.exact_fit import append_notes, apply_default_kernel, fit_exact
from margrave.training.fit_options import FitOptions
from margrave.training.model_assembly import create_limits
from margrave.training.options import build_read_options, select_fit_keywords, select_load_keywords
from margrave.training.recorded_options import (
    apply_options_from,
    generate_refit_notes,
    get_recorded_options,
    materialize_column_lists,
    record_options,
)
from margrave.training.validation_summary import attach_validation
from margrave.tuning.search import SearchResult, tune_dataset
from margrave.tuning.search_config import SearchConfig

if TYPE_CHECKING:
    from margrave.dataset.parquet_dataset import ParquetDataset

FilePath = str | os.PathLike[str]
type Column = str | int
type Columns = Column | Iterable[Column]
type Target = Column | ArrayLike | FilePath
type Axis[Value] = Value | Iterable[Value] | None


class Tuning(SearchResult):
    """The result of `tune`: a search result that can also write its report."""

    def write_report(self, path: FilePath) -> None:
        """Write the HTML report on the search and its out-of-fold predictions to `path`."""
        _write_report(path, self.model, self.out_of_fold(), self)


@apply_options_from
@reject_unknown_options
def train(
    data: Any,
    target: Target | None = None,
    *,
    options_from: Model | FilePath | None = None,
    task: Task | None = None,
    weight: Column | ArrayLike | None = None,
    split: SplitChoice = "auto",
    group: Column | ArrayLike | None = None,
    time: Column | ArrayLike | None = None,
    drop: Columns | None = (),
    categorical: Columns | None = (),
    numeric: Columns | None = (),
    text: Columns | None = (),
    date: Columns | None = (),
    kernel: KernelChoice | None = None,
    C: float = FitOptions.C,
    gamma: float | GammaChoice = FitOptions.gamma,
    degree: int = FitOptions.degree,
    coef0: float = FitOptions.coef0,
    nu: float | None = FitOptions.nu,
    epsilon: float = FitOptions.epsilon,
    scale: ScaleChoice = FitOptions.scale,
    skew: bool | None = FitOptions.skew,
    multiclass: MulticlassChoice = FitOptions.multiclass,
    class_weight: str | Mapping[Any, float] | None = FitOptions.class_weight,
    positive: Any = FitOptions.positive,
    probability: bool = FitOptions.probability,
    threshold: float | Literal["auto"] | None = FitOptions.threshold,
    tol: float = FitOptions.tol,
    max_time: float | None = FitOptions.max_time,
    threads: int | None = FitOptions.threads,
    memory: int | str = FitOptions.memory,
    seed: int = FitOptions.seed,
    vectors: int | Literal["auto"] | None = None,
    max_loss: float | None = None,
    scheduler: Any = None,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    day_first: bool | None = None,
    sheet: str | None = None,
    index_base: Literal[0, 1] | None = None,
    encoding: str | None = None,
    report: FilePath | None = None,
    progress: Progress | None = None,
) -> Model:
    """Fit an SVM, with the encoder and scaler that its input needs.

    Args:
        data: A path, a pandas or polars data frame, an array or a sparse matrix. With an integer `vectors`,
            also a directory of Parquet files of any size.
        target: A column, or an array with one value per row. Defaults to the column named target, label or
            class.
        options_from: A `Model`, or the path of its file. Omitted options take the values that it was trained
            or tuned with, without a search.
        task: Inferred from the target by default.
        weight: Row weights: a column or an array.
        split: How rows are assigned to folds, wherever folds are used. "auto" keeps copies of a row and rows of
            a repeating identifier in one fold, and validates forward in time if the rows have an event time.
        group: A column or an array. Rows with equal values share a fold. The column is not a feature.
        time: A column or an array of dates or numbers. Each fold is validated on rows later than its training
            rows. The column stays a feature.
        drop: Columns to exclude.
        categorical, numeric, text, date: Columns of that type, overriding type inference.
        kernel: Defaults to "rbf", or to "linear" if every feature is text.
        C: The penalty on margin violations; inf gives a hard margin.
        gamma: The kernel coefficient. "scale" derives it from the data, and "auto" is 1 / column count.
        degree: The degree of the polynomial kernel.
        coef0: The constant term of the polynomial and sigmoid kernels.
        nu: Selects nu-SVC or nu-SVR, with this upper bound on the fraction of margin errors. Novelty
            detection always uses it, with a default of 0.05.
        epsilon: The half-width of the regression tube, in standard deviations of the target, or in its units
            with scale="none".
        scale: Feature scaling. "auto" standardizes, except binary columns and wide sparse data.
        skew: Whether to apply asinh to long-tailed columns before scaling.
        multiclass: One-vs-one or one-vs-rest.
        class_weight: "balanced", "none", or weights by label. The default, "auto", is "balanced" if a class
            would otherwise never be predicted.
        positive: The positive label for F1, precision, recall and `threshold`. Defaults to the minority class.
        probability: Whether to fit Platt scaling, which `Model.probabilities` requires.
        threshold: The probability from which the positive class is predicted. "auto" maximizes out-of-fold F1.
        tol: The KKT gap at which the solver stops.
        max_time: The time limit of the fit, in seconds.
        threads: The thread count. Defaults to one per available core.
        memory: The kernel cache size: bytes, or a string such as "500MB".
        seed: The random seed for folds and reduced sets.
        vectors: Fit a reduced-set model with this many vectors; "auto" selects the fewest within `max_loss`.
        max_loss: The largest drop in the holdout score that vectors="auto" accepts, as in `compress`.
        scheduler: A Dask scheduler address or Client, on which class pairs or Parquet files are processed.
        separator: The field separator. This and the next six options are detected from the file by default.
        decimal: The decimal separator.
        header: Whether the table has a header row.
        day_first: Whether 01/02/2024 is 1 February rather than January 2.
        sheet: The name of the workbook sheet.
        index_base: The first column index of a LIBSVM file.
        encoding: The character encoding of a text file, such as "cp1252".
        report: The path of an HTML report to write, on the model and its training rows.
        progress: The receiver of progress updates and warnings. By default, warnings are logged.

    Raises:
        InputError: The data or an option is invalid.
        NotConvergedError: The fit exceeded `max_time` or stalled.
    """
    arguments = materialize_column_lists(locals())
    progress = progress or Progress()
    fit_keywords, load_keywords = select_fit_keywords(arguments), select_load_keywords(arguments)
    fit_options = FitOptions(**fit_keywords)
    source_model = None if options_from is None else resolve_model(options_from)
    recorded_search = None if source_model is None else get_recorded_options(source_model).search
    compression = _build_compression_options(vectors, max_loss, [fit_options.kernel])
    _check_report_path(report, data)
    with (
        open_runner(scheduler, fit_options.threads) as runner,
        _download_if_compressing(data, compression) as data,
    ):
        dataset, parquet_dataset = _load_training_input(
            data, target, load_keywords, compression, fit_options, runner, progress
        )
        if kernel is None and compression is None:
            fit_options = apply_default_kernel(fit_options, dataset)
        with progress.time_stage("Fitting"):
            limits = create_limits(fit_options)

            def fit_and_score(training_set: Dataset) -> Model:
                return attach_training_scores(
                    fit_exact(training_set, fit_options, runner, limits, progress), training_set, limits
                )

            if recorded_search is not None:
                config = SearchConfig.from_recorded_search(fit_options, recorded_search)
                model = _search_and_fit(dataset, parquet_dataset, config, compression, runner, progress).model
            elif compression is None:
                model = _finalize_model(fit_and_score(dataset), dataset, progress)
            else:
                model = fit_reduced_set_model(
                    dataset,
                    compression,
                    fit_options,
                    fit_and_score,
                    runner,
                    limits,
                    progress,
                    parquet_dataset,
                )
                model = _finalize_model(model, dataset, progress)
    model = record_options(model, arguments | vars(fit_options), recorded_search)
    if source_model is not None:
        model = append_notes(model, *generate_refit_notes(source_model, model))
    if report is not None:
        progress.start_stage("Writing the report")
        _write_report(report, model, evaluate_training_data(model, dataset))
    return model


@reject_unknown_options
def tune(
    data: Any,
    target: Target | None = None,
    *,
    folds: Any = SearchConfig.folds,
    metric: str | None = None,
    task: Task | None = None,
    weight: Column | ArrayLike | None = None,
    split: SplitChoice = "auto",
    group: Column | ArrayLike | None = None,
    time: Column | ArrayLike | None = None,
    drop: Columns | None = (),
    categorical: Columns | None = (),
    numeric: Columns | None = (),
    text: Columns | None = (),
    date: Columns | None = (),
    kernel: Axis[KernelChoice] = None,
    C: Axis[float] = None,
    gamma: Axis[float | GammaChoice] = None,
    degree: Axis[int] = None,
    coef0: Axis[float] = None,
    nu: Axis[float] = None,
    epsilon: Axis[float] = None,
    scale: ScaleChoice = FitOptions.scale,
    skew: bool | None = FitOptions.skew,
    multiclass: MulticlassChoice = FitOptions.multiclass,
    class_weight: str | Mapping[Any, float] | None = FitOptions.class_weight,
    positive: Any = FitOptions.positive,
    probability: bool = FitOptions.probability,
    threshold: float | Literal["auto"] | None = FitOptions.threshold,
    tol: float = FitOptions.tol,
    max_time: float | None = FitOptions.max_time,
    threads: int | None = FitOptions.threads,
    memory: int | str = FitOptions.memory,
    seed: int = FitOptions.seed,
    vectors: int | Literal["auto"] | None = None,
    max_loss: float | None = None,
    scheduler: Any = None,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    day_first: bool | None = None,
    sheet: str | None = None,
    index_base: Literal[0, 1] | None = None,
    encoding: str | None = None,
    report: FilePath | None = None,
    progress: Progress | None = None,
) -> Tuning:
    """Select hyperparameters by cross-validation, and fit the best candidate to all rows.

    If `kernel`, `C`, `gamma` or any list is given, this is a grid search. Otherwise the search is automatic,
    and also selects the kernel, `epsilon`, `skew` and feature weights.

    Args:
        data, target: As in `train`.
        folds: A fold count, a scikit-learn splitter, or pairs of training and validation row indices.
        metric: A scikit-learn scorer name. The default depends on the task and the class balance.
        split, group, time: As in `train`. A splitter or index pairs in `folds` are used as given.
        task, weight, drop, categorical, numeric, text, date: As in `train`.
        kernel, C, gamma, degree, coef0, nu, epsilon: As in `train`, or a list of values to search. C and gamma
            default to a range derived from the data.
        scale, skew, multiclass, positive, probability, tol, threads, memory: As in `train`.
        class_weight, threshold: As in `train`. For imbalanced classes they default to "balanced" and "auto",
            if `metric` benefits.
        max_time: The time limit of the search, in seconds. The best completed candidate is then fitted.
        seed: The random seed for folds, subsamples and reduced sets.
        vectors, max_loss: Compress the best model, as in `train`.
        scheduler: A Dask scheduler address or Client, on which the candidates are fitted.
        separator, decimal, header, day_first, sheet, index_base, encoding: As in `train`.
        report: The path of an HTML report to write, on the search and its out-of-fold predictions.
        progress: As in `train`.

    Raises:
        InputError: The data or an option is invalid.
        NotConvergedError: No candidate converged, or none completed within `max_time`.
    """
    arguments = materialize_column_lists(locals())
    progress = progress or Progress()
    fit_keywords, load_keywords = select_fit_keywords(arguments), select_load_keywords(arguments)
    config = SearchConfig.from_options(fit_keywords, folds, metric)
    compression = _build_compression_options(vectors, max_loss, config.axis_values.get("kernel", ()))
    _check_report_path(report, data)
    with (
        open_runner(scheduler, config.fit_options.threads) as runner,
        _download_if_compressing(data, compression) as data,
    ):
        dataset, parquet_dataset = _load_training_input(
            data, target, load_keywords, compression, config.fit_options, runner, progress
        )
        with progress.time_stage("Searching"):
            result = _search_and_fit(dataset, parquet_dataset, config, compression, runner, progress)
    chosen = result.model.summary.chosen
    recorded_search = RecordedSearch(
        config.is_automatic,
        metric,
        int(folds) if isinstance(folds, Integral) else None,
        cast("int | None", chosen.get("relevance")),
        cast("bool | None", chosen.get("trend")),
    )
    selected_options = vars(result.fit_options) | {"positive": positive}
    result = replace(
        result, model=record_options(result.model, arguments | selected_options, recorded_search)
    )
    if report is not None:
        progress.start_stage("Writing the report")
        result.write_report(report)
    return result


@reject_unknown_options
def compress(
    model: Model | FilePath,
    data: Any,
    target: Target | None = None,
    *,
    vectors: int | Literal["auto"] = "auto",
    max_loss: float = CompressionOptions.max_loss,
    weight: Column | ArrayLike | None = None,
    max_time: float | None = FitOptions.max_time,
    threads: int | None = FitOptions.threads,
    memory: int | str = FitOptions.memory,
    seed: int = FitOptions.seed,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    day_first: bool | None = None,
    sheet: str | None = None,
    index_base: Literal[0, 1] | None = None,
    encoding: str | None = None,
    report: FilePath | None = None,
    progress: Progress | None = None,
) -> Model:
    """Approximate a model with a reduced set of vectors, which makes it smaller and faster to score.

    If no smaller model is accurate enough, return the exact model with a note in its summary.

    Args:
        model: A `Model`, or the path of its file.
        data: The model's training rows, or rows from the same distribution.
        target: A column or an array. Defaults to the model's target column.
        vectors: The vector count; "auto" selects the fewest within `max_loss`.
        max_loss: The largest drop in holdout accuracy, ROC AUC or R² that vectors="auto" accepts.
        weight: Row weights: a column or an array.
        max_time, threads: As in `train`.
        memory: The memory budget for the kernel cache and synthetic rows: bytes, or a string such as "500MB".
        seed: The random seed for the holdout split and the initial vectors.
        separator, decimal, header, day_first, sheet, index_base, encoding: As in `train`.
        report: The path of an HTML report to write, on the result and `data`.
        progress: As in `train`.

    Raises:
        InputError: The model, the data or an option is invalid.
        NotConvergedError: Compression exceeded `max_time`.
    """
    arguments = locals()
    progress = progress or Progress()
    fit_options = FitOptions(**select_fit_keywords(arguments))
    read_options = build_read_options(arguments)
    compression = CompressionOptions(vectors, max_loss)
    _check_report_path(report, model, data)
    model = resolve_model(model)
    compression.check_kernel(model.kernel.name)
    is_novelty = model.task == "novelty"
    labeled_data = load_evaluation_data(
        model.encoder, data, target, model.classes, novelty=is_novelty, weight=weight, reading=read_options
    )
    rows = LabeledRows.from_arrays(
        labeled_data.encoded.matrix, None if is_novelty else labeled_data.targets, labeled_data.weights
    )
    with progress.time_stage("Compressing"):
        compressed_model = compress_model(
            model, rows, compression, create_limits(fit_options), fit_options.seed, progress
        )
        if compressed_model.alphas.shape[1] < model.alphas.shape[1]:
            compressed_model = attach_data_profile(
                compressed_model, rows.drop_extra_columns(model).matrix, rows.weights
            )
    progress.report_model_warnings(compressed_model.summary.warnings)
    if report is not None:
        progress.start_stage("Writing the report")
        _write_report(report, compressed_model, evaluate_data(compressed_model, data, target, read_options))
    return compressed_model


@reject_unknown_options
def evaluate(
    model: Model | FilePath,
    data: Any,
    target: Target | None = None,
    *,
    positive: Any = None,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    day_first: bool | None = None,
    sheet: str | None = None,
    index_base: Literal[0, 1] | None = None,
    encoding: str | None = None,
    report: FilePath | None = None,
) -> Evaluation:
    """Compute a model's metrics and their baselines on labeled data.

    Args:
        model: A `Model`, or the path of its file.
        data: A path, a pandas or polars data frame, an array or a sparse matrix.
        target: A column or an array. Defaults to the model's target column.
        positive: The positive label for F1, precision, recall and the curves. Defaults to the model's.
        separator, decimal, header, day_first, sheet, index_base, encoding: As in `train`.
        report: The path of an HTML report to write.

    Raises:
        InputError: The model, the data or an option is invalid.
    """
    read_options = build_read_options(locals())
    _check_report_path(report, model, data)
    model = resolve_model(model)
    evaluation = evaluate_data(model, data, target, read_options, positive)
    if report is not None:
        _write_report(report, model, evaluation)
    return evaluation


def _search_and_fit(
    dataset: Dataset,
    parquet_dataset: ParquetDataset | None,
    config: SearchConfig,
    compression: CompressionOptions | None,
    runner: Runner,
    progress: Progress,
) -> Tuning:
    """Run the search of `config`, and fit and optionally compress its best candidate."""
    search = tune_dataset(
        subsample_for_search(dataset, compression, config.fit_options.seed),
        config,
        runner,
        progress.create_search_callback(),
    )
    model = search.model
    if compression is not None:
        fit_options, limits = search.fit_options, create_limits(search.fit_options)
        model = fit_reduced_set_model(
            dataset, compression, fit_options, search.refit, runner, limits, progress, parquet_dataset
        )
    return Tuning(**vars(replace(search, model=_finalize_model(model, dataset, progress))))


def _build_compression_options(
    vectors: int | str | None, max_loss: float | None, kernels: Iterable[str]
) -> CompressionOptions | None:
    """Validate the compression arguments. Return None if `vectors` is None, which requests an exact model."""
    if vectors is None:
        if max_loss is not None:
            raise InputError("max_loss applies only to a reduced set. Add --vectors auto, or omit max_loss.")
        return None
    for kernel in kernels:
        CompressionOptions.check_kernel(kernel)
    return CompressionOptions(vectors, CompressionOptions.max_loss if max_loss is None else max_loss)


def _download_if_compressing(
    data: Any, compression: CompressionOptions | None
) -> AbstractContextManager[Any]:
    """Copy remote `data` locally for a reduced-set fit, which reads a Parquet dataset many times.

    Otherwise the readers download single files themselves.
    """
    return nullcontext(data) if compression is None else download_if_remote(data)


def _load_training_input(
    data: Any,
    target: Any,
    load_keywords: dict[str, Any],
    compression: CompressionOptions | None,
    fit_options: FitOptions,
    runner: Runner,
    progress: Progress,
) -> tuple[Dataset, ParquetDataset | None]:
    """Return (dataset, None) or, for a directory of Parquet files, (a sample of it, the Parquet dataset)."""
    if compression is None or not (isinstance(data, str | os.PathLike) and Path(data).expanduser().is_dir()):
        return load_dataset(data, target, **load_keywords), None
    from margrave.dataset.parquet_dataset import ParquetDataset

    parquet_dataset = ParquetDataset.from_directory(
        Path(data), target, load_keywords, fit_options.memory_bytes
    )
    check_parquet_size(parquet_dataset, compression, fit_options.memory_bytes)
    limits = create_limits(fit_options)
    sample = parquet_dataset.load_sample(load_keywords, runner, limits, fit_options.seed, progress)
    return sample, parquet_dataset


def _finalize_model(model: Model, dataset: Dataset, progress: Progress) -> Model:
    """Report the model's warnings, record its split and data profile, and collapse a linear model to weights.

    Fold models and the estimators' models skip this step.
    """
    progress.report_model_warnings(model.summary.warnings)
    model = attach_validation(model, dataset)
    return convert_to_primal(attach_data_profile(model, dataset.matrix, dataset.weights, is_imputed=False))


def _check_report_path(report: object, *inputs: object) -> None:
    if report is None:
        return
    if not isinstance(report, str | os.PathLike):
        raise InputError(f"report must be the path of an HTML file, not {report!r}.")
    check_output_paths({"report": Path(report)}, *inputs)


def _write_report(
    path: FilePath, model: Model, evaluation: Evaluation, search: SearchResult | None = None
) -> None:
    # Imported lazily: matplotlib takes longer to load than most fits.
    from margrave.report.page import write_report

    write_report(path, model, evaluation, search)
