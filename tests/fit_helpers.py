"""Helpers that fit models and generate synthetic data."""

from dataclasses import replace

import numpy as np

from margrave.dataset.loading import load_dataset
from margrave.training.fit_options import FitOptions
from margrave.training.model_assembly import create_limits
from margrave.training.pipeline import solve_and_assemble
from margrave.training.preprocessing import prepare_training_data


def fit_unscaled(rows, targets, task="classify", weights=None, thresholds=None, **options):
    """Fit with `scale="none"` by default and return the fit result, including the support vector indices."""
    fit_options = FitOptions(**{"scale": "none"} | options)
    dataset = load_dataset(rows, targets, task=task, weight=weights)
    data = prepare_training_data(dataset, fit_options)
    if thresholds:
        data = replace(data, solver_thresholds=thresholds)
    return solve_and_assemble(dataset, data, fit_options, create_limits(fit_options))[0]


def make_column(*values):
    return np.array(values, float)[:, None]


def make_noisy_problem(seed, row_count, column_count, task="classify", density=1.0):
    """Return random rows of shape (row_count, column_count) and noisy nonlinear targets for `task`."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(row_count, column_count)) * (rng.random((row_count, column_count)) < density)
    signal = np.sin(2 * rows[:, 0]) + rows @ rng.normal(size=column_count) / np.sqrt(
        column_count * np.mean(density)
    )
    signal += 0.4 * rng.normal(size=row_count)
    targets_by_task = {
        "classify": (signal > np.median(signal)).astype(int),
        "regress": signal,
        "novelty": None,
    }
    return rows, targets_by_task[task]
