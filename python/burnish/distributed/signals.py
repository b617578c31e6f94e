"""Turns the first Ctrl-C, SIGTERM or SIGHUP into a request to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from burnish.console import note


def stop_signals() -> list[signal.Signals]:
    """Without SIGHUP where that is ignored, as under nohup."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hangs_up]


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields a list that gains each signal. A second Ctrl-C or SIGTERM acts as it did before."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = stop_signals() if in_main_thread else []
    previous = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

    def receive(number: int, _: object) -> None:
        received.append(number)
        # A closing terminal sends SIGHUP more than once, and a logout sends SIGTERM with it.
        if number != signal.SIGHUP:
            for insistent in (signal.SIGINT, signal.SIGTERM):
                signal.signal(insistent, previous[insistent])
        if len(received) > 1:
            return
        with suppress(OSError, RuntimeError):  # The stream may be closed, or in use.
            note("the run will stop after the current work.")

    for number in numbers:
        signal.signal(number, receive)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
