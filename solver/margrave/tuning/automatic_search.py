"""The search used when kernel, C and gamma are all unspecified: coordinate-wise hill climbing."""

import math
from collections.abc import Sequence
from typing import Any

from margrave.training.preprocessing import TrainingData
from margrave.tuning.cross_validation import CandidateResult, CrossValidator
from margrave.tuning.grid_search import GridSearch, get_sample_fractions
from margrave.tuning.parameter_grid import Candidate, GeometricGrid, ParameterGrid
from margrave.tuning.relevance import can_weight_columns
from margrave.tuning.search_config import SearchConfig

_GRID_RATIO = 3.0
_INITIAL_RELEVANCE_ITERATIONS, _MAX_RELEVANCE_ITERATIONS = 1, 3
# Grid steps in (C, gamma). With a wide kernel the model depends mainly on C * gamma, so they mostly move in
# opposite directions.
_NEIGHBOR_STEPS = (-1, 0), (1, 0), (-1, 1), (0, 1), (1, -1)
# A trailing kernel's search continues while this many more steps of the last gain would make it the best.
_LOOKAHEAD_STEPS = 2
# Limit on rows * support vectors, for up to _REFERENCE_COLUMN_COUNT columns. Above it, full-size folds cost
# many times the final fit.
_MAX_FOLD_COST, _REFERENCE_COLUMN_COUNT = 2e8, 50


def _create_geometric_grid(approximate_center: float, steps: range) -> GeometricGrid:
    return GeometricGrid(float(f"{approximate_center:.1g}"), steps, ratio=_GRID_RATIO, digits=2)


