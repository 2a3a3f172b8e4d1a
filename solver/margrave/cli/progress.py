"""The progress bar, drawn on stderr when that is a terminal."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Display

from margrave.cli import interrupts
from margrave.cli.terminal import print_messages, stderr_console
from margrave.formatting import escape_control_characters
from margrave.parallel.compilation import compile_in_parallel, listen_for_first_compilation
from margrave.progress import Progress

_COMPILING_MESSAGE = (
    "First run: compiling for this CPU. `margrave compile` compiles everything ahead of time."
)
_CLEAR_LINE_AND_SHOW_CURSOR = b"\r\x1b[2K\x1b[?25h"


class ProgressBar(Progress):
    """A single-line progress bar that shows the command's current stage."""

    def __init__(self, display: Display) -> None:
        self._display = display
        self._task = display.add_task("Starting", total=None, detail="")

    def start_stage(self, name: str) -> None:
        self._display.remove_task(self._task)
        self._task = self._display.add_task(escape_control_characters(name), total=None, detail="")

    def update(self, fraction: float, detail: str = "") -> None:
        # rich stops the elapsed-time column once the fraction reaches 1.
        self._display.update(
            self._task, total=1, completed=min(fraction, 0.999), detail=escape_control_characters(detail)
        )

    def warn(self, text: str) -> None:
        print_messages(text)

    def report_model_warnings(self, warnings: Iterable[str]) -> None:
        """Do nothing: the model summary prints `warnings` first."""


@contextmanager
def show_progress(stage: str, *, visible: bool = True) -> Iterator[ProgressBar]:
    """Show a progress bar inside the context, and print a notice if JIT compilation starts."""
    visible = visible and stderr_console.is_interactive
    display = Display(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TimeElapsedColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        console=stderr_console,
        transient=True,
        redirect_stdout=False,
        disable=not visible,
    )
    bar = ProgressBar(display)
    bar.start_stage(stage)
    with (
        interrupts.register_cleanup(lambda: visible and os.write(2, _CLEAR_LINE_AND_SHOW_CURSOR)),
        display,
        compile_in_parallel(),
        listen_for_first_compilation(lambda: print_messages(_COMPILING_MESSAGE)),
    ):
        yield bar
