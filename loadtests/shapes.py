"""Load shapes: functions from a run's progress, in [0, 1], to a fraction of the peak number of users."""

from collections.abc import Callable

STEP_COUNT = 5

SHAPES: dict[str, Callable[[float], float]] = {
    "steady": lambda _: 1,
    "step": lambda progress: (int(progress * STEP_COUNT) + 1) / STEP_COUNT,
    "spike": lambda progress: 1 if 0.4 <= progress < 0.6 else 0.1,
}
