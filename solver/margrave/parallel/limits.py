"""Thread, memory, time and iteration limits, and cancellation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Event

from margrave.jit.compiler import read_clock

type CancellationCheck = Callable[[], None]  # called between chunks of work; raises to abort

_GRACE_PERIOD_SECONDS = 0.5


class FitCancelledError(Exception):
    """Another thread of the same job failed or was interrupted."""


class DeadlineExceededError(Exception):
    """The deadline and its grace period passed before the KKT gap could be computed."""


@dataclass(frozen=True)
class ResourceLimits:
    threads: int | None = None  # None: all usable cores
    memory: int = 10**9
    deadline: float = math.inf  # in `read_clock` seconds
    max_steps: int = 2**62  # SMO steps per subproblem
    cancel_event: Event = field(default_factory=Event)
    on_gap: Callable[[float], None] | None = None

    def check_cancelled(self) -> None:
        if self.cancel_event.is_set():
            raise FitCancelledError

    def check_deadline(self) -> None:
        """Raise if the fit was cancelled, or if the deadline and its grace period have passed."""
        self.check_cancelled()
        if read_clock() > self.deadline + _GRACE_PERIOD_SECONDS:
            raise DeadlineExceededError

    def should_continue(self, kkt_gap: float | None = None) -> bool:
        """Report `kkt_gap` to `on_gap` and return whether time remains. Raise if the fit was cancelled."""
        self.check_cancelled()
        if self.on_gap and kkt_gap is not None:
            self.on_gap(kkt_gap)
        return read_clock() < self.deadline
