"""Cross-validate a set of candidates, grouped into tasks that share kernels and warm starts."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from margrave.jit.compiler import read_clock
from margrave.kernels.gram.inner_products import InnerProducts
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.runner import Runner
from margrave.tuning.parameter_grid import Candidate, ParameterGrid
from margrave.tuning.search_context import FoldKey, SearchContext
from margrave.tuning.trials import (
    TIMED_OUT_TRIAL,
    PathTask,
    Trial,
    TrialStatus,
    format_undefined_metric,
    run_path_task,
)

# Called from any thread with (description, completed fits, total fits).
SearchProgressCallback = Callable[[str, int, int], None]

# Precomputing a fold's inner products costs about as much as it saves on one path, so several paths must
# share them.
_MIN_PATHS_PER_PRODUCTS = 3
# Path tasks complete no candidate until the last fold, so they get only this fraction of the remaining time.
_PATH_TIME_FRACTION = 0.4
# Hill climbing stops when a step gains less than this fraction of the score's standard error.
_MIN_RELATIVE_GAIN = 0.1


class CandidateResult(NamedTuple):
    """One candidate's result over all folds. `scores` is empty unless every fold succeeded."""

    candidate: Candidate
    fraction: float  # of each fold's training rows
    status: TrialStatus
    reason: str = ""
    scores: tuple[float, ...] = ()
    support_vector_count: int = 0  # mean over the folds

    @property
    def score(self) -> float:
        return math.fsum(self.scores) / len(self.scores)

    @property
    def std(self) -> float:
        return float(np.std(self.scores))

    @property
    def standard_error(self) -> float:
        return self.std / math.sqrt(len(self.scores))

    def is_significantly_better(self, other: CandidateResult) -> bool:
        """Return whether the mean per-fold gain over `other` exceeds its standard error."""
        differences = np.subtract(self.scores, other.scores)
        return bool(differences.mean() > differences.std() / math.sqrt(max(len(differences) - 1, 1)))

    def is_improvement_over(self, other: CandidateResult) -> bool:
        return self.score - other.score > _MIN_RELATIVE_GAIN * self.standard_error


def _aggregate_trials(
    context: SearchContext, candidate: Candidate, fraction: float, trials: Sequence[Trial]
) -> CandidateResult:
    if failed_trials := [trial for trial in trials if trial.status != "ok"]:
        cause = min(failed_trials, key=lambda trial: trial.status == "out of time")
        return CandidateResult(candidate, fraction, cause.status, cause.reason)
    support_vector_count = round(sum(trial.support_vector_count for trial in trials) / len(trials))
    scores = tuple(trial.score for trial in trials)
    if decisions := [trial.decisions for trial in trials if trial.decisions is not None]:
        scores = context.compute_adjusted_scores(decisions)
        if math.isnan(sum(scores)):
            return CandidateResult(candidate, fraction, "not scored", format_undefined_metric(context))
    return CandidateResult(candidate, fraction, "ok", "", scores, support_vector_count)


class CrossValidator:
    def __init__(
        self,
        context: SearchContext,
        grid: ParameterGrid,
        runner: Runner,
        limits: ResourceLimits,
        on_progress: SearchProgressCallback | None,
    ) -> None:
        self._context, self._grid, self._runner, self._limits = context, grid, runner, limits
        self._on_progress = on_progress or (lambda *_: None)
        self._is_wide = InnerProducts.should_precompute(context.dataset.matrix)

    @property
    def is_past_deadline(self) -> bool:
        return read_clock() >= self._limits.deadline

    def _group_into_paths(self, candidates: Sequence[Candidate]) -> list[tuple[Candidate, ...]]:
        """Group `candidates` into paths of decreasing regularization, slowest (largest gamma) first."""
        paths: dict[Any, list[Candidate]] = defaultdict(list)
        for candidate in sorted(candidates, key=self._grid.get_complexity_key):
            varies_C = candidate.C is not None  # a nu-SVC path varies nu instead
            path_key = candidate.kernel_key, candidate.epsilon, candidate.nu if varies_C else None
            paths[path_key].append(candidate)
        sorted_paths = sorted(
            paths.values(), key=lambda path: self._grid.get_complexity_key(path[-1]), reverse=True
        )
        return [tuple(path) for path in sorted_paths]

    def _create_path_tasks(self, candidates: Sequence[Candidate], fraction: float) -> list[PathTask]:
        paths, tasks = self._group_into_paths(candidates), []
        path_counts = Counter(FoldKey.from_candidate(0, fraction, path[0]) for path in paths)
        for fold_index, fold in enumerate(self._context.folds):
            fits_in_memory = (
                InnerProducts.estimate_bytes(math.ceil(fraction * len(fold.training))) <= self._limits.memory
            )
            for path in paths:
                key = FoldKey.from_candidate(fold_index, fraction, path[0])
                has_enough_paths = path_counts[key._replace(fold_index=0)] >= _MIN_PATHS_PER_PRODUCTS
                can_cache = self._is_wide and fits_in_memory and key.kernel != "linear"
                tasks.append(PathTask(key, path, can_cache and has_enough_paths))
        return tasks

    def run(
        self, candidates: Sequence[Candidate], fraction: float, description: str
    ) -> list[CandidateResult]:
        """Cross-validate `candidates`, training on `fraction` of each fold's training rows."""
        fold_indices = range(len(self._context.folds))
        trials: dict[tuple[Candidate, int], Trial] = {}

        def on_result(task: PathTask, task_trials: dict[Candidate, Trial]) -> None:
            for candidate, trial in task_trials.items():
                if trial.status != "out of time":
                    trials[candidate, task.fold.fold_index] = trial
            self._on_progress(description, len(trials), len(candidates) * len(fold_indices))

        def run_tasks(tasks: Sequence[PathTask], deadline: float) -> None:
            limits = replace(self._limits, deadline=deadline)
            self._runner.run(
                run_path_task,
                self._context,
                tasks,
                limits,
                on_result,
                self._context.estimate_task_bytes(fraction),
            )

        self._on_progress(description, 0, len(candidates) * len(fold_indices))
        now, deadline = read_clock(), self._limits.deadline
        run_tasks(self._create_path_tasks(candidates, fraction), now + _PATH_TIME_FRACTION * (deadline - now))
        # Use the remaining time to complete one candidate after another, in the given order.
        if remaining_tasks := [
            PathTask(FoldKey.from_candidate(fold_index, fraction, candidate), (candidate,))
            for candidate in candidates
            for fold_index in fold_indices
            if (candidate, fold_index) not in trials
        ]:
            run_tasks(remaining_tasks, deadline)
        trials_by_candidate = {
            candidate: [trials.get((candidate, fold_index), TIMED_OUT_TRIAL) for fold_index in fold_indices]
            for candidate in candidates
        }
        return [
            _aggregate_trials(self._context, candidate, fraction, fold_trials)
            for candidate, fold_trials in trials_by_candidate.items()
        ]
