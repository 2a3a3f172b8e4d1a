"""Grid search on growing subsamples: exhaustive on specified axes, hill climbing on automatic ones."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from margrave.formatting import format_count
from margrave.training.preprocessing import TrainingData
from margrave.tuning.cross_validation import CandidateResult, CrossValidator
from margrave.tuning.parameter_grid import Candidate, ParameterGrid

_SAMPLE_GROWTH_FACTOR, _MIN_SAMPLE_ROWS, _MIN_ROWS_PER_CLASS = 4, 2000, 50


def get_sample_fractions(row_count: int, class_count: int) -> list[float]:
    """Return geometrically increasing subsample fractions that end at 1.0."""
    fractions = [1.0]
    while row_count * fractions[0] / _SAMPLE_GROWTH_FACTOR >= max(
        _MIN_SAMPLE_ROWS, _MIN_ROWS_PER_CLASS * class_count
    ):
        fractions.insert(0, fractions[0] / _SAMPLE_GROWTH_FACTOR)
    return fractions


class GridSearch:
    def __init__(self, grid: ParameterGrid, validator: CrossValidator, full_data: TrainingData) -> None:
        self._grid, self._validator, self._row_count = grid, validator, len(full_data.row_indices)
        self._fractions = (
            get_sample_fractions(self._row_count, len(full_data.classes or ()))
            if grid.automatic_axes
            else [1.0]
        )
        # each from the largest subsample that it completed
        self.results: dict[Candidate, CandidateResult] = {}
        self._timed_out = False

    def get_sample_row_count(self, fraction: float) -> int:
        return round(fraction * self._row_count)

    def _get_rank_key(self, result: CandidateResult) -> tuple[Any, ...]:
        # Round, so that means that differ only by summation order compare equal.
        return -float(f"{result.score:.12g}"), self._grid.get_complexity_key(result.candidate)

    def rank_results(self) -> list[CandidateResult]:
        """Return successful results, best first: by subsample size, then score, then lowest complexity."""
        scored_results = [result for result in self.results.values() if result.status == "ok"]
        return sorted(scored_results, key=lambda result: (-result.fraction, self._get_rank_key(result)))

    def _get_best_by_family(self) -> dict[Candidate, CandidateResult]:
        return {self._grid.get_family(result.candidate): result for result in self.rank_results()[::-1]}

    def _filter_unevaluated(self, candidates: Sequence[Candidate], fraction: float) -> list[Candidate]:
        """Return the `candidates` not yet evaluated at `fraction`, or an empty list after the deadline."""
        evaluated_fractions = defaultdict(
            float, {candidate: result.fraction for candidate, result in self.results.items()}
        )
        pending = [
            candidate for candidate in dict.fromkeys(candidates) if evaluated_fractions[candidate] < fraction
        ]
        self._timed_out |= bool(pending and self.results) and self._validator.is_past_deadline
        return [] if self._timed_out else pending

    def _evaluate_candidates(self, candidates: Sequence[Candidate], fraction: float) -> None:
        rows_description = (
            f"{self.get_sample_row_count(fraction):,} sampled rows" if fraction < 1 else "all rows"
        )
        # In case of a timeout, start with the most promising: the best on smaller subsamples, then the
        # nearest to the defaults.
        ranks = {result.candidate: rank for rank, result in enumerate(self.rank_results())}
        candidates = sorted(
            candidates,
            key=lambda candidate: (
                ranks.get(candidate, math.inf),
                self._grid.compute_distance_from_default(candidate),
            ),
        )
        for result in self._validator.run(
            candidates, fraction, f"{format_count(len(candidates), 'candidate')} on {rows_description}"
        ):
            self._timed_out |= result.status == "out of time"
            if result.status != "out of time" or result.candidate not in self.results:
                self.results[result.candidate] = result

    def _propose_candidates(
        self, fraction: float, previous_best: dict[Candidate, CandidateResult]
    ) -> list[Candidate]:
        """Return the neighbors of each improving family's best, and any that outscored it on fewer rows."""
        best_by_family = self._get_best_by_family()
        proposals: list[Candidate] = []
        for family, family_best in best_by_family.items():
            previous = previous_best.get(family)
            if previous is None or previous.fraction < fraction or family_best.is_improvement_over(previous):
                proposals += self._grid.get_neighbors(family_best.candidate)
        for result in self.rank_results():
            if result.score > best_by_family[self._grid.get_family(result.candidate)].score:
                proposals.append(result.candidate)
        # Retry the initial candidates of a family with no score: they may be feasible with more rows.
        proposals += [
            candidate
            for candidate in self._grid.initial_candidates
            if self._grid.get_family(candidate) not in best_by_family
        ]
        return self._filter_unevaluated(proposals, fraction)

    def search(self) -> None:
        for fraction in self._fractions:
            previous_best: dict[Candidate, CandidateResult] = {}
            while candidates := self._propose_candidates(fraction, previous_best):
                previous_best = self._get_best_by_family()
                self._evaluate_candidates(candidates, fraction)

    def _get_grid_notes(self, best: CandidateResult) -> list[str]:
        notes = []
        if axes := " and ".join(self._grid.automatic_axes):
            extension_count = len(self.results.keys() - self._grid.initial_candidates)
            extension = (
                f", and extended it by {format_count(extension_count, 'candidate')} past its edge"
                if extension_count
                else ""
            )
            notes.append(f"Chose the grid of {axes} from the data{extension}.")
        evaluated = [
            candidate for candidate, result in self.results.items() if result.status != "out of time"
        ]
        return [*notes, *self._grid.generate_edge_notes(best.candidate, evaluated)]

    def get_notes(self, best: CandidateResult) -> list[str]:
        notes = self._get_grid_notes(best)
        if subsample_sizes := [
            f"{self.get_sample_row_count(fraction):,}"
            for fraction in self._fractions
            if fraction < best.fraction
        ]:
            notes.append(
                f"Narrowed the search on subsamples of {' and then '.join(subsample_sizes)} rows first."
            )
        if self._timed_out:
            notes.append("The search reached its time limit (max_time); this is the best finished candidate.")
        if best.fraction < 1:
            notes.append(
                f"The scores are from fits to a subsample of {self.get_sample_row_count(best.fraction):,} rows."
            )
        return notes