class AutomaticSearch(GridSearch):
    def __init__(
        self,
        config: SearchConfig,
        grid: ParameterGrid,
        validator: CrossValidator,
        full_data: TrainingData,
        tunes_trend: bool = False,
    ) -> None:
        super().__init__(grid, validator, full_data)
        self._fractions = get_sample_fractions(len(full_data.row_indices), len(full_data.classes or ()))
        is_tabular, can_rescale = can_weight_columns(full_data.encoder), config.fit_options.scale != "none"
        layout = full_data.encoder.layout
        self._kernels = ["laplacian" if is_tabular else "linear", "rbf"]
        if full_data.task == "novelty" and not is_tabular:
            self._kernels = ["rbf"]
        elif len(layout.get_features_of_type("text")) == layout.feature_count:
            self._kernels = ["linear"]  # text features are already high-dimensional
        self._tunes_skew = config.can_tune_skew and bool(full_data.encoder.skewed)
        self._tunes_relevance = (
            is_tabular and can_rescale and full_data.task != "novelty" and full_data.encoder.width > 1
        )
        self._row_cost = max(
            1.0, full_data.matrix.size / len(full_data.row_indices) / _REFERENCE_COLUMN_COUNT
        )
        self._initial_candidate = grid.initial_candidates[0]._replace(
            skew=self._tunes_skew or config.fit_options.skew,
            relevance_iterations=_INITIAL_RELEVANCE_ITERATIONS if self._tunes_relevance else None,
            trend=True if tunes_trend else None,
        )
        # Novelty detection needs a narrow kernel. Other tasks start with a wide one, which is nearly additive
        # in the columns.
        self._initial_steps = (0, 1) if full_data.task == "novelty" else (1, -1 if is_tabular else 0)
        # With a larger gamma, unseen rows are far from all training rows, and many more than a fraction nu
        # are flagged.
        self._max_gamma_step = 2 if full_data.task == "novelty" else 7
        self._epsilon_grid = None
        if self._initial_candidate.epsilon is not None and "epsilon" not in config.axis_values:
            self._epsilon_grid = _create_geometric_grid(0.1 * grid.target_scale, range(-4, 3))
            self._initial_candidate = self._initial_candidate._replace(epsilon=self._epsilon_grid.center)

    def rank_results(self) -> list[CandidateResult]:
        """Rank the preferred kernel's best candidate first, unless another is significantly better."""
        results = super().rank_results()
        preferred = next((result for result in results if result.candidate.kernel == self._kernels[0]), None)
        if (
            preferred
            and preferred.fraction == results[0].fraction
            and not results[0].is_significantly_better(preferred)
        ):
            return [preferred, *(result for result in results if result is not preferred)]
        return results

    def _get_axis_grids(self, kernel: str) -> tuple[GeometricGrid, GeometricGrid]:
        """Return the geometric grids of C and gamma."""
        gamma, default_C = self._grid.get_scale_gamma(kernel), self._grid.default_C
        C_grid = _create_geometric_grid(default_C * gamma if kernel == "linear" else default_C, range(-4, 9))
        return C_grid, _create_geometric_grid(gamma, range(-4, self._max_gamma_step + 1))

    def _create_candidates(
        self, template: Candidate, kernel: str, steps: Sequence[tuple[int, int]]
    ) -> list[Candidate]:
        """Return copies of `template` with `kernel`, at each of the (C, gamma) grid `steps`."""
        C_grid, gamma_grid = self._get_axis_grids(kernel)
        return [
            template._replace(kernel=kernel, C=template.C and C, gamma=None if kernel == "linear" else gamma)
            for C_step, gamma_step in steps
            for C in C_grid.get_values([C_step])
            for gamma in gamma_grid.get_values([gamma_step])
        ]

    def _get_grid_steps(self, candidate: Candidate) -> tuple[int, int]:
        C_grid, gamma_grid = self._get_axis_grids(candidate.kernel)
        C, gamma = candidate.C or C_grid.center, float(candidate.gamma or gamma_grid.center)
        return C_grid.get_step(C), gamma_grid.get_step(gamma)

    def _get_neighbors(self, candidate: Candidate) -> list[Candidate]:
        C_step, gamma_step = self._get_grid_steps(candidate)
        steps = [(C_step + C_delta, gamma_step + gamma_delta) for C_delta, gamma_delta in _NEIGHBOR_STEPS]
        return self._create_candidates(candidate, candidate.kernel, [(C_step, gamma_step), *steps])

    def _get_alternative_values(self, candidate: Candidate, parameter: str) -> list[Any]:
        if parameter == "skew":
            return [not candidate.skew] * self._tunes_skew
        if parameter == "trend" and candidate.trend is not None:
            return [not candidate.trend]
        if parameter == "relevance_iterations" and candidate.relevance_iterations is not None:
            return [
                count
                for count in (candidate.relevance_iterations - 1, candidate.relevance_iterations + 1)
                if 0 <= count <= _MAX_RELEVANCE_ITERATIONS
            ]
        if parameter == "epsilon" and self._epsilon_grid and candidate.epsilon:
            return self._epsilon_grid.get_neighbors(candidate.epsilon)
        return []

    def _evaluate_best(self, candidates: Sequence[Candidate], fraction: float) -> CandidateResult | None:
        """Evaluate new `candidates` and return the best, or None if none has a score at `fraction`."""
        if pending := self._filter_unevaluated(candidates, fraction):
            self._evaluate_candidates(pending, fraction)
        return next(
            (
                result
                for result in self.rank_results()
                if result.fraction == fraction and result.candidate in candidates
            ),
            None,
        )

    def _run_hill_climbing(self, candidates: Sequence[Candidate], fraction: float) -> None:
        best = self._evaluate_best(candidates, fraction)
        while best and (result := self._evaluate_best(self._get_neighbors(best.candidate), fraction)):
            gain = result.score - best.score
            if (
                not result.is_improvement_over(best)
                or result.score + _LOOKAHEAD_STEPS * gain < self.rank_results()[0].score
            ):
                return
            best = result

    def _run_coordinate_search(self, best: CandidateResult, parameters: Sequence[str]) -> None:
        """Vary each of `parameters` separately, combine the improvements, and recurse on the improved."""
        variants = {
            parameter: [
                best.candidate._replace(**{parameter: value})
                for value in self._get_alternative_values(best.candidate, parameter)
            ]
            for parameter in parameters
        }
        self._evaluate_best(
            [candidate for candidates in variants.values() for candidate in candidates], best.fraction
        )
        improvements = {
            parameter: getattr(result.candidate, parameter)
            for parameter, candidates in variants.items()
            if (result := self._evaluate_best(candidates, best.fraction)) and result.is_improvement_over(best)
        }
        if improvements:
            self._evaluate_best([best.candidate._replace(**improvements)], best.fraction)
            self._run_coordinate_search(self.rank_results()[0], list(improvements))

    def _search_kernels(self, fraction: float) -> None:
        for kernel in self._kernels:
            results = self.rank_results()
            template = results[0].candidate if results else self._initial_candidate
            C_step, gamma_step = self._get_grid_steps(template) if results else self._initial_steps
            self._run_hill_climbing(
                self._create_candidates(
                    template, kernel, [(C_step + C_delta, gamma_step) for C_delta in (-1, 0, 1)]
                ),
                fraction,
            )
            if (results := self.rank_results()) and results[0].candidate.kernel == kernel:
                self._run_coordinate_search(results[0], ["skew", "trend", "relevance_iterations", "epsilon"])
                if (best := self.rank_results()[0]).is_significantly_better(results[0]):
                    self._run_hill_climbing([best.candidate], fraction)

    def search(self) -> None:
        first_fraction, *larger_fractions = self._fractions
        self._search_kernels(first_fraction)
        for fraction in larger_fractions:
            if not (results := self.rank_results()):
                self._search_kernels(fraction)  # a candidate may become feasible with more rows
                continue
            best = results[0]
            fold_cost = (
                self.get_sample_row_count(fraction)
                * best.support_vector_count
                * fraction
                / best.fraction
                * self._row_cost
            )
            if fraction == 1 and fold_cost > _MAX_FOLD_COST:
                return
            runner_up = next(
                (other for other in results if other.candidate.kernel != best.candidate.kernel), best
            )
            is_close = runner_up.score > best.score - math.hypot(
                best.standard_error, runner_up.standard_error
            )
            self._run_hill_climbing([best.candidate, *[runner_up.candidate] * is_close], fraction)

    def _get_grid_notes(self, best: CandidateResult) -> list[str]:
        if (top_result := super().rank_results()[0]).score <= best.score:
            return []
        return [
            f"Kept the {best.candidate.kernel} kernel: {top_result.candidate.kernel} scored "
            f"{top_result.score - best.score:.2g} more, which is within the standard error over the folds."
        ]
