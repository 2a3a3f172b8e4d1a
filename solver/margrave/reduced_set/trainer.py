"""State shared by the stages of a reduced-set fit: random generator, resource limits and progress."""

from dataclasses import dataclass

import numpy as np

from margrave.errors import NotConvergedError
from margrave.formatting import format_count
from margrave.parallel.limits import ResourceLimits
from margrave.progress import Progress
from margrave.reduced_set.expansion import ReducedSet
from margrave.reduced_set.initialization import add_vectors
from margrave.reduced_set.objective import Objective
from margrave.reduced_set.optimizer import ReducedSetOptimizer, estimate_step_seconds

_PROGRESS_INTERVAL_STEPS = 20


def check_deadline(limits: ResourceLimits) -> None:
    if not limits.should_continue():
        raise NotConvergedError(
            "not converged: the reduced-set fit exceeded max_time. Increase --max-time or reduce --vectors."
        )


def get_growth_schedule(vector_count: int, max_stages: int = 4) -> list[int]:
    """Return up to `max_stages` doubling sizes that end at `vector_count`."""
    return [
        vector_count >> halvings for halvings in range(max_stages - 1, 0, -1) if vector_count >> halvings >= 4
    ] + [vector_count]


@dataclass
class ReducedSetTrainer:
    """Grows and optimizes a reduced set.

    The budget is in estimated single-core seconds, not elapsed time, so that the model is deterministic.
    """

    rng: np.random.Generator
    limits: ResourceLimits
    progress: Progress
    budget_seconds: float = 1.0
    used_seconds: float = 0.0

    def grow(
        self, objective: Objective, reduced_set: ReducedSet | None, vector_count: int, step_count: int
    ) -> ReducedSet:
        return self.optimize(
            objective, add_vectors(objective, reduced_set, vector_count, self.rng), step_count
        )

    def optimize(
        self,
        objective: Objective,
        reduced_set: ReducedSet,
        step_count: int,
        learning_rate: float = 1.0,
        full_gradient: ReducedSet | None = None,
    ) -> ReducedSet:
        vector_count = len(reduced_set.alphas)
        seconds_per_step = estimate_step_seconds(objective, vector_count)

        def on_step(step: int) -> None:
            check_deadline(self.limits)
            self.used_seconds += seconds_per_step
            if step % _PROGRESS_INTERVAL_STEPS == 0:
                self.progress.update(
                    self.used_seconds / self.budget_seconds, format_count(vector_count, "vector")
                )

        return ReducedSetOptimizer(objective, reduced_set, self.rng, self.limits.threads).run(
            step_count, on_step, learning_rate, full_gradient
        )
