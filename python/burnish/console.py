"""Messages for the user. They go to stderr, with control characters and credentials removed."""

import errno
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from burnish.redaction import redact_urls

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_quiet = False
_summary: "WarningSummary | None" = None  # the one that `warn` adds to
_in_command = False


class Note(str):
    """An informational notice. `emit_notices` shows any other string as a warning."""

    __slots__ = ()


class _SafeStream:
    """A text stream that escapes what it cannot encode, and survives a broken pipe."""

    def __init__(self, stream: TextIO, holds_results: bool) -> None:
        self._stream, self._holds_results = stream, holds_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._call(self._stream.write, text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        self._call(self._stream.flush)

    def _call(self, call: Callable[..., Any], *arguments: Any) -> None:
        try:
            call(*arguments)
        except OSError as error:
            # A broken pipe or a hang-up is harmless. A result lost to a full disk is not.
            if self._holds_results and error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "wb") as sink:  # noqa: PTH123
                os.dup2(sink.fileno(), self._stream.fileno())


def _safe(stream: TextIO | None, holds_results: bool) -> TextIO:
    """`stream` is None if the process was started with it closed."""
    if isinstance(stream, _SafeStream):
        return stream
    return cast("TextIO", _SafeStream(stream or io.StringIO(), holds_results))


def stderr() -> TextIO:
    return _safe(sys.stderr, holds_results=False)


@contextmanager
def safe_streams() -> Iterator[None]:
    """Wraps stdout and stderr, so that prints from libraries and rewards cannot fail either."""
    with redirect_stdout(_safe(sys.stdout, True)) as out, redirect_stderr(stderr()):
        try:
            yield
        finally:  # Python's own flush at exit would turn a closed pipe into status 120.
            out.flush()


def printable(text: str) -> str:
    """Escapes the control characters that a terminal would interpret."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def set_quiet(quiet: bool) -> None:
    """For all ranks but rank 0, which would only duplicate its output."""
    global _quiet
    _quiet = quiet


def info(text: str, always: bool = False, highlight: bool = False) -> None:
    if always or not _quiet:
        text, stream = printable(redact_urls(text)), stderr()
        if highlight and stream.isatty() and not os.environ.get("NO_COLOR"):
            text = f"\x1b[1;33m{text}\x1b[0m"
        print(text, file=stream, flush=True)


def note(*notices: str) -> None:
    """Information that needs no action."""
    for notice in notices:
        info(f"note: {notice}")


def warn(*warnings: str) -> None:
    """Something that the user should check. A wrong result is an error, never a warning."""
    for warning in warnings:
        if _summary and not _quiet:
            _summary.add(warning)
        info(f"warning: {warning}", highlight=True)


def emit_notices(*notices: str) -> None:
    for notice in notices:
        (note if isinstance(notice, Note) else warn)(notice)


class WarningSummary:
    """The warnings of one command or trainer, to be listed again after the progress output."""

    def __init__(self) -> None:
        self._warnings: dict[str, None] = {}  # an ordered set

    def activate(self) -> "WarningSummary":
        """Collects the warnings from here on, in place of the summary that did."""
        global _summary
        _summary = self
        return self

    def add(self, warning: str) -> None:
        self._warnings[warning] = None

    def flush(self) -> None:
        if self._warnings:
            lines = "".join(f"\n  - {warning}" for warning in self._warnings)
            info(f"warnings, repeated from above:{lines}", highlight=True)
        self._warnings.clear()


def trainer_summary() -> WarningSummary:
    """A trainer shares its command's summary. In a script or a notebook, it has its own."""
    return _summary if _summary and _in_command else WarningSummary().activate()


@contextmanager
def command_summary() -> Iterator[None]:
    """Wraps a CLI command. If it succeeds, any warnings not yet repeated are listed again."""
    global _in_command
    summary, _in_command = WarningSummary().activate(), True
    try:
        yield
        summary.flush()
    finally:
        _in_command = False


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
