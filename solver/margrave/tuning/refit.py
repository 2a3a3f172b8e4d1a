"""The configuration that a search selected, which can be refitted to any rows with the same schema."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from margrave.dataset import Dataset
from margrave.dataset.sampling import select_rows, subsample_training_rows
from margrave.model import Model
from margrave.parallel.runner import Runner
from margrave.training.fit_options import FitOptions
from margrave.training.model_assembly import create_limits
from margrave.training.pipeline import fit_dataset
from margrave.training.preprocessing import prepare_training_data
from margrave.tuning.adjustment import Adjustment
from margrave.tuning.parameter_grid import Candidate
from margrave.tuning.relevance import Relevance, apply_relevance, estimate_relevance
from margrave.tuning.trend import drop_trend

_MAX_PILOT_ROWS = 20_000


class RefitConfig(NamedTuple):
    fit_options: FitOptions
    relevance: Relevance | None  # computed for the summary even if `applies_relevance` is false
    applies_relevance: bool
    adjustment: Adjustment = Adjustment()
    drops_trend: bool = False

    @classmethod
    def from_candidate(cls, candidate: Candidate, dataset: Dataset, base: FitOptions) -> RefitConfig:
        """Build the configuration of `candidate`, estimating column relevance on a sample of `dataset`."""
        fit_options, relevance = candidate.apply_to(base), None
        if candidate.relevance_iterations is not None:
            rows = np.flatnonzero(dataset.get_sample_weights())
            rows = subsample_training_rows(dataset, rows, min(_MAX_PILOT_ROWS / len(rows), 1), base.seed)
            sample = select_rows(dataset, rows)
            pilot_options = replace(fit_options, kernel="laplacian", gamma="scale")
            data = prepare_training_data(sample, pilot_options)
            if candidate.trend is False:
                data = drop_trend(data, sample, pilot_options)
            for _ in range(candidate.relevance_iterations or 1):
                relevance = estimate_relevance(
                    data, sample, fit_options, create_limits(fit_options), relevance
                )
        return cls(
            fit_options, relevance, bool(candidate.relevance_iterations), drops_trend=candidate.trend is False
        )

    def fit_model(self, dataset: Dataset, runner: Runner) -> Model:
        relevance = self.relevance if self.applies_relevance else None
        data = prepare_training_data(dataset, self.fit_options)
        if self.drops_trend:
            data = drop_trend(data, dataset, self.fit_options)
        data = apply_relevance(data, relevance, self.fit_options)
        fit = fit_dataset(
            dataset, self.fit_options, create_limits(self.fit_options), data=data, runner=runner
        )
        return self.adjustment.apply(fit.model)
