"""Messages for people. They go to standard error, and users' text in them stays text."""

import errno
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from burnish.redaction import redact_urls

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_quiet = False
_warnings: dict[str, None] = {}  # not yet repeated, in order
_collecting = False


class Note(str):
    """A notice that asks nothing of the user. Any other is shown as a warning."""

    __slots__ = ()


class _Stream:
    """A text stream that escapes what it cannot encode, and outlives its reader."""

    def __init__(self, stream: TextIO, holds_results: bool) -> None:
        self._stream, self._holds_results = stream, holds_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._attempt(
            self._stream.write, text.encode(encoding, "backslashreplace").decode(encoding)
        )
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, call: Callable[..., Any], *arguments: Any) -> None:
        try:
            call(*arguments)
        except OSError as error:
            # A closed pipe or a terminal that hung up wants no more. A full disk loses a result.
            if self._holds_results and error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "wb") as sink:  # noqa: PTH123
                os.dup2(sink.fileno(), self._stream.fileno())


def _tolerant(stream: TextIO | None, holds_results: bool) -> TextIO:
    """`stream` is None if the process was started with it closed."""
    if isinstance(stream, _Stream):
        return stream
    return cast("TextIO", _Stream(stream or io.StringIO(), holds_results))


def stderr() -> TextIO:
    return _tolerant(sys.stderr, holds_results=False)


@contextmanager
def safe_streams() -> Iterator[None]:
    """For a command, so that what libraries and reward functions print cannot stop it either."""
    with redirect_stdout(_tolerant(sys.stdout, True)) as out, redirect_stderr(stderr()):
        try:
            yield
        finally:  # Python's own flush at exit would turn a closed pipe into status 120.
            out.flush()


def printable(text: str) -> str:
    """`text` with the characters that a terminal would act on spelt out."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def set_quiet(quiet: bool) -> None:
    """For ranks after the first, which would only repeat it."""
    global _quiet
    _quiet = quiet


def info(text: str, always: bool = False, highlight: bool = False) -> None:
    if always or not _quiet:
        text, stream = printable(redact_urls(text)), stderr()
        if highlight and stream.isatty() and not os.environ.get("NO_COLOR"):
            text = f"\x1b[1;33m{text}\x1b[0m"
        print(text, file=stream, flush=True)


def note(*notices: str) -> None:
    """Information that asks nothing of the user."""
    for notice in notices:
        info(f"note: {notice}")


def warn(*warnings: str) -> None:
    """Something that the user should check. A wrong result is an error, never a warning."""
    for warning in warnings:
        if not _quiet:
            _warnings[warning] = None
        info(f"warning: {warning}", highlight=True)


def emit_notices(*notices: str) -> None:
    for notice in notices:
        (note if isinstance(notice, Note) else warn)(notice)


def clear_warnings() -> None:
    """A script's new trainer does not repeat what was said of an earlier one."""
    if not _collecting:
        _warnings.clear()


@contextmanager
def warning_summary() -> Iterator[None]:
    """Ends by listing the warnings again, since progress has scrolled them away. It may nest."""
    global _collecting
    if _collecting:
        yield
        return
    _collecting = True
    try:
        yield
        if _warnings:
            lines = "".join(f"\n  - {warning}" for warning in _warnings)
            info(f"warnings, repeated from above:{lines}", highlight=True)
    finally:
        _collecting = False
        _warnings.clear()


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
