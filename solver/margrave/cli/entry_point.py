"""The CLI entry point. It installs the signal handlers before any slow import."""

import gc
from collections.abc import Sequence

from margrave.cli import interrupts


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `arguments`, by default `sys.argv[1:]`, and return the exit code."""
    owns_process = arguments is None
    with interrupts.handle_signals(until_exit=owns_process):
        from margrave.cli.app import run_command

        exit_code = run_command(arguments)
    if owns_process:
        # Garbage-collecting numba's objects at exit would take a sixth of a short command's time.
        gc.freeze()
    return exit_code
