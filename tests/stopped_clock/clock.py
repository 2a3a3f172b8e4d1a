"""A manually advanced clock for a server subprocess, so that tests do not race against timeouts."""

import os
import time
from pathlib import Path


class ManualClock:
    def __init__(self, directory):
        """Create the clock file. Start the server with `environment`, which adds `directory` to PYTHONPATH."""
        self._file, self._now = directory / "clock", 0
        self._file.touch()
        self._advance(0)
        python_path = os.pathsep.join(
            [str(directory), str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
        )
        self.environment = {"CLOCK_FILE": str(self._file), "PYTHONPATH": python_path.rstrip(os.pathsep)}

    def _advance(self, seconds):
        self._now += seconds
        os.utime(self._file, (self._now, self._now))

    def advance_until(self, condition, step):
        """Advance by `step` seconds until `condition()` is true, and return the elapsed simulated seconds."""
        start, deadline = self._now, time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "the condition never came true"
            self._advance(step)
            time.sleep(0.05)
        return self._now - start
