"""The training pipeline: preprocess a Dataset, solve its subproblems, assemble the Model, check convergence."""

from typing import NamedTuple

from margrave.dataset import Dataset
from margrave.errors import NotConvergedError
from margrave.model import Model
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.runner import Runner
from margrave.training.fit_options import FitOptions
from margrave.training.model_assembly import FitResult, assemble_model
from margrave.training.preprocessing import TrainingData, prepare_training_data
from margrave.training.scheduling import ProgressCallback, solve_all_subproblems
from margrave.training.subproblems import SubproblemResult


class UnconvergedFitError(NotConvergedError):
    model: Model  # the model at the last iteration


class ConvergedFit(NamedTuple):
    model: Model
    subproblem_results: list[SubproblemResult]


def solve_and_assemble(
    dataset: Dataset,
    data: TrainingData,
    fit_options: FitOptions,
    limits: ResourceLimits,
    runner: Runner | None = None,
    on_progress: ProgressCallback | None = None,
) -> tuple[FitResult, list[SubproblemResult]]:
    """Solve every subproblem of `data`, the preprocessed `dataset`, and assemble the model, converged or not."""
    results = solve_all_subproblems(runner, data, fit_options, limits, on_progress)
    return assemble_model(data, dataset, fit_options, results), results


def fit_dataset(
    dataset: Dataset,
    fit_options: FitOptions,
    limits: ResourceLimits,
    *,
    data: TrainingData | None = None,
    runner: Runner | None = None,
    on_progress: ProgressCallback | None = None,
) -> ConvergedFit:
    """Fit a model to `dataset`. Raise `UnconvergedFitError` if any subproblem does not converge.

    `data` is the preprocessed `dataset`, by default `prepare_training_data(dataset, fit_options)`.
    """
    if data is None:
        data = prepare_training_data(dataset, fit_options)
    fit, results = solve_and_assemble(dataset, data, fit_options, limits, runner, on_progress)
    if fit.failure_message:
        error = UnconvergedFitError(fit.failure_message)
        error.model = fit.model
        raise error
    return ConvergedFit(fit.model, results)
