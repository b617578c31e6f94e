"""Messages for people. They go to standard error, and users' text in them stays text."""

import os
import re
import sys

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_quiet = False
_warnings: dict[str, None] = {}  # not yet repeated, in order


def printable(text: str) -> str:
    """`text` with the characters that a terminal would act on spelt out."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def keep_quiet(quiet: bool) -> None:
    """For ranks after the first, which would only repeat it."""
    global _quiet
    _quiet = quiet


def say(text: str, always: bool = False, highlight: bool = False) -> None:
    if always or not _quiet:
        text = printable(text)
        if highlight and sys.stderr.isatty() and not os.environ.get("NO_COLOR"):
            text = f"\x1b[1;33m{text}\x1b[0m"
        print(text, file=sys.stderr, flush=True)


def note(*notices: str) -> None:
    """Information that asks nothing of the user."""
    for notice in notices:
        say(f"note: {notice}")


def warn(*warnings: str) -> None:
    """Something that the user should check. A wrong result is an error, never a warning."""
    for warning in warnings:
        _warnings[warning] = None
        say(f"warning: {warning}", highlight=True)


def repeat_warnings() -> None:
    """Prints the warnings since the last call again, as progress has scrolled them away."""
    if _warnings:
        say(f"warnings ({len(_warnings)}), repeated from above:", highlight=True)
    for warning in _warnings:
        say(f"  - {warning}", highlight=True)
    _warnings.clear()


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
