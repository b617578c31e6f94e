"""Turns the first Ctrl-C or SIGTERM into a request to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from burnish.console import note


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields a list that gains the first signal. A second signal acts as it did before."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def receive(number: int, _: object) -> None:
        received.append(number)
        restore()
        with suppress(OSError, RuntimeError):  # The stream may be closed, or in use.
            note("the run will stop after the current work.")

    for number in numbers:
        signal.signal(number, receive)
    try:
        yield received
    finally:
        restore()
