"""Progress reporting for long-running jobs. The CLI draws a bar; the Python API only logs warnings."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class Progress:
    """The default progress reporter, which only logs warnings. Any thread may call `update`."""

    # total time in `time_stage`, which excludes reading data and writing reports
    elapsed_seconds = 0.0

    def start_stage(self, name: str) -> None:
        pass

    def update(self, fraction: float, detail: str = "") -> None:
        pass

    def warn(self, text: str) -> None:
        logging.getLogger("margrave").warning(text)

    def report_model_warnings(self, warnings: Iterable[str]) -> None:
        """Report the final model's `warnings`."""
        for text in warnings:
            self.warn(text)

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        """Start `stage`, and add the context's duration to `elapsed_seconds`."""
        self.start_stage(stage)
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.elapsed_seconds += time.perf_counter() - start_time

    def create_fit_callback(self, tolerance: float) -> Callable[[int, int, float], None]:
        """Create a solver callback that reports the KKT gap's progress toward `tolerance`, on a log scale."""
        max_gap, max_fraction = tolerance, 0.0

        def on_step(solved_count: int, subproblem_count: int, kkt_gap: float) -> None:
            nonlocal max_gap, max_fraction
            if not math.isfinite(kkt_gap):
                return
            max_gap = max(max_gap, kkt_gap)
            subproblem_fraction = (
                math.log(max_gap / kkt_gap) / math.log(max_gap / tolerance) if kkt_gap > tolerance else 1.0
            )
            max_fraction = max(max_fraction, (solved_count + subproblem_fraction) / subproblem_count)
            prefix = (
                f"subproblem {solved_count + 1:,} of {subproblem_count:,}, " if subproblem_count > 1 else ""
            )
            self.update(max_fraction, f"{prefix}KKT gap {kkt_gap:.2e} (tol {tolerance:g})")

        return on_step

    def create_search_callback(self) -> Callable[[str, int, int], None]:
        """Create a search callback that reports a round's completed fits and its estimated remaining time."""
        start_time = time.monotonic()

        def on_progress(title: str, completed_count: int, total_count: int) -> None:
            nonlocal start_time
            if not completed_count:
                start_time = time.monotonic()
                self.start_stage(title)
                return
            seconds_per_fit = (time.monotonic() - start_time) / completed_count
            minutes, seconds = divmod(round(seconds_per_fit * (total_count - completed_count)), 60)
            self.update(
                completed_count / total_count,
                f"{completed_count:,} of {total_count:,} fits, about {minutes}:{seconds:02} left",
            )

        return on_progress
