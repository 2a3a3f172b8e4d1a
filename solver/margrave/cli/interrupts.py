"""Signal handling that makes SIGINT and SIGTERM end any command within a second.

Python runs signal handlers only between bytecodes, so a compiler or file reader can delay them for a long
time. The command gets a grace period to unwind; then a watchdog thread runs the cleanups and exits.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

_GRACE_PERIOD_SECONDS = 0.3
_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_cleanups: list[Callable[[], object]] = []
_exit_lock = threading.Lock()
_received_signal: int | None = None
_is_committing = False


@contextmanager
def register_cleanup(cleanup: Callable[[], object]) -> Iterator[None]:
    """Call `cleanup` if a signal terminates the process inside the context."""
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        _cleanups.remove(cleanup)


def begin_commit() -> None:
    """Ignore signals from now on, because a command that replaces its output must exit with code 0.

    Raises `KeyboardInterrupt` if a signal has already arrived.
    """
    global _is_committing
    with _exit_lock:
        if _received_signal:
            raise KeyboardInterrupt
        _is_committing = True


def is_committing() -> bool:
    return _is_committing


def _record_signal(signal_number: int) -> bool:
    """Record the signal and return True, unless `begin_commit` has been called."""
    global _received_signal
    if not _is_committing:
        _received_signal = _received_signal or signal_number
        # A KeyboardInterrupt raised in a finalizer or a C callback would otherwise be printed as unraisable.
        sys.unraisablehook = lambda _: None
    return not _is_committing


def _clean_up_and_exit(signal_number: int) -> NoReturn:
    with _exit_lock:
        for cleanup in _cleanups[::-1]:
            with suppress(Exception):
                cleanup()
        with suppress(OSError):
            os.write(2, b"Interrupted.\n")
        os._exit(128 + signal_number)


def _run_watchdog(wakeup_reader: socket.socket) -> None:
    with wakeup_reader:
        while signal_byte := wakeup_reader.recv(1):
            with _exit_lock:
                should_exit = signal_byte[0] in _SIGNALS and _record_signal(signal_byte[0])
            if should_exit:
                time.sleep(_GRACE_PERIOD_SECONDS)
                _clean_up_and_exit(signal_byte[0])


@contextmanager
def handle_signals(*, until_exit: bool) -> Iterator[None]:
    """Install the SIGINT and SIGTERM handlers and start the watchdog thread.

    A server's event loop replaces the handlers while it runs, and so keeps its drain period. With
    `until_exit`, later signals are ignored: they would only change a finished command's exit code.
    """
    global _is_committing
    _is_committing = False
    wakeup_reader, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)

    def on_signal(signal_number: int, _: object) -> None:
        if _record_signal(signal_number):
            wakeup_writer.send(bytes([signal_number]))
            raise KeyboardInterrupt

    threading.Thread(target=_run_watchdog, args=[wakeup_reader], daemon=True).start()
    try:
        with wakeup_writer, ExitStack() as exit_stack:
            exit_stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup_writer.fileno()))
            for signal_number in _SIGNALS:
                previous_handler = signal.signal(signal_number, on_signal)
                exit_stack.callback(
                    signal.signal, signal_number, signal.SIG_IGN if until_exit else previous_handler
                )
            yield
    finally:
        # even if a library converted the KeyboardInterrupt to another exception
        if _received_signal:
            _clean_up_and_exit(_received_signal)
